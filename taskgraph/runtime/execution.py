"""One graph being run: its counters and values, and the ways a task can end other than by returning on a worker.

A submitted graph is one execution, and each graph that a task continues as is another. They share a `Submission`.
The passes of a loop reuse one execution.
"""

from __future__ import annotations

import contextlib
import struct as binary
from array import array
from collections import ChainMap
from collections.abc import Iterable, MutableMapping, Sequence
from ctypes import addressof
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.core import entry, state
from taskgraph.core.state import CANCELLED, COMPILED_BOOL, COMPILED_FLOAT, COMPILED_INT, DONE, FAILED, POISONED, RUNNING
from taskgraph.dispatch.program import Program
from taskgraph.dispatch.wrappers import Assembler
from taskgraph.events.timings import Timings
from taskgraph.graph import operands
from taskgraph.graph.arguments import pick
from taskgraph.graph.insertion import writes_what_it_reads
from taskgraph.planning.plan import Plan
from taskgraph.runtime.cpu_fusion import Deferred
from taskgraph.runtime.reductions import settle
from taskgraph.runtime.trace_log import TracedGraph

if TYPE_CHECKING:
    from taskgraph.device.span import Span
    from taskgraph.offload.routing import Routing
    from taskgraph.placement.choices import Decision
    from taskgraph.runtime.continuation import Continuation
    from taskgraph.runtime.loop import Loop
    from taskgraph.runtime.submission import Submission

_NO_SCALAR = array("q", [0])
_ALL_DONE = array("i", [DONE])
_SCALAR_FORMATS = {COMPILED_INT: "q", COMPILED_FLOAT: "d", COMPILED_BOOL: "?"}


class Execution:
    """Any thread may call any method."""

    continuation: Continuation | None = None  # the task that continued as this graph; None for the submitted one
    result: tuple[int, tuple[Any, ...]] | None = None  # the task and keys that give the continuation its value
    failed = False
    first_task = 0  # in a traced run: what to add to a task's number, for its number in the whole run
    spawner = -1  # in a traced run: the whole-run number of the task that continued as this graph
    decisions: MutableMapping[int, Decision]  # by task, if it had a choice of places
    on_devices = False  # some of its tasks pass through the coordinator
    is_attended = False  # a caller will come back for its jobs on devices, so the coordinator's thread needn't
    wanted = -1  # the task whose value is looked at as the graph ends: a continuation's result, or `until=`
    repeats = False  # another pass may follow
    reservations: Any = None  # `Reservations`, in a pipelined run
    resident_state: Any = None  # the `ResidentState` that this run has yet to leave
    watcher: Any = None  # while futures wait for its tasks
    _timings: Timings | None = None
    _is_logged = False  # in the `TraceLog`
    _scalars = _NO_SCALAR
    _attempts: dict[int, int] | None = None

    def __init__(self, submission: Submission, plan: Plan, prepared: tuple[Program, Any, bool], depth: int) -> None:
        """`prepared` is the program, the routing, and whether the CPU's operators are to be timed."""
        program, routing, self.is_timed = prepared
        self.submission = submission
        self.plan = plan
        self.program = program
        self.routing: Routing = routing  # None without devices
        self.pool = pool = submission.pool
        self.depth = depth
        self.tracing = submission.tracing
        self.progress = progress = plan.in_degrees[:]
        self.uses = uses = program.uses[:] if program.has_objects else program.uses
        self.values: list[Any] = [None] * plan.task_count if program.has_objects else []
        scalars = 0
        if program.has_scalars:
            self._scalars = _NO_SCALAR * plan.task_count
            scalars = self._scalars.buffer_info()[0]
        timings = 0
        # With devices, a simulation needs the plain functions' times.
        if self.tracing or (routing is not None and routing.has_cpu_tasks and self.is_timed):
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
            self.pool_address, self.holds, self.device_use = pool.address, submission.holds, submission.device_use
            self._route(routing)

    def want(self, task: int) -> None:
        """Keeps a task's value until the graph ends. Call before it starts."""
        self.wanted = task
        if self.values:
            self.uses[task] += 1

    def start(self, manner: int = entry.QUEUED) -> None:
        if self.tracing and not self._is_logged:
            self._is_logged = True  # a start that Ctrl-C interrupts is made again
            self.first_task = self.submission.trace_log.begin(self.traced_graph())
        if self.pool.emitter is not None:
            self.pool.emitter.began(self)
        if self.repeats:
            self._offer_passes()
        if self.on_devices:
            manner = self.submission.devices.begin(self, manner)
        if self.program.process_roots:
            self.pool.processes.start(self, manner)
        else:
            entry.start(self.pool.address, self.address, manner)

    def repeat(self, loop: Loop) -> None:
        """Makes this a loop. Call before it starts."""
        self.repeats, self.struct.passes = True, addressof(loop.passes)
        if loop.until >= 0:
            self.want(loop.until)

    def ends_plainly(self) -> bool:
        """Whether a pass leaves nothing to tidy up: no devices, timings, locks, reductions or remote tasks."""
        plan = self.plan
        if self.routing is not None or self.tracing or plan.locks or self.program.needs or plan.reductions:
            return False
        return self.pool.cluster is None and not (plan.may_leave_cpu and plan.process_tasks)

    def _offer_passes(self) -> None:
        """Leaves the rest of a loop to the workers, if its passes need nothing from here. See `core.runs`."""
        loop = self.submission.loop
        assert loop is not None
        if not loop.keys and self.ends_plainly() and not self.struct.started:
            for task in self.plan.inputs.values():
                self.uses[task] += 1  # the next pass needs the value again
            loop.leave_to_workers(self.plan, self.uses if self.values else None)

    def traced_graph(self) -> TracedGraph:
        attempts, failures = (vars(self).setdefault(name, {}) for name in ("_attempts", "_failures"))
        return TracedGraph(
            self.plan, self.program, self.routing, self.first_task, self.spawner, self.progress, attempts, failures
        )

    def _route(self, routing: Routing) -> None:
        self.routing, self.on_devices = routing, routing.uses_queues
        self.decisions = {} if routing.assignment is None else ChainMap({}, routing.assignment.decisions)

    # What the coordinator and the managed calls see.

    @property
    def parent(self) -> Execution | None:
        return None if self.continuation is None else self.continuation.execution

    @property
    def stopped(self) -> bool:
        return self.submission.stop_flag.raised  # type: ignore[no-any-return]

    @property
    def is_watched(self) -> bool:
        return self.tracing or (self.pool.emitter is not None and self.pool.emitter.is_listening())

    @property
    def passes_left(self) -> float:
        """The passes that a loop may still make, counting the one that is running."""
        assert self.submission.loop is not None
        return self.submission.loop.most - self.submission.passes

    @property
    def stop_address(self) -> int:
        return addressof(self.submission.stop_flag)

    def count_passes(self, count: int) -> None:
        """A device has made passes of the loop by itself, before the one that is running."""
        assert self.submission.loop is not None
        self.submission.loop.passes.finished += count

    def until_array(self) -> NDArray[Any] | None:
        """The value that ends the loop, if it is an array."""
        assert self.submission.loop is not None
        value, is_exact = operands.follow(self.value(self.wanted), self.submission.loop.keys)
        return value if is_exact and type(value) is np.ndarray else None

    def end_as_done(self) -> None:
        """Ends an execution that never started, because a device has run all of its tasks and delivered the results."""
        self.progress[:] = _ALL_DONE * len(self.progress)
        self._leave()

    def should_skip(self, task: int) -> bool:
        return self.submission.stopped or self.progress[task] >= POISONED

    def has_ended(self, task: int) -> bool:
        return self.progress[task] < RUNNING

    def value(self, task: int, as_it_is: bool = False) -> Any:
        if self.program.has_scalars and (form := _SCALAR_FORMATS.get(self.program.kinds[task])):
            return binary.unpack_from(form, self._scalars, 8 * task)[0]
        value = self.values[task] if self.values else None
        if type(value) is Deferred and not as_it_is:
            value.compute(self.pool.host)
            return value.value
        return value

    def set_value(self, task: int, value: Any) -> None:
        self.values[task] = value

    def operands(self, task: int) -> list[Any]:
        plan = self.plan
        call, constants = plan.call_of[task], plan.table.constants
        return [
            constants[~operand] if operand < 0 else self.value(operand, True)
            for operand in plan.operands[plan.operand_bounds[call] : plan.operand_bounds[call + 1]]
        ]

    def arguments(self, task: int) -> list[Any]:
        """An operator's arguments, in the order of its parameters."""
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

    def wanted_arrays(self) -> list[NDArray[Any]]:
        loop = self.submission.loop if self.continuation is None else None
        value = None if self.wanted < 0 else self.value(self.wanted)
        return list(operands.arrays_in(value if loop is None else operands.follow(value, loop.keys)[0]))

    def continued_arrays(self) -> list[NDArray[Any]]:
        """The arrays of the task that continued as this graph."""
        if self.continuation is None:
            return []
        return [array for array, _ in self.continuation.execution.arrays(self.continuation.task)]

    def lent_arrays(self) -> list[tuple[object, NDArray[Any]]]:
        """The arrays that the tasks which started this run may write, each with its task."""
        uses = [(caller, *use) for caller in self.submission.callers for use in caller[0].arrays(caller[1])]
        return [(caller, array) for caller, array, access in uses if access.writes]

    def observers(self, device: str) -> tuple[int, bool, bool]:
        """The device's number in events; whether anyone wants its times; and whether anyone wants its copies."""
        if self.pool.emitter is None:
            return 0, self.tracing, False
        source, wants_times, wants_copies = self.pool.emitter.interest(device)
        return source, wants_times or self.tracing, wants_copies

    def add_spans(self, spans: Iterable[Span]) -> None:
        self.submission.spans.append(spans)

    def note_fused(self, groups: Iterable[tuple[int, ...]]) -> None:
        """Each group's tasks ran as one kernel. Without a trace, only `explain` asks, about the submitted graph."""
        if self.tracing or (self.continuation is None and not self.submission.passes):
            self.submission.fused.append((self.first_task, groups))

    def unwrap_scalars(self, tasks: Iterable[int], valid: Sequence[NDArray[Any]] | None = None) -> None:
        """Gives NumPy's functions among these tasks their scalars, once their results are on the host."""

        def unwrapped(x: Any) -> Any:
            is_due = type(x) is np.ndarray and not x.ndim and (valid is None or any(x is each for each in valid))
            return x[()] if is_due else x

        for task in self.plan.scalar_tasks.intersection(tasks):
            value = self.values[task]
            self.values[task] = tuple(map(unwrapped, value)) if type(value) is tuple else unwrapped(value)

    def copy_ended(self, task: int, device: str, kind: str, ns: int, nbytes: int) -> None:
        if self.pool.emitter is not None:
            self.pool.emitter.copied(self, task, device, kind, ns, nbytes)

    def note_spoiled(self, message: str) -> None:
        self.submission.spoiled.append(message)

    def release_resources(self, task: int, outcome: int = DONE) -> None:
        """`outcome` is RUNNING for a task that continues: it holds its marks until its graph ends."""
        if self.plan.locks or self.program.needs:
            if self.reservations is not None:
                if outcome == DONE and task < self.plan.task_count:
                    self.reservations.succeeded(self.plan.call_of[task])
                if not self._takes_resources(task):
                    return
            self.submission.resources.release(self, task, keep_locks=outcome == RUNNING)

    def acquire(self, task: int) -> bool:
        """Takes the task's reservations and resources. On False the task is parked, and is queued again later."""
        if self.reservations is not None:
            if not self.reservations.acquire(self, self.plan.call_of[task], task):
                return False
            if not self._takes_resources(task):
                return True
        return self.submission.resources.acquire(self, task)

    def _takes_resources(self, task: int) -> bool:
        return bool(self.program.needs) or self.plan.call_of[task] not in self.plan.lockless

    def may_retry(self, task: int, error: BaseException) -> bool:
        """Counts an attempt that failed."""
        if self.repeats and self.submission.loop is not None:
            self.submission.loop.take_back()  # the next pass counts afresh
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
        self._settle(task, DONE)

    def fail(self, task: int, error: BaseException, device: str) -> None:
        self.note_failure(task, error, device)
        self._settle(task, FAILED)

    def dismiss(self, task: int) -> None:
        self._settle(task, CANCELLED)

    def report(self, error: Exception) -> None:
        """Records a failure that belongs to no task, after which a device's results can't be trusted."""
        self.failed = self.submission.lost_data = True
        self.submission.add_error(error)
        if self.pool.emitter is not None:
            self.pool.emitter.failed(self, -1, error, None)

    # Ending.

    def note_failure(self, task: int, error: BaseException, device: str) -> None:
        self.failed = True
        vars(self).setdefault("_failures", {})[task] = error
        self.submission.add_failure(self, task, error, device)
        if self.pool.emitter is not None:
            self.pool.emitter.failed(self, task, error, device)

    def note_error(self, error: Exception) -> None:
        self.failed = True
        self.submission.add_error(error)

    def failure_of(self, task: int) -> BaseException | None:
        return vars(self).get("_failures", {}).get(task)  # type: ignore[no-any-return]

    def complete(self, task: int, outcome: int) -> bool:
        """Ends a task that no worker is running. If that returns True, the caller must call `end`."""
        self.release_resources(task, outcome)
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
            if execution.repeats:
                if execution.on_devices:
                    execution.submission.devices.pause(execution, execution._end_pass)
                else:
                    execution._end_pass()
                return
            if execution.resident_state is not None:
                resident_state, execution.resident_state = execution.resident_state, None
                if resident_state.leave():
                    execution.submission.devices.release(resident_state.hold, execution._state_came_home)
                    return
            if execution.on_devices:
                execution.submission.devices.end(execution, execution._written_back)
                return
            execution = execution._leave()

    def end_on_caller(self) -> None:
        """In place of `end`, once a worker has handed over an end that was claimed. Ctrl-C may cut this short at any
        point, so every step may be made again."""
        if self.pool.emitter is not None:
            self.pool.emitter.ended(self)
        self.pool.unregister(self.slot, self)
        self.submission.end(True)

    def _end_pass(self) -> None:
        """Starts the loop's next pass, or ends the run."""
        submission = self.submission
        try:
            if self._goes_on():
                prepared = self.program, self.routing, self.is_timed
                if self.routing is not None and self.routing.choices.open:
                    prepared = submission.runtime._prepare(self.plan, submission.callers, self.holds, submission.inputs)
                if self.on_devices and prepared[1] is not self.routing:  # its gates don't know of this pass's replicas
                    submission.devices.end(self, partial(self._restart, prepared))
                else:
                    self._restart(prepared)
                return
        except BaseException as error:
            self.failed = True
            submission.add_raised(error)
        self.repeats = False
        self.end()

    def _goes_on(self) -> bool:
        submission, loop = self.submission, self.submission.loop
        assert loop is not None
        if self.failed or (self.stopped and self.outcome != DONE):
            return False
        loop.passes.finished += 1
        try:
            if loop.until >= 0 and pick(self.value(loop.until), loop.keys):
                return False
        except Exception as error:
            error.add_note(f"while testing whether task {self.plan.name(loop.until)!r}, the until= of the run, is true")
            raise
        return submission.passes < loop.most and not self.stopped

    def _restart(self, prepared: tuple[Program, Any, bool]) -> None:
        submission, plan, struct = self.submission, self.plan, self.struct
        if self.failed:  # as its arrays came home
            self.repeats = False
            self.end()
            return
        self._close_pass()
        if self.tracing:
            submission.trace_log.keep(self.progress)
            self._is_logged, self._timings = False, Timings(plan.task_count)
            struct.timings = self._timings.address
            del self._failures  # type: ignore[attr-defined]
        program, routing, self.is_timed = prepared
        if routing is not self.routing:
            self.program, struct.program = program, program.address
            struct.functions = id(program.callers or plan.table.functions)
        if routing is not None:
            self._route(routing)
        vars(self).pop("_attempts", None)
        self.progress[:] = plan.in_degrees
        if self.values:
            self.uses[:] = program.uses
            self.values[:] = [None] * plan.task_count
            for name, task in plan.inputs.items():
                self.values[task] = submission.inputs[name]
            if self.wanted >= 0:
                self.want(self.wanted)
        struct.remaining, struct.next_worker_root, struct.started = plan.size, 0, 0
        self.start()

    def _close_pass(self) -> None:
        if self.plan.reductions:
            settle(self.plan, self.values, self.note_error)
        if self.plan.locks or self.program.needs:
            self.submission.resources.release_all(self)
        if self._timings is not None:
            self._timings.first_task = self.first_task
            if self.tracing:
                self.submission.events.append((self.plan.table, self._timings))
        if not self.failed and (self._timings is not None or self.routing is not None):
            self.plan.timings = self._timings or vars(self.plan).get("timings", ())  # a failure's time is no cost

    def _state_came_home(self, error: Exception | None) -> None:
        if error is not None:
            self.report(error)
        self._fetched()

    def _fetched(self) -> None:
        self.end()
        entry.announce(self.pool.address)

    def _written_back(self) -> None:
        if (parent := self._leave()) is not None:
            parent.end()
        entry.announce(self.pool.address)

    def _leave(self) -> Execution | None:
        """The last step of ending. Returns the parent execution, if that has now ended too."""
        submission, continuation = self.submission, self.continuation
        if self.on_devices and self.plan.scalar_tasks:
            self.unwrap_scalars(self.plan.scalar_tasks)
        self._close_pass()
        if self.tracing and continuation is None:
            submission.trace_log.end()
        if self.pool.emitter is not None:
            self.pool.emitter.ended(self)
        self.pool.unregister(self.slot, self)
        if continuation is None:
            submission.end()
            return None
        self.continuation = None
        return continuation.child_ended(self)

    @property
    def outcome(self) -> int:
        """DONE, FAILED or CANCELLED, for all the tasks together, once they have ended."""
        if self.failed:
            return FAILED
        return DONE if self.progress.count(DONE) == len(self.progress) else CANCELLED
