"""Works out, once for each plan and runtime, which tasks the coordinator must see.

An operator that may run on a device goes to that device's queue, or to the host's if it has a choice. A CPU task goes
to the host's queue only if it needs a gate, or is one of many that load data for devices. All the rest go straight to
the workers, and cost what they would in a graph with no devices.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.device.cluster import prefers_cluster
from taskgraph.device.refusal import no_implementation
from taskgraph.errors import GraphError
from taskgraph.graph.op import Op
from taskgraph.graph.regions import Region
from taskgraph.runtime.coordination.catalogue import Catalogue
from taskgraph.runtime.coordination.sites import Device, Host, Site
from taskgraph.runtime.coordination.usage import Candidates, gated_tasks, later_readers, loaders

if TYPE_CHECKING:
    from taskgraph.planning.plan import Plan
    from taskgraph.runtime.coordination.chain import Chain


@dataclass(frozen=True, slots=True)
class Route:
    """What is known in advance of a task that may run on a device."""

    op: Op
    candidates: Candidates
    priority: float
    is_root: bool  # no device task comes just before it
    retries: int
    contends: bool  # it must acquire resources, or its turn to accumulate
    followers: dict[int, int]  # the successors that may be enqueued behind it, and how many edges lead to each
    readers: frozenset[Candidates]  # where its results will be wanted
    chain: Chain | None = None  # the task goes with those after it; `followers` and `readers` are then the last one's

    def goes_home(self, device: Device) -> bool:
        """Whether results made on `device` will be wanted where they can only get to through the host."""
        for sites in self.readers:
            if device not in sites and not all(isinstance(site, Device) and site.may_reach(device) for site in sites):
                return True
        return False


@dataclass(frozen=True, slots=True)
class Routing:
    queue_of: NDArray[np.uint8]  # by task; 0 is the CPU workers
    queues: frozenset[int]
    routes: dict[int, Route]
    loaders: frozenset[int] = frozenset()  # CPU tasks that wait while devices have a backlog
    sees_all_writes: bool = False  # every CPU task that writes is gated
    programs: dict[Any, Any] = field(default_factory=dict)  # the runtime's cache


def route(plan: Plan, catalogue: Catalogue, resident: frozenset[Region] = frozenset()) -> Routing | None:
    """None if all of the plan runs on the CPU. Raises `GraphError` for an `on=` that can't be met."""
    host = catalogue.host
    offloaded = _offloaded_tasks(plan, catalogue)
    if not (offloaded or resident):
        return None
    queue_of = np.zeros(plan.task_count, np.uint8)
    calls = {tasks[0]: tasks for tasks in map(plan.table.tasks_of, range(plan.call_count)) if tasks}
    accesses = {task: found for task in calls if (found := plan.accesses(task))}  # a group's first stands for it
    gated = gated_tasks(plan, accesses, offloaded, resident)
    if not (offloaded or gated):
        return None
    for task in gated:
        queue_of[task : calls[task].stop] = host.queue
    writers = {task for task, uses in accesses.items() if any(access.writes for _, access in uses)}
    loading = loaders(plan, offloaded)
    queue_of[list(loading)] = host.queue
    readers = later_readers(plan, accesses, offloaded, host)
    plain = {task for task in offloaded if not (plan.options(task).retries or plan.contends(task))}
    consumers = {int(successor) for task in offloaded for successor in plan.successors(task)}
    routes = {}
    for task, candidates in offloaded.items():
        options = plan.options(task)
        queue_of[task] = candidates[0].queue if len(candidates) == 1 else host.queue
        followers = (int(successor) for successor in plan.successors(task) if successor in plain)
        routes[task] = Route(
            op=plan.op_tasks[task],
            candidates=candidates,
            priority=options.priority,
            is_root=task not in consumers,
            retries=options.retries,
            contends=plan.contends(task),
            followers=Counter(followers) if task in plain else {},
            readers=readers[task],
        )
    queues = frozenset(np.unique(queue_of).tolist()) - {0}
    return Routing(queue_of, queues, routes, loading, sees_all_writes=not writers.difference(gated, offloaded))


def _offloaded_tasks(plan: Plan, catalogue: Catalogue) -> dict[int, Candidates]:
    """The tasks that may run on a device, with all the places where they may run."""
    known: dict[tuple[Op | None, tuple[str, ...] | None], Candidates] = {}
    offloaded = {}
    for task in sorted({*plan.op_tasks, *plan.pinned_tasks}):
        key = plan.op_tasks.get(task), plan.options(task).on
        if key not in known:
            try:
                known[key] = _candidates(*key, catalogue)
            except GraphError as error:
                raise GraphError(f"task {plan.name(task)!r} can't run: {error}") from None
        if known[key] != (catalogue.host,):
            offloaded[task] = known[key]
    return offloaded


def _candidates(op: Op | None, on: tuple[str, ...] | None, catalogue: Catalogue) -> Candidates:
    if catalogue.has_cluster and prefers_cluster(on):
        return (catalogue.host,)  # it leaves from there
    allowed: list[Site] = catalogue.unnamed() if on is None else catalogue.named(on)
    able = tuple(site for site in allowed if isinstance(site, Host) or (op and site.executor.implements(op)))
    if able:
        return able
    executors = [site.executor for site in allowed if isinstance(site, Device)]
    if op is None:
        kind = executors[0].describe().kind
        raise GraphError(f"a plain function runs only on the CPU, not on {kind!r}; make it an operator with @tg.op")
    raise GraphError(no_implementation(op, executors))
