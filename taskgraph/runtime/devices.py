"""A runtime's devices: all that the rest of the runtime knows of them.

Nothing starts until it is needed: the coordinator with the first run that may use a device, and each device with the
first task that is placed on it.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from taskgraph.device import Executor
from taskgraph.memory.views import Hold, Views
from taskgraph.runtime.coordination.catalogue import Catalogue
from taskgraph.runtime.coordination.chains import chains_of
from taskgraph.runtime.coordination.coordinator import Coordinator, Request
from taskgraph.runtime.coordination.learning import Learner
from taskgraph.runtime.coordination.placement import Eager, Placement
from taskgraph.runtime.coordination.routing import Route, Routing, route
from taskgraph.runtime.coordination.sites import Host

if TYPE_CHECKING:
    from taskgraph.device.machine import Machine
    from taskgraph.graph.regions import Region
    from taskgraph.planning.plan import Plan
    from taskgraph.planning.policies import Policy
    from taskgraph.runtime.execution import Execution
    from taskgraph.runtime.pool import WorkerPool

_NOTHING: frozenset[Region] = frozenset()


class _Key:
    """For `plan.cache`, whose keys are weak."""


class Devices:
    """Every method is for any thread."""

    def __init__(self, executors: Sequence[Executor], discover: bool, pool: WorkerPool, policy: str | Policy) -> None:
        self._policy = policy
        self._placement: Placement | None = None
        self._pool = pool
        self._catalogue = Catalogue(executors, discover, Host(pool.threads, pool.new_queue()), pool.new_queue)
        self._catalogue.has_cluster = pool.cluster is not None
        self._coordinator: Coordinator | None = None
        self._routing = threading.Lock()  # apart from the next, since looking for a device can take seconds
        self._starting = threading.Lock()
        self._with_residents = _Key()  # a plan is routed apart for runs in `resident` blocks

    def route(self, plan: Plan, holds: tuple[Hold, ...] = ()) -> Routing | None:
        """None if all of the plan runs on the CPU. Raises `GraphError` for an `on=` that can't be met."""
        key: object = self._with_residents if holds else self
        resident = holds[0].regions.union(*(hold.regions for hold in holds[1:])) if holds else _NOTHING
        cached = plan.cache.get(key)
        if cached is None or cached[2] != resident or any(op.revision != revision for op, revision in cached[0]):
            with self._routing:
                revisions = [(op, op.revision) for op in set(plan.op_tasks.values())]
                cached = plan.cache[key] = revisions, route(plan, self._catalogue, resident), resident
        routing: Routing | None = cached[1]
        if routing is not None and not self._placing().prepare(plan, routing) and not holds:
            return None
        return routing

    def chains(self, plan: Plan, routing: Routing) -> dict[int, Route]:
        return chains_of(plan, routing)

    def begin(self, execution: Execution) -> None:
        """Call before the first task of a routed execution becomes ready."""
        self._started().begin(execution)

    def machine(self) -> Machine:
        with self._routing:
            self._catalogue.unnamed()  # looks for a GPU
        return self._placing().learner.machine(self._catalogue.devices)

    def run_on_host(self, execution: Execution, task: int, kernel: Any, arguments: list[Any], value: Any) -> None:
        """Calls an operator of a routed execution, and learns what it costs."""
        start_ns = time.perf_counter_ns()
        kernel(*arguments)
        end_ns, placement = time.perf_counter_ns(), self._placing()
        seconds = placement.learner.ran_on_host(execution, task, arguments, value, start_ns, end_ns)
        if task in execution.decisions:
            self._started().post(partial(placement.ended, execution, task, self._catalogue.host, seconds))

    def inherit(self, child: Execution, giver: Execution, task: int) -> None:
        """Call before a routed `child` starts, as the graph that a task of `giver` continues as."""
        if arrays := giver.arrays(task):
            self._started().inherit(child, giver, arrays)

    def ask(self, request: Request, views: Views) -> None:
        """Waits while the coordinator fetches the views, notes that they changed, or releases their block."""
        with self._starting:
            coordinator = self._coordinator
            if coordinator is None and isinstance(views, Hold):
                views.live = False  # which is otherwise for the coordinator to say
        if coordinator is not None and self._pool.process == os.getpid():
            coordinator.ask(request, views)

    def end(self, execution: Execution, done: Callable[[], None]) -> None:
        """Call once all of its tasks have ended. The coordinator calls `done` when the host's arrays are up to date."""
        self._started().end(execution, done)

    def close(self, join: bool = True) -> None:
        """A finalizer must not `join`: it may be running on a thread that the coordinator waits for."""
        with self._starting:
            coordinator = self._coordinator
        if coordinator is not None:
            coordinator.close(join)
            if join:
                self._placing().learner.book.save()

    def _placing(self) -> Placement:
        if self._placement is None:
            from taskgraph.runtime.coordination.balancing import Balancer

            learner = Learner(self._catalogue.host)
            balancer = partial(Balancer, self._policy, learner, self._catalogue, self._pool.idle_workers)
            with self._starting:
                self._placement = self._placement or (Eager(learner) if self._policy == "eager" else balancer())
        return self._placement

    def _started(self) -> Coordinator:
        placement = self._placing()
        with self._starting:
            if self._coordinator is None:
                self._coordinator = Coordinator(self._pool, self._catalogue.host, placement)
            return self._coordinator
