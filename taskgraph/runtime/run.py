"""What a user holds of a run: a way to wait for it, and its results."""

import contextlib
import os
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from taskgraph.core import state
from taskgraph.core.state import DONE
from taskgraph.errors import Cancelled, RunError
from taskgraph.graph.arguments import pick
from taskgraph.graph.task import Item, Task, TaskGroup
from taskgraph.runtime.execution import Execution
from taskgraph.runtime.submission import Submission

if TYPE_CHECKING:
    from concurrent.futures import Future
    from pathlib import Path

    from taskgraph.observe.record import Record
    from taskgraph.observe.stats import Stats
    from taskgraph.observe.trace import Trace

T = TypeVar("T")

STATES = {
    state.RUNNING: "running",
    DONE: "done",
    state.FAILED: "failed",
    state.SKIPPED: "skipped",
    state.CANCELLED: "cancelled",
}


class Run:
    """One run of a graph, from `Runtime.submit` or `Runtime.run`."""

    _error: BaseException | None = None
    _record: "Record | None" = None
    _trace: "Trace | None" = None
    _results: tuple[Any, Sequence[Any], Sequence[int], Sequence[int]] = None, (), (), ()  # once they are final

    def __init__(self, submission: Submission, execution: Execution) -> None:
        self._submission = submission
        self._execution = execution

    @property
    def inputs(self) -> Mapping[str, Any]:
        return self._submission.inputs

    @property
    def id(self) -> int:
        """Unique within the runtime. The run's events have it as their `run`."""
        return int(self._execution.struct.serial)

    @property
    def passes(self) -> int:
        """How many passes over the graph have finished: with no `repeat=` or `until=`, 1 once it has succeeded."""
        submission, execution = self._submission, self._execution
        if submission.loop is not None:
            return submission.passes if execution.plan.size else int(submission.loop.most)
        return int(submission.ended and execution.outcome == DONE)

    def done(self) -> bool:
        """Whether the run has ended, in any way."""
        return self._submission.ended

    def wait(self, timeout: float | None = None) -> "Run":
        """Returns the run once it has ended, or raises its `error`. A timeout cancels nothing."""
        submission = self._submission
        if self._execution.is_attended and timeout is None:
            self._join()
        if not submission.ended and not submission.wait(timeout):
            raise TimeoutError(f"the run of {self._execution.plan.graph_name!r} is still going after {timeout} s")
        if (error := self.error) is not None:
            raise error
        return self

    def _join(self) -> None:
        """Waits for the end, whatever it is."""
        execution, submission = self._execution, self._submission
        if execution.is_attended:
            with submission.lock:
                devices = None if submission.ended else submission.devices
            if devices is not None:
                submission.drive(devices, execution)
        submission.wait()

    def __await__(self) -> Generator[Any, None, "Run"]:
        """Cancelling the coroutine that waits cancels nothing else."""
        if not self.done():
            import asyncio

            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(ended.set)

            self._submission.when_ended(wake)
            with self._submission.blocking():
                yield from ended.wait().__await__()
        return self.wait()

    def cancel(self) -> None:
        """Starts no more tasks. Those that are running finish, and then `wait` raises `Cancelled`."""
        self._submission.cancel()

    @property
    def error(self) -> RunError | Any:  # or None, Cancelled or a task's SystemExit; `Any` spares users a cast
        """What `wait` raises. None until the run has ended, and if it succeeded."""
        submission = self._submission
        if not (submission.ended and (submission.stopped or submission.errors or submission.cancelled)):
            return None
        with submission.lock:
            if self._error is None:
                self._error = self._make_error()
        return self._error

    def _make_error(self) -> BaseException:
        submission, name = self._submission, self._execution.plan.graph_name
        failure = None
        if submission.errors:
            failure = RunError(f"the run of {name!r} failed", submission.errors)
            failure.run = self
            if submission.checker is not None:
                failure.add_note(
                    f"ready tasks were shuffled; Runtime(check={submission.checker.seed}) repeats the order"
                )
            for note in submission.spoiled:
                failure.add_note(note)
        if submission.interruption is not None:
            return submission.interruption
        if failure is not None and not submission.cancelled:
            return failure
        cancelled = Cancelled(f"the run of {name!r} was cancelled")
        cancelled.__cause__ = failure
        return cancelled

    def state(self, task: Task | str) -> str:
        """One of "pending", "running", "done", "failed", "skipped" (a predecessor failed) and "cancelled"."""
        return STATES.get(self._execution.progress[self._index_of(task)], "pending")

    @overload
    def __getitem__(self, task: Task[T]) -> T: ...
    @overload
    def __getitem__(self, task: Item | str) -> Any: ...
    @overload
    def __getitem__(self, task: Sequence[Task[T]]) -> list[T]: ...
    @overload
    def __getitem__(self, task: Sequence[Any]) -> list[Any]: ...
    def __getitem__(self, task: Any) -> Any:
        """A task's value, once the run has ended, or a list of the values of a list of tasks.

        Raises `LookupError` if a task has no value, or if that was freed.
        """
        # A graph may have a result for each task, so the usual case makes no call and few lookups.
        table, values, consumers, progress = self._results
        if type(task) is Task:
            if task._graph._table is table and (index := task._index) < len(values):
                value = values[index]
                if value is not None and not consumers[index] and progress[index] == DONE:
                    return value
        elif isinstance(task, Item):
            return pick(self[task._task], task._keys)
        elif isinstance(task, TaskGroup | list | tuple):
            return [self[member] for member in task]
        return self._value(self._index_of(task))

    def _value(self, index: int) -> Any:
        execution, submission = self._execution, self._submission
        plan = execution.plan
        submission.wait()
        if not plan.may_leave_cpu:
            self._results = plan.table, execution.values, plan.consumers, execution.progress
        if execution.progress[index] != DONE:
            raise LookupError(
                f"task {plan.name(index)!r} has no value: its state is {STATES[execution.progress[index]]!r}"
            ) from self.error
        if plan.consumers[index]:
            self._check_kept(index)
        if index in submission.overwritten:
            raise LookupError(
                f"the value of task {plan.name(index)!r} is an array that every item of this pipelined stream writes; "
                "add a task that copies it, or let the operator make its own output"
            )
        if submission.lost_data and index in plan.op_tasks:
            raise LookupError(
                f"the value of task {plan.name(index)!r} may have been lost with its device"
            ) from self.error
        return execution.value(index)

    def _check_kept(self, index: int) -> None:
        plan = self._execution.plan
        if not plan.is_kept(index) and index != self._execution.wanted:
            raise LookupError(
                f"the value of task {plan.name(index)!r} was freed after its last use; add the task with keep=True"
            )

    @overload
    def future(self, task: None = None) -> "Future[Run]": ...
    @overload
    def future(self, task: Task[T]) -> "Future[T]": ...
    @overload
    def future(self, task: Item | str) -> "Future[Any]": ...
    def future(self, task: Task | Item | str | None = None) -> "Future[Any]":
        """A `concurrent.futures.Future` of the run, or of a task's value as soon as that task ends.

        It can't be cancelled, though the run can. A task's future raises that task's own exception, or the run's if
        the task never ran.
        """
        from taskgraph.runtime.futures.watching import future_of_run, future_of_task

        if task is None:
            return future_of_run(self)
        whole, keys = (task._task, task._keys) if isinstance(task, Item) else (task, ())
        index = self._index_of(whole)
        self._check_kept(index)
        return future_of_task(self, index, keys)

    __iter__ = None  # or Python would iterate with __getitem__

    @property
    def trace(self) -> "Trace":
        """The spans of the run, once it has ended. Needs `Runtime(trace=True)`."""
        from taskgraph.observe.trace import Trace

        if not self._submission.tracing:
            raise RuntimeError("this run has no trace; run it on a Runtime(trace=True)")
        if self._trace is None:
            self._trace = Trace(self._recorded())
        return self._trace

    @property
    def stats(self) -> "Stats":
        """The run's figures, once it has ended; they print as a table. Those that involve time need a trace."""
        from taskgraph.observe.stats import Stats

        return Stats(self._recorded())

    def report(self, path: str | os.PathLike[str]) -> "Path":
        """Writes one offline HTML page about the run, once it has ended. Its timeline and advice need a trace."""
        from taskgraph.observe.report import write_report

        return write_report(self._recorded(), path)

    def explain(self, task: Task | str) -> str:
        """Why a task ran where it did, with each alternative's estimate; and, with a trace, what it waited for."""
        from taskgraph.observe.explanation import explain

        index = self._index_of(task)
        return explain(self._recorded(), self._execution, index)

    def to_dot(self, group: bool | None = None) -> str:
        """The finished run in DOT, with its states and any traced times. Repeated tasks are grouped if it is large."""
        from taskgraph.observe.drawing import to_dot

        return to_dot(self._recorded(), group)

    def render(self, path: str | os.PathLike[str], group: bool | None = None) -> "Path":
        """Draws `to_dot` into a file, in the format that its extension names. Needs Graphviz's `dot` program."""
        from taskgraph.observe.drawing import render

        return render(self._recorded(), path, group)

    def _recorded(self) -> "Record":
        from taskgraph.observe.from_runtime import record_of

        self._submission.wait()
        if self._record is None:
            self._record = record_of(self._submission, self._execution)
        return self._record

    def __repr__(self) -> str:
        error = self.error
        status = "in flight" if not self.done() else "done" if error is None else type(error).__name__
        return f"<Run of {self._execution.plan.graph_name!r}: {status}>"

    def _index_of(self, task: object) -> int:
        return self._execution.plan.index_of(task, "run")
