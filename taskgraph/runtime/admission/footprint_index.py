"""An index from data to the runs that touch it, so that a new run needn't be compared with every run in flight."""

from collections.abc import Iterator, Sequence

from taskgraph.graph.overlap import RegionIndex
from taskgraph.graph.regions import Region
from taskgraph.runtime.admission.footprint import Footprint

Datum = Region | int  # or an object's id


class FootprintIndex:
    """Not thread-safe."""

    def __init__(self) -> None:
        self._touched, self._written = _Users(), _Users()
        self._footprints: dict[object, Sequence[Footprint]] = {}

    def __contains__(self, run: object) -> bool:
        return run in self._footprints

    def add(self, run: object, footprints: Sequence[Footprint]) -> None:
        for datum in _data(footprints, written=False):
            self._touched.add(datum, run)
        for datum in _data(footprints, written=True):
            self._written.add(datum, run)
        self._footprints[run] = footprints  # last, so that an interrupted call is made again

    def discard(self, run: object) -> None:
        if footprints := self._footprints.pop(run, None):
            self.erase(run, footprints)

    def erase(self, run: object, footprints: Sequence[Footprint]) -> None:
        """Also removes what an interrupted `add` or `discard` left."""
        for datum in _data(footprints, written=False):
            self._touched.discard(datum, run)
            self._written.discard(datum, run)

    def conflicting(self, footprints: Sequence[Footprint]) -> set[object]:
        found: set[object] = set()
        for users, written in (self._touched, True), (self._written, False):
            for datum in _data(footprints, written):
                found.update(*users.meeting(datum))
        return found


class _Users:
    def __init__(self) -> None:
        self._regions = RegionIndex()
        self._runs: dict[Datum, set[object]] = {}

    def add(self, datum: Datum, run: object) -> None:
        self._runs.setdefault(datum, set()).add(run)
        if isinstance(datum, Region):
            self._regions.add(datum)

    def discard(self, datum: Datum, run: object) -> None:
        if (runs := self._runs.get(datum)) is not None:
            runs.discard(run)
            if not runs:
                if isinstance(datum, Region):
                    self._regions.remove(datum)
                del self._runs[datum]

    def meeting(self, datum: Datum) -> list[set[object]]:
        near: Sequence[Datum] = self._regions.overlapping(datum) if isinstance(datum, Region) else [datum]
        return [self._runs[each] for each in near if each in self._runs]

    def covers(self, datum: Datum) -> bool:
        if datum in self._runs:
            return True
        return isinstance(datum, Region) and any(own.covers(datum) for own in self._regions.overlapping(datum))


def data_in(footprints: Sequence[Footprint], written: bool) -> frozenset[Datum]:
    return frozenset(_data(footprints, written))


def conflict_beyond(ours: Sequence[Footprint], theirs: Sequence[Footprint], lent: Sequence[Footprint]) -> bool:
    """Whether two runs conflict in some datum that `lent` doesn't cover for our use of it."""
    for written in True, False:
        allowed, used = _users(lent, written), _users(theirs, not written)
        if any(used.meeting(datum) and not allowed.covers(datum) for datum in _data(ours, written)):
            return True
    return False


def _users(footprints: Sequence[Footprint], written: bool) -> _Users:
    users = _Users()
    for datum in _data(footprints, written):
        users.add(datum, None)
    return users


def _data(footprints: Sequence[Footprint], written: bool) -> Iterator[Datum]:
    for footprint in footprints:
        data = footprint.written if written else footprint.touched
        yield from data._regions
        yield from data._objects
