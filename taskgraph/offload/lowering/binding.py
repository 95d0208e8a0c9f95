"""Turns a segment's tasks into calls on views of host memory, and notes where each array came from.

A recording must find its arrays again in a later run, where they may lie elsewhere. So every view belongs to an
*anchor*. Anchor 0 stands for all the arrays that the graph captured, which never move. Each other anchor is one array
that a run brings: an input, an earlier task's value, or an output that an operator allocates.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.device import DeviceArray, Unsupported
from taskgraph.graph.arguments import pick
from taskgraph.graph.op import Op
from taskgraph.graph.regions import address_of
from taskgraph.offload.memory.frames import Frame, Layout, has_gaps, root_of
from taskgraph.offload.run import Execution

FRESH = 0  # an output that was left off
VALUE = 1  # an input, or the value of a task outside the batch
CONVERTED = 2  # made from such a value by binding, as a 0-d array is from a number
NUMBER = 3  # the 0-d array for a number that the graph captured
_IMMUTABLE = int, float, complex, str, bytes, type(None), type, np.dtype, np.number, np.bool_
_NAMES = np.dtype, type, str  # arguments whose values choose a kernel
Keys = tuple[Any, ...]


class Anchor(NamedTuple):
    kind: int
    task: int
    keys: Keys  # VALUE is `value[key]...` of the task. For CONVERTED, the position in the task's call
    array: NDArray[Any]
    address: int


class View:
    """One layout in host memory, shared by all the calls that take it."""

    __slots__ = ("anchor", "frame", "root", "writable")

    def __init__(self, array: NDArray[Any], frame: Frame, anchor: int) -> None:
        self.frame, self.anchor, self.root = frame, anchor, array if array.base is None else root_of(array)
        self.writable = array.flags.writeable


class Operand(NamedTuple):
    position: int
    view: View
    reads: bool
    writes: bool


class Call:
    __slots__ = ("arguments", "kernel", "members", "op", "operands", "origins", "rebinds", "signature", "task", "value")

    def __init__(self, task: int, op: Op, arguments: list[Any], value: Any) -> None:
        self.task, self.op, self.arguments, self.value = task, op, arguments, value
        self.operands: list[Operand] = []
        self.origins: dict[int, tuple[int, Keys]] = {}  # by position: its anchor, and the keys that lead there from it
        self.rebinds: list[int] = []  # the positions whose values must be bound again in each run
        self.signature: tuple[Any, ...] = ()  # calls with the same one share a kernel
        self.kernel: Any = None
        self.members: Sequence[Call] = ()  # the calls that it was fused from

    def outlines(self) -> list[Any]:
        """The arguments as `Executor.prepare` takes them."""
        return [DeviceArray(None, x.shape, x.dtype) if isinstance(x, np.ndarray) else x for x in self.arguments]

    def numbers(self) -> tuple[str, ...]:
        """The arguments that the signature has only the types of. As text, since they may not be hashable."""
        return tuple(repr(x) for x in self.arguments if not isinstance(x, (np.ndarray, *_NAMES)))


def contents_needed(execution: Execution, task: int) -> list[NDArray[Any]]:
    """The arrays that must be valid on the host before a task can be bound: those that its `task[key]` arguments copy
    from, and 0-d arrays, such as totals, that stand for numbers."""
    plan = execution.plan
    arrays = execution.indexed_arrays(task) if plan.table.keys else []
    if positions := plan.op_tasks[task].number_positions:
        if arrays:
            return [array for array, _ in execution.arrays(task) if not array.ndim] + arrays
        given = execution.arguments(task)
        arrays = [given[at] for at in positions if isinstance(given[at], np.ndarray) and not given[at].ndim]
    return arrays


def signature_of(op: Op, arguments: Sequence[Any]) -> tuple[Any, ...]:
    described = [
        (x.shape, x.dtype) if isinstance(x, np.ndarray) else (type(x), x if isinstance(x, _NAMES) else None)
        for x in arguments
    ]
    return op, op.revision, op.step and op.step.statics(arguments), *described


class Binder:
    """Binds consecutive tasks. Each one's value is left in the execution, for those after it."""

    def __init__(self, execution: Execution) -> None:
        self.calls: dict[int, Call] = {}
        self.fused: dict[int, Call] = {}  # by each task that has become part of a fused call
        self.anchors: list[Any] = [None]
        self.constants: dict[int, NDArray[Any]] = {}  # the captured arrays, by id
        self.repeatable = True  # a recording could find all of these calls' arguments again
        self.fresh_bytes = 0  # of the outputs that binding has allocated
        self._execution = execution
        self._values: dict[Any, int] = {}  # the anchors that are other tasks' values
        self._views: dict[tuple[Layout, int], View] = {}

    def bind(self, task: int) -> Call:
        """Reads no array's contents, except for `contents_needed`. Raises what the operator raises for wrong arguments,
        and `Unsupported` for arguments that a dense copy can't stand for."""
        if task in self.calls:
            return self.calls[task]
        execution, plan = self._execution, self._execution.plan
        op, number = plan.op_tasks[task], plan.call_of[task]
        given = execution.arguments(task)
        arguments, value = op.bind(given)
        call = Call(task, op, arguments, value)
        is_nested, first = number in plan.table.layouts, plan.operand_bounds[number]
        self.repeatable &= not is_nested
        for position, access in enumerate(op.accesses):
            argument = arguments[position]
            source = -1 if is_nested else plan.operands[first + position]
            if access is None or not isinstance(argument, np.ndarray):  # a step takes a number as it is
                if source >= 0 or not _is_immutable(given[position]):
                    _check_holds_no_array(op, position, argument)
                    self._rebind(call, position, source)
                continue
            if type(argument) is not np.ndarray or argument.dtype.hasobject:
                _check_is_plain(op, position, argument)
            if given[position] is None:
                origin = self._anchor(FRESH, task, (), argument), ()
                self.fresh_bytes += argument.nbytes
                self.repeatable &= source < 0  # another run may bring an array
            elif source >= 0:
                keys = plan.table.keys.get(first + position, ()) if plan.table.keys else ()
                origin = self._origin(call, position, source, keys, given[position] is argument)
            elif given[position] is not argument:
                origin = self._anchor(NUMBER, task, (), argument), ()
            else:
                origin = 0, ()
                self.constants[id(argument)] = argument
            call.origins[position] = origin
            view = self._view_of(argument, origin[0])
            reads = access is not Access.WRITE or (given[position] is not None and has_gaps(argument.dtype))
            if access is not Access.READ:
                _check_output(call, position, view.frame)
            call.operands.append(Operand(position, view, reads, access is not Access.READ))
        call.signature = signature_of(op, arguments)
        execution.values[task] = value
        self.calls[task] = call
        return call

    def to_issue(self, tasks: Sequence[int]) -> list[Call]:
        """The calls of these tasks. A fused call stands in the place of its last task."""
        calls = self.calls | self.fused
        return [calls[task] for task in tasks if task in calls and calls[task].task == task]

    def unbind(self) -> None:
        for task in self.calls:
            self._execution.values[task] = None

    def _view_of(self, array: NDArray[Any], anchor: int) -> View:
        whole = self.anchors[anchor]
        address = whole.address if anchor and whole.array is array else address_of(array)
        key = (address, array.shape, array.strides, array.dtype), anchor
        if key not in self._views:
            self._views[key] = View(array, Frame.at(*key[0]), anchor)
        return self._views[key]

    def _origin(self, call: Call, position: int, source: int, keys: Keys, is_given: bool) -> tuple[int, Keys]:
        """Of an array that is, or is made from, `value[key]...` of the task `source`."""
        if source in self.calls and is_given and not keys:  # the usual case: all of an earlier call's value
            maker = self.calls[source]
            return maker.origins[maker.op.value_positions[0]]
        base, depth = self._execution.value(source), 0
        while depth < len(keys) and type(base) in (tuple, list, dict):
            base, depth = base[keys[depth]], depth + 1
        argument, outer, inner = call.arguments[position], keys[:depth], keys[depth:]
        is_view = isinstance(base, np.ndarray) and (argument is base or root_of(argument) is root_of(base))
        if not (is_given and is_view and all(map(_is_immutable, keys))):
            self._rebind(call, position, source)
            return self._anchor(CONVERTED, call.task, (position,), argument), ()
        if source in self.calls:
            maker = self.calls[source]
            anchor, lead = next(maker.origins[at] for at in maker.op.value_positions if maker.arguments[at] is base)
            return anchor, lead + inner
        place = source, repr(outer)  # not the array's identity: two items may be one array in this run only
        if place not in self._values:
            self._values[place] = self._anchor(VALUE, source, outer, base)
        return self._values[place], inner

    def _anchor(self, kind: int, task: int, keys: Keys, array: NDArray[Any]) -> int:
        self.anchors.append(Anchor(kind, task, keys, array, address_of(array)))
        return len(self.anchors) - 1

    def _rebind(self, call: Call, position: int, source: int) -> None:
        call.rebinds.append(position)
        self.repeatable &= source not in self.calls


def argument_again(execution: Execution, task: int, position: int) -> Any:
    """One argument of a task whose others may not exist."""
    plan = execution.plan
    at = plan.operand_bounds[plan.call_of[task]] + position
    source = plan.operands[at]
    return plan.table.constants[~source] if source < 0 else pick(execution.value(source), plan.table.keys.get(at, ()))


def _is_immutable(value: Any) -> bool:
    if type(value) is slice:
        value = value.start, value.stop, value.step
    return all(map(_is_immutable, value)) if type(value) is tuple else value is ... or isinstance(value, _IMMUTABLE)


def _check_is_plain(op: Op, position: int, array: NDArray[Any]) -> None:
    name = op.parameters[position].name
    if type(array) is not np.ndarray and not isinstance(array, np.memmap):
        raise Unsupported(f"{name!r} is a {type(array).__name__}, and a device takes only plain arrays")
    if array.dtype.hasobject:
        raise Unsupported(f"{name!r} holds Python objects, which can't be copied to a device")


def _check_holds_no_array(op: Op, position: int, value: Any) -> None:
    if isinstance(value, np.ndarray):
        name = op.parameters[position].name
        raise Unsupported(f"{name!r} holds an array, and only tg.In, tg.Out and tg.InOut ones go to a device")
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _check_holds_no_array(op, position, item)


def _check_output(call: Call, position: int, frame: Frame) -> None:
    """Refuses a written view that overlaps itself, or an earlier output of the call."""
    names = call.op.parameters
    if not frame.ordered and frame.region.nbytes < frame.nbytes:
        raise Unsupported(f"{names[position].name!r} is written, and some of its elements share memory")
    for other in call.operands:
        if other.writes and frame.region.overlaps(other.view.frame.region):
            both = f"{names[position].name!r} and {names[other.position].name!r}"
            raise Unsupported(f"{both} overlap, and both are written")
