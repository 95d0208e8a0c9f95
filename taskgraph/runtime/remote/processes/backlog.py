"""One execution's process tasks, from when they are ready until they end."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from taskgraph.core import entry
from taskgraph.core.state import DONE, RUNNING
from taskgraph.device.processes import DEVICE, segment_of
from taskgraph.runtime.remote.processes.calls import Calls

if TYPE_CHECKING:
    from taskgraph.runtime.execution import Execution

_NO_FOLLOWERS: dict[int, list[tuple[int, int]]] = {}


class Backlog:
    """`on_empty` is called when no task is owed, before the execution can end or start its next pass."""

    def __init__(self, execution: Execution, calls: Calls, on_empty: Callable[[Execution], object]) -> None:
        self.execution, self.calls, self._on_empty = execution, calls, on_empty
        self.owed = 0  # tasks that only this can end
        self._added: list[int] = []
        self.ready: list[int] = []  # those of them that no worker has, the next to go last
        self.singles = 0  # how many of those go alone, to find the one that can't travel
        self._announced: set[int] = set()

    def add(self, tasks: Sequence[int]) -> None:
        self.owed += len(tasks)
        self._added += tasks
        self.put_back(tasks)

    def put_back(self, tasks: Sequence[int]) -> None:
        """The newest tasks go first, as on the CPU: they free the values that they take."""
        self.ready += reversed(tasks)
        if priorities := self.calls.priorities:
            self.ready.sort(key=lambda task: priorities.get(task, 0))

    def announce_start(self, task: int) -> None:
        emitter = self.execution.pool.emitter
        if emitter is not None and task not in self._announced:
            self._announced.add(task)
            emitter.started(self.execution, task, DEVICE)

    def finish(self, tasks: Sequence[int], values: Sequence[Any], times: Sequence[int]) -> None:
        """Task i ran from times[i] to times[i + 1]."""
        execution = self.execution
        pool, store, has_ended = execution.pool, execution.values, False
        followers = self.calls.followers if execution.routing is None else _NO_FOLLOWERS
        if followers or pool.emitter is not None or execution.plan.locks or execution.program.needs:
            for index, task in enumerate(tasks):
                store[task] = values[index]
                if pool.emitter is not None:
                    self.announce_start(task)
                    pool.emitter.finished(execution, task, DEVICE, times[index + 1] - times[index])
                if task in followers:
                    has_ended = self._complete_and_claim(task, followers[task])
                else:
                    has_ended = execution.complete(task, DONE)
        else:
            for task, value in zip(tasks, values, strict=True):
                store[task] = value
            numbers = array("i", tasks)
            has_ended = entry.finish_many(pool.address, execution.address, *numbers.buffer_info(), DONE)
        self._release(len(tasks))
        if has_ended:
            execution.end()
        entry.announce(pool.address)

    def _complete_and_claim(self, task: int, followers: Sequence[tuple[int, int]]) -> bool:
        """Takes the successors that the task readies, which spares them a trip through a worker thread.

        No other thread touches the count of a successor that waits only for this task. With one added to that count,
        the core never sees it reach 0.
        """
        execution, progress = self.execution, self.execution.progress
        claimed = [follower for follower, edges in followers if progress[follower] == edges]
        for follower in claimed:
            progress[follower] += 1
        self.add(claimed)
        has_ended = execution.complete(task, DONE)
        self.mark_ready(claimed)
        return has_ended

    def mark_ready(self, tasks: Sequence[int]) -> None:
        """Does what a worker thread would have, for tasks that none has seen."""
        execution, progress = self.execution, self.execution.progress
        for task in tasks:
            progress[task] = RUNNING
        if execution.pool.emitter is not None:
            execution.pool.emitter.readied(execution, tasks)

    def fail(self, task: int, error: BaseException, may_retry: bool = True) -> None:
        execution = self.execution
        is_retried = may_retry and isinstance(error, Exception) and execution.plan.options(task).retries
        if is_retried and execution.may_retry(task, error):
            self.put_back([task])
        else:
            self._release(1)
            execution.fail(task, error, DEVICE)

    def dismiss_ready(self) -> None:
        while self.ready:
            self._release(1)
            self.execution.dismiss(self.ready.pop())

    def dismiss_killed(self, task: int) -> None:
        execution = self.execution
        for data, access in execution.arrays(task):
            if access.writes and segment_of(data):
                what = f"a {data.dtype} array of shape {data.shape}"
                execution.note_spoiled(f"task {execution.plan.name(task)!r} may have partly written {what}")
        self._release(1)
        execution.dismiss(task)

    def abandon(self, make_error: Callable[[], Exception]) -> None:
        """Fails all that haven't ended, whatever was happening to them."""
        execution = self.execution
        self._on_empty(execution)
        for task in [task for task in self._added if not execution.has_ended(task)]:
            execution.fail(task, make_error(), DEVICE)

    def _release(self, count: int) -> None:
        self.owed -= count
        if not self.owed:
            self._on_empty(self.execution)
