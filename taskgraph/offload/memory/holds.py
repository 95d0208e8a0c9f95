"""Host views whose device copies may stay after a run ends: a `resident` block's arrays, or a task's arguments."""

import itertools
from collections.abc import Container, Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from taskgraph.graph.overlap import RegionIndex
from taskgraph.graph.regions import Region
from taskgraph.offload.memory.frames import has_gaps

_numbers = itertools.count()


class Views:
    """Immutable, so any thread may ask."""

    def __init__(self, arrays: Iterable[NDArray[Any]]) -> None:
        self.arrays = list(arrays)  # alive, so that no other array gets their addresses
        self._solid: dict[Region, bool] = {}  # false for some fields of a record, which cover only themselves
        self._index = RegionIndex()
        for array in self.arrays:
            region = Region.of(array)
            self._solid[region] = self._solid.get(region) or not has_gaps(array.dtype)
            self._index.add(region)
        self._index.overlapping(Region(0, 1, 1, ()))  # the first search files the regions

    def overlapping(self, region: Region) -> list[Region]:
        return self._index.overlapping(region)

    def cover(self, region: Region) -> Region | None:
        """The largest of them that holds all of `region`."""
        found = [own for own in self.overlapping(region) if own == region or (self._solid[own] and own.covers(region))]
        return max(found, key=lambda own: own.end - own.start) if found else None


class Hold(Views):
    """One `resident` block."""

    def __init__(self, arrays: Iterable[NDArray[Any]], openers: Container[object]) -> None:
        super().__init__(arrays)
        self.openers = openers  # the tasks that opened it, which go on to use the host's bytes with no gate
        self.number = next(_numbers)
        self.live = True
        self.lost: list[tuple[Region, str]] = []  # results that will never come home, and why


def resident_cover(holds: Sequence[Hold], region: Region) -> Region | None:
    for hold in holds:
        if hold.live and (found := hold.cover(region)) is not None:
            return found
    return None
