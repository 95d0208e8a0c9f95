"""Works out, once for a plan and its placement, which tasks the coordinator must see.

An operator that runs on a device goes to that device's queue, or to the host's while it has a choice. A CPU task goes
to the host's queue only if it needs a gate, or is one of many that load data for devices. All the rest go straight to
the workers, and cost what they would in a graph with no devices.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from taskgraph.graph.overlap import RegionIndex
from taskgraph.graph.parts import Part
from taskgraph.graph.regions import Region
from taskgraph.offload.gate_analysis import gated_tasks, loaders
from taskgraph.offload.lowering.fusion import groups_on_devices
from taskgraph.offload.memory.holds import Hold
from taskgraph.offload.segments import Segment, Segments
from taskgraph.placement.choices import Assignment, Choices
from taskgraph.placement.sites import Candidates, Device, Host
from taskgraph.planning.plan import Plan


class Routing:
    """It holds no reference to its plan, in whose cache it lives."""

    def __init__(
        self, plan: Plan, host: Host, choices: Choices, assignment: Assignment | None, holds: Sequence[Hold]
    ) -> None:
        self.choices, self.assignment = choices, assignment
        settled = {} if assignment is None else assignment.sites
        self.sites: dict[int, Candidates] = {  # of the tasks that may run on a device
            task: (settled[task],) if task in settled else candidates
            for task, candidates in choices.candidates.items()
            if task not in settled or settled[task] is not host
        }
        self.programs: dict[Any, Any] = {}  # the runtime's cache
        self.queue_of = queue_of = np.zeros(plan.task_count, np.uint8)  # 0 is the CPU workers
        self.inputs = frozenset(plan.inputs.values())
        groups = map(plan.table.tasks_of, range(plan.call_count)) if plan.table.groups else ()
        sizes = {tasks[0]: len(tasks) for tasks in groups if tasks} or dict.fromkeys(range(plan.task_count), 1)
        on_cpu = [task for task in sizes if task not in self.sites and task not in self.inputs]
        accesses = {task: uses for task in on_cpu if (uses := plan.accesses(task))} if self.sites or holds else {}
        gated = gated_tasks(plan, accesses, self.sites, holds)
        self.loaders = loaders(plan, self.sites)  # CPU tasks that wait while devices have a backlog
        for task in (*gated, *self.loaders):
            queue_of[task : task + (1 if task in self.loaders else sizes[task])] = host.queue
        queue_of[list(self.sites)] = [host.queue if sites[1:] else sites[0].queue for sites in self.sites.values()]
        for task in self.inputs:  # the coordinator ends these itself, which spares waking a worker
            if any(successor in self.sites for successor in plan.successors(task)):
                queue_of[task] = host.queue
        self.uses_queues = bool(queue_of.any())
        fixed = {task: sites[0] for task, sites in self.sites.items() if not sites[1:]}
        self.has_cpu_tasks = bool(on_cpu) or len(fixed) < len(self.sites)
        writers = {task for task, uses in accesses.items() if any(access.writes for _, access in uses)}
        self.sees_all_writes = self.uses_queues and writers.issubset(gated)  # every CPU task that writes is gated
        self.sees_all_writes &= not plan.is_pipelined  # other runs' tasks write while this one is in flight
        self.ranks = _ranks(plan, self.sites, {} if assignment is None else assignment.order)
        if plan.locks or [options for options in plan.table.options.values() if options.needs is not None]:
            fixed = {task: site for task, site in fixed.items() if not plan.contends(task)}
        self.groups = groups_on_devices(plan, fixed)  # type: ignore[arg-type]
        for group in set(self.groups.values()):  # so that they follow each other in their segment
            self.ranks |= dict.fromkeys(group, min([self.ranks[task] for task in group]))
        if self.uses_queues:
            self.segments = Segments(plan, fixed, self.ranks)  # type: ignore[arg-type]
        self.whole: tuple[Segment, Device] | None = None  # if all of the plan is one segment
        inputs = [task for task in self.inputs if queue_of[task] and not plan.in_degrees[task]]
        if fixed and len(self.segments.segments[0].tasks) + len(inputs) == plan.size:
            self.whole = self.segments.segments[0], next(iter(fixed.values()))  # type: ignore[assignment]
        self._reads: dict[int, tuple[set[int], RegionIndex]] = {}
        self._readers: dict[Region, list[int]] | None = None

    def is_wanted_on_host(self, plan: Plan, successor: int, device: Device, source: int, region: Region) -> bool:
        """Whether a task will need, through the host, a result on `device`: `region`, which is in the value of task
        `source`, or -1. It only decides whether a download starts early, so it may be wrong either way."""
        sites = self.sites.get(successor, ())
        if successor >= plan.task_count or device in sites:
            return False
        if sites and all(isinstance(site, Device) and site.may_reach(device) for site in sites):
            return False
        if successor not in self._reads:
            values, regions = self._reads[successor] = set(), RegionIndex()
            for target, _ in plan.accesses(successor):
                if isinstance(target, Part):
                    values.add(target.task)
                elif isinstance(target, np.ndarray):
                    regions.add(Region.of(target))
        values, regions = self._reads[successor]
        return source in values or any(found.covers(region) for found in regions.overlapping(region))

    def readers(self, plan: Plan, region: Region) -> Sequence[int]:
        """The device tasks that read a captured view, in the order they were added. Eviction asks."""
        if self._readers is None:
            self._readers = {}
            for task in self.sites:
                for target, access in plan.accesses(task):
                    if access.reads and isinstance(target, np.ndarray):
                        self._readers.setdefault(Region.of(target), []).append(task)
        return self._readers.get(region, ())


def _ranks(plan: Plan, tasks: Mapping[int, Any], order: Mapping[int, int]) -> dict[int, tuple[float, int, int]]:
    """Lower goes first: by `priority=`, then as placement ordered them, then as they were added."""
    ranks = {task: (0.0, order.get(task, -1), task) for task in tasks}
    for call, options in plan.call_options().items():
        if options.priority and (task := plan.table.tasks_of(call)[0]) in ranks:
            ranks[task] = -options.priority, *ranks[task][1:]
    return ranks
