"""Cuts a plan's device tasks into segments: sets of tasks that can all be decided at one moment.

A segment's tasks run on one device, and wait for nothing outside the segment that its first tasks don't wait for. So
once those are ready the whole segment can be lowered and issued, with no further word from the host. In

    load ─▶ a ─▶ b ─▶ check ─▶ c          w ─▶ a, c

with `load` and `check` on the CPU, the segments are [w], [a, b] and [c]. A task with a choice of devices, with `needs=`
or with `tg.accumulate` is decided only when it is ready, so it is a segment by itself.
"""

import heapq
from array import array
from collections.abc import Mapping, Sequence
from ctypes import addressof
from typing import Any

from taskgraph.core.device_entry import Roster
from taskgraph.placement.sites import Device
from taskgraph.planning.plan import Plan

_MOST_ANCESTORS = 64  # that a segment remembers. Forgetting one only makes more segments
_ALONE = -2  # as a roster's number: no task has it


class Segment:
    def __init__(self, tasks: Sequence[int], inner_edges: Sequence[int], number: int, tables: Sequence[Any]) -> None:
        self.number = number
        self.tasks = array("i", tasks)  # in the order of issue. It has the joins between them too
        self.heads = inner_edges.count(0)  # how many tasks come through the device's queue
        self.recordings: dict[Any, Any] = {}  # by `Batching.key`
        self._arrays = array("i", inner_edges), *tables
        addresses = [table.buffer_info()[0] for table in (self.tasks, *self._arrays)]
        self._roster = Roster.C(addresses[0], len(tasks), addresses[1], number, *addresses[2:])
        self.roster = addressof(self._roster)


class Segments:
    def __init__(self, plan: Plan, devices: Mapping[int, Device], ranks: Mapping[int, Any]) -> None:
        """`devices` has the tasks that may join others. Of those that are ready, the lowest rank goes first."""
        self.number_of = array("i", [-1]) * plan.size
        self._position_of = array("i", [0]) * plan.size
        self._alone: dict[int, Segment] = {}
        self.predecessors: list[list[int]] = [[] for _ in range(plan.size)]
        bounds, successors = plan.successor_bounds, plan.successor_list
        for task in range(plan.size):
            for successor in successors[bounds[task] : bounds[task + 1]]:
                self.predecessors[successor] += (task,)
        members = self._partition(plan, devices)
        self.segments = [self._ordered(plan, number, tasks, ranks) for number, tasks in enumerate(members)]

    def alone(self, task: int) -> Segment:
        if task not in self._alone:
            self._alone[task] = Segment([task], [0], _ALONE, (self.number_of, self._position_of))
        return self._alone[task]

    def before(self, segment: Segment, task: int) -> Segment:
        """An input as a segment by itself. It has `segment`'s number, so its end queues none of that one's tasks."""
        return Segment([task], [0], segment.number, (self.number_of, self._position_of))

    def _partition(self, plan: Plan, devices: Mapping[int, Device]) -> list[list[int]]:
        """A task *waits for* the segments of its predecessors on the same device, and for its other predecessors one
        by one. Tasks that wait for the same things share a segment."""
        number_of, inputs = self.number_of, {task for task in plan.inputs.values() if not plan.in_degrees[task]}
        members: list[list[int]] = []
        device_of: list[Device] = []
        awaited: list[set[int]] = []  # by segment: the segments, and ~tasks, that end before it starts
        known: dict[tuple[Device, frozenset[int]], int] = {}
        for task in plan.topological_order():
            before = self.predecessors[task]
            device = devices.get(task)
            if task >= plan.task_count and before and number_of[before[-1]] >= 0:
                device = device_of[number_of[before[-1]]]  # a join belongs with the tasks that it collects
            if device is None:
                continue
            waits = {
                number_of[other] if number_of[other] >= 0 and device_of[number_of[other]] is device else ~other
                for other in before
                if other not in inputs
            }
            number = max(waits, default=-1)
            if number < 0 or not waits - {number} <= awaited[number]:
                if task >= plan.task_count:
                    continue
                number = known.setdefault((device, frozenset(waits)), len(members))
            if number == len(members):
                earlier = set().union(*(awaited[other] for other in waits if other >= 0))
                members.append([])
                device_of.append(device)
                awaited.append(waits | earlier if len(earlier) <= _MOST_ANCESTORS else waits)
            members[number].append(task)
            number_of[task] = number
        return members

    def _ordered(self, plan: Plan, number: int, tasks: list[int], ranks: Mapping[int, Any]) -> Segment:
        number_of, bounds, successors = self.number_of, plan.successor_bounds, plan.successor_list
        inner = dict.fromkeys(tasks, 0)
        for task in tasks:
            for other in self.predecessors[task]:
                inner[task] += number_of[other] == number
        waiting, order = inner.copy(), list[int]()
        ready = sorted([(ranks[task], task) for task in tasks if not inner[task]])
        while ready:
            task = heapq.heappop(ready)[1]
            self._position_of[task] = len(order)
            order.append(task)
            for successor in successors[bounds[task] : bounds[task + 1]]:
                if number_of[successor] == number:
                    waiting[successor] -= 1
                    if not waiting[successor]:
                        heapq.heappush(ready, (ranks.get(successor, ()), successor))
        return Segment(order, [inner[task] for task in order], number, (number_of, self._position_of))
