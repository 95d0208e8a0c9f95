"""Sets of host views that replicas may outlive a run under: the arrays of a `resident` block, or a task's arguments."""

from collections.abc import Container, Iterable
from typing import Any

from numpy.typing import NDArray

from taskgraph.graph.overlap import RegionIndex
from taskgraph.graph.regions import Region
from taskgraph.memory.replica import Replica, has_gaps, layout_of


class Views:
    def __init__(self, arrays: Iterable[NDArray[Any]]) -> None:
        self.arrays = list(arrays)  # alive, so that no other array gets their addresses
        self.regions = frozenset(map(Region.of, self.arrays))
        self._layouts = set(map(layout_of, self.arrays))
        self._solid = RegionIndex()
        for array in self.arrays:
            if not has_gaps(array.dtype):
                self._solid.add(Region.of(array))

    def cover(self, replica: Replica) -> bool:
        """Whether one of them holds all of it. For the coordinator."""
        if replica.layout in self._layouts:
            return True
        return any(region.covers(replica.region) for region in self._solid.overlapping(replica.region))


class Hold(Views):
    """One `resident` block. In the directory it is an owner, as runs are."""

    def __init__(self, arrays: Iterable[NDArray[Any]], openers: Container[object]) -> None:
        super().__init__(arrays)
        self.openers = openers  # the tasks that it was opened inside
        self.live = True
        self.lost: list[tuple[Region, str]] = []  # results that will never come home, and why
