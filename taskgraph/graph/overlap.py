"""Finds the regions that overlap a given one, in a set that keeps changing.

Regions are filed by where they start, in cells as large as they are, so a search looks at a few cells for each size
in use. Address alone can't tell apart the tiles of one band of a matrix, or its columns, so within a cell strided
regions are filed again by their start modulo each of their strides:

    size -> cell of addresses -> strides and widths -> cell modulo the first stride -> ... -> regions

Not thread-safe.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from typing import Any

from taskgraph.graph.regions import Region

_FEW = 8  # this many regions, or cells, are quicker to try one by one

_Family = tuple[tuple[int, int], ...]  # for each stride: the stride, and log2 of the cell size modulo it


class _Cells(dict[int, Any]):
    """The occupied cells along one axis. They are kept in order only once a wide search has needed that."""

    __slots__ = ("order",)

    def __init__(self) -> None:
        self.order: list[int] | None = None

    def open(self, cell: int, kind: type) -> Any:
        content = self.get(cell)
        if content is None:
            content = self[cell] = kind()
            if self.order is not None:
                insort(self.order, cell)
        return content

    def close(self, cell: int) -> None:
        del self[cell]
        if self.order is not None:
            del self.order[bisect_left(self.order, cell)]

    def between(self, first: int, last: int) -> list[int]:
        if last - first < _FEW:
            return [cell for cell in range(first, last + 1) if cell in self]
        if self.order is None:
            self.order = sorted(self)
        return self.order[bisect_left(self.order, first) : bisect_right(self.order, last)]


class RegionIndex:
    """A set of regions. Adding one twice, or removing one that is absent, does nothing."""

    __slots__ = ("_regions", "_sizes")

    def __init__(self) -> None:
        self._regions: dict[Region, None] = {}
        self._sizes: dict[int, _Cells] | None = None  # built by the first search among more than a few

    def __len__(self) -> int:
        return len(self._regions)

    def __iter__(self) -> Iterator[Region]:
        return iter(self._regions)

    def __contains__(self, region: object) -> bool:
        return region in self._regions

    def add(self, region: Region) -> None:
        if region not in self._regions:
            self._regions[region] = None
            if self._sizes is not None:
                _file(self._sizes, region)

    def remove(self, region: Region) -> None:
        if region in self._regions:
            del self._regions[region]
            if not self._regions:
                self._sizes = None
            elif self._sizes is not None:
                _unfile(self._sizes, region)

    def overlapping(self, region: Region) -> list[Region]:
        """A new list of the members that overlap `region`, itself included if it is a member and not empty."""
        near = self._regions if self._sizes is None and len(self._regions) <= _FEW else self._near(region)
        start, end = region.start, region.end
        return [other for other in near if other.start < end and start < other.end and region.overlaps(other)]

    def _near(self, region: Region) -> list[Region]:
        if self._sizes is None:
            self._sizes = {}
            for member in self._regions:
                _file(self._sizes, member)
        near: list[Region] = []
        for shift, cells in self._sizes.items():
            for cell in _cells_near(region, cells, shift):
                for family, content in cells[cell].items():
                    _gather(region, family, content, near)
        return near


def _shift(size: int) -> int:
    """log2 of the smallest cell that holds `size` bytes."""
    return (size - 1).bit_length()


def _family(region: Region) -> _Family:
    return tuple([(stride, _shift(region.width(stride))) for stride, _ in region.steps])


def _file(sizes: dict[int, _Cells], region: Region) -> None:
    start, shift, family = region.start, _shift(region.end - region.start), _family(region)
    if shift not in sizes:
        sizes[shift] = _Cells()
    families = sizes[shift].open(start >> shift, dict)
    if family not in families:
        families[family] = _Cells() if family else {}
    content = families[family]
    for depth, (stride, shift) in enumerate(family, 1):
        content = content.open(start % stride >> shift, _Cells if depth < len(family) else dict)
    content[region] = None


def _unfile(sizes: dict[int, _Cells], region: Region) -> None:
    """Leaves no empty container behind, so that churn doesn't slow searches or hold memory."""
    start, shift, family = region.start, _shift(region.end - region.start), _family(region)
    keys: list[Any] = [shift, start >> shift, family, *[start % stride >> shift for stride, shift in family], region]
    path: list[Any] = [sizes]
    for key in keys[:-1]:
        path.append(path[-1][key])
    while path:
        container = path.pop()
        if type(container) is _Cells:
            container.close(keys.pop())
        else:
            del container[keys.pop()]
        if container:
            break


def _cells_near(region: Region, cells: _Cells, shift: int) -> list[int]:
    """The cells where something of their size that reaches `region` could start."""
    start, end, _, steps = region
    found = cells.between((start >> shift) - 1, (end - 1) >> shift)
    if steps and len(found) > 4 * steps[0][1]:
        # A column among many small pieces: visit each of its rows instead of all that lies between them.
        stride, count = steps[0]
        slab = end - start - stride * (count - 1)
        rows = range(start, start + stride * count, stride)
        return sorted({cell for row in rows for cell in cells.between((row >> shift) - 1, (row + slab - 1) >> shift)})
    return found


def _gather(region: Region, family: _Family, content: Any, near: list[Region]) -> None:
    if not family:
        near += content
        return
    stride, shift = family[0]
    reach = (1 << shift) - 1
    length = reach + region.width(stride)
    if length + reach >= stride:
        cells = content
    else:
        first = (region.start - reach) % stride
        last = first + length - 1
        cells = content.between(first >> shift, last >> shift)
        if last >= stride:
            cells += content.between(0, (last - stride) >> shift)
    for cell in cells:
        _gather(region, family[1:], content[cell], near)
