"""The runs in flight on one runtime, and which of them may start.

Two runs that share written data would race. So the later one is *blocked* until the earlier one has ended. A pipelined
run starts at once instead, and only its tasks that use the shared data wait: see `reservations`.

A run that a task submits is part of that task. Blocking it could deadlock, since the other run may be waiting for the
task, so it is refused instead.
"""

import itertools
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from taskgraph.core import entry
from taskgraph.errors import RaceError
from taskgraph.runtime.admission.footprint import Footprint, footprints
from taskgraph.runtime.admission.footprint_index import FootprintIndex, conflict_beyond
from taskgraph.runtime.admission.reservations import Reservations
from taskgraph.runtime.admission.resident_state import ResidentState
from taskgraph.runtime.admission.sharing import Sharing, footprint_of_call
from taskgraph.runtime.execution import Execution
from taskgraph.runtime.submission import Submission
from taskgraph.runtime.workers.pool import WorkerPool

if TYPE_CHECKING:
    from taskgraph.offload.memory.holds import Hold

_MOST_COMPARED = 16  # runs, one by one, before an index is worth its upkeep


class HoldsChanged(Exception):
    """A hold began or ended while a run was being prepared, so it must be prepared again."""


class ActiveRuns:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._lock = threading.RLock()
        self._order: dict[Submission, None] = {}  # every run in flight, oldest first
        self._nested: set[Submission] = set()  # the runs that a task submitted
        self._writers = 0  # how many of the runs have a mark that writes
        self._blocked: dict[Submission, Execution] = {}  # the runs that haven't started
        self._blocked_by: dict[Submission, list[Submission]] = {}  # for a run, the runs that wait for it
        self._index = FootprintIndex()
        self._reservations = FootprintIndex()  # less those that a later reservation stands for
        self._resident_states: dict[Any, ResidentState] = {}  # by graph: the holds that further pipelined runs may join
        self.refusal: str | None = None  # why the runtime takes no more runs
        self.holds: tuple[Hold, ...] = ()  # the `resident` blocks that are open
        # The threads that are in the middle of starting, driving or ending a run. If one of them waits, that is a
        # signal handler or a finalizer on top of the unfinished work, which can't go on until it returns.
        self.busy_threads: set[int] = set()

    def check_may_wait(self, has_waited: bool = False) -> None:
        """Raises for a busy thread that has waited in vain, or that has the lock which every run needs to end."""
        if threading.get_ident() in self.busy_threads and (has_waited or self._lock._is_owned()):  # type: ignore[attr-defined]
            raise RuntimeError(
                "a signal handler can't wait for a run while its thread is in the middle of one; "
                "raise an exception from the handler, or set a flag, and wait afterwards"
            )

    def admit(self, submission: Submission, execution: Execution) -> bool:
        """Returns whether the caller should start the run now. If not, it starts when its last blocker ends."""
        with self._lock:
            is_owed = submission.is_owed or (submission.callers and self._order)
            if self.refusal is not None and not is_owed and not self.admits_handler():
                raise RuntimeError(self.refusal)
            if submission.holds is not self.holds:
                raise HoldsChanged
            writes = submission.plan.has_writes
            blocker = self._blocker(submission) if self._order and (writes or self._writers) else None
            if blocker is not None and submission.callers:
                raise RaceError(
                    f"graph {submission.plan.graph_name!r}, submitted by a task, shares written data with a run of "
                    f"{blocker.plan.graph_name!r} that is in flight; return a Task of it to continue as it instead"
                )
            if self._resident_states:
                self._seal(submission)
            if not self._order:
                self._pool.limit_library_threads()
            self._writers += writes
            self._order[submission] = None
            if submission.callers:
                self._nested.add(submission)
            if blocker is not None:
                submission.waited_for = _footprints_of(blocker)
                self._blocked[submission] = execution
                self._blocked_by.setdefault(blocker, []).append(submission)
            return blocker is None

    def resident_state(self, graph: object, arrays: list[NDArray[Any]]) -> ResidentState:
        """The hold for a pipelined run's state. The run joins it in `admit_pipelined`."""
        state = self._resident_states.get(graph)
        return state if state is not None and state.is_open else ResidentState(arrays, self._lock)

    def admit_pipelined(
        self, submission: Submission, execution: Execution, sharing: Sharing, state: ResidentState | None
    ) -> None:
        """Makes the run's reservations. The caller should then start it."""
        plan, routing = submission.plan, execution.routing
        inputs = {task: submission.inputs[name] for name, task in plan.inputs.items()}
        reservations = Reservations(self._reservations, self._lock, sharing.other_footprints(inputs))
        offloaded = {} if routing is None else routing.sites
        if routing is not None and submission.loop is not None:  # later passes may be placed elsewhere
            offloaded = routing.choices.candidates
        reservations.add_shares(sharing, inputs, offloaded, submission.holds, submission.loop is not None)
        with self._lock:
            if self.refusal is not None and not self.admits_handler():
                raise RuntimeError(self.refusal)
            if submission.holds != (self.holds if state is None else (*self.holds, state.hold)):
                raise HoldsChanged
            if state is not None and not state.is_open:
                raise HoldsChanged
            self._reserve_for_whole_runs()
            conflicts = reservations.find_conflicts()
            if self._resident_states:
                self._seal(submission, state)
            if not self._order:
                self._pool.limit_library_threads()
            self._writers += plan.has_writes
            self._order[submission] = None
            submission.reservations = execution.reservations = reservations
            if state is not None:
                state.runs += 1
                execution.resident_state = self._resident_states[plan.table] = state
            reservations.enqueue(conflicts)

    def admits_handler(self) -> bool:
        """A runtime that is closing delivers its last events, and their handlers may still submit."""
        emitter = self._pool.emitter
        return emitter is not None and emitter.events._admits_handler()

    def __contains__(self, submission: Submission) -> bool:
        return submission in self._order

    def is_blocked(self, submission: Submission) -> bool:
        """Whether it, or any of its tasks, waits for an earlier run."""
        return submission in self._blocked or (
            submission.reservations is not None and submission.reservations.is_waiting
        )

    def has_any(self) -> bool:
        return bool(self._order)

    def all(self) -> list[Submission]:
        with self._lock:
            return list(self._order)

    def change_holds(self, change: "Callable[[tuple[Hold, ...]], tuple[Hold, ...]]") -> None:
        with self._lock:
            self.holds = change(self.holds)

    def using(self, data: Footprint) -> list[Submission]:
        """The runs that conflict with this use of data."""
        with self._lock:
            found = ((run, run.footprint or footprints(run.plan, run.inputs)) for run in self._order)
            return [run for run, theirs in found if any(map(data.conflicts, theirs))]

    def remove(self, submission: Submission) -> bool:
        """Returns whether other runs may be waiting for this one. May be called again, if Ctrl-C cut it short."""
        with self._lock:
            if submission in self._order:
                del self._order[submission]
                self._writers -= submission.plan.has_writes
            self._index.discard(submission)
            if not self._order:
                self._pool.restore_library_threads()
            if self._resident_states:
                self._resident_states = {
                    graph: state for graph, state in self._resident_states.items() if state.is_open
                }
            if submission.callers:
                self._nested.discard(submission)
            return submission.reservations is not None or submission in self._blocked_by

    def start_unblocked(self, ended: Submission) -> None:
        if ended.reservations is not None:
            ended.reservations.end()
        with self._lock:
            for submission in self._blocked_by.pop(ended, ()):
                if submission not in self._blocked:
                    continue
                if (blocker := self._blocker(submission)) is not None:
                    self._blocked_by.setdefault(blocker, []).append(submission)
                else:
                    self.unblock(submission)

    def unblock(self, submission: Submission) -> None:
        """Starts a run if it is blocked. A cancelled run touches nothing, so it needn't wait."""
        with self._lock:
            if (execution := self._blocked.pop(submission, None)) is not None:
                execution.start(entry.QUEUED)

    def _reserve_for_whole_runs(self) -> None:
        """Runs that aren't pipelined get a reservation only once a pipelined run comes after them."""
        for run in reversed(list(itertools.takewhile(lambda run: run.reservations is None, reversed(self._order)))):
            reservations = Reservations(self._reservations, self._lock, _footprints_of(run))
            run.reservations = reservations  # first, so that its reservation is released even if a Ctrl-C comes next
            reservations.enqueue()

    def _seal(self, submission: Submission, joined: ResidentState | None = None) -> None:
        """Closes the holds on data that a run uses from outside them."""
        for state in self._resident_states.values():
            if state is not joined and any(map(state.footprint.conflicts, _footprints_of(submission))):
                state.is_open = False

    def _blocker(self, submission: Submission) -> Submission | None:
        """The newest run that `submission` must wait for. In a series of conflicting runs, it implies the others."""
        rivals, left = iter(self._rivals(submission)), _MOST_COMPARED
        for other in rivals:
            if submission.plan.has_writes or other.plan.has_writes:
                if _conflict(submission, other):
                    return other
                left -= 1
                if not left:
                    conflicting = self._indexed().conflicting(_footprints_of(submission)) - {submission}
                    found = filter(conflicting.__contains__, rivals) if conflicting else ()
                    return next((other for other in found if _conflict(submission, other)), None)
        return None

    def _indexed(self) -> FootprintIndex:
        """Runs are indexed only once there are too many to compare, the oldest first."""
        for run in reversed(list(itertools.takewhile(lambda run: run not in self._index, reversed(self._order)))):
            self._index.add(run, _footprints_of(run))
        return self._index

    def _rivals(self, submission: Submission) -> Iterable[Submission]:
        if submission.callers:
            callers = {execution.submission for execution, _ in submission.callers}
            return (other for other in self._order if other not in self._blocked and other not in callers)
        if submission not in self._order:
            return reversed(self._order)
        earlier = itertools.takewhile(lambda other: other is not submission, self._order)
        return reversed([*earlier, *self._nested])


def _conflict(first: Submission, second: Submission) -> bool:
    """`first` is the one that would wait."""
    if first.callers and second.plan.is_pipelined:  # the calling task's reservation is its run's too
        return conflict_beyond(_footprints_of(first), _footprints_of(second), _lent_by(*first.callers[-1]))
    return any(ours.conflicts(theirs) for ours in _footprints_of(first) for theirs in _footprints_of(second))


def _lent_by(execution: Execution, task: int) -> list[Footprint]:
    """The data of a running task of a submitted graph, or of the one that continued as this task's graph."""
    while (continuation := execution.continuation) is not None:
        execution, task = continuation.execution, continuation.task
    return footprint_of_call(execution.plan, execution.plan.call_of[task], execution.submission.inputs)


def _footprints_of(submission: Submission) -> list[Footprint]:
    if submission.footprint is None:
        submission.footprint = footprints(submission.plan, submission.inputs)
    found: list[Footprint] = submission.footprint
    return found
