"""`rt.futures()`: a `concurrent.futures.Executor` on a runtime.

Starting a run costs several times what a thread pool's `submit` does. So a plain call for the CPU only joins a queue,
which *servers* empty: runs of one task, on the runtime's workers. While the queue holds a call, one server is always
waiting for a worker, so a call that blocks holds back no other. Every other call becomes a run of its own, and so gets
placement, transfers and isolation as any task does.

A call that waits for futures is in no queue. The last of them to end puts it in, whatever their outcome, so a failure
passes down a chain of any length with no recursion.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from types import FunctionType
from typing import Any, Protocol, TypeVar

from taskgraph.dispatch.wrappers import is_compiled
from taskgraph.errors import RunError
from taskgraph.graph.graph import Graph
from taskgraph.graph.op import Op
from taskgraph.graph.options import checked_options
from taskgraph.graph.task import Item, Task
from taskgraph.runtime.admission.active_runs import ActiveRuns
from taskgraph.runtime.futures.future import SEARCHED_TYPES, Arguments, RuntimeFuture
from taskgraph.runtime.futures.notifier import Notifier
from taskgraph.runtime.futures.watching import when_ended
from taskgraph.runtime.run import Run
from taskgraph.runtime.submission import SIGNAL_POLL_SECONDS, Caller, current_tasks
from taskgraph.runtime.workers.pool import WorkerPool, this_thread

T = TypeVar("T")

_TURN_SECONDS = 0.005  # after which a server gives its worker back, so that graphs get their share
_CPU = ("cpu",)

# The function, its arguments and keywords, the futures among those, and the submitter's context.
Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any], Arguments | None, contextvars.Context]


class Submitter(Protocol):
    """What an executor needs of its runtime."""

    _pool: WorkerPool
    _active_runs: ActiveRuns

    def _submit(self, graph: Graph, inputs: Any, keep_going: bool, caller: int) -> Run: ...


class _CallFuture(RuntimeFuture[Any]):
    _executor: FuturesExecutor

    def cancel(self) -> bool:
        return self._executor._cancel(self)


class FuturesExecutor(Executor):
    def __init__(self, runtime: Submitter, on: str | Sequence[str] | None) -> None:
        self._runtime = runtime
        self._on = checked_options(on, 0, None, False, 0, None).on
        self._is_local = self._on == _CPU or (on is None and runtime._pool.cluster is None)
        self._lock = threading.RLock()
        self._idle = threading.Condition(self._lock)
        self._is_shut = self._is_awaited = False
        self._unfinished: set[object] = set()
        self._calls: dict[_CallFuture, Call] = {}  # not yet started. The thread that removes a call ends its future
        self._runs: dict[_CallFuture, Run] = {}
        self._ready: deque[_CallFuture] = deque()
        self._has_server = False  # a server has been submitted, and hasn't started yet
        self._server = Graph("futures")
        self._server.add(_serve, self._server.input("executor"), name="calls", on=_CPU)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """The arguments are untyped, because a future may stand for any of them."""
        arguments = None
        if not SEARCHED_TYPES.isdisjoint(map(type, (*args, *kwargs.values()) if kwargs else args)):
            arguments = Arguments(args, kwargs)
            if not arguments.futures:
                arguments = None
        future = _CallFuture()
        future._executor = self
        call = fn, args, kwargs, arguments, contextvars.copy_context()
        if self._runtime._active_runs.refusal is not None:
            self._check_open()  # before the lock too, which a forked child may find taken
        try:
            with self._lock:
                if self._is_shut or self._runtime._active_runs.refusal is not None:
                    self._check_open()
                self._calls[future] = call
                self._unfinished.add(future)
            if arguments is not None:
                self._wait_for(future, list(arguments.futures))
            elif self._is_local:
                self._enqueue(future)
            else:
                self._start(future)
        except BaseException:  # Ctrl-C
            future.cancel()
            raise
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Leaves the runtime open."""
        if self._runtime._pool.process != os.getpid():  # a forked child has none of its calls, and may find it locked
            return
        with self._lock:
            self._is_shut = True
        if cancel_futures:
            self._cancel_all()
        if wait:
            self._drain(cancel=False)

    def _check_open(self) -> None:
        if self._is_shut:
            raise RuntimeError("cannot schedule new futures after shutdown")
        runtime = self._runtime
        is_a_task = any(execution.pool is runtime._pool for execution, _ in current_tasks())
        if (
            runtime._active_runs.refusal is not None and not is_a_task
        ):  # a closing runtime waits for what its tasks submit
            raise RuntimeError(runtime._active_runs.refusal)

    def _wait_for(self, future: _CallFuture, others: list[RuntimeFuture[Any]]) -> None:
        left = len(others)

        def one_ended(_: object) -> None:
            nonlocal left
            with self._lock:
                left -= 1
                if left:
                    return
            self._enqueue(future)

        for other in others:
            other.add_done_callback(one_ended)

    # The queue.

    def _enqueue(self, future: _CallFuture) -> None:
        with self._lock:
            self._ready.append(future)
            if self._has_server:
                return
        self._add_server()

    def _add_server(self) -> None:
        token, is_ours = object(), False
        try:
            with self._lock:
                # A closed runtime has no calls left, though the queue may still hold futures that were cancelled.
                if self._has_server or not (self._ready and self._calls):
                    return
                self._has_server = is_ours = True
                self._unfinished.add(token)  # so that the runtime can't close under us
            self._runtime._submit(self._server, {"executor": self}, False, Caller.DETACHED)
        except Exception as refusal:
            with self._lock:
                self._has_server, stranded = False, self._ready.copy()
            for future in stranded:
                if self._calls.pop(future, None) is not None:
                    self._complete(future, None, refusal)
        except BaseException:  # Ctrl-C, which has cancelled that server
            self._has_server &= not is_ours
            self._add_server()
            raise
        finally:
            if is_ours:
                self._forget(token)

    def _take_turn(self) -> None:
        with self._lock:
            self._has_server = False
        deadline = time.monotonic() + _TURN_SECONDS
        while time.monotonic() < deadline:
            try:
                future = self._ready.popleft()
            except IndexError:
                return
            if self._ready and not self._has_server:
                self._add_server()
            self._start(future)
        self._add_server()

    # One call.

    def _start(self, future: _CallFuture) -> None:
        call = self._calls.get(future)
        if call is None:
            return
        fn, args, kwargs, arguments, context = call
        if arguments is not None and any(other.cancelled() for other in arguments.futures):
            future.cancel()
            return
        is_plain = type(fn) is FunctionType or not (type(fn) is Op or is_compiled(fn))
        is_here = (
            is_plain and self._is_local and not self._runtime._active_runs.holds
        )  # only a run sees resident arrays
        if is_here:
            if self._calls.pop(future, None) is None:
                return
            future.set_running_or_notify_cancel()
        try:
            if arguments is not None:
                args, kwargs = arguments.resolved()
            if not is_here:
                context.run(self._launch, future, fn, args, kwargs)
                return
            value = context.run(fn, *args, **kwargs)
            if type(value) is Task or type(value) is Item:
                context.run(self._launch, future, lambda: value, (), {})
                return
        except BaseException as error:
            if is_here or self._calls.pop(future, None) is not None:
                self._complete(future, None, error)
            if this_thread.pool is None and not isinstance(error, Exception):  # Ctrl-C, in `submit`
                raise
            del future, call, fn, args, kwargs, arguments  # the error's traceback holds this frame
        else:
            self._complete(future, value, None)

    def _launch(self, future: _CallFuture, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        graph = Graph("future")
        task = graph.add(fn, *args, kwargs=kwargs, on=self._on)
        with self._lock:
            if future.cancelled() or not (future.running() or future in self._calls):
                return
            run = self._runs[future] = self._runtime._submit(graph, None, False, Caller.DETACHED)
        when_ended(run._submission, partial(self._run_ended, future, run, task))

    def _run_ended(self, future: _CallFuture, run: Run, task: Task) -> None:
        with self._lock:
            del self._runs[future]
            is_ours = self._calls.pop(future, None) is not None or future.running()
        error = run.error
        if not is_ours:
            self._forget(future)
        elif error is None:
            self._complete(future, run[task], None)
        else:
            is_one = isinstance(error, RunError) and len(error.exceptions) == 1
            self._complete(future, None, error.exceptions[0] if is_one else error)

    def _complete(self, future: _CallFuture, value: Any, error: BaseException | None) -> None:
        try:
            if error is None:
                future.set_result(value)
            else:
                future.set_exception(error)
        finally:
            self._forget(future)

    def _forget(self, future: object) -> None:
        with self._lock:
            self._unfinished.discard(future)
            if self._is_awaited and not self._unfinished:
                self._idle.notify_all()

    # Ending.

    def _cancel(self, future: _CallFuture) -> bool:
        with self._lock:
            run = self._runs.get(future)
            if run is not None and _cannot_be_stopped(run):
                return False
            if self._calls.pop(future, None) is None:
                return future.cancelled()
        if run is not None:
            run.cancel()
        try:
            Future.cancel(future)
        finally:
            future.set_running_or_notify_cancel()  # which is what `wait` and `as_completed` listen for
            if run is None:
                self._forget(future)
        return True

    def _cancel_all(self) -> None:
        for future in reversed(self._calls.copy()):  # newest first, so that none is unblocked
            future.cancel()

    def _is_busy(self) -> bool:
        with self._lock:
            return bool(self._unfinished)

    def _drain(self, cancel: bool) -> None:
        if not self._is_busy():
            return
        notifier = self._runtime._pool.services.get(Notifier)
        is_a_call = any(execution.plan.table is self._server._table for execution, _ in current_tasks())
        if is_a_call or (notifier is not None and notifier.thread is threading.current_thread()):
            raise RuntimeError("a call or a future's callback can't wait for its own executor to finish")
        with contextlib.nullcontext() if this_thread.pool is None else this_thread.pool.stand_in():
            while self._is_busy():
                if cancel:
                    self._cancel_all()
                with self._idle:
                    self._is_awaited = True
                    self._idle.wait_for(lambda: not self._unfinished, SIGNAL_POLL_SECONDS)


def _serve(executor: FuturesExecutor) -> None:
    executor._take_turn()


def _cannot_be_stopped(run: Run) -> bool:
    execution = run._execution
    return run.done() or (execution.progress[0] < 0 and not execution.plan.options(0).is_stoppable)
