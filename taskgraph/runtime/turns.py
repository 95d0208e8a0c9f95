"""The order among pipelined runs: who uses each datum after whom.

Each share of a run (see `sharing`) is a *turn*. A turn that writes comes after the earlier runs' turns on its data,
and one that reads comes after those that write. A task starts only once all its turns have come, and is parked off any
thread until then. For a stream of `detect ─▶ track ─▶ draw`, where only `track` updates something:

    item 0   detect ─▶ track ─▶ draw
    item 1   detect ──────┴▶ track ─▶ draw
    item 2   detect ────────────┴▶ track ─▶ draw

A turn *passes* when it has come and its tasks have all succeeded, or else when it has come and its run has ended. So a
turn that has passed vouches for all before it, whatever failed or was cancelled in between, and a writer can take their
place in the index. Turns only ever wait for earlier runs, so they can't deadlock.

Every run also has a last turn, which passes when the run and those that it waited for have ended. It stands for a run
that isn't pipelined, for the data that a narrow sharing leaves out, and for data that may still be on a device: only
runs in the same hold are gated on each other's replicas.

All the state here is guarded by the lock of the runtime's `Flights`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from taskgraph.core.state import RUNNING
from taskgraph.graph.regions import Region
from taskgraph.runtime.claims import Claims, claimed
from taskgraph.runtime.footprint import Footprint
from taskgraph.runtime.sharing import Sharing

if TYPE_CHECKING:
    from taskgraph.offload.memory.holds import Hold


class Parker(Protocol):
    """What turns need of an execution."""

    progress: Any

    @property
    def stopped(self) -> bool: ...
    def requeue(self, task: int) -> None: ...


class Turn:
    def __init__(self, footprints: Sequence[Footprint], tasks: int, last: Turn | None) -> None:
        self.footprints = footprints
        self.data = claimed(footprints, written=False)
        self.left = tasks  # that have yet to succeed
        self.last = last  # of its run; None if this is that turn
        self.others: Sequence[Turn] = ()  # of its run, in the last turn until that passes
        self.after: set[Turn] = set()  # the turns that have yet to pass before this one comes
        self.followers: list[Turn] = []
        self.parked: list[tuple[Parker, int]] = []
        self.is_offloaded = False  # one of its tasks may run on a device
        self.holds: Sequence[Hold] = ()  # of its run

    @property
    def has_passed(self) -> bool:
        return not (self.left or self.after)

    def as_seen_by(self, later: Turn) -> Turn:
        """This turn, or its run's last if the later one's tasks could miss what is on a device."""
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


class Turns:
    """Those of one run. Its methods take the lock, and are for any thread."""

    def __init__(self, index: Claims, lock: AbstractContextManager[Any], footprints: Sequence[Footprint]) -> None:
        self._index, self._lock = index, lock
        self._last = Turn(footprints, 1, None)
        self._turns: list[Turn] = []  # by share
        self._by_call: Mapping[int, Sequence[int]] = {}
        self._repeats = False

    @property
    def is_waiting(self) -> bool:
        return any(turn.after for turn in self._turns)

    def add_shares(
        self,
        sharing: Sharing,
        inputs: Mapping[int, Any],
        offloaded: Mapping[int, Any],
        holds: Sequence[Hold],
        repeats: bool,
    ) -> None:
        """Call before `find_places`. A run that `repeats` keeps its turns through all its passes."""
        self._by_call, self._repeats = sharing.shares_by_call, repeats
        for share in sharing.shares:
            turn = Turn([share.footprint(inputs)], share.task_count, self._last)
            turn.is_offloaded, turn.holds = sharing.has_any(share, offloaded), holds
            self._turns.append(turn)

    def find_places(self) -> list[list[Turn]]:
        """For each turn, the earlier ones that it conflicts with. The caller holds the lock."""
        if self._conflicting(self._last):
            raise TooNarrow
        return [self._conflicting(turn) for turn in self._turns]

    def line_up(self, places: Sequence[Sequence[Turn]] = ()) -> None:
        """The caller has held the lock since `find_places`. A Ctrl-C at any point leaves turns that can all pass."""
        self._last.others = self._turns
        for turn, earlier in zip(self._turns, places, strict=True):
            _follow(turn, {other.as_seen_by(turn) for other in earlier})
        _follow(self._last, {other.last or other for earlier in places for other in earlier})
        for turn in (*self._turns, self._last):
            if turn.data:
                self._index.add(turn, turn.footprints)
        for turn, earlier in zip(self._turns, places, strict=True):
            written = claimed(turn.footprints, written=True) if earlier else frozenset()
            for other in earlier:
                if other.data <= written:
                    self._index.discard(other)

    def acquire(self, execution: Parker, call: int, task: int) -> bool:
        """Whether all a ready task's turns have come. If not, it is queued again when the first of those has."""
        with self._lock:
            for number in self._by_call.get(call, ()):
                # Since a worker began the task, one failure may have both stopped its run and given it its turn.
                if (turn := self._turns[number]).after or execution.stopped:
                    if execution.progress[task] == RUNNING:
                        execution.progress[task] = 0
                    if execution.stopped:
                        execution.requeue(task)
                    else:
                        turn.parked.append((execution, task))
                    return False
        return True

    def succeeded(self, call: int) -> None:
        """Once for each task of the call."""
        with self._lock:
            for number in () if self._repeats else self._by_call.get(call, ()):
                self._turns[number].left -= 1
                self._pass(self._turns[number])

    def dismiss(self) -> None:
        """A stopped run's tasks must not wait for their turns just to be cancelled."""
        with self._lock:
            for turn in self._turns:
                _requeue(turn)

    def end(self) -> None:
        with self._lock:
            for turn in (*self._turns, self._last):
                if turn.left:
                    turn.left = 0
                    self._pass(turn)

    def _conflicting(self, turn: Turn) -> list[Turn]:
        if not turn.data:
            return []
        found: set[Any] = self._index.conflicting(turn.footprints)
        stale = {other for other in found if (other.last or other).has_passed}  # only after a Ctrl-C
        for other in stale:
            self._index.erase(other, other.footprints)
        return list(found - stale)

    def _pass(self, first: Turn) -> None:
        """With no recursion: any number of cancelled runs may pass at once."""
        passing = [first] if first.has_passed else []
        while passing:
            turn = passing.pop()
            if turn.last is None:  # until now a later run might have had to wait for the data to come home
                for each in (turn, *turn.others):
                    self._index.discard(each)
                turn.others = ()
            followers, turn.followers = turn.followers, []
            for follower in followers:
                follower.after.discard(turn)
                if not follower.after:
                    _requeue(follower)
                    if not follower.left:
                        passing.append(follower)


def _follow(turn: Turn, earlier: set[Turn]) -> None:
    earlier = {other for other in earlier if not other.has_passed}
    for other in earlier:
        other.followers.append(turn)
    turn.after = earlier


def _requeue(turn: Turn) -> None:
    parked, turn.parked = turn.parked, []
    for execution, task in parked:
        execution.requeue(task)
