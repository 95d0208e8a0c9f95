"""A runtime's devices: all that the rest of the runtime knows of them.

Nothing starts until it is needed: the coordinator with the first run that may use a device, and each device with the
first task that is placed on it.
"""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.core import entry
from taskgraph.device import DeviceError, Executor
from taskgraph.device.machine import Machine
from taskgraph.graph.regions import Region
from taskgraph.offload.coordinator import Coordinator, Question
from taskgraph.offload.memory.holds import Hold
from taskgraph.offload.routing import Routing
from taskgraph.offload.run import Execution
from taskgraph.placement.catalogue import Catalogue
from taskgraph.placement.choices import Assignment, Choices
from taskgraph.placement.learning import Learner
from taskgraph.placement.placer import Placer
from taskgraph.placement.sites import Device, Host
from taskgraph.planning.plan import Plan
from taskgraph.runtime.workers.pool import WorkerPool
from taskgraph.scheduling.policies import Policy
from taskgraph.signals import shielded

_MOST_ROUTINGS = 8  # of one plan


class _Routings:
    """A plan's routings, by its placement and by the resident arrays that it touches."""

    def __init__(self, plan: Plan, catalogue: Catalogue) -> None:
        self.choices = Choices(plan, catalogue)
        self._host = catalogue.host
        self._known: dict[Any, Routing] = {}
        self._captured: set[Region] | None = None
        self._resident: tuple[list[int], Any] = [], None  # of the last run's blocks

    def get(self, plan: Plan, assignment: Assignment | None, holds: tuple[Hold, ...]) -> Routing:
        key = assignment and assignment.key, self._touched(plan, holds) if holds else None
        routing = self._known.get(key)
        if routing is None:
            if len(self._known) >= _MOST_ROUTINGS:
                self._known = {}
            routing = self._known[key] = Routing(plan, self._host, self.choices, assignment, holds)
        return routing

    def _touched(self, plan: Plan, holds: tuple[Hold, ...]) -> Any:
        numbers, (last, touched) = [hold.number for hold in holds], self._resident
        if numbers != last:
            if self._captured is None:
                captured = {Region.of(x) for x in plan.table.constants if isinstance(x, np.ndarray)}
                for call in plan.table.keys and range(plan.call_count):  # views of operators' values
                    captured |= {Region.of(x) for x, _ in plan.uses.of_call(call) if isinstance(x, np.ndarray)}
                self._captured = captured  # only when it is whole, since another thread may be submitting
            touched = frozenset([found for hold in holds for own in self._captured for found in hold.overlapping(own)])
            self._resident = numbers, touched
        return touched


class Devices:
    """Every method is for any thread."""

    def __init__(self, executors: Sequence[Executor], discover: bool, pool: WorkerPool, policy: str | Policy) -> None:
        self._policy = policy
        self._placer: Placer | None = None
        self._pool = pool
        self._catalogue = Catalogue(executors, discover, Host(pool.threads, pool.new_queue()), pool.new_queue)
        self._catalogue.has_cluster = pool.cluster is not None
        self._coordinator: Coordinator | None = None
        # Apart from the next, since looking for a device can take seconds. A signal handler may take it again.
        self._routing = threading.RLock()
        self._starting = threading.Lock()

    def route(self, plan: Plan, holds: tuple[Hold, ...], inputs: Mapping[str, Any]) -> tuple[Routing | None, bool]:
        """The routing, which is None for a plan that needs no device; and whether to time the CPU's operators. Raises
        `GraphError` for an `on=` that can't be met."""
        routings: _Routings | None = plan.cache.get(self)
        if routings is None or not routings.choices.is_current():
            routings = self._new_routings(plan)
        choices, assignment, is_timed = routings.choices, None, True
        if not (choices.candidates or holds):
            return None, False
        if choices.open:
            with self._routing:
                assignment, is_timed = self._placing().assign(plan, choices, inputs, bool(holds))
        routing = routings.get(plan, assignment, holds)
        return routing if routing.uses_queues or choices.candidates else None, is_timed

    def candidates(self, plan: Plan) -> Mapping[int, Any]:
        """The tasks that may run on a device."""
        routings: _Routings | None = plan.cache.get(self)
        if routings is None or not routings.choices.is_current():
            routings = self._new_routings(plan)
        return routings.choices.candidates

    def begin(self, execution: Execution, manner: int) -> int:
        """Call before the first task of an execution that uses the queues is ready. Returns how to start it."""
        coordinator = self._coordinator or self._started()
        if not execution.routing.choices.any_thread:
            coordinator.admits_callers = False
        if manner == entry.QUEUED and coordinator.is_driving:
            coordinator.post(_nothing)  # so that it looks at the queues again
            return entry.DRIVEN
        return manner

    def play(self, execution: Execution, is_streamed: bool) -> bool:
        """In place of starting an execution, runs it to its end if it is one brief recording. Says whether it did."""
        if execution.routing.whole is None or execution.repeats or self._coordinator is None:
            return False
        return self._coordinator.play(execution, is_streamed)

    def drive(self, execution: Execution, is_over: Callable[[], bool] | None) -> None:
        """After a start that was DRIVEN."""
        (self._coordinator or self._started()).drive(execution, is_over)

    def wake(self) -> None:
        self._pool.doorbell.ring()

    def machine(self) -> Machine:
        with self._routing:
            self._catalogue.unnamed()  # looks for a GPU
        return self._placing().learner.machine(self._catalogue.devices)

    def status(self) -> list[tuple[Device, int]]:
        """The devices that are known so far, each with its bytes in use."""
        allocators = {} if self._coordinator is None else self._coordinator.scheduler.directory.allocators
        return [(device, allocators[device].used if device in allocators else 0) for device in self._catalogue.devices]

    def run_on_host(self, execution: Execution, task: int, kernel: Any, arguments: list[Any], value: Any) -> None:
        """Calls an operator of a routed execution, and learns what it costs."""
        start_ns = time.perf_counter_ns()
        kernel(*arguments)
        end_ns, placer = time.perf_counter_ns(), self._placing()
        seconds = placer.learner.ran_on_host(execution, task, arguments, value, start_ns, end_ns)
        if task in execution.routing.sites:
            self._started().post(partial(placer.ended, execution, task, self._catalogue.host, seconds))

    def inherit(self, child: Execution, arrays: list[tuple[NDArray[Any], Access]]) -> None:
        """Call before `child` starts, as the graph that a task with these arrays continues as."""
        if arrays:
            self._started().inherit(child, arrays)

    def ask(self, question: Question, subject: Any) -> None:
        """Waits while the coordinator fetches an array, notes that it changed, or releases a block."""
        coordinator = self._coordinator
        if coordinator is None:
            with self._starting:
                coordinator = self._coordinator
                if coordinator is None and isinstance(subject, Hold):
                    subject.live = False  # which is otherwise for the coordinator to say
        if coordinator is None or self._pool.process != os.getpid():
            return
        if question != "fetch" or not coordinator.is_on_host(subject):
            coordinator.ask(question, subject)

    def release(self, hold: Hold, done: Callable[[Exception | None], None]) -> None:
        """Like asking for a block's release, with no wait. The coordinator calls `done` with any failure."""

        def answered(error: BaseException | None) -> None:
            messages = [message for _, message in hold.lost] or ([] if error is None else [str(error)])
            done(DeviceError("; ".join(messages)) if messages else None)

        self._started().tell("release", hold, answered)

    def pause(self, execution: Execution, done: Callable[[], None]) -> None:
        """Like `end`, for a pass of a loop: only the value that is `wanted` comes home."""
        (self._coordinator or self._started()).pause(execution, done)

    def end(self, execution: Execution, done: Callable[[], None]) -> None:
        """Call once all of its tasks have ended. The coordinator calls `done` when the host's arrays are up to date."""
        (self._coordinator or self._started()).end(execution, done)

    def close(self, join: bool = True) -> None:
        """A finalizer must not `join`: it may be running on a thread that the coordinator waits for."""
        with self._starting:
            coordinator = self._coordinator
        if coordinator is not None:
            coordinator.close(join)
        if join and self._placer is not None:
            self._placer.learner.model.save()

    def _new_routings(self, plan: Plan) -> _Routings:
        with self._routing:
            routings = plan.cache[self] = _Routings(plan, self._catalogue)
        return routings

    def _placing(self) -> Placer:
        if self._placer is None:
            from taskgraph.placement.cost_placer import CostPlacer

            learner = Learner(self._catalogue.host)
            cost_placer = partial(CostPlacer, self._policy, learner, self._catalogue, self._pool.idle_workers)
            with self._starting:
                self._placer = self._placer or (Placer(learner) if self._policy == "eager" else cost_placer())
        return self._placer

    def _started(self) -> Coordinator:
        placer = self._placing()

        def start() -> None:
            coordinator = Coordinator(self._pool, self._catalogue.host, placer)
            coordinator.start()
            self._coordinator = coordinator

        with self._starting:
            if self._coordinator is None:
                shielded(start)
            assert self._coordinator is not None
            return self._coordinator


def _nothing() -> None:
    pass
