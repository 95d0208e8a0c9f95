"""Tasks with `on="asyncio"`.

A worker hands such a task to an event loop and goes on to other work. The loop calls the function, awaits what it
returns, and finishes the task. The loop is that of the coroutine which submitted the run, or else the runtime's own.

A loop that belongs to the user may be blocked, stopped or closed while tasks still need it. A thread that waits for
such a run would wait for ever, so it asks `check_wait` as it waits.
"""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import inspect
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from taskgraph.core import entry
from taskgraph.core.state import RUNNING
from taskgraph.device.span import Span
from taskgraph.errors import Cancelled
from taskgraph.graph.task import Item, Task
from taskgraph.runtime.continuation import continue_as
from taskgraph.runtime.execution import Execution
from taskgraph.runtime.submission import Callers, Submission, awaited_task
from taskgraph.signals import shielded

DEVICE = "asyncio:0"
_CLOSED = "the event loop that submitted this run has closed; await the run before the loop ends"
_BLOCKED = (
    "this would block the event loop that the run's on='asyncio' tasks need; "
    "use `await run`, `async for` with astream, and `async with tg.Runtime()`"
)


@dataclass(eq=False, slots=True)
class _Awaited:
    execution: Execution
    task: int
    call: Callable[[Execution, int], Any]
    loop: asyncio.AbstractEventLoop
    future: asyncio.Task[None] | None = None  # once the loop has come to it
    callers: list[Callers] = field(default_factory=list)  # what `awaited_task` holds while it runs
    value: Any = None
    error: BaseException | None = None


class Awaiter:
    """One for a runtime. Its public methods are for any thread."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: dict[Submission, dict[_Awaited, None]] = {}  # whoever removes a task ends it
        self._own: _OwnLoop | None = None
        self._free_lanes: list[int] = []  # of a trace, in which the spans of one lane don't overlap
        self._lanes = 0

    def start(self, execution: Execution, task: int, call: Callable[[Execution, int], Any]) -> None:
        """Takes over a task that a worker has begun."""
        submission = execution.submission
        with self._lock:
            if submission.event_loop is None and self._own is None:
                self._own = _OwnLoop()
            awaited = _Awaited(execution, task, call, submission.event_loop or self._own.loop)  # type: ignore[union-attr]
            self._open.setdefault(submission, {})[awaited] = None
        try:
            awaited.loop.call_soon_threadsafe(self._begin, awaited)  # in a copy of the task's context
        except RuntimeError:
            self._abandon(awaited)

    def stop(self, submission: Submission) -> None:
        """Cancels the coroutines of a run that has been cancelled or has failed."""
        for awaited in self._tasks_of(submission):
            try:
                awaited.loop.call_soon_threadsafe(_cancel, awaited)
            except RuntimeError:
                self._abandon(awaited)

    def check_wait(self, submission: Submission, is_held: bool) -> None:
        """Ends the tasks that their loop never will, or raises if this thread is what keeps their loop from running.

        A run that `is_held` waits for earlier ones, and so for their tasks.
        """
        with self._lock:
            runs = list(self._open) if is_held else [submission]
        for run in runs:
            for awaited in self._tasks_of(run):
                loop = awaited.loop
                is_blocked = loop is asyncio._get_running_loop()
                is_paused = loop is run.event_loop and not loop.is_running()
                if loop.is_closed() or (run.stopped and (is_blocked or is_paused)):
                    self._abandon(awaited)
                elif is_blocked or (is_paused and run.thread == threading.get_ident()):
                    raise RuntimeError(_BLOCKED)
                else:
                    break  # a run's tasks share one loop

    def close(self, join: bool) -> None:
        if self._own is not None:
            self._own.close(join)

    def _tasks_of(self, submission: Submission) -> list[_Awaited]:
        with self._lock:
            return list(self._open.get(submission, ()))

    def _claim(self, awaited: _Awaited) -> bool:
        submission = awaited.execution.submission
        with self._lock:
            tasks = self._open.get(submission, {})
            if awaited not in tasks:
                return False
            del tasks[awaited]
            if not tasks:
                del self._open[submission]
        awaited.callers.clear()
        return True

    def _abandon(self, awaited: _Awaited) -> None:
        if self._claim(awaited):
            if awaited.execution.stopped:
                _dismiss(awaited)
            else:
                awaited.execution.fail(awaited.task, RuntimeError(_CLOSED), DEVICE)

    # The rest runs on the loop.

    def _begin(self, awaited: _Awaited) -> None:
        execution, task = awaited.execution, awaited.task
        with self._lock:
            is_wanted = not execution.stopped and awaited in self._open.get(execution.submission, ())
            if is_wanted:
                awaited.callers.append(((execution, task), *execution.submission.callers))
        if not is_wanted:
            self._abandon(awaited)
            return
        if execution.pool.emitter is not None:
            execution.pool.emitter.started(execution, task, DEVICE)
        ended = partial(self._ended, awaited, self._take_lane(), time.perf_counter_ns())
        awaited.future = awaited.loop.create_task(_perform(awaited), name=execution.plan.name(task))
        awaited.future.add_done_callback(ended)

    def _take_lane(self) -> int:
        with self._lock:
            if self._free_lanes:
                return heapq.heappop(self._free_lanes)
            self._lanes += 1
            return self._lanes - 1

    def _ended(self, awaited: _Awaited, lane: int, start_ns: int, future: asyncio.Task[None]) -> None:
        execution, task, end_ns = awaited.execution, awaited.task, time.perf_counter_ns()
        with self._lock:
            heapq.heappush(self._free_lanes, lane)
        if not self._claim(awaited):
            return
        if execution.tracing:
            name, number = execution.plan.name(task), execution.first_task + task
            execution.add_spans([Span(name, "compute", DEVICE, f"coroutine {lane}", start_ns, end_ns, task=number)])
        if future.cancelled():
            if not execution.stopped:  # as `asyncio.run` cancels whatever is left at its end
                execution.submission.cancel()
            _dismiss(awaited)
        elif awaited.error is not None:
            execution.fail(task, awaited.error, DEVICE)
        else:
            if execution.pool.emitter is not None:
                execution.pool.emitter.finished(execution, task, DEVICE, end_ns - start_ns)
            _finish(execution, task, awaited.value)


async def _perform(awaited: _Awaited) -> None:
    """Keeps every error to itself: a `SystemExit` that reached the loop would end it."""
    awaited_task.set(awaited.callers)
    while True:
        try:
            awaited.value, awaited.error = await _attempt(awaited), None
        except GeneratorExit:  # its loop has closed
            raise
        except asyncio.CancelledError as error:
            if asyncio.current_task().cancelling():  # type: ignore[union-attr]
                raise
            awaited.error = Cancelled("something that it awaited was cancelled")
            awaited.error.__cause__ = error
        except BaseException as error:
            awaited.error = error
        if not (isinstance(awaited.error, Exception) and awaited.execution.may_retry(awaited.task, awaited.error)):
            return


async def _attempt(awaited: _Awaited) -> Any:
    seconds = awaited.execution.plan.options(awaited.task).timeout
    limit = asyncio.timeout(seconds)
    try:
        async with limit:
            value = awaited.call(awaited.execution, awaited.task)
            return await value if inspect.isawaitable(value) else value
    except TimeoutError as error:
        if limit.expired():
            raise TimeoutError(f"it was stopped after its timeout of {seconds:g} s") from error.__cause__
        raise


def _finish(execution: Execution, task: int, value: Any) -> None:
    if type(value) is Task or type(value) is Item:
        execution.release_resources(task, RUNNING)
        continue_as(execution, task, value)
        entry.announce(execution.pool.address)
    else:
        execution.set_value(task, value)
        execution.finish(task)


def _dismiss(awaited: _Awaited) -> None:
    if awaited.future is not None:
        awaited.execution.submission.note_writes(awaited.execution, awaited.task)
    awaited.execution.dismiss(awaited.task)


def _cancel(awaited: _Awaited) -> None:
    """Only once, so that a second failure in the run doesn't interrupt the coroutine's own cleaning up."""
    if awaited.future is not None and not awaited.future.cancelling():
        awaited.future.cancel()


class _OwnLoop:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="taskgraph asyncio", daemon=True)
        shielded(self._thread.start)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            while not self._closing.is_set():
                with contextlib.suppress(BaseException):  # a coroutine stopped the loop, or a child of one exited
                    runner.run(self._closing.wait())

    def close(self, join: bool) -> None:
        self.loop.call_soon_threadsafe(self._closing.set)
        if join and threading.current_thread() is not self._thread:
            self._thread.join()
