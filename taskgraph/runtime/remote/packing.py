"""Pickling what a remote task needs. It is done here, task by task, so that one that can't travel fails alone."""

import io
import pickle
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import numpy as np

from taskgraph.access import Access
from taskgraph.device import DeviceError
from taskgraph.graph.arguments import pick
from taskgraph.graph.op import Op
from taskgraph.graph.operands import arrays_in
from taskgraph.graph.regions import Region, address_of

if TYPE_CHECKING:
    from taskgraph.runtime.execution import Execution


def view_key(array: Any) -> Hashable:
    return address_of(array), array.shape, array.strides, array.dtype


def can_copy_back(array: Any) -> bool:
    return type(array) is np.ndarray and not array.dtype.hasobject


def resolved_operands(execution: "Execution", task: int) -> tuple[list[Any], list[Access]]:
    table = execution.plan.table
    positions = table.positions(execution.plan.call_of[task])
    operands = zip(positions, execution.operands(task), strict=True)
    return [pick(x, table.keys.get(at, ())) for at, x in operands], [
        table.marks.get(at, Access.READ) for at in positions
    ]


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """An operator that a worker can't import goes by value, as a function would."""
        if type(value) is Op and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
            return _rebuild_op, (value.__wrapped__, value._rule, value._implementations)  # type: ignore[attr-defined]
        return super().reducer_override(value)


def _rebuild_op(function: Any, rule: Any, implementations: dict[str, tuple[Any, ...]]) -> Op:
    op = Op(function, rule)
    op._implementations = implementations
    return op


def pickled(value: Any, what: str, take_buffer: Callable[[pickle.PickleBuffer], None] | None = None) -> bytes:
    stream = io.BytesIO()
    try:
        Pickler(stream, buffer_callback=take_buffer).dump(value)
    except Exception as error:
        raise DeviceError(f"{what} can't be pickled for the cluster ({error}); add the task with on='cpu'") from error
    return stream.getvalue()


class _Sealed(NamedTuple):
    pickle: bytes
    buffers: list[Any]  # those of its arrays, uncopied


def sealed(value: Any) -> Any:
    """A result in a form that is sure to travel: Dask retries for ever to move one that can't between workers."""
    if value is None or can_copy_back(value):
        return value
    buffers: list[Any] = []
    return _Sealed(pickled(value, "its result", lambda raw: buffers.append(np.asarray(raw.raw()))), buffers)


def opened(result: Any) -> Any:
    return pickle.loads(result.pickle, buffers=result.buffers) if type(result) is _Sealed else result


class _Window:
    """Unpickles as a view of a buffer that other windows share."""

    def __init__(self, array: Any, buffer: Any) -> None:
        self._arguments = array.shape, array.dtype, buffer, address_of(array) - address_of(buffer), array.strides

    def __reduce__(self) -> tuple[Any, ...]:
        return np.ndarray, self._arguments


def with_overlaps_kept(operands: Sequence[Any], accesses: Sequence[Access]) -> list[Any] | None:
    """Pickling would part the arrays that a write joins, so those travel as views of one buffer.

    None if the task must stay here, because something that it writes can't be copied back.
    """
    if not all(can_copy_back(operand) for operand, access in zip(operands, accesses, strict=True) if access.writes):
        return None
    written = [Region.of(operand) for operand, access in zip(operands, accesses, strict=True) if access.writes]
    shared: dict[int, Region] = {}
    for position, (operand, access) in enumerate(zip(operands, accesses, strict=True)):
        for array in arrays_in(operand) if written else ():
            region = Region.of(array)
            if sum(region.overlaps(other) for other in written) > access.writes:
                if array is not operand or not can_copy_back(array):
                    return None
                shared[position] = region
    for position, access in enumerate(accesses):
        if access.writes and any(map(Region.of(operands[position]).overlaps, shared.values())):
            shared[position] = Region.of(operands[position])

    packed = list(operands)
    for start, end in spans_of(sorted(shared.values())):
        buffer = bytes_between(start, end)
        for position, region in shared.items():
            if start <= region.start < end:
                packed[position] = _Window(operands[position], buffer)
    return packed


def spans_of(regions: Sequence[Region]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for region in regions:
        if spans and region.start < spans[-1][1]:
            spans[-1] = spans[-1][0], max(spans[-1][1], region.end)
        else:
            spans.append((region.start, region.end))
    return spans


def bytes_between(start: int, end: int) -> Any:
    """They lie within one allocation, since the regions' spans overlap."""
    interface = {"version": 3, "typestr": "|u1", "data": (start, False), "shape": (end - start,)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
