"""Numbers the distinct data that a graph uses, and works out once which of them overlap.

Listing the overlapping pairs can take quadratic space, so the answer is given as groups. Group `d` is datum `d` alone,
and larger groups have later numbers. A datum *watches* groups that together hold exactly the data that overlap it,
itself included. Two data that are never written can't conflict, and needn't watch each other.

For example, if a matrix is written by rows and read by columns, each column watches the one group of all rows.
"""

import array
import mmap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np

from taskgraph.graph import parts
from taskgraph.graph.bulk import distinct
from taskgraph.graph.parts import Part
from taskgraph.graph.regions import Region, address_of
from taskgraph.graph.stores import Extent
from taskgraph.inference.boxes import Boxes, Ints, enclose
from taskgraph.inference.kd_trees import Forest

_FEW = 20  # up to this many data are quicker to compare in pairs
_MAX_AXES = 12
_BUFFERS = (bytearray, memoryview, array.array, mmap.mmap)


class OverlapGroups:
    """`watches`, `member_of` and `replaces` each give a datum a list of groups, as an offset into `lists`.

    A list ends at -1. A datum that overlaps no other has the empty list, at offset 0, in all three.
    """

    def __init__(self, targets: Sequence[object], accesses: Sequence[int]) -> None:
        self._regions: dict[Region, int] = {}
        self._parts: dict[int, dict[int, Part]] = {}  # by task, then by datum
        self.data, self.count = self._number(targets)  # the datum of each use; -1 if it has no bytes
        self.groups = self.count
        self.written = set(compress(self.data, accesses)) - {-1}
        self.lists = array.array("i", [-1])
        self.watches = array.array("i", [0]) * self.count
        self.member_of = self.watches[:]  # only groups that something watches
        self.replaces = self.watches[:]  # watched groups whose watchers all overlap this datum too

        for cluster in _clusters(self._regions):
            self._relate_regions(cluster)
        for pieces in self._parts.values():
            if len(pieces) > 1 and not self.written.isdisjoint(pieces):
                self._relate_parts(pieces)

    def watch_themselves(self, data: Iterable[int]) -> None:
        """Makes each datum that overlaps no other watch its own group, so that its accumulations are logged."""
        for datum in data:
            if datum >= 0 and not self.watches[datum]:
                self.watches[datum] = self.member_of[datum] = self.replaces[datum] = self._list([datum])

    def _list(self, groups: list[int]) -> int:
        place = len(self.lists)
        self.lists.fromlist([*groups, -1])
        return place

    def _number(self, targets: Sequence[Any]) -> tuple["array.array[int]", int]:
        """The datum of each target, and how many data there are."""
        targets, places = distinct(targets)
        data = []
        seen: dict[Hashable, int] = {}
        count, ndarray = 0, np.ndarray
        key: Hashable
        for target in targets:
            kind = type(target)
            if kind is ndarray or issubclass(kind, ndarray):
                key = address_of(target), target.shape, target.strides, target.itemsize
            elif kind is Part:
                key = parts.identity(target) if target.keys else ~target.task
            else:
                key = id(target)
            datum = seen.get(key)
            if datum is None:
                datum = seen[key] = self._new_datum(target, key, count)
                count += datum == count
            data.append(datum)
        return array.array("i", np.array(data, np.int32)[places].tobytes()), count

    def _new_datum(self, target: Any, key: Any, fresh: int) -> int:
        """The datum of a target not seen in this form before: `fresh`, unless another target has the same bytes."""
        kind = type(target)
        if kind is Part:
            self._parts.setdefault(target.task, {})[fresh] = target
            return fresh
        if issubclass(kind, np.ndarray):
            region = Region.at(*key)
            return self._regions.setdefault(region, fresh) if region.run else -1
        if kind is Extent:
            return self._regions.setdefault(target.region, fresh)
        if issubclass(kind, _BUFFERS):
            try:
                region = Region.of(np.asarray(memoryview(target)))
            except (ValueError, TypeError, NotImplementedError):  # closed, or in a format that NumPy lacks
                return fresh
            if region.run:  # an empty one may grow, so it still counts, by identity
                return self._regions.setdefault(region, fresh)
        return fresh

    def _relate_regions(self, regions: list[Region]) -> None:
        data = [self._regions[region] for region in regions]
        if self.written.isdisjoint(data):
            return
        if len(data) <= _FEW:
            self._relate_in_pairs(data, regions, Region.overlaps, Region.covers)
        else:
            self._relate_in_groups(data, enclose(regions), regions)

    def _relate_parts(self, pieces: dict[int, Part]) -> None:
        labels: dict[str, int] = {}
        boxes = [parts.box_of(part, labels) for part in pieces.values()]
        if len(boxes) <= _FEW:
            self._relate_in_pairs(list(pieces), boxes, parts.boxes_meet, parts.box_covers)
        else:
            self._relate_in_groups(list(pieces), _stack(boxes), ())

    def _relate_in_pairs(
        self,
        data: list[int],
        items: list[Any],
        overlaps: Callable[[Any, Any], bool],
        covers: Callable[[Any, Any], bool],
    ) -> None:
        written = self.written
        watches: dict[int, list[int]] = {}
        replaces: dict[int, list[int]] = {}
        for i, (datum, item) in enumerate(zip(data, items, strict=True)):
            for other, other_item in zip(data[:i], items, strict=False):
                if (datum in written or other in written) and overlaps(item, other_item):
                    for a, b, outer, inner in (datum, other, item, other_item), (other, datum, other_item, item):
                        if a not in watches:
                            watches[a], replaces[a] = [a], [a]
                        watches[a].append(b)
                        if a in written and covers(outer, inner):
                            replaces[a].append(b)
        for datum, watched in watches.items():
            self.watches[datum] = self._list(watched)
            self.member_of[datum] = self._list([datum])
            self.replaces[datum] = self._list(replaces[datum])

    def _relate_in_groups(self, data: list[int], boxes: Boxes, regions: Sequence[Region]) -> None:
        forest = Forest(boxes, np.array([datum in self.written for datum in data]))
        box, node = forest.meetings()
        first = forest.order[forest.begin]
        doubtful = np.flatnonzero(~(boxes.exact[box] & boxes.exact[first[node]]))
        if len(doubtful):
            pairs = zip(box[doubtful].tolist(), first[node[doubtful]].tolist(), strict=True)
            apart = doubtful[[not regions[a].overlaps(regions[b]) for a, b in pairs]]
            box, node = np.delete(box, apart), np.delete(node, apart)

        size = forest.end - forest.begin
        crowded = np.zeros(len(data), bool)
        others = (size[node] > 1) | (first[node] != box)
        crowded[box[others]] = True  # overlap is symmetric, so nothing watches the rest
        box, node = box[crowded[box]], node[crowded[box]]

        watched = np.flatnonzero(np.bincount(node, minlength=len(size)))
        large = watched[size[watched] > 1]
        numbers = np.array(data)
        group = numbers[first]
        group[large] = np.arange(self.groups, self.groups + len(large))
        self.groups += len(large)

        sizes = size[watched]
        holder = np.repeat(watched, sizes)
        members = forest.order[np.arange(len(holder)) + np.repeat(forest.end[watched] - sizes.cumsum(), sizes)]
        place = np.argsort(forest.order)[box]
        own = (forest.begin[node] <= place) & (place < forest.end[node])
        self._fill(self.watches, numbers, box, group[node])
        self._fill(self.member_of, numbers, members, group[holder])
        self._fill(self.replaces, numbers, box[own], group[node[own]])

    def _fill(self, table: "array.array[int]", data: Ints, box: Ints, group: Ints) -> None:
        """Puts each `group[i]` in the list of `data[box[i]]`."""
        counts = np.bincount(box, minlength=len(data))
        starts = len(self.lists) + (counts + 1).cumsum() - (counts + 1)
        np.frombuffer(table, np.int32)[data] = np.where(counts > 0, starts, 0)
        pairs = np.sort(box << 32 | group)  # far quicker than an argsort
        lists = np.full(len(box) + len(data), -1, np.int32)
        lists[np.arange(len(box)) + (pairs >> 32)] = pairs & 0xFFFF_FFFF
        self.lists.frombytes(lists.tobytes())


def _clusters(regions: dict[Region, int]) -> Iterator[list[Region]]:
    """Sets of two or more regions whose address ranges are connected. Bands of tiles that abut stay together."""
    ordered = sorted(regions, key=attrgetter("start"))
    begin = reach = 0
    for i, region in enumerate(ordered):
        if region.start > reach or (region.start == reach and not region.steps):
            if i - begin > 1:
                yield ordered[begin:i]
            begin = i
        if region.end > reach:
            reach = region.end
    if len(ordered) - begin > 1:
        yield ordered[begin:]


def _stack(boxes: list[parts.Box]) -> Boxes:
    """Gives the boxes of a value's parts common axes. Rare axes are dropped, which only makes boxes larger."""
    uses: dict[Hashable, int] = {}
    for box in boxes:
        for axis in box:
            uses[axis] = uses.get(axis, 0) + 1
    axes = sorted(uses, key=uses.__getitem__)[-_MAX_AXES:] or [None]
    everything = 0, parts.UNBOUNDED
    ends = np.array([[box.get(axis, everything) for box in boxes] for axis in axes], np.int64)
    low, high = ends[..., 0], ends[..., 1]
    shapes: dict[Hashable, int] = {}
    shape = [shapes.setdefault(extents, len(shapes)) for extents in zip(*(high - low).tolist(), strict=True)]
    return Boxes(low, high, np.ones(len(boxes), bool), np.array(shape))
