"""The order among pipelined runs: which run uses each datum after which.

Holding back a whole run because one of its tasks shares state with the run before would leave the workers idle. So a
pipelined run starts at once, and makes a *reservation* for each of its shares (see `sharing`). A reservation to write
is *granted* when the earlier runs have released theirs on that data, and one to read when the earlier writers have. A
task is parked, off any thread, until all its reservations are granted. For a stream of `detect ─▶ track ─▶ draw`, where
only `track` updates something:

    item 0   detect ─▶ track ─▶ draw
    item 1   detect ──────┴▶ track ─▶ draw
    item 2   detect ────────────┴▶ track ─▶ draw

A granted reservation is *released* when its tasks have all succeeded, or else when its run has ended. So a released
reservation vouches for all before it, whatever failed or was cancelled in between, and a writer can replace the earlier
users of its data in the index. Reservations only ever wait for earlier runs, so they can't deadlock.

Every run also has a *last* reservation, which is released when the run and the runs that it waited for have ended. That
one stands for a run that isn't pipelined, for the data that a narrow sharing leaves out, and for data that may still be
on a device: only runs in the same hold are gated on each other's replicas.

All the state here is guarded by the lock of the runtime's `ActiveRuns`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from taskgraph.core.state import RUNNING
from taskgraph.graph.regions import Region
from taskgraph.runtime.admission.footprint import Footprint
from taskgraph.runtime.admission.footprint_index import FootprintIndex, data_in
from taskgraph.runtime.admission.sharing import Sharing

if TYPE_CHECKING:
    from taskgraph.offload.memory.holds import Hold


class Waiter(Protocol):
    """What reservations need of an execution."""

    progress: Any

    @property
    def stopped(self) -> bool: ...
    def requeue(self, task: int) -> None: ...


class Reservation:
    def __init__(self, footprints: Sequence[Footprint], tasks: int, last: Reservation | None) -> None:
        self.footprints = footprints
        self.data = data_in(footprints, written=False)
        self.left = tasks  # tasks that have yet to succeed
        self.last = last  # of its run; None if this is that reservation
        self.others: Sequence[Reservation] = ()  # of its run, in the last reservation until that is released
        self.after: set[Reservation] = set()  # those that must be released before this one is granted
        self.followers: list[Reservation] = []
        self.parked: list[tuple[Waiter, int]] = []
        self.is_offloaded = False  # one of its tasks may run on a device
        self.holds: Sequence[Hold] = ()  # of its run

    @property
    def is_released(self) -> bool:
        return not (self.left or self.after)

    def as_seen_by(self, later: Reservation) -> Reservation:
        """This reservation, or its run's last if the later one's tasks could miss what is on a device."""
        if self.last is None or not (self.is_offloaded or self.holds):
            return self
        ours = [datum for datum in self.data if isinstance(datum, Region)]
        if not (self.is_offloaded or any(hold.overlapping(region) for hold in self.holds for region in ours)):
            return self
        theirs = [datum for datum in later.data if isinstance(datum, Region)]
        for hold in self.holds:
            if hold in later.holds and (all(map(hold.cover, ours)) or all(map(hold.cover, theirs))):
                return self
        return self.last


class TooNarrow(Exception):
    """A run reads something outside its shares that an earlier run writes."""


class Reservations:
    """The reservations of one run. The methods take the lock, and are for any thread."""

    def __init__(
        self, index: FootprintIndex, lock: AbstractContextManager[Any], footprints: Sequence[Footprint]
    ) -> None:
        self._index, self._lock = index, lock
        self._last = Reservation(footprints, 1, None)
        self._reservations: list[Reservation] = []  # by share
        self._by_call: Mapping[int, Sequence[int]] = {}
        self._repeats = False

    @property
    def is_waiting(self) -> bool:
        return any(reservation.after for reservation in self._reservations)

    def add_shares(
        self,
        sharing: Sharing,
        inputs: Mapping[int, Any],
        offloaded: Mapping[int, Any],
        holds: Sequence[Hold],
        repeats: bool,
    ) -> None:
        """Call before `find_conflicts`. A run that `repeats` keeps its reservations through all its passes."""
        self._by_call, self._repeats = sharing.shares_by_call, repeats
        for share in sharing.shares:
            reservation = Reservation([share.footprint(inputs)], share.task_count, self._last)
            reservation.is_offloaded, reservation.holds = sharing.has_any(share, offloaded), holds
            self._reservations.append(reservation)

    def find_conflicts(self) -> list[list[Reservation]]:
        """For each reservation, the earlier ones that it conflicts with. The caller holds the lock."""
        if self._conflicting(self._last):
            raise TooNarrow
        return [self._conflicting(reservation) for reservation in self._reservations]

    def enqueue(self, conflicts: Sequence[Sequence[Reservation]] = ()) -> None:
        """The caller has held the lock since `find_conflicts`. A Ctrl-C at any point leaves nothing stuck."""
        self._last.others = self._reservations
        for reservation, earlier in zip(self._reservations, conflicts, strict=True):
            _follow(reservation, {other.as_seen_by(reservation) for other in earlier})
        _follow(self._last, {other.last or other for earlier in conflicts for other in earlier})
        for reservation in (*self._reservations, self._last):
            if reservation.data:
                self._index.add(reservation, reservation.footprints)
        for reservation, earlier in zip(self._reservations, conflicts, strict=True):
            written = data_in(reservation.footprints, written=True) if earlier else frozenset()
            for other in earlier:
                if other.data <= written:
                    self._index.discard(other)

    def acquire(self, execution: Waiter, call: int, task: int) -> bool:
        """Whether all a ready task's reservations are granted. If not, it is parked under the first that isn't."""
        with self._lock:
            for number in self._by_call.get(call, ()):
                # Since a worker began the task, one failure may have stopped its run and granted this.
                if (reservation := self._reservations[number]).after or execution.stopped:
                    if execution.progress[task] == RUNNING:
                        execution.progress[task] = 0
                    if execution.stopped:
                        execution.requeue(task)
                    else:
                        reservation.parked.append((execution, task))
                    return False
        return True

    def succeeded(self, call: int) -> None:
        """Once for each task of the call."""
        with self._lock:
            for number in () if self._repeats else self._by_call.get(call, ()):
                self._reservations[number].left -= 1
                self._release(self._reservations[number])

    def dismiss(self) -> None:
        """A stopped run's tasks must not wait for their reservations just to be cancelled."""
        with self._lock:
            for reservation in self._reservations:
                _requeue(reservation)

    def end(self) -> None:
        with self._lock:
            for reservation in (*self._reservations, self._last):
                if reservation.left:
                    reservation.left = 0
                    self._release(reservation)

    def _conflicting(self, reservation: Reservation) -> list[Reservation]:
        if not reservation.data:
            return []
        found: set[Any] = self._index.conflicting(reservation.footprints)
        stale = {other for other in found if (other.last or other).is_released}  # only after a Ctrl-C
        for other in stale:
            self._index.erase(other, other.footprints)
        return list(found - stale)

    def _release(self, first: Reservation) -> None:
        """Grants what waited for `first`. No recursion, since any number of cancelled runs may be released at once."""
        releasing = [first] if first.is_released else []
        while releasing:
            reservation = releasing.pop()
            if reservation.last is None:  # until now a later run might have had to wait for the data to come home
                for each in (reservation, *reservation.others):
                    self._index.discard(each)
                reservation.others = ()
            followers, reservation.followers = reservation.followers, []
            for follower in followers:
                follower.after.discard(reservation)
                if not follower.after:
                    _requeue(follower)
                    if not follower.left:
                        releasing.append(follower)


def _follow(reservation: Reservation, earlier: set[Reservation]) -> None:
    earlier = {other for other in earlier if not other.is_released}
    for other in earlier:
        other.followers.append(reservation)
    reservation.after = earlier


def _requeue(reservation: Reservation) -> None:
    parked, reservation.parked = reservation.parked, []
    for execution, task in parked:
        execution.requeue(task)
