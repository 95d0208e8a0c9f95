"""Turns a task's arguments into operands, and refuses those that no device could take faithfully."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from taskgraph.device import DeviceArray, Unsupported
from taskgraph.runtime.coordination.chain import Chain
from taskgraph.runtime.coordination.work import Operand, Work


def arrays_as_numbers(work: Work, given: Sequence[Any]) -> list[Any]:
    """The 0-d arrays, such as totals, that stand where the operator takes a number."""
    return [given[i] for i in work.route.op.number_positions if isinstance(given[i], np.ndarray) and not given[i].ndim]


def bind(work: Work, given: Sequence[Any]) -> None:
    """Reads the contents of no other array. Raises what the operator raises for wrong arguments."""
    if work.route.chain is not None:
        _bind_chain(work, work.route.chain, given)
        return
    op = work.route.op
    arguments, work.value = op.bind(given)
    signature: list[Any] = [op, op.revision]
    operands = []
    for position, access in enumerate(op.accesses):
        argument = arguments[position]
        if access is None:
            signature.append((type(argument), argument if isinstance(argument, np.dtype | type | str) else None))
        else:
            operands.append(Operand(position, argument, access, fresh=given[position] is None))
            signature.append((argument.shape, argument.dtype))
    work.arguments, work.operands, work.signature = arguments, operands, tuple(signature)


def _bind_chain(work: Work, chain: Chain, given: Sequence[Any]) -> None:
    arrays = chain.arrays(given)
    work.operands = [
        Operand(position, array, access, fresh=access is None or (position == 0 and chain.target is None))
        for position, (array, access) in enumerate(arrays)
    ]
    work.arguments, work.value, work.signature = [array for array, _ in arrays], arrays[0][0], (chain.script,)


def outlines(work: Work) -> list[Any]:
    """The arguments as `Executor.prepare` takes them."""
    arguments = list(work.arguments or ())
    for operand in work.operands:
        arguments[operand.position] = DeviceArray(None, operand.array.shape, operand.array.dtype)
    return arguments


def scalar_values(work: Work) -> tuple[str, ...]:
    """Of the arguments that a signature has only the types of. As text, since they may not be hashable."""
    if work.route.chain is not None:
        return ()
    arguments = zip(work.arguments or (), work.route.op.accesses, strict=True)
    return tuple(repr(x) for x, access in arguments if access is None and not isinstance(x, np.dtype | type | str))


def check_portable(work: Work) -> None:
    """Raises `Unsupported` unless dense copies of the operands mean what the operands do."""
    assert work.arguments is not None
    if work.route.chain is not None:  # binding it saw to this
        return
    parameters = work.route.op.parameters
    for (name, access), argument in zip(parameters, work.arguments, strict=True):
        if access is None:
            if _holds_array(argument):
                raise Unsupported(f"{name!r} holds an array, and only tg.In, tg.Out and tg.InOut ones go to a device")
        elif type(argument) is not np.ndarray and not isinstance(argument, np.memmap):
            raise Unsupported(f"{name!r} is a {type(argument).__name__}, and a device takes only plain arrays")
        elif argument.dtype.hasobject:
            raise Unsupported(f"{name!r} holds Python objects, which can't be copied to a device")

    written = [operand for operand in work.operands if operand.writes and not operand.fresh and operand.array.size]
    for count, operand in enumerate(written):
        name = parameters[operand.position].name
        if operand.region.nbytes < operand.array.nbytes:
            raise Unsupported(f"{name!r} is written, and some of its elements share memory")
        for other in written[:count]:
            if operand.region.overlaps(other.region):
                raise Unsupported(f"{name!r} and {parameters[other.position].name!r} overlap, and both are written")
        if operand.reads:
            for other in work.operands:
                other.private |= not other.writes and other.layout == operand.layout


def _holds_array(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_array, value.values() if isinstance(value, dict) else value))
    return isinstance(value, np.ndarray)
