"""`run.future`: futures of a run in flight, and of its tasks."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from taskgraph.core.state import DONE, FAILED
from taskgraph.graph.arguments import pick
from taskgraph.runtime.execution import Execution
from taskgraph.runtime.futures.future import RuntimeFuture
from taskgraph.runtime.futures.notifier import Notifier
from taskgraph.runtime.submission import Submission


class Watched(Protocol):
    """A `Run`."""

    _submission: Submission
    _execution: Execution

    @property
    def error(self) -> Any: ...

    def __getitem__(self, task: str) -> Any: ...


class _RunFuture(RuntimeFuture[Any]):
    """It counts as running from the start, so `cancel` refuses: other futures and tasks depend on the same run."""

    def __init__(self, submission: Submission, of_task: bool) -> None:
        super().__init__()
        self._submission: Submission | None = submission
        self._of_task = of_task
        self.set_running_or_notify_cancel()

    def _blocking(self) -> contextlib.AbstractContextManager[None]:
        submission = self._submission
        if submission is not None and not submission.ended:
            submission.check_deadlock()
            if not self._of_task:
                return submission.blocking(self.add_done_callback)
        return super()._blocking()

    def settle(self, value: Callable[[], Any]) -> None:
        self._submission = None
        try:
            result = value()
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(result)


def when_ended(submission: Submission, work: Callable[[], None]) -> None:
    """Calls `work` on the notifier's thread once the run has ended, or here if it has."""
    with submission.lock:  # while this is held the run can't end, and so its runtime can't close
        if not submission.ended:
            submission.when_ended(partial(submission.pool.service(Notifier).post, work))
            return
    work()


def future_of_run(run: Watched) -> RuntimeFuture[Any]:
    def outcome() -> Watched:
        if run.error is not None:
            raise run.error
        return run

    future = _RunFuture(run._submission, of_task=False)
    when_ended(run._submission, partial(future.settle, outcome))
    return future


def future_of_task(run: Watched, task: int, keys: tuple[Any, ...]) -> RuntimeFuture[Any]:
    submission, execution = run._submission, run._execution
    future = _RunFuture(submission, of_task=True)
    with submission.lock:
        if not submission.ended:
            if execution.watcher is None:
                execution.watcher = _Watcher(run)
            execution.watcher.add(task, keys, future)
            return future
    future.settle(partial(_final_value, run, task, keys))
    return future


def _final_value(run: Watched, task: int, keys: tuple[Any, ...]) -> Any:
    execution = run._execution
    if execution.progress[task] != DONE:
        raise execution.failure_of(task) or run.error
    return pick(run[execution.plan.name(task)], keys)


class _Watcher:
    """The futures of one run's tasks. The workers tell it of the end of each task that it has flagged."""

    def __init__(self, run: Watched) -> None:
        self._run, execution = run, run._execution
        self._post = execution.pool.service(Notifier).post
        self._futures: dict[int, list[tuple[_RunFuture, tuple[Any, ...]]]] = {}
        self._flags = array("B", [0]) * execution.plan.size
        execution.struct.watched = self._flags.buffer_info()[0]
        execution.struct.is_watched = True
        when_ended(run._submission, self._settle_all)

    def add(self, task: int, keys: tuple[Any, ...], future: _RunFuture) -> None:
        """Under the submission's lock."""
        self._futures.setdefault(task, []).append((future, keys))
        if self._run._submission.loop is None:  # a loop's values are those of its last pass
            self._flags[task] = True
            # A task that is ending just now may miss the flag. By the time another thread looks, its state shows.
            self.ended(task)

    def ended(self, task: int) -> None:
        self._post(partial(self._settle_if_ended, task))

    def _settle_if_ended(self, task: int) -> None:
        execution = self._run._execution
        if execution.progress[task] == FAILED and (error := execution.failure_of(task)) is not None:
            for future, _ in self._take(task):
                future.settle(partial(_throw, error))
        elif execution.progress[task] == DONE and _value_is_final(execution, task):
            for future, keys in self._take(task):
                future.settle(partial(pick, execution.value(task), keys))

    def _settle_all(self) -> None:
        for task in list(self._futures):
            for future, keys in self._take(task):
                future.settle(partial(_final_value, self._run, task, keys))
        self._run._execution.watcher = None

    def _take(self, task: int) -> list[tuple[_RunFuture, tuple[Any, ...]]]:
        with self._run._submission.lock:
            return self._futures.pop(task, [])


def _value_is_final(execution: Execution, task: int) -> bool:
    """An array that an operator wrote elsewhere, or in a reduction, may be final only as the run ends."""
    plan, routing = execution.plan, execution.routing
    if (routing is not None and task in routing.sites) or (plan.reductions and task in plan.op_tasks):
        return False
    return task not in plan.table.aliases or task not in getattr(execution, "decisions", ())


def _throw(error: BaseException) -> None:
    raise error
