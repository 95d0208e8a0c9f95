"""The runtime: CPU workers and devices that run any number of graphs, submitted from any thread."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from taskgraph.core import entry
from taskgraph.core.cpython import FREE_THREADED
from taskgraph.core.state import HANDED_OVER
from taskgraph.device import Cluster, Executor, HostExecutor, Processes, registry
from taskgraph.dispatch.program import Program
from taskgraph.events.options import EventOptions
from taskgraph.graph.graph import Graph
from taskgraph.graph.inclusion import check_input_names
from taskgraph.graph.regions import Region
from taskgraph.planning.plan import Plan, plan_of
from taskgraph.runtime import hooks
from taskgraph.runtime.admission.active_runs import ActiveRuns, HoldsChanged
from taskgraph.runtime.admission.footprint import checked_footprints
from taskgraph.runtime.admission.reservations import TooNarrow
from taskgraph.runtime.admission.sharing import Sharing, Width
from taskgraph.runtime.coroutines.untaken import warn_of_untaken_coroutines
from taskgraph.runtime.execution import Execution
from taskgraph.runtime.loop import loop_of
from taskgraph.runtime.progress import label_of, run_with_bar
from taskgraph.runtime.reductions import plan_for
from taskgraph.runtime.resources import Resources
from taskgraph.runtime.run import Run
from taskgraph.runtime.streaming.stream import stream
from taskgraph.runtime.streaming.window import Window
from taskgraph.runtime.submission import Caller, Callers, Submission, awaited_task, current_tasks
from taskgraph.runtime.workers.pool import WorkerPool, this_thread
from taskgraph.scheduling import policies

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from taskgraph.device.machine import Machine
    from taskgraph.events.events import Events
    from taskgraph.graph.task import Item, Task
    from taskgraph.offload.memory.holds import Hold
    from taskgraph.runtime.checking.checker import Checker
    from taskgraph.runtime.devices import Devices
    from taskgraph.runtime.futures.executor import FuturesExecutor

open_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()
on_new_runtime: list[Callable[[Runtime], None]] = []  # for tools that observe a whole program
_EVENT_OPTIONS = EventOptions()
_FORKED = "this runtime belongs to the process that forked this one; make a new Runtime"


class Runtime:
    """Always has the CPU. With no executors it also starts other devices when a task first needs them.

    `check=True` looks for tasks that use data in ways their marks don't say, and shuffles ready tasks from a seed that
    it prints. `check=seed` repeats that order.
    """

    def __init__(
        self,
        *executors: Executor | HostExecutor | Cluster | Processes,
        policy: str | policies.Policy = "auto",
        trace: bool = False,
        check: bool | int = False,
        resources: Mapping[str, int] | None = None,
        events: EventOptions = _EVENT_OPTIONS,
        monitor: bool = False,
    ) -> None:
        if not isinstance(events, EventOptions):
            raise TypeError(f"events must be a tg.EventOptions, not {events!r}")
        policies.check(policy)
        self._policy = policy
        host, self._executors, cluster, self._processes = _sorted_executors(executors)
        self._discover = not executors
        self._trace = bool(trace)
        self._checker = _checker(check) if check else None
        self._resources = Resources(resources)
        self._devices: list[Devices] = []  # at most one; a list, so that the finalizer sees it without seeing us
        self._lock = threading.Lock()
        self._futures: weakref.WeakSet[FuturesExecutor] = weakref.WeakSet()  # each is kept alive by its calls
        self._event_options = events
        self._pool = WorkerPool(host, hooks.ADDRESS, events.ring_size)
        self._active_runs = ActiveRuns(self._pool)
        self._finalizer = weakref.finalize(self, _shut_down, self._pool, self._devices, join=False)
        self._finalizer.atexit = False  # `lifecycle` cancels the runs first
        self._pool.start()
        if cluster is not None:
            from taskgraph.runtime.remote.backends import link_cluster

            link_cluster(self._pool, cluster)
        open_runtimes.add(self)
        if monitor or os.environ.get("TASKGRAPH_MONITOR") == "1":
            from taskgraph.observe.monitor.server import publish

            publish(self)
        for observer in on_new_runtime:
            observer(self)

    @property
    def events(self) -> Events:
        """Subscriptions, readers, and events of your own."""
        pool = self._pool
        if pool.emitter is None:
            from taskgraph.runtime.emitter import EventEmitter

            if pool.process != os.getpid():
                raise RuntimeError(_FORKED)
            kinds = [executor.describe().kind for executor in self._executors]
            with self._lock:
                if pool.emitter is None:
                    pool.emitter = EventEmitter(pool, self._event_options, kinds)
                    if not self._finalizer.alive:
                        pool.emitter.events._close(join=True)
        assert pool.emitter is not None
        return pool.emitter.events

    @property
    def machine(self) -> Machine:
        """The CPU's threads and the devices known so far, with their links as measured, for `simulate`."""
        return self._devices_on_demand().machine()

    def run(
        self,
        graph: Graph,
        inputs: Mapping[str, Any] | None = None,
        *,
        keep_going: bool = False,
        repeat: int | None = None,
        until: Task | Item | str | None = None,
        progress: bool | str = False,
    ) -> Run:
        """Submits the graph and waits for it. Ctrl-C cancels the run, and waits for the tasks that are running.

        `progress` shows a bar, and may be its label.
        """
        if progress:
            return run_with_bar(
                lambda: self._submit(graph, inputs, keep_going, Caller.GOES_ON, repeat, until), progress
            )
        return self._submit(graph, inputs, keep_going, Caller.WAITS, repeat, until).wait()

    def submit(
        self,
        graph: Graph,
        inputs: Mapping[str, Any] | None = None,
        *,
        keep_going: bool = False,
        repeat: int | None = None,
        until: Task | Item | str | None = None,
        pipelined: bool = False,
    ) -> Run:
        """Starts a run and returns at once. With `keep_going`, a failure stops only the tasks that depend on it.

        The run makes `repeat` passes over the graph, or stops after the first in which the task `until` is true.
        A `pipelined` run waits for earlier runs only at the tasks that share written data with them.
        """
        width = Width.EITHER if pipelined else None
        running_loop = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)  # asyncio is slow to import
        return self._submit(
            graph, inputs, keep_going, Caller.GOES_ON, repeat, until, (), running_loop and running_loop(), width
        )

    def stream(
        self,
        graph: Graph,
        inputs: Iterable[Mapping[str, Any]],
        depth: int = 4,
        *,
        keep_going: bool = False,
        progress: bool | str = False,
        ordered: bool = True,
        live: bool = False,
        pipelined: bool = False,
    ) -> Iterator[Run]:
        """Runs the graph on each set of inputs, at most `depth` at a time, and yields the finished runs in order.

        With `keep_going`, failed runs are yielded too; see `run.error`. `progress` shows a bar, and may be its label.
        `ordered=False` yields runs as they end. `live` reads the source on a thread of its own, so that a source that
        blocks holds back no result. With `pipelined`, items that share written data overlap, except at the tasks that
        use it.
        """
        window = Window(self, graph, inputs, depth, keep_going, ordered, pipelined)
        return stream(window, inputs, live, label_of(progress, graph.name))

    def astream(
        self,
        graph: Graph,
        inputs: Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]],
        depth: int = 4,
        *,
        keep_going: bool = False,
        progress: bool | str = False,
        ordered: bool = True,
        live: bool = False,
        pipelined: bool = False,
    ) -> AsyncGenerator[Run, None]:
        """`stream` for `async for`. The source may be asynchronous, and then holds back no result while it waits."""
        from taskgraph.runtime.coroutines.astream import astream

        window = Window(self, graph, inputs, depth, keep_going, ordered, pipelined)
        return astream(window, inputs, live, label_of(progress, graph.name))

    def futures(self, on: str | Sequence[str] | None = None) -> FuturesExecutor:
        """A `concurrent.futures.Executor` whose calls run where `on` says.

        One of its futures, as an argument, stands for its value. The call waits for it, and blocks no worker.
        """
        from taskgraph.runtime.futures.executor import FuturesExecutor

        executor = FuturesExecutor(self, on)
        executor._check_open()
        with self._lock:
            self._futures.add(executor)
        return executor

    def resident(self, *arrays: NDArray[Any]) -> AbstractContextManager[None]:
        """A block in which the arrays, and views of them, stay on devices between runs.

        Tasks always see their current values. Other code sees a stale array until the block ends or `fetch` is called,
        and calls `changed` after writing to one.
        """
        return _residency().resident(self, arrays)  # type: ignore[no-any-return]

    def fetch(self, array: NDArray[Any]) -> NDArray[Any]:
        """Returns a resident array, or a view of one, up to date on the host, after the runs that write it."""
        _residency().fetch(self, array)
        return array

    def changed(self, array: NDArray[Any]) -> None:
        """Says that the host has written a resident array, or a view of one. All of it replaces the devices' copy."""
        _residency().changed(self, array)

    def close(self, cancel: bool = False) -> None:
        """Waits for the runs in flight, or cancels them first, delivers pending events, and stops every thread.

        Later submits raise.
        """
        if not self._finalizer.alive:
            return
        if any(execution.pool is self._pool for execution, _ in current_tasks()):
            raise RuntimeError("a task can't close the runtime that it runs on")
        emitter = self._pool.emitter
        if emitter is not None:
            emitter.events._prepare_to_close(cancel)
        self._active_runs.refusal = "this runtime is closed"
        if threading.get_ident() in self._active_runs.busy_threads:  # the next `close`, or the exit, does the rest
            if cancel:
                self._cancel_all()
            return
        try:
            self._drain(cancel)
            if emitter is not None:
                emitter.events._settle(lambda: self._drain(cancel))
        except BaseException:  # Ctrl-C
            if emitter is not None:
                emitter.events._abandon()
            self._drain(cancel=True)
            raise
        finally:
            if not self._active_runs.all() and self._finalizer.detach():
                open_runtimes.discard(self)
                _shut_down(self._pool, self._devices, join=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(cancel=kind is not None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        from taskgraph.runtime.coroutines.closing import close

        await close(self.close, self._cancel_all, cancel=kind is not None)

    def _busy_executors(self) -> list[FuturesExecutor]:
        with self._lock:
            executors = list(self._futures)
        return [executor for executor in executors if executor._is_busy()]

    def _cancel_all(self) -> None:
        for executor in self._busy_executors():
            executor._cancel_all()
        for submission in reversed(self._active_runs.all()):  # newest first, so that none is unblocked
            submission.cancel()

    def _drain(self, cancel: bool) -> None:
        # Tasks may submit calls and calls may start runs, so each kind is looked at after the other.
        while self._active_runs.all() or self._busy_executors() or self._active_runs.all():
            if cancel:
                self._cancel_all()
            for submission in self._active_runs.all():
                submission.wait()
            for executor in self._busy_executors():
                executor._drain(cancel)

    def _disown(self) -> None:
        """Makes this runtime refuse runs in a forked child, which lacks its threads and may find any lock taken."""
        self._finalizer.detach()
        self._active_runs = ActiveRuns(self._pool)
        self._active_runs.refusal = _FORKED

    def _submit(
        self,
        graph: Graph,
        inputs: Mapping[str, Any] | None,
        keep_going: bool,
        caller: int,
        repeat: int | None = None,
        until: Task | Item | str | None = None,
        callers: Callers = (),
        event_loop: object = None,
        width: Width | None = None,
    ) -> Run:
        """`callers` is for a thread that submits on a task's behalf. `event_loop` awaits the run's coroutines.
        `width` makes the run pipelined."""
        is_owed = caller == Caller.DETACHED
        if (this_thread.pool is not None or awaited_task.get()) and not is_owed:
            callers = current_tasks()
        if (
            self._active_runs.refusal is not None
            and not (callers or is_owed)
            and not self._active_runs.admits_handler()
        ):
            raise RuntimeError(self._active_runs.refusal)
        if not isinstance(graph, Graph):
            raise TypeError(f"expected a Graph, not a {type(graph).__name__}")
        if inputs is not None and not isinstance(inputs, Mapping):
            raise TypeError(f"inputs must be a dict from names to values, not a {type(inputs).__name__}")
        inputs = {} if inputs is None else dict(inputs)
        holds, plan = self._active_runs.holds, plan_of(graph)
        if plan.has_reducers:
            plan = plan_for(plan, self._pool, self._devices_on_demand)
        sharing = resident_state = None
        if width is not None and not callers:  # a task's run can't wait for others
            sharing = Sharing.of(plan, width)
            plan = sharing.plan
            if state := self._state_arrays(sharing, holds):
                resident_state = self._active_runs.resident_state(plan.table, state)
                holds += (resident_state.hold,)
        prepared = self._prepare(plan, callers, holds, inputs)
        submission = Submission(self, plan, inputs, keep_going, callers)
        if holds:
            submission.holds = holds
        if is_owed:
            submission.is_owed = True
        if event_loop is not None:
            submission.event_loop, submission.thread = event_loop, threading.get_ident()
        if repeat is not None or until is not None:
            submission.loop = loop_of(plan, repeat, until)
        if inputs or plan.inputs:
            check_input_names(plan.graph_name, plan.inputs, inputs)
            if plan.has_writes:
                submission.footprint = checked_footprints(plan, inputs)

        if FREE_THREADED:
            self._pool.note_gil()
        active_runs, thread = self._active_runs, threading.get_ident()
        if was_busy := thread in active_runs.busy_threads:
            active_runs.check_may_wait()
        execution = Execution(submission, plan, prepared, callers[0][0].struct.depth + 1 if callers else 0)
        try:
            if submission.loop is not None and plan.size:
                execution.repeat(submission.loop)
            for name, task in plan.inputs.items():
                execution.values[task] = inputs[name]
            try:
                active_runs.busy_threads.add(thread)
                if sharing is not None:
                    active_runs.admit_pipelined(submission, execution, sharing, resident_state)
                    self._start(execution, caller)
                elif active_runs.admit(submission, execution):
                    self._start(execution, caller)
            finally:
                if not was_busy:
                    active_runs.busy_threads.discard(thread)
            if caller == Caller.WAITS and not submission.ended:
                submission.wait()
        except (HoldsChanged, TooNarrow) as reason:
            self._abandon(submission, execution)
            width = Width.WIDE if isinstance(reason, TooNarrow) else width
            return self._submit(graph, inputs, keep_going, caller, repeat, until, callers, event_loop, width)
        except BaseException:
            self._abandon(submission, execution)
            raise
        return Run(submission, execution)

    def _start(self, execution: Execution, caller: int) -> None:
        submission = execution.submission
        if not execution.plan.size:
            execution.end()
        elif submission.callers:
            execution.start(entry.FIRST)
            entry.announce(self._pool.address)
        elif (
            execution.on_devices
            and caller != Caller.GOES_ON
            and self._devices[0].play(execution, caller == Caller.WAITS_SOON)
        ):
            return
        elif execution.on_devices and caller == Caller.WAITS:
            execution.start(entry.DRIVEN)
            self._devices[0].drive(execution, submission.has_ended)
        elif execution.on_devices and caller == Caller.WAITS_SOON and not execution.routing.has_cpu_tasks:
            execution.is_attended = True
            execution.start(entry.DRIVEN)
            self._devices[0].drive(execution, None)
        elif caller != Caller.WAITS:
            execution.start(entry.QUEUED)
        elif execution.repeats or self._pool.emitter is not None or not execution.ends_plainly():
            execution.start(entry.AWAITED)
        elif entry.start(self._pool.address, execution.address, entry.CLAIMING):
            execution.end_on_caller()

    def _abandon(self, submission: Submission, execution: Execution) -> None:
        """Cleans up after a refusal or a Ctrl-C at any point of `_submit`, so that no task is left writing."""
        if execution.struct.end == HANDED_OVER:
            execution.end_on_caller()
        with submission.lock:
            if submission.ended:
                return
            if submission not in self._active_runs:
                self._pool.unregister(execution.slot, execution)
                return
        submission.cancel()
        if not execution.struct.started:
            self._start(execution, Caller.GOES_ON)
        for devices in self._devices[:1]:  # this thread may have been about to drive them
            devices.wake()
        submission.wait()

    def _prepare(
        self, plan: Plan, callers: Callers, holds: tuple[Hold, ...], inputs: Mapping[str, Any]
    ) -> tuple[Program, Any, bool]:
        """The program, the routing, and whether the CPU's operators are to be timed."""
        routing, is_timed = None, False
        if plan.may_leave_cpu or holds:
            if plan.cyclic:
                raise plan.cycle_error()
            if self._pool.processes is None and plan.process_tasks:
                self._start_processes(plan)
            routing, is_timed = self._devices_on_demand().route(plan, holds, inputs)
        programs = plan.programs if routing is None else routing.programs
        managed = self._checker is not None or self._pool.cluster is not None
        program = programs.get(managed)
        if program is None:
            if plan.table.has_coroutines:
                warn_of_untaken_coroutines(plan)
            program = programs[managed] = Program(plan, None if routing is None else routing.queue_of, managed)
        for task, needs in program.needs:
            self._resources.check(plan.name(task), needs, callers)
        return program, routing, is_timed

    def _state_arrays(self, sharing: Sharing, holds: tuple[Hold, ...]) -> list[NDArray[Any]]:
        """The arrays that a pipelined graph keeps on devices from run to run, less those that `holds` cover."""
        plan = sharing.plan
        if not (plan.may_leave_cpu and plan.has_writes) or plan.cyclic:
            return []
        arrays = sharing.state_arrays(self._devices_on_demand().candidates(plan))
        return [array for array in arrays if not any(hold.live and hold.cover(Region.of(array)) for hold in holds)]

    def _start_processes(self, plan: Plan) -> None:
        from taskgraph.runtime.remote.backends import link_processes

        with self._lock:
            link_processes(self._pool, self._processes, self._discover, plan)

    def _devices_on_demand(self) -> Devices:
        if not self._devices:
            from taskgraph.runtime.devices import Devices

            with self._lock:
                if not self._devices:
                    self._devices.append(Devices(self._executors, self._discover, self._pool, self._policy))
        return self._devices[0]


@functools.cache
def _residency() -> Any:
    """Imported on first use, like all that concerns devices."""
    from taskgraph.runtime import residency

    return residency


def _checker(check: bool | int) -> Checker:
    from taskgraph.runtime.checking.checker import Checker

    return Checker(check)


def _sorted_executors(
    executors: Iterable[Any],
) -> tuple[HostExecutor, list[Executor], Cluster | None, Processes | None]:
    hosts: list[HostExecutor] = []
    devices: list[Executor] = []
    cluster = processes = None
    for executor in executors:
        if isinstance(executor, HostExecutor):
            hosts.append(executor)
        elif isinstance(executor, Cluster):
            if cluster is not None:
                raise ValueError("a runtime has at most one cluster")
            cluster = executor
        elif isinstance(executor, Processes):
            if processes is not None:
                raise ValueError("a runtime has one ProcessExecutor; give it more workers instead")
            processes = executor
        elif not isinstance(executor, Executor):
            raise TypeError(f"Runtime takes executors, such as CPUExecutor(threads=4), not {executor!r}")
        elif any(executor is other for other in devices):
            raise ValueError(f"{executor!r} is given twice; each executor is one device")
        else:
            devices.append(executor)
    if len(hosts) > 1:
        raise ValueError("a runtime has one CPU executor; give it more threads instead")
    return hosts[0] if hosts else registry.load("cpu")(), devices, cluster, processes


def _shut_down(pool: WorkerPool, devices: list[Devices], join: bool) -> None:
    try:
        if devices:
            devices.pop().close(join)
    finally:
        if pool.driver is not None:
            pool.driver.close(join)
        for service in pool.services.values():
            service.close(join)
        pool.close(join)
        if pool.emitter is not None:
            pool.emitter.events._close(join)
