"""One graph being run: its counters and values, and the ways a task can end other than by returning on a worker.

A submitted graph is one execution, and each graph that a task continues as is another. They share a `Submission`.
"""

from __future__ import annotations

import contextlib
import struct as binary
from array import array
from collections.abc import Mapping
from ctypes import addressof
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.core import entry, state
from taskgraph.core.state import CANCELLED, COMPILED_BOOL, COMPILED_FLOAT, COMPILED_INT, DONE, FAILED, POISONED, RUNNING
from taskgraph.events.timings import Timings
from taskgraph.graph.recording import writes_what_it_reads
from taskgraph.planning.callers import Assembler
from taskgraph.planning.plan import Plan
from taskgraph.planning.program import Program
from taskgraph.runtime import operands

if TYPE_CHECKING:
    from taskgraph.device.span import Span
    from taskgraph.runtime.continuation import Continuation
    from taskgraph.runtime.coordination.routing import Route, Routing
    from taskgraph.runtime.submission import Submission

_NO_SCALAR = array("q", [0])
_SCALAR_FORMATS = {COMPILED_INT: "q", COMPILED_FLOAT: "d", COMPILED_BOOL: "?"}


class Execution:
    """Every method is for any thread."""

    continuation: Continuation | None = None  # what this stands in for, unless it is the submitted graph
    result: tuple[int, tuple[Any, ...]] | None = None  # the task and keys that give the continuation its value
    failed = False
    first_task = 0  # in a traced run: what to add to a task's number, for its number in the whole run
    spawner = -1  # that number of the task that continued as this graph
    decisions: dict[int, tuple[str, str, Any]]  # with devices, by task: its site, why, and what each was quoted
    chains: Mapping[int, Route] = MappingProxyType({})  # by their first tasks
    _scalars = _NO_SCALAR
    _attempts: dict[int, int] | None = None

    def __init__(self, submission: Submission, plan: Plan, program: Program, routing: Any, depth: int) -> None:
        self.submission = submission
        self.plan = plan
        self.program = program
        self.routing: Routing = routing  # None without devices
        self.pool = pool = submission.pool
        self.depth = depth
        self.progress = progress = plan.in_degrees[:]
        self.uses = uses = program.uses[:] if program.has_objects else program.uses
        self.values: list[Any] = [None] * plan.task_count if program.has_objects else []
        scalars = 0
        if program.has_scalars:
            self._scalars = _NO_SCALAR * plan.task_count
            scalars = self._scalars.buffer_info()[0]
        timings = 0
        if submission.tracing or routing is not None:  # with devices, a simulation needs the plain functions' times
            self._timings = Timings(plan.task_count)
            timings = self._timings.address
        self.slot = slot = pool.register(self)
        self.struct = struct = state.Run.C(
            program.address,
            id(self),
            progress.buffer_info()[0],
            uses.buffer_info()[0],
            id(self.values),
            scalars,
            id(submission.context),
            slot,
            next(pool.serials),
            timings,
            addressof(submission.stop_flag),
            depth,
            id(program.callers or plan.table.functions),
            id(plan.table.constants),
        )
        if submission.checker is not None:
            struct.shuffle_seed = submission.checker.shuffle_seed(struct.serial)
        struct.remaining = plan.size
        self.address = addressof(struct)
        if routing is not None:
            self.decisions = {}

    def start(self, manner: int = entry.QUEUED) -> None:
        if self.submission.tracing:
            self.submission.history.begin(self)
        if self.pool.announcer is not None:
            self.pool.announcer.began(self)
        if self.routing is not None:
            self.submission.devices.begin(self)
        entry.start(self.pool.address, self.address, manner)

    # What the coordinator and the managed calls see.

    @property
    def parent(self) -> Execution | None:
        return None if self.continuation is None else self.continuation.execution

    @property
    def stopped(self) -> bool:
        return self.submission.stopped

    @property
    def tracing(self) -> bool:
        return self.submission.tracing

    @property
    def spans(self) -> list[Span]:
        return self.submission.spans

    def should_skip(self, task: int) -> bool:
        return self.submission.stopped or self.progress[task] >= POISONED

    def waiting_on(self, task: int) -> int:
        return max(self.progress[task], 0) & ~POISONED

    def has_ended(self, task: int) -> bool:
        return self.progress[task] < RUNNING

    def mark_running(self, task: int, device: str) -> None:
        if self.progress[task] == 0:  # until then, workers are counting in this word
            self.progress[task] = RUNNING
            if self.pool.announcer is not None:
                self.pool.announcer.started(self, task, device)

    def value(self, task: int) -> Any:
        if self.program.has_scalars and (form := _SCALAR_FORMATS.get(self.program.kinds[task])):
            return binary.unpack_from(form, self._scalars, 8 * task)[0]
        return self.values[task] if self.values else None

    def set_value(self, task: int, value: Any) -> None:
        self.values[task] = value

    def operands(self, task: int) -> list[Any]:
        plan = self.plan
        call, constants = plan.call_of[task], plan.table.constants
        return [
            constants[~operand] if operand < 0 else self.value(operand)
            for operand in plan.operands[plan.operand_bounds[call] : plan.operand_bounds[call + 1]]
        ]

    def arguments(self, task: int) -> list[Any]:
        """An operator's, in the order of its parameters."""
        table = self.plan.table
        if not (table.keys or table.layouts):
            return self.operands(task)
        return Assembler(table, self.plan.call_of[task])(self.operands(task))[0]

    def arrays(self, task: int) -> list[tuple[NDArray[Any], Access]]:
        """The host arrays that a ready task touches. Reads none of them."""
        return operands.arrays(self.plan.table, self.plan.call_of[task], self.operands(task))

    def indexed_arrays(self, task: int) -> list[NDArray[Any]]:
        """The arrays that `arguments` reads, because a `task[key]` copies from them."""
        table = self.plan.table
        return operands.indexed_arrays(table, self.plan.call_of[task], self.operands(task)) if table.keys else []

    def acquire(self, task: int) -> bool:
        """Takes the task's resources and its turn to accumulate. If it can't, the task is queued again once it can."""
        return self.submission.resources.acquire(self, task)

    def may_retry(self, task: int, error: BaseException) -> bool:
        """Counts an attempt that failed."""
        if self.plan.options(task).retries and self.plan.has_writes and self._writes_what_it_reads(task):
            with contextlib.suppress(Exception):  # a strange exception may refuse notes
                error.add_note("it was not retried: it writes memory that it also reads")
            return False
        if self._attempts is None:
            self._attempts = vars(self).setdefault("_attempts", {})
        self._attempts[task] = attempts = self._attempts.get(task, 0) + 1
        return attempts <= self.plan.options(task).retries and not self.stopped

    def _writes_what_it_reads(self, task: int) -> bool:
        call = self.plan.table, self.plan.call_of[task], self.operands(task)
        return operands.writes_an_object_it_reads(*call) or writes_what_it_reads(operands.arrays(*call))

    def release(self, task: int) -> None:
        """Hands a ready task to the CPU workers."""
        entry.release(self.pool.address, self.address, task, True)

    def requeue(self, task: int) -> None:
        entry.release(self.pool.address, self.address, task, False)

    def finish(self, task: int) -> None:
        if self.pool.announcer is not None:
            self.pool.announcer.finished(self, task)
        self._settle(task, DONE)

    def finish_all_but_last(self, chain: array[int]) -> None:
        """Of a chain whose first task is ready. The caller must then finish the last."""
        self.pool.finish_all_but_last(self.address, chain)

    def fail(self, task: int, error: BaseException, device: str) -> None:
        self.note_failure(task, error, device)
        self._settle(task, FAILED)

    def dismiss(self, task: int) -> None:
        self._settle(task, CANCELLED)

    def report(self, error: Exception) -> None:
        """A failure of no one task, after which a device's results can't be trusted."""
        self.failed = self.submission.lost_data = True
        self.submission.add_error(error)
        if self.pool.announcer is not None:
            self.pool.announcer.failed(self, -1, error, None)

    # Ending.

    def note_failure(self, task: int, error: BaseException, device: str) -> None:
        self.failed = True
        vars(self).setdefault("_failures", {})[task] = error
        self.submission.add_failure(self, task, error, device)
        if self.pool.announcer is not None:
            self.pool.announcer.failed(self, task, error, device)

    def complete(self, task: int, outcome: int) -> bool:
        """Ends a task that no worker is running. If that returns True, the caller must call `end`."""
        if self.plan.locks or self.program.needs:
            self.submission.resources.release(self, task)
        return entry.finish(self.pool.address, self.address, task, outcome)  # type: ignore[no-any-return]

    def _settle(self, task: int, outcome: int) -> None:
        if self.complete(task, outcome):
            self.end()
        entry.announce(self.pool.address)

    def end(self) -> None:
        """Every task has ended. This may end the execution that it continues, and so on up, without recursion."""
        execution: Execution | None = self
        while execution is not None:
            if execution.pool.cluster is not None and execution.pool.cluster.ends(execution, execution._fetched):
                return
            if execution.routing is not None:
                execution.submission.devices.end(execution, execution._written_back)
                return
            execution = execution._leave()

    def _fetched(self) -> None:
        self.end()
        entry.announce(self.pool.address)

    def _written_back(self) -> None:
        if (parent := self._leave()) is not None:
            parent.end()
        entry.announce(self.pool.address)

    def _leave(self) -> Execution | None:
        """Returns the parent, if that has now ended too."""
        submission, continuation = self.submission, self.continuation
        if self.plan.locks or self.program.needs:
            submission.resources.release_all(self)
        if submission.tracing or self.routing is not None:
            self._timings.serial = self.struct.serial
            if not self.failed:  # how long a task took to fail says nothing of its cost
                self.plan.timings = self._timings
        if submission.tracing:
            submission.events.append((self.plan.table, self._timings))
            if continuation is None:
                submission.history.end()
        if self.pool.announcer is not None:
            self.pool.announcer.ended(self)
        self.pool.unregister(self.slot)
        if continuation is None:
            submission.end()
            return None
        self.continuation = None
        return continuation.child_ended(self)

    @property
    def outcome(self) -> int:
        """Of all its tasks together, once they have ended."""
        if self.failed:
            return FAILED
        return DONE if self.progress.count(DONE) == len(self.progress) else CANCELLED
