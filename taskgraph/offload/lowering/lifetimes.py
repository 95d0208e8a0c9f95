"""Where a batch's arrays go after it: which die inside it, and which the host will soon need.

An intermediate value that no task outside the batch takes is *private*. Its buffer is reused after its last use, and a
replay doesn't even allocate its host array. A result that the host will need is downloaded as soon as it is written,
while later kernels run. That is only a head start: a gate, or the end of the run, brings home whatever is still needed.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from taskgraph.access import Access
from taskgraph.core.state import RUNNING
from taskgraph.graph.regions import Region
from taskgraph.offload.lowering.binding import FRESH, VALUE, Anchor, Call, View
from taskgraph.offload.memory.frames import Frame
from taskgraph.offload.memory.holds import resident_cover
from taskgraph.offload.memory.ranges import Ranges
from taskgraph.offload.run import Execution
from taskgraph.placement.sites import Device

_SOME_DAY, _NEVER = (2, 0), (3, 0)


class Lifetimes:
    def __init__(self, execution: Execution, tasks: Sequence[int], calls: list[Call], anchors: list[Any]) -> None:
        """`tasks` has the joins too."""
        self._execution, self._calls, self._anchors = execution, calls, anchors
        plan, inside = execution.plan, set(tasks)
        self.exits: dict[int, list[int]] = {}  # the successors outside the batch, of the tasks that have any
        for task in tasks:
            successors = plan.successor_list[plan.successor_bounds[task] : plan.successor_bounds[task + 1]]
            if not inside.issuperset(successors):
                self.exits[task] = [successor for successor in successors if successor not in inside]

        self.views: dict[View, None] = {}
        self._last_writes: dict[tuple[int, Region], int] = {}  # by anchor and region: the index of a call
        last_uses: dict[int, int] = {}
        taken = defaultdict[int, int](int)  # by task: how many operands in the batch are its value
        for index, call in enumerate(calls):
            for member in call.members or (call,):
                number = plan.call_of[member.task]
                if number not in plan.table.layouts:
                    for source in plan.operands[plan.operand_bounds[number] : plan.operand_bounds[number + 1]]:
                        if source >= 0:
                            taken[source] += 1
            for _, view, _, writes in call.operands:
                self.views[view], last_uses[view.anchor] = None, index
                if writes:
                    self._last_writes[view.anchor, view.frame.region] = index
        sites = execution.routing.sites
        to_devices = {task for task, successors in self.exits.items() if any(other in sites for other in successors)}
        leading = [index for index, call in enumerate(calls) if call.task in to_devices]
        self._last_leading = leading[-1] if leading else -1  # to more work on devices

        self.captured, self.fixed = self._find_overlaps()
        self.resident = {
            number
            for number, anchor in enumerate(anchors if execution.holds else ())
            if number and anchor.kind == VALUE and resident_cover(execution.holds, Region.of(anchor.array))
        }
        self.visible: list[Call] = []  # those whose values something outside the batch may look at
        self.kept: set[int] = set()  # the anchors in values that the user may look at
        escaping = self.fixed | self.resident
        for call in calls:
            task = call.task
            is_taken = plan.consumers[task] > taken[task] or task == execution.wanted
            if is_taken or not taken[task] or execution.uses[task] > taken[task]:
                self.visible += (call,)
                into = escaping if is_taken or execution.repeats else self.kept
                into |= {call.origins[position][0] for position in call.op.value_positions}
        escaping |= {number for number, _ in self._last_writes if number and anchors[number].kind != FRESH}
        self.deaths: defaultdict[int, list[int]] = defaultdict(list)  # the private anchors, by the index of a call
        for number, index in last_uses.items():
            if number and number not in escaping:
                kind, task = anchors[number][:2]
                if kind != VALUE or (plan.consumers[task] == taken[task] and not execution.repeats):
                    self.deaths[index] += (number,)
        self.private = {number for numbers in self.deaths.values() for number in numbers}
        self.private |= {x.origins[x.op.value_positions[0]][0] for call in calls for x in call.members[:-1]}
        self._reads: dict[Region, list[int]] | None = None

    def goes_to_host(self, index: int, position: int, view: View, device: Device) -> bool:
        """Whether the host will need what a call writes to one of its arguments."""
        execution, call = self._execution, self._calls[index]
        if view.anchor in self.private:
            return view.anchor in self.kept
        if call.task == execution.wanted and position in call.op.value_positions:
            return True
        plan, number = execution.plan, execution.plan.call_of[call.task]
        if plan.locks.get(number) and plan.table.marks.get(plan.operand_bounds[number] + position) is Access.ACCUMULATE:
            return False  # any task of the series may be the last, and the next may well run here too
        if call.task in self.exits:
            source = self._anchors[view.anchor].task if view.anchor else -1
            for successor in self.exits[call.task]:
                if execution.routing.is_wanted_on_host(execution.plan, successor, device, source, view.frame.region):
                    return True
        is_last_write = self._last_writes[view.anchor, view.frame.region] == index
        if not is_last_write or index <= self._last_leading or execution.repeats:
            return False
        if view.anchor and self._anchors[view.anchor].kind == FRESH:
            return view.anchor in self.kept
        return not (execution.holds and resident_cover(execution.holds, view.frame.region))

    def next_use(self, hulls: dict[View, Frame], index: int, frame: Frame, is_modified: bool) -> tuple[int, int]:
        """When a replica will be read after the call at `index`: in this batch, later in the graph, or some day."""
        if self._reads is None:
            self._reads = defaultdict(list)
            for at, call in enumerate(self._calls):
                for operand in call.operands:
                    if operand.reads:
                        self._reads[hulls.get(operand.view, operand.view.frame).region] += (at,)
        reads = self._reads.get(frame.region, [])
        if (at := bisect_left(reads, index)) < len(reads):
            return 0, reads[at]
        execution = self._execution
        readers, current = execution.routing.readers(execution.plan, frame.region), self._calls[index].task
        for task in readers[bisect_left(readers, current) :][:4]:
            if execution.progress[task] > RUNNING:
                return 1, task
        return _SOME_DAY if is_modified or resident_cover(execution.holds, frame.region) else _NEVER

    def _find_overlaps(self) -> tuple[Ranges, set[int]]:
        """The memory of the captured arrays, and the anchors that share theirs with that or with each other. Those are
        *fixed*: a replay needs them at the same addresses."""
        edges: list[int] = []
        for start, end in sorted([view.frame.region[:2] for view in self.views if not view.anchor]):
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], end)
            elif start < end:
                edges += start, end
        anchors: list[Anchor] = self._anchors[1:]
        extents = [
            (*((x.address, x.address + x.array.nbytes) if x.kind == FRESH else Region.of(x.array)[:2]), number)
            for number, x in enumerate(anchors, 1)
        ]
        fixed, reach, reacher = set(), 0, 0
        for start, end, number in sorted([*extents, *zip(edges[::2], edges[1::2], [0] * len(edges), strict=False)]):
            if start < reach and start < end:
                fixed |= {number, reacher}
            if end > reach:
                reach, reacher = end, number
        return tuple(edges), fixed - {0}
