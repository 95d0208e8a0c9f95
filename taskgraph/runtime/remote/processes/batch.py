"""Some ready tasks of one execution, on their way to a worker and back."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from taskgraph.device import DeviceError
from taskgraph.device.processes import Segment
from taskgraph.runtime.remote.packing import resolved_operands
from taskgraph.runtime.remote.processes import board as b
from taskgraph.runtime.remote.processes.child import Job
from taskgraph.runtime.remote.processes.shipping import Arena, Packer, Parcel, Unpacker
from taskgraph.runtime.remote.processes.workers import Loan, ProcessPool, Worker
from taskgraph.runtime.remote.processes.writes import Writes

if TYPE_CHECKING:
    from taskgraph.runtime.execution import Execution
    from taskgraph.runtime.remote.processes.backlog import Backlog

_MOST_BYTES = 1 << 24  # in a batch of more than one task


class RemoteTraceback(Exception):
    """The cause of an exception from a worker process, which shows where it was raised there."""


class Failure:
    """In the place of a task's value."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def writes_of(execution: Execution, task: int) -> tuple[list[Any], Writes | None]:
    operands, accesses = resolved_operands(execution, task)
    marked = [operand for operand, access in zip(operands, accesses, strict=True) if access.writes]
    return operands, Writes(operands, marked) if marked else None


class Batch:
    read = 0  # tasks whose results have been taken
    packing_ns = 0
    stop_ns = 0  # when its worker was told to die
    overdue_task = -1  # which is why
    loan: Loan | None = None

    def __init__(self, backlog: Backlog, tasks: list[int]) -> None:
        self.backlog, self.execution, self.calls, self.tasks = backlog, backlog.execution, backlog.calls, tasks
        self.segments: dict[int, Segment] = {}  # the inbox and the outbox first
        self._writes: dict[int, Writes] = {}
        self._parcels: list[Parcel] = []  # their segments mustn't be reused while the worker may read it

    def pack(self, pool: ProcessPool, worker: Worker) -> tuple[int, int]:
        """Returns where the pickle starts and ends. Raises `Overflow` if there is too much for one batch."""
        execution, calls, tasks = self.execution, self.calls, self.tasks
        inbox, outbox = pool.segments_for(worker)
        arena = Arena(inbox, _MOST_BYTES) if len(tasks) > 1 else Arena(inbox)
        functions = [calls.functions[task] for task in tasks]
        arguments = [calls.arguments[task] for task in tasks]
        is_plain = calls.plain.issuperset(tasks)
        for index, task in () if is_plain else enumerate(tasks):
            if task in calls.jobs:
                functions[index], arguments[index] = self._job(task, arena), ()
            elif arguments[index] is None:
                arguments[index] = execution.operands(task)
        staying: Any = ()
        if calls.staying and pool.can_lend and execution.routing is None:
            staying = {index for index, task in enumerate(tasks) if task in calls.staying and task != execution.wanted}
        contents = functions, arguments, staying
        start = arena.put(pickle.dumps(contents) if is_plain else self._pickled(Packer(arena), contents))
        self.segments = {inbox.number: inbox, outbox.number: outbox, **arena.others}
        self._outbox, self._parcels = outbox, arena.parcels
        return start, arena.end

    def put_back(self, first: int) -> None:
        """Queues the tasks from `first` on again."""
        if first < len(self.tasks):
            self.backlog.put_back(self.tasks[first:])
            del self.tasks[first:]

    def _job(self, task: int, arena: Arena) -> Any:
        plan = self.execution.plan
        operands, writes = writes_of(self.execution, task)
        job = Job(self.calls.functions[task], operands, plan.table.layouts.get(plan.call_of[task]))
        if writes is None:
            return job
        self._writes[task] = writes
        job = job._replace(
            originals=writes.originals, objects=len(writes.objects), dense=writes.dense, opaque=writes.opaque
        )
        return Parcel(self._pickled(writes.lay_out(arena), job))

    def _pickled(self, packer: Packer, value: Any) -> bytes:
        try:
            return packer.pack(value)
        except Exception as cause:
            if len(self.tasks) > 1:
                raise
            culprit = self._culprit(packer.arena)
            raise DeviceError(f"{culprit} can't be pickled for a worker process: {cause}") from cause

    def _culprit(self, arena: Arena) -> str:
        plan, task = self.execution.plan, self.tasks[0]
        operands, layout = resolved_operands(self.execution, task)[0], plan.table.layouts.get(plan.call_of[task])
        args, kwargs = (operands, {}) if layout is None else layout.assemble(operands)
        suspects = [("its function, or something that it refers to,", self.calls.functions[task])]
        for name, value in (*enumerate(args, 1), *kwargs.items()):
            suspects.append((f"its argument {name!r} (a {type(value).__qualname__})", value))
        for description, value in suspects:
            try:
                Packer(arena).pack(value)
            except Exception:
                return description
        return "an argument"

    def results(self, board: b.Board, end: int, lend: Callable[[], Loan]) -> tuple[list[Any], bool]:
        """Those of the tasks from `read` up to `end`, and whether any is a `Failure`."""
        first, has_failure = self.read, False
        values: list[Any] = board.words[first:end].tolist()
        kinds = board.kinds[first:end].tobytes()
        for at, kind in enumerate(kinds) if kinds.count(b.INT) < len(kinds) else ():
            if kind == b.NONE:
                values[at] = None
            elif kind == b.FLOAT:
                values[at] = board.floats[first + at]
            elif kind != b.INT:
                values[at] = value = self._result(board, first + at, lend)
                has_failure |= type(value) is Failure
        return values, has_failure

    def _result(self, board: b.Board, index: int, lend: Callable[[], Loan]) -> Any:
        kind = board.kinds[index]
        if kind == b.ERROR:
            return Failure(self.error(board, index))
        data = self._pickle_of(board, index)
        if kind in (b.PARCEL, b.PARCEL_WITH_ARRAYS):
            segments = [segment for segment in self.segments.values() if segment.is_users]
            if kind == b.PARCEL:
                return Parcel(data, segments)
            self.loan = self.loan or lend()
            return Parcel(data, [self._outbox, *segments], self.loan)
        writes = self._writes.pop(self.tasks[index], None)
        try:
            if kind == b.PLAIN:
                return pickle.loads(data)
            value = Unpacker(data, self.segments, writes.originals if writes else ()).load()
        except Exception as cause:
            error = DeviceError(f"its result can't be unpickled here: {cause!r}")
            error.__cause__ = cause
            return Failure(error)
        if kind == b.EFFECTS and writes is not None:
            value, *changes = value
            try:
                writes.write_back(*changes)
            except Exception as error:
                return Failure(error)
        return value

    def _pickle_of(self, board: b.Board, index: int) -> bytes:
        return self._outbox.reach(board.ends[index])[board.words[index] : board.ends[index]]

    def error(self, board: b.Board, index: int) -> BaseException:
        data, summary, text = pickle.loads(self._pickle_of(board, index))  # its pickle, or why it has none
        cause = RemoteTraceback(f"in worker process {board.head[b.PID]}:\n{text}")
        try:
            if isinstance(data, bytes):
                error: BaseException = Unpacker(data, self.segments).load()
                BaseException.__setattr__(error, "__cause__", cause)
                return error
        except Exception as problem:
            data = repr(problem)
        error = DeviceError(f"it raised {summary}, an exception that can't be pickled and unpickled ({data})")
        error.__cause__ = cause
        return error
