"""One submitted graph, from its submission to its end: what its executions share, and how it turned out."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import os
import threading
import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol

from taskgraph.core.state import StopFlag
from taskgraph.runtime.trace_log import TraceLog
from taskgraph.runtime.workers.pool import this_thread
from taskgraph.signals import shielded

if TYPE_CHECKING:
    from taskgraph.device.counters import DeviceCounters
    from taskgraph.device.span import Span
    from taskgraph.dispatch.program import Program
    from taskgraph.events.timings import Records
    from taskgraph.graph.table import Table
    from taskgraph.offload.memory.holds import Hold
    from taskgraph.planning.plan import Plan
    from taskgraph.runtime.devices import Devices
    from taskgraph.runtime.execution import Execution
    from taskgraph.runtime.loop import Loop
    from taskgraph.runtime.resources import Resources
    from taskgraph.runtime.workers.pool import WorkerPool

# A signal may land on another thread, and then only shows when the main thread runs Python again.
SIGNAL_POLL_SECONDS = 0.05
_STAND_IN_DELAY_SECONDS = 1.0
_MOST_REGIONS_LISTED = 20

Callers = tuple[tuple["Execution", int], ...]
# In a task with on="asyncio": its `current_tasks`. The list is emptied as the task ends, since contexts outlive it.
awaited_task: contextvars.ContextVar[Sequence[Callers]] = contextvars.ContextVar("awaited_task", default=())


class Caller:
    """What the thread that submits a run does next. One that will wait may drive the devices itself."""

    GOES_ON, WAITS, WAITS_SOON = range(3)  # a stream's consumer waits soon
    # As GOES_ON, for a call that a futures executor has accepted. Such a run is no part of the task that submits it,
    # and even a closing runtime admits it.
    DETACHED = -1


class Owner(Protocol):
    """What a submission needs of its runtime."""

    _pool: WorkerPool
    _trace: bool
    _checker: Any
    _active_runs: Any
    _resources: Resources

    def _devices_on_demand(self) -> Devices: ...

    def _prepare(
        self, plan: Plan, callers: Callers, holds: tuple[Hold, ...], inputs: Mapping[str, Any]
    ) -> tuple[Program, Any, bool]: ...


class Submission:
    loop: Loop | None = None
    ended = False
    cancelled = False
    cancel_was_asked = False  # even if a failure had stopped it first
    lost_data = False  # a device's results couldn't be copied back
    interruption: BaseException | None = None  # from a task, and no Exception: SystemExit, say
    footprint: Any = None  # the outside data that it uses, once `admission` has needed to know
    reservations: Any = None  # only if it is pipelined, or a pipelined run came after it
    waited_for: Any = ()  # the footprints of a run that it waited for as a whole, for advice
    overwritten: Container[int] = ()  # the tasks whose values are state that a pipelined stream goes on writing
    holds: tuple[Hold, ...] = ()  # the `resident` blocks that it was submitted in
    is_owed = False  # see `Caller.DETACHED`
    event_loop: Any = None  # that was running on the thread that submitted it
    thread = 0  # that thread, if there was such a loop

    def __init__(
        self, runtime: Owner, plan: Plan, inputs: Mapping[str, Any], keep_going: bool, callers: Callers
    ) -> None:
        self.runtime: Owner = runtime  # until the end: a run keeps its runtime alive, but a result doesn't
        self.pool = runtime._pool
        self._active_runs = runtime._active_runs
        self.tracing = runtime._trace
        self.plan = plan
        self.inputs = inputs
        self.keep_going = keep_going
        self.callers = callers  # the running tasks that submitted this one, innermost first
        self.context = contextvars.copy_context()
        self.checker = runtime._checker
        self.stop_flag = StopFlag.C()
        self.errors: list[Exception] = []
        self.spoiled: list[str] = []  # notes on the data that failed tasks were writing
        self.spans: list[Iterable[Span]] = []  # of the devices
        self.fused: list[tuple[int, Iterable[tuple[int, ...]]]] = []  # groups of tasks, with their `first_task`
        self.device_use: dict[str, DeviceCounters] = {}  # by device name; complete once the run has ended
        self.events: list[tuple[Table, Iterable[Records]]] = []  # of the CPU workers
        self.lock = threading.RLock()
        self._callbacks: list[Callable[[], None]] = []

    @cached_property
    def trace_log(self) -> TraceLog:
        """Only a traced run has one."""
        return TraceLog()

    @property
    def devices(self) -> Devices:
        return self.runtime._devices_on_demand()

    @property
    def resources(self) -> Resources:
        return self.runtime._resources

    @property
    def passes(self) -> int:
        """How many passes of a loop have finished."""
        return 0 if self.loop is None else self.loop.passes.finished

    @property
    def stopped(self) -> bool:
        return bool(self.stop_flag.raised)

    def has_ended(self) -> bool:
        return self.ended

    def cancel(self) -> None:
        with self.lock:
            if self.ended:
                return
            self.cancel_was_asked = True
            self.cancelled |= not self.stopped  # a failure that came first stays the reason
            runtime = self.runtime
        self._stop(runtime)
        self._active_runs.unblock(self)

    def _stop(self, runtime: Owner) -> None:
        self.stop_flag.raised = True
        runtime._resources.dismiss(self)
        if self.reservations is not None:
            self.reservations.dismiss()
        if self.pool.awaiter is not None:
            self.pool.awaiter.stop(self)

    def add_failure(self, execution: Execution, task: int, error: BaseException, device: str) -> None:
        self.add_raised(error)
        with contextlib.suppress(Exception):  # a strange exception may refuse notes; the run must still end
            name = execution.plan.name(task)
            note = f"in task {name!r} on {device}, added at {execution.plan.table.caller(task)}"
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
            self.note_writes(execution, task)

    def note_writes(self, execution: Execution, task: int) -> None:
        """Notes the arrays that an unfinished task was writing, for the run's error."""
        name = execution.plan.name(task)
        with contextlib.suppress(Exception):  # its arguments may be what it failed on
            for array, access in execution.arrays(task):
                if access.writes and len(self.spoiled) < _MOST_REGIONS_LISTED:
                    self.spoiled.append(
                        f"task {name!r} may have partly written a {array.dtype} array of shape {array.shape}"
                    )

    def add_raised(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self.add_error(error)
            return
        if self.interruption is None:
            self.interruption = error
        self._stop(self.runtime)

    def add_error(self, error: Exception) -> None:
        self.errors.append(error)
        if self.loop is not None:
            self.loop.take_back()
        if not self.keep_going:
            self._stop(self.runtime)

    def end(self, is_interruptible: bool = False) -> None:
        """`is_interruptible` is for the run's own caller, which calls this again if Ctrl-C cuts it short."""
        with self.lock:
            if not self.ended:
                self._blocks_others = self._active_runs.remove(self)
                self.ended = True
                del self.runtime, self.context, self.callers
                self.footprint = None
        while self._callbacks:
            self._callbacks.pop(0)()
        if self._blocks_others and is_interruptible:  # unblocking can't be resumed half-way
            shielded(partial(self._active_runs.start_unblocked, self))
        elif self._blocks_others:
            self._active_runs.start_unblocked(self)

    def when_ended(self, callback: Callable[[], None]) -> None:
        """`callback` must be quick and never raise: it runs on whichever thread ends the run."""
        with self.lock:
            if not self.ended:
                self._callbacks.append(callback)
                return
        callback()

    def drive(self, devices: Devices, execution: Execution) -> None:
        """Does the coordinator's work on the calling thread, for as long as that shortens its wait."""
        busy_threads, thread = self._active_runs.busy_threads, threading.get_ident()
        if thread in busy_threads:
            return
        try:
            busy_threads.add(thread)
            devices.drive(execution, self.has_ended)
        finally:
            busy_threads.discard(thread)

    def blocking(self, when_over: Callable[..., None] | None = None) -> contextlib.AbstractContextManager[None]:
        """The context in which to wait for this run: a worker gets a stand-in. Refuses a wait that could never end."""
        if self.pool.process != os.getpid():
            raise RuntimeError("this run belongs to the process that forked this one")
        self._active_runs.check_may_wait()
        if any(execution.submission is self for execution, _ in current_tasks()):
            raise RuntimeError("a task can't wait for the run that it is part of")
        return contextlib.nullcontext() if this_thread.pool is None else this_thread.pool.stand_in(when_over)

    def check_deadlock(self) -> None:
        """Raises if the calling thread, by waiting for this run, blocks work that the run may need: an event loop, or
        the thread's own unfinished start of a run."""
        if not self.ended:
            self._active_runs.check_may_wait(has_waited=True)
        with self.lock:
            if self.ended or self.pool.awaiter is None:
                return
            is_blocked = self._active_runs.is_blocked(self)
        self.pool.awaiter.check_wait(self, is_blocked)

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether it has ended."""
        if self.ended or (timeout is not None and timeout <= 0):
            return self.ended
        blocking = self.blocking(self.when_ended)
        ending = threading.Lock()
        ending.acquire()
        self.when_ended(ending.release)
        deadline = time.monotonic() + timeout if timeout is not None else float("inf")
        try:
            if this_thread.pool not in (None, self.pool):
                # That runtime has workers of its own, so ours needs a stand-in only if they in turn wait for it.
                ending.acquire(timeout=max(0, min(deadline - time.monotonic(), _STAND_IN_DELAY_SECONDS)))
            with contextlib.nullcontext() if self.ended else blocking:
                while not self.ended and (left := deadline - time.monotonic()) > 0:
                    if not ending.acquire(timeout=min(left, SIGNAL_POLL_SECONDS)):
                        self.check_deadlock()
        finally:
            with self.lock:
                if not self.ended:
                    self._callbacks.remove(ending.release)
        return self.ended


def current_tasks() -> Callers:
    """The task that this thread is running, and those that submitted its run."""
    worker, pool = this_thread.worker, this_thread.pool
    if pool is None:
        return next(iter(awaited_task.get()), ())
    if not worker.current_owner:
        return ()
    execution = ctypes.cast(worker.current_owner, ctypes.py_object).value
    return ((execution, worker.current_task), *execution.submission.callers)
