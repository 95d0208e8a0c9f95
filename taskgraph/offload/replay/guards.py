"""What must be true for a recording to be issued again. Each guard is one method, and a false one is a miss.

    loaded      a device that loads kernels still has these
    captured    the graph's own arrays have their address, shape, strides, dtype and writability
    layouts     so do the arrays that the run brings, except for their addresses
    numbers     with the run's other values, each call still needs the same kernel and makes the same outputs
    aliasing    arrays that were apart are apart, and those that overlapped are where they were
    replicas    the devices hold the same replicas there, with the same bytes valid and modified

The placement and the operators' registered kernels are guarded too: a recording belongs to a routing, which is made
again when either changes.
"""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.core import device_entry
from taskgraph.graph.arguments import pick
from taskgraph.graph.regions import Region, address_of
from taskgraph.graph.stand_ins import stand_in
from taskgraph.offload.lowering.binding import CONVERTED, VALUE, Call, Keys, argument_again, signature_of
from taskgraph.offload.lowering.draft import Slot
from taskgraph.offload.lowering.lower import Lowering
from taskgraph.offload.memory.directory import Directory, Replica, State
from taskgraph.offload.memory.holds import resident_cover
from taskgraph.offload.memory.ranges import shifted
from taskgraph.offload.run import Execution


class RunAnchor(NamedTuple):
    """An anchor that each run brings."""

    number: int
    task: int
    keys: Keys
    converted: bool
    address: int
    layout: tuple[Any, ...]
    extent: tuple[int, int]
    is_fixed: bool
    resident: bool


def _layout(array: NDArray[Any]) -> tuple[Any, ...]:
    return type(array), array.shape, array.strides, array.dtype, array.flags.writeable


class ArgumentGuards:
    def __init__(self, lowering: Lowering, constants: Sequence[NDArray[Any]]) -> None:
        calls, lifetimes, device = lowering.calls, lowering.lifetimes, lowering.device
        self._kernels = {id(call.kernel): call.kernel for call in calls} if device.info.reconfigurable else {}
        self._executor = device.executor
        self._constants = list(constants)
        self._dtypes = [constant.dtype for constant in constants]  # alive, since their addresses are compared
        self._objects = array("q", [id(constant) + object.__basicsize__ for constant in constants])
        self._words = array("q", [0]) * sum([4 + 2 * constant.ndim for constant in constants])
        self._table = *self._objects.buffer_info(), self._words.buffer_info()[0]
        device_entry.describe_arrays(*self._table, False)
        self._captured = lifetimes.captured
        self.run_anchors = [
            RunAnchor(
                *(number, anchor.task, anchor.keys, anchor.kind == CONVERTED, anchor.address),
                *(_layout(anchor.array), Region.of(anchor.array)[:2]),
                *(number in lifetimes.fixed, number in lifetimes.resident),
            )
            for number, anchor in enumerate(lowering.anchors)
            if number and anchor.kind in (VALUE, CONVERTED)
        ]
        self._rebinds = [_template(lowering.execution, call) for call in calls if call.rebinds]
        self._first_task = lowering.tasks[0]  # only its 0-d arrays have been brought home

    def check(self, execution: Execution, arrays: list[Any], shifts: "array[int]", numbers: dict[int, Any]) -> bool:
        """Fills in the run's anchors, how far each has moved, and the arguments of the calls that take its numbers."""
        if (self._kernels and not self.loaded()) or not self.captured():
            return False
        if not (self.run_anchors or self._rebinds):
            return True
        try:
            if not self.numbers(execution, numbers):
                return False
            for anchor in self.run_anchors:
                value = numbers[anchor.task] if anchor.converted else execution.value(anchor.task)
                arrays[anchor.number] = found = pick(value, anchor.keys)
                if not (isinstance(found, np.ndarray) and self.layouts(anchor, found, execution)):
                    return False
                shifts[anchor.number] = address_of(found) - anchor.address
        except Exception:  # lowering meets it again, and fails the right task
            return False
        return self.aliasing(shifts)

    def loaded(self) -> bool:
        return all(map(self._executor.is_loaded, self._kernels.values()))

    def captured(self) -> bool:
        return device_entry.describe_arrays(*self._table, True)  # type: ignore[no-any-return]

    def layouts(self, anchor: RunAnchor, found: NDArray[Any], execution: Execution) -> bool:
        is_resident = bool(
            execution.holds and not anchor.converted and resident_cover(execution.holds, Region.of(found))
        )
        return _layout(found) == anchor.layout and is_resident == anchor.resident

    def numbers(self, execution: Execution, numbers: dict[int, Any]) -> bool:
        for task, op, stand_ins, signature in self._rebinds:
            given = [argument_again(execution, task, at) if x is None else x for at, x in enumerate(stand_ins)]
            if task != self._first_task and any(isinstance(given[at], np.ndarray) for at in op.number_positions):
                return False
            numbers[task] = op.bind(given)[0]
            if signature_of(op, numbers[task]) != signature:
                return False
        return True

    def aliasing(self, shifts: "array[int]") -> bool:
        extents, captured = [], self._captured
        for anchor in self.run_anchors:
            shift, (start, end) = shifts[anchor.number], anchor.extent
            if anchor.is_fixed:
                if shift:
                    return False
            elif start < end and captured:
                at = bisect_right(captured, start + shift)
                if at & 1 or (at < len(captured) and captured[at] < end + shift):
                    return False
            if start < end:
                extents.append((start + shift, end + shift, anchor.is_fixed))
        reach, was_fixed = 0, True
        for start, end, is_fixed in sorted(extents):
            if start < reach and not (is_fixed and was_fixed):
                return False
            if end > reach:
                reach, was_fixed = end, is_fixed
        return True


def _template(execution: Execution, call: Call) -> tuple[Any, ...]:
    """The arrays that other tasks make are stood in for by their shapes. The rest is taken from the run again."""
    plan = execution.plan
    first = plan.operand_bounds[plan.call_of[call.task]]
    stand_ins = [
        stand_in(argument) if plan.operands[first + at] >= 0 and at not in call.rebinds else None
        for at, argument in enumerate(call.arguments)
    ]
    return call.task, call.op, stand_ins, call.signature


class ReplicaGuard:
    def __init__(self, queries: Sequence[tuple[int, Region]], live_in: Sequence[Slot], movable: Any) -> None:
        """`live_in` are the slots that came from the directory, which must not have changed yet. Anchors that aren't
        `movable` count as anchor 0."""
        self._fixed = list({region: None for anchor, region in queries if anchor not in movable})
        self._moving = [(anchor, region) for anchor, region in queries if anchor in movable]
        self._anchors = [slot.anchor if slot.anchor in movable else 0 for slot in live_in]
        self._moves = any(self._anchors)
        replicas = [slot.replica for slot in live_in if slot.replica is not None]
        self._states = [replica.state for replica in replicas]
        self._places = {_key(replica, self._anchors[at], 0): at for at, replica in enumerate(replicas)}
        self.is_possible = len(self._places) == len(live_in)  # it can tell them apart
        self._version = -1  # of the directory, when `_found` was looked up
        self._found: dict[Replica, int] = {}
        self._replicas: list[Replica] | None = None

    def check(self, directory: Directory, shifts: Sequence[int]) -> list[Replica] | None:
        """The replicas, in the order of `live_in`."""
        if directory.version != self._version:
            queries = self._fixed if directory.listed else ()
            self._found = {replica: 0 for region in queries for replica in directory.overlapping(region)}
            self._replicas, self._version = self._in_order(self._found, shifts), directory.version
        replicas = self._replicas
        if self._moving and directory.listed:
            found = self._found.copy()
            for anchor, (start, end, run, steps) in self._moving:
                for replica in directory.overlapping(Region(start + shifts[anchor], end + shifts[anchor], run, steps)):
                    if found.setdefault(replica, anchor) != anchor:
                        return None
            if len(found) > len(self._found):
                replicas = self._in_order(found, shifts)
        return replicas if replicas is not None and self.replicas(replicas, shifts) else None

    def replicas(self, replicas: list[Replica], shifts: Sequence[int]) -> bool:
        states = self._states
        if self._moves:
            states = [moved(state, shifts[anchor]) for state, anchor in zip(states, self._anchors, strict=True)]
        return [replica.state for replica in replicas] == states

    def _in_order(self, found: dict[Replica, int], shifts: Sequence[int]) -> list[Replica] | None:
        placed = {self._places.get(_key(replica, anchor, shifts[anchor])): replica for replica, anchor in found.items()}
        if None in placed or not len(placed) == len(found) == len(self._places):
            return None
        return [placed[at] for at in range(len(placed))]


def moved(state: State, distance: int) -> State:
    return (shifted(state[0], distance), shifted(state[1], distance)) if distance else state


def _key(replica: Replica, anchor: int, shift: int) -> tuple[Any, ...]:
    block, (address, *form) = replica.block, replica.frame.layout
    return anchor, address - shift, *form, replica.device, block and (block.loan is None, block.writable)
