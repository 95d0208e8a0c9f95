"""Decides which worker process runs which ready tasks, and what becomes of them if it is slow, stopped or lost.

A worker has one batch at a time. A batch is sized from what its plan's tasks have lately taken. That guess may be far too
low, so a worker starts no task once its batch is 10 ms old. If one task takes longer, the dispatcher takes the earlier
results off the board and gives the later tasks to other workers: a slow task holds up no other for long.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from taskgraph.core import entry, state
from taskgraph.device.processes import DEVICE, Processes, segment_of
from taskgraph.device.span import Span
from taskgraph.errors import GraphError, WorkerLost
from taskgraph.runtime.remote.driver import Driver, caused
from taskgraph.runtime.remote.processes import board as b
from taskgraph.runtime.remote.processes.batch import Batch, Calls, Failure, RemoteTraceback, writes_of
from taskgraph.runtime.remote.processes.child import BATCH_NS, STOP_SIGNAL, Settings
from taskgraph.runtime.remote.processes.crew import Crew, Worker
from taskgraph.runtime.remote.processes.shipping import Overflow

if TYPE_CHECKING:
    from taskgraph.runtime.execution import Execution

_AIM_NS = 2_000_000  # for a batch: long beside a round trip, and short beside a run that is worth sharing
_LEAST_SHARE_NS = 100_000  # less work than this isn't split between workers
_MARGIN_NS = 1_000_000  # after a batch's deadline, by when the worker's last count can be seen
_TICK_SECONDS = 0.01  # for cancels, timeouts and slow batches
_GRACE_NS = 200_000_000  # for a stopped worker to write its traceback
_REST_SECONDS = 1.0  # of idleness, after which pooled memory is given back
_MOST_FALSE_STARTS = 32  # deaths in a row of workers that hadn't started; one that wasn't killed counts as 16


class _Queue:
    """One execution's tasks that only the dispatcher can end."""

    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self.owed: set[int] = set()
        self.ready: list[int] = []  # those that no worker has, the next to go last
        self.singles = 0  # how many of them go alone, to find the one that can't travel
        self.announced: set[int] = set()


class Dispatcher:
    def __init__(self, driver: Driver, settings: Processes) -> None:
        self._driver, self.size = driver, settings.workers
        self._crew = Crew(settings, self._on_reply, self._on_death)
        self._arrivals: deque[tuple[Execution, int]] = deque()
        self._queues: dict[Execution, _Queue] = {}
        self._settings = Settings(None, [], {}, {})
        self._raw_environment: dict[Any, Any] = {}
        self._false_starts = 0
        self._next_tick_ns = 0
        self._rest_at: float | None = None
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
        except GraphError:
            return False
        return not execution.plan.stays_in_process(task)

    def start(self, execution: Execution, manner: int) -> None:
        """Starts an execution whose program has `process_roots`. They come here at once, not one by one from the lane."""
        launch = partial(self._launch, execution, entry.FIRST if manner == entry.FIRST else entry.QUEUED)
        self._driver.post(launch, execution.submission.has_ended if manner == entry.AWAITED else None)

    def status(self) -> tuple[int, list[tuple[int, Execution, int, int]]]:
        """How many tasks haven't ended; and each running one, as its worker's slot, execution, number and start."""
        running = []
        for worker in list(self._crew.workers.values()):
            batch, board = worker.batch, worker.board
            index = board.head[b.DONE]
            if batch is not None and board.head[b.PHASE] == b.RUNNING:
                running += [
                    (worker.slot, batch.execution, task, board.times[index]) for task in batch.tasks[index:][:1]
                ]
        return sum(len(queue.owed) for queue in list(self._queues.values())), running

    def ring(self) -> None:
        self._crew.ring()

    # For the thread that drives.

    def step(self) -> float | None:
        if self._arrivals:
            self._admit_arrivals()
        if not self._queues:
            return self._idle()
        if self._rest_at is not None:
            self._rest_at = None
            self._crew.wait(0)  # a worker may have died meanwhile
        if (now := time.perf_counter_ns()) >= self._next_tick_ns:
            self._next_tick_ns = now + int(1e9 * _TICK_SECONDS / 2)
            for worker in list(self._crew.workers.values()):
                if worker.batch is not None:
                    self._watch(worker, now)
        for execution, queue in list(self._queues.items()):
            if queue.ready and execution.stopped:
                ready, queue.ready = queue.ready, []
                for task in reversed(ready):
                    self._release(execution, [task])
                    execution.dismiss(task)
            elif queue.ready:
                self._dispatch(execution, queue)
        return _TICK_SECONDS if self._queues else self._idle()

    @property
    def is_busy(self) -> bool:
        return bool(self._queues)

    def wait(self, seconds: float, spins: bool) -> None:
        self._crew.wait(seconds, spins)

    def _idle(self) -> float | None:
        now = time.monotonic()
        if self._rest_at is None:
            self._rest_at = now + _REST_SECONDS
        elif now >= self._rest_at:
            self._crew.rest()
            self._rest_at = float("inf")
        return None if self._rest_at == float("inf") else self._rest_at - now

    def give_up(self, fault: BaseException) -> None:
        """What is known of the workers can't be trusted, so they are all replaced."""
        with contextlib.suppress(Exception):
            self._crew.disband()
        queues, self._queues = self._queues, {}
        for execution, queue in queues.items():
            for task in sorted(queue.owed):
                if not execution.has_ended(task):
                    execution.fail(task, caused("the work of the worker processes was abandoned", fault), DEVICE)

    def close(self) -> None:
        self._crew.close()

    # Sending.

    def _launch(self, execution: Execution, manner: int) -> None:
        if execution.struct.started:  # a start that Ctrl-C interrupts is made again
            return
        pool, roots, progress = execution.pool, execution.program.process_roots, execution.progress
        self._queue_of(execution)  # before the start, since it may take a while
        for task in roots:
            progress[task] = state.RUNNING
        if pool.announcer is not None:
            pool.announcer.readied(execution, roots)
        entry.start(pool.address, execution.address, manner)
        if manner == entry.FIRST:
            entry.announce(pool.address)
        self._admit(execution, roots)

    def _admit_arrivals(self) -> None:
        arrived: dict[Execution, list[int]] = {}
        for _ in range(len(self._arrivals)):
            execution, task = self._arrivals.popleft()
            arrived.setdefault(execution, []).append(task)
        for execution, tasks in arrived.items():
            self._admit(execution, tasks)

    def _queue_of(self, execution: Execution) -> _Queue:
        queue = self._queues.get(execution)
        if queue is None:
            calls = execution.plan.cache.get(self)
            if calls is None:
                calls = execution.plan.cache[self] = Calls(execution.plan)
            queue = self._queues[execution] = _Queue(calls)
        return queue

    def _admit(self, execution: Execution, tasks: Sequence[int]) -> None:
        """Newly ready tasks go first, as on the CPU: they free the values that they take."""
        plan, queue = execution.plan, self._queue_of(execution)
        queue.owed.update(tasks)
        queue.ready += reversed(tasks)
        if queue.calls.has_priorities:
            queue.ready.sort(key=lambda task: plan.process_tasks[task].priority)

    def _dispatch(self, execution: Execution, queue: _Queue) -> None:
        crew, starting = self._crew, 0
        for worker in crew.workers.values():
            starting += not worker.has_started
            while queue.ready and worker.batch is None and worker.has_started and worker.is_reachable:
                if execution.stopped:
                    return
                self._send(worker, execution, queue)
        for _ in range(min(len(queue.ready) - starting, crew.size - len(crew.workers))):
            try:
                crew.hire()
            except OSError as cause:
                if not crew.workers:
                    self._fail_ready(partial(caused, "a worker process couldn't be started", cause))
                return

    def _send(self, worker: Worker, execution: Execution, queue: _Queue) -> None:
        calls, crew, ready = queue.calls, self._crew, queue.ready
        share = max(-(-len(ready) // crew.size), _LEAST_SHARE_NS // calls.task_ns)
        count = 1 if queue.singles else int(max(1, min(share, _AIM_NS // calls.task_ns, b.MOST_TASKS)))
        batch = Batch(execution, calls, ready[: -count - 1 : -1])
        count, began_ns = len(batch.tasks), time.perf_counter_ns()
        try:
            start, end = batch.pack(*crew.equip(worker), crew.can_lend)
        except Overflow:
            calls.task_ns = 8 * _AIM_NS / count
            return
        except BaseException as error:
            if count > 1:
                queue.singles = count
                return
            queue.singles = max(queue.singles - 1, 0)
            self._release(execution, [ready.pop()])
            execution.fail(batch.tasks[0], error, DEVICE)
            return
        del ready[-count:]
        queue.singles = max(queue.singles - 1, 0)
        batch.packing_ns = time.perf_counter_ns() - began_ns
        worker.batch = batch
        worker.board.reset(count)
        if execution.pool.announcer is not None:
            self._announce(execution, batch.tasks[:1])
        worker.send([*batch.segments.values()], start, end, self._current_settings(execution))

    def _current_settings(self, execution: Execution) -> Settings:
        try:
            folder = os.getcwd()
        except OSError:
            folder = None
        errstate, last = execution.submission.context.copy().run(np.geterr), self._settings
        environment = os.environ._data  # type: ignore[attr-defined]  # decoding it would double a round trip
        if (folder, sys.path, environment, errstate) != (last.folder, last.path, self._raw_environment, last.errstate):
            self._raw_environment = environment.copy()
            decoded = {os.fsdecode(name): os.fsdecode(value) for name, value in self._raw_environment.items()}
            self._settings = Settings(folder, sys.path[:], decoded, dict(errstate))
        return self._settings

    def _announce(self, execution: Execution, tasks: Iterable[int]) -> None:
        announced, announcer = self._queues[execution].announced, execution.pool.announcer
        for task in tasks:
            if announcer is not None and task not in announced:
                announced.add(task)
                announcer.started(execution, task, DEVICE)

    # Receiving.

    def _on_reply(self, worker: Worker) -> None:
        batch, board = worker.batch, worker.board
        self._false_starts = 0
        done = board.head[b.DONE]
        if board.head[b.PHASE] == b.UNREADABLE:
            self._blame_loading(worker, batch.error(board, 0))
        else:
            batch.calls.task_ns = max(1, (board.times[done] - board.times[0] + batch.packing_ns) / done)
            self._requeue(batch, done)
            self._collect(worker, done)
        if board.head[b.HAS_KEPT_ARRAYS]:
            self._crew.retire(worker, batch.segments)
        worker.batch = None

    def _blame_loading(self, worker: Worker, error: BaseException) -> None:
        batch = worker.batch
        if len(batch.tasks) == 1:
            self._fail(batch.execution, batch.tasks[0], error)
        else:
            self._queues[batch.execution].singles = len(batch.tasks)
            self._requeue(batch, 0)

    def _requeue(self, batch: Batch, first: int) -> None:
        if first < len(batch.tasks):
            self._queues[batch.execution].ready += reversed(batch.tasks[first:])
            del batch.tasks[first:]

    def _collect(self, worker: Worker, end: int) -> None:
        """Ends the batch's tasks up to `end`."""
        batch, board = worker.batch, worker.board
        execution, first = batch.execution, batch.read
        if first >= end:
            return
        values, has_failure = batch.results(board, end, partial(self._crew.lend_outbox, worker))
        tasks, batch.read = batch.tasks[first:end], end
        if execution.tracing:
            times = board.times[first : end + 1].tolist()
            execution.add_spans(list(map(partial(_span, execution, worker), tasks, times, times[1:])))
        pool, plan, store = execution.pool, execution.plan, execution.values
        if has_failure or pool.announcer is not None or plan.locks or execution.program.needs:
            for index, (task, value) in enumerate(zip(tasks, values, strict=True), first):
                self._end(execution, task, value, board.times[index + 1] - board.times[index])
            return
        finish, pool_address, address, done, has_ended = (
            entry.finish,
            pool.address,
            execution.address,
            state.DONE,
            False,
        )
        for task, value in zip(tasks, values, strict=True):
            store[task] = value
            has_ended = finish(pool_address, address, task, done)
        self._release(execution, tasks)
        if has_ended:
            execution.end()
        entry.announce(pool_address)

    def _end(self, execution: Execution, task: int, value: Any, ns: int) -> None:
        self._announce(execution, [task])
        if type(value) is Failure:
            self._fail(execution, task, value.error)
            return
        execution.set_value(task, value)
        if execution.pool.announcer is not None:
            execution.pool.announcer.finished(execution, task, DEVICE, ns)
        self._release(execution, [task])
        execution.finish(task)

    def _release(self, execution: Execution, tasks: Iterable[int]) -> None:
        """For tasks that are ending."""
        queue = self._queues[execution]
        queue.owed.difference_update(tasks)
        if not queue.owed:
            del self._queues[execution]

    def _fail(self, execution: Execution, task: int, error: BaseException) -> None:
        if isinstance(error, Exception) and execution.plan.options(task).retries and execution.may_retry(task, error):
            self._queues[execution].ready.append(task)
        else:
            self._release(execution, [task])
            execution.fail(task, error, DEVICE)

    def _fail_ready(self, make_error: Callable[[], Exception]) -> None:
        """One failure is enough to stop a run, and the rest of its tasks are then dismissed."""
        for execution, queue in list(self._queues.items()):
            while queue.ready and not execution.stopped:
                task = queue.ready.pop()
                self._release(execution, [task])
                execution.fail(task, make_error(), DEVICE)

    # Slow, stopped and lost workers.

    def _watch(self, worker: Worker, now: int) -> None:
        batch, head = worker.batch, worker.board.head
        execution = batch.execution
        if batch.stop_ns:
            if now > batch.stop_ns + _GRACE_NS:
                self._crew.kill(worker, signal.SIGKILL)
        elif execution.submission.cancel_was_asked:
            batch.stop_ns = now
            self._crew.kill(worker, signal.SIGKILL)
        elif head[b.PHASE] == b.RUNNING and now > head[b.DEADLINE] + _MARGIN_NS:
            index = head[b.DONE]
            if index >= len(batch.tasks):
                return
            task = batch.tasks[index]
            batch.calls.task_ns = BATCH_NS
            self._requeue(batch, index + 1)
            self._collect(worker, index)
            self._announce(execution, [task])
            timeout = batch.calls.timeouts.get(task)
            if timeout is not None and now > worker.board.times[index] + 1e9 * timeout and head[b.DONE] == index:
                batch.stop_ns, batch.overdue_task = now, task
                self._crew.kill(worker, STOP_SIGNAL)

    def _on_death(self, worker: Worker, code: int | None) -> None:
        batch, board = worker.batch, worker.board
        if not worker.has_started:
            self._false_starts += 1 if code == -signal.SIGKILL else _MOST_FALSE_STARTS // 2
            if self._false_starts >= _MOST_FALSE_STARTS and not any(w.has_started for w in self._crew.workers.values()):
                self._false_starts = 0
                self._fail_ready(partial(_lost, "no worker process could start: the last", code))
        if batch is None:
            return
        execution, phase, done = batch.execution, board.head[b.PHASE], board.head[b.DONE]
        error: Exception = _lost(f"its worker process ({board.head[b.PID]})", code)
        if text := board.last_words():
            error.__cause__ = RemoteTraceback(f"in worker process {board.head[b.PID]}:\n{text}")
        if phase == b.LOADING and not batch.stop_ns:
            self._blame_loading(worker, error)
            return
        was_running = phase == b.RUNNING and done < len(batch.tasks) and not (done and board.kinds[done - 1] == b.ERROR)
        if was_running and batch.overdue_task >= 0:
            was_running = batch.tasks[done] == batch.overdue_task
        self._requeue(batch, done + was_running)
        self._collect(worker, done)
        if not was_running:
            return
        task = batch.tasks[done]
        self._announce(execution, [task])
        if execution.tracing:
            execution.add_spans([_span(execution, worker, task, board.times[done], time.perf_counter_ns())])
        if task == batch.overdue_task:
            cause, error = error.__cause__, TimeoutError(f"it was stopped after {batch.calls.timeouts[task]:g} s")
            error.__cause__ = cause
        elif batch.stop_ns:
            self._dismiss_killed(execution, task)
            return
        self._fail(execution, task, error)

    def _dismiss_killed(self, execution: Execution, task: int) -> None:
        for array, access in execution.arrays(task):
            if access.writes and segment_of(array):
                execution.note_spoiled(
                    f"task {execution.plan.name(task)!r} may have partly written a {array.dtype} array of shape "
                    f"{array.shape}"
                )
        self._release(execution, [task])
        execution.dismiss(task)


def worker_lane(slot: int) -> str:
    return f"worker {slot}"


def _span(execution: Execution, worker: Worker, task: int, start_ns: int, end_ns: int) -> Span:
    place = DEVICE, worker_lane(worker.slot), start_ns, max(start_ns, end_ns)
    return Span(execution.plan.name(task), "compute", *place, task=execution.first_task + task)


def _lost(subject: str, code: int | None) -> WorkerLost:
    if code is None:
        return WorkerLost(f"{subject} was lost with the process that supervises it")
    if code >= 0:
        return WorkerLost(f"{subject} exited with code {code}", code)
    name = next((known.name for known in signal.Signals if known == -code), "an unnamed one")
    hint = ", as the system does when memory runs out" if -code == signal.SIGKILL else ""
    return WorkerLost(f"{subject} was killed by signal {-code} ({name}){hint}", code)
