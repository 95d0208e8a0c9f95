"""Decides which worker process runs which ready tasks, and what becomes of them if it is slow, stopped or lost.

A worker has one batch at a time. A batch is sized from what its plan's tasks have lately taken. That guess may be far
too low, so a worker starts no task once its batch is 10 ms old. If one task takes longer, the dispatcher takes the
earlier results off the board and gives the later tasks to other workers: a slow task holds up no other for long.
"""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from taskgraph.core import entry
from taskgraph.device.processes import DEVICE, Processes
from taskgraph.device.span import Span
from taskgraph.errors import WorkerLost
from taskgraph.runtime.remote.driver import Driver, caused
from taskgraph.runtime.remote.processes import board as b
from taskgraph.runtime.remote.processes import settings
from taskgraph.runtime.remote.processes.backlog import Backlog
from taskgraph.runtime.remote.processes.batch import Batch, Failure, RemoteTraceback, writes_of
from taskgraph.runtime.remote.processes.calls import Calls
from taskgraph.runtime.remote.processes.child import BATCH_NS, STOP_SIGNAL
from taskgraph.runtime.remote.processes.shipping import Overflow
from taskgraph.runtime.remote.processes.workers import ProcessPool, Worker

if TYPE_CHECKING:
    from taskgraph.runtime.execution import Execution

_AIM_NS = 2_000_000  # for a batch: long beside a round trip, and short beside a run that is worth sharing
_LEAST_SHARE_NS = 100_000  # less work than this isn't split between workers
_MARGIN_NS = 1_000_000  # after a batch's deadline, by when the worker's last count can be seen
_TICK_SECONDS = 0.01  # for cancels, timeouts and slow batches
_GRACE_NS = 200_000_000  # for a stopped worker to write its traceback
_RELEASE_SECONDS = 1.0  # of idleness, after which pooled memory is given back
_MOST_FALSE_STARTS = 32  # deaths in a row of workers that hadn't started; one that wasn't killed counts as 16


class Dispatcher:
    def __init__(self, driver: Driver, processes: Processes) -> None:
        self._driver, self.size = driver, processes.workers
        self._pool = ProcessPool(processes, self._on_reply, self._on_death)
        self._arrivals: deque[tuple[Execution, int]] = deque()
        self._backlogs: dict[Execution, Backlog] = {}
        self._settings = settings.UNKNOWN
        self._false_starts = 0
        self._watch_at_ns = 0
        self._release_at: float | None = None  # None while there is work
        driver.add(self)

    # For any thread.

    def takes(self, execution: Execution, task: int) -> bool:
        """Whether a ready task goes to a process, which will then finish it."""
        plan = execution.plan
        options = plan.process_tasks.get(task)
        if options is None:
            return False
        if "cpu" in (options.on or ()) and plan.has_writes and not self._can_leave(execution, task):
            vars(execution).setdefault("kept_home", set()).add(task)
            return False
        self._arrivals.append((execution, task))
        self._driver.wake()
        return True

    @staticmethod
    def _can_leave(execution: Execution, task: int) -> bool:
        try:
            writes_of(execution, task)
        except Exception:
            return False
        return not execution.plan.stays_in_process(task)

    def start(self, execution: Execution, manner: int) -> None:
        """Starts an execution whose program has `process_roots`. They come here all at once, past the workers."""
        launch = partial(self._launch, execution, entry.FIRST if manner == entry.FIRST else entry.QUEUED)
        self._driver.post(launch, execution.submission.has_ended if manner == entry.AWAITED else None)

    def status(self) -> tuple[int, list[tuple[int, Execution, int, int]]]:
        """How many tasks haven't ended; and each running one, as its worker's slot, execution, number and start."""
        running = []
        for worker in list(self._pool.workers.values()):
            batch, board = worker.batch, worker.board
            index = board.head[b.DONE]
            if batch is not None and board.head[b.PHASE] == b.RUNNING:
                running += [
                    (worker.slot, batch.execution, task, board.times[index]) for task in batch.tasks[index:][:1]
                ]
        return sum(backlog.owed for backlog in list(self._backlogs.values())), running

    def ring(self) -> None:
        self._pool.ring()

    # For the thread that drives.

    @property
    def is_busy(self) -> bool:
        return bool(self._backlogs)

    def step(self) -> float | None:
        if self._arrivals:
            self._admit_arrivals()
        if not self._backlogs:
            return self._idle()
        self._release_at = None
        if (now := time.perf_counter_ns()) >= self._watch_at_ns:
            self._watch_at_ns = now + int(1e9 * _TICK_SECONDS / 2)
            for worker in list(self._pool.workers.values()):
                if worker.batch is not None:
                    self._watch(worker, now)
        for backlog in list(self._backlogs.values()):
            if backlog.ready:
                self._dispatch(backlog)
        return _TICK_SECONDS if self._backlogs else self._idle()

    def wait(self, seconds: float, spins: bool) -> None:
        self._pool.wait(seconds, spins)

    def _idle(self) -> float | None:
        now = time.monotonic()
        if self._release_at is None:
            self._release_at = now + _RELEASE_SECONDS
        elif now >= self._release_at:
            self._pool.release_memory()
            self._release_at = math.inf
        return None if self._release_at == math.inf else self._release_at - now

    def give_up(self, fault: BaseException) -> None:
        """What is known of the workers can't be trusted, so they are all replaced."""
        with contextlib.suppress(Exception):
            self._pool.stop_all()
        for backlog in list(self._backlogs.values()):
            backlog.abandon(partial(caused, "the work of the worker processes was abandoned", fault))

    def close(self) -> None:
        self._pool.close()

    # Sending.

    def _launch(self, execution: Execution, manner: int) -> None:
        if execution.struct.started:  # a start that Ctrl-C interrupts is made again
            return
        backlog, roots = self._backlog_of(execution), execution.program.process_roots
        backlog.mark_ready(roots)
        entry.start(execution.pool.address, execution.address, manner)
        backlog.add(roots)
        if manner == entry.FIRST:
            entry.announce(execution.pool.address)

    def _admit_arrivals(self) -> None:
        arrived: dict[Execution, list[int]] = {}
        for _ in range(len(self._arrivals)):
            execution, task = self._arrivals.popleft()
            arrived.setdefault(execution, []).append(task)
        for execution, tasks in arrived.items():
            self._backlog_of(execution).add(tasks)

    def _backlog_of(self, execution: Execution) -> Backlog:
        backlog = self._backlogs.get(execution)
        if backlog is None:
            calls = execution.program.process_calls = execution.program.process_calls or Calls(execution.plan)
            backlog = self._backlogs[execution] = Backlog(execution, calls, self._backlogs.pop)
        return backlog

    def _dispatch(self, backlog: Backlog) -> None:
        pool, execution, starting = self._pool, backlog.execution, 0
        for worker in pool.workers.values():
            starting += not worker.has_started
            while backlog.ready and worker.batch is None and worker.is_available and not execution.stopped:
                self._send(worker, backlog)
        if not backlog.ready:
            return
        if execution.stopped:
            backlog.dismiss_ready()
        try:
            for _ in range(min(len(backlog.ready) - starting, pool.size - len(pool.workers))):
                pool.start_worker()
        except OSError as cause:
            if not pool.workers:
                self._fail_ready(partial(caused, "a worker process couldn't be started", cause))

    def _send(self, worker: Worker, backlog: Backlog) -> None:
        calls, ready, count = backlog.calls, backlog.ready, 1
        if len(ready) > 1 and not backlog.singles:
            share = max(math.ceil(len(ready) / self.size), _LEAST_SHARE_NS // calls.task_ns)
            count = int(max(1, min(share, _AIM_NS // calls.task_ns, b.MOST_TASKS, len(ready))))
        batch, began_ns = Batch(backlog, ready[: -count - 1 : -1]), time.perf_counter_ns()
        backlog.singles -= backlog.singles > 0
        try:
            start, end = batch.pack(self._pool, worker)
        except Overflow:
            calls.task_ns = 8 * _AIM_NS / count
            return
        except BaseException as error:
            if count > 1:
                backlog.singles = count
            else:
                backlog.fail(ready.pop(), error, may_retry=False)
            return
        batch.packing_ns = time.perf_counter_ns() - began_ns
        self._settings = settings.current(backlog.execution.submission.context, self._settings)
        worker.batch = batch
        worker.board.reset(count)
        del ready[-count:]
        backlog.announce_start(batch.tasks[0])
        worker.send([*batch.segments.values()], start, end, self._settings)

    def _fail_ready(self, make_error: Callable[[], Exception]) -> None:
        """One failure is enough to stop a run, and the rest of its tasks are then dismissed."""
        for execution, backlog in list(self._backlogs.items()):
            while backlog.ready and not execution.stopped:
                backlog.fail(backlog.ready.pop(), make_error(), may_retry=False)

    # Receiving.

    def _on_reply(self, worker: Worker) -> None:
        batch, board = worker.batch, worker.board
        worker.batch, self._false_starts, done = None, 0, board.head[b.DONE]
        if board.head[b.PHASE] == b.UNREADABLE:
            _blame_loading(batch, batch.error(board, 0))
        else:
            batch.calls.task_ns = max(1, (board.times[done] - board.times[0] + batch.packing_ns) / done)
            batch.put_back(done)
            self._collect(worker, batch, done)
        if board.head[b.HAS_KEPT_ARRAYS]:
            self._pool.stop_reusing(worker, batch.segments)

    def _collect(self, worker: Worker, batch: Batch, end: int) -> None:
        """Ends the batch's tasks up to `end`."""
        board, backlog, first = worker.board, batch.backlog, batch.read
        if first >= end:
            return
        values, has_failure = batch.results(board, end, partial(self._pool.lend_outbox, worker))
        tasks, times, batch.read = batch.tasks[first:end], board.times[first : end + 1], end
        if backlog.execution.tracing:
            backlog.execution.add_spans(list(map(partial(_span, backlog.execution, worker), tasks, times, times[1:])))
        if not has_failure:
            backlog.finish(tasks, values, times)
            return
        for index, (task, value) in enumerate(zip(tasks, values, strict=True)):
            if type(value) is Failure:
                backlog.announce_start(task)
                backlog.fail(task, value.error)
            else:
                backlog.finish([task], [value], times[index:])

    # Slow, stopped and lost workers.

    def _watch(self, worker: Worker, now: int) -> None:
        batch, head = worker.batch, worker.board.head
        if batch.stop_ns:
            if now > batch.stop_ns + _GRACE_NS:
                self._pool.kill(worker, signal.SIGKILL)
        elif batch.execution.submission.cancel_was_asked:
            batch.stop_ns = now
            self._pool.kill(worker, signal.SIGKILL)
        elif head[b.PHASE] == b.RUNNING and now > head[b.DEADLINE] + _MARGIN_NS:
            if (index := head[b.DONE]) >= len(batch.tasks):
                return
            task = batch.tasks[index]
            batch.calls.task_ns = BATCH_NS
            batch.put_back(index + 1)
            self._collect(worker, batch, index)
            batch.backlog.announce_start(task)
            timeout = batch.calls.timeouts.get(task)
            if timeout is not None and now > worker.board.times[index] + 1e9 * timeout and head[b.DONE] == index:
                batch.stop_ns, batch.overdue_task = now, task
                self._pool.kill(worker, STOP_SIGNAL)

    def _on_death(self, worker: Worker, code: int | None) -> None:
        batch, board = worker.batch, worker.board
        if not worker.has_started:
            self._false_starts += 1 if code == -signal.SIGKILL else _MOST_FALSE_STARTS // 2
            if self._false_starts >= _MOST_FALSE_STARTS and not any(w.has_started for w in self._pool.workers.values()):
                self._false_starts = 0
                self._fail_ready(partial(_lost, "no worker process could start: the last", code))
        if batch is None:
            return
        pid, phase, done = board.head[b.PID], board.head[b.PHASE], board.head[b.DONE]
        error: Exception = _lost(f"its worker process ({pid})", code)
        if batch.overdue_task >= 0:
            error = TimeoutError(f"it was stopped after {batch.calls.timeouts[batch.overdue_task]:g} s")
        if text := board.last_words():
            error.__cause__ = RemoteTraceback(f"in worker process {pid}:\n{text}")
        if phase == b.LOADING and not batch.stop_ns:
            _blame_loading(batch, error)
            return
        was_running = phase == b.RUNNING and done < len(batch.tasks) and not (done and board.kinds[done - 1] == b.ERROR)
        batch.put_back(done + was_running)
        self._collect(worker, batch, done)
        if was_running:
            task, execution = batch.tasks[done], batch.execution
            batch.backlog.announce_start(task)
            if execution.tracing:
                execution.add_spans([_span(execution, worker, task, board.times[done], time.perf_counter_ns())])
            if batch.stop_ns and task != batch.overdue_task:
                batch.backlog.dismiss_killed(task)
            else:
                batch.backlog.fail(task, error)


def _blame_loading(batch: Batch, error: BaseException) -> None:
    if len(batch.tasks) == 1:
        batch.backlog.fail(batch.tasks[0], error)
    else:
        batch.backlog.singles = len(batch.tasks)
        batch.put_back(0)


def _span(execution: Execution, worker: Worker, task: int, start_ns: int, end_ns: int) -> Span:
    place = DEVICE, f"worker {worker.slot}", start_ns, max(start_ns, end_ns)
    return Span(execution.plan.name(task), "compute", *place, task=execution.first_task + task)


def _lost(subject: str, code: int | None) -> WorkerLost:
    if code is None:
        return WorkerLost(f"{subject} was lost with the process that supervises it")
    if code >= 0:
        return WorkerLost(f"{subject} exited with code {code}", code)
    name = next((known.name for known in signal.Signals if known == -code), "an unnamed one")
    hint = ", as the system does when memory runs out" if -code == signal.SIGKILL else ""
    return WorkerLost(f"{subject} was killed by signal {-code} ({name}){hint}", code)
