"""Which host bytes a device buffer holds, and the rectangular copies that move bytes between two such buffers.

A buffer is a dense, C-ordered copy of its *frame*, which is a view of host memory. In an *ordered* frame the bytes keep
the order of their addresses, as in a row, a column, a tile or a whole array. Any part of one ordered frame can then be
copied to another, whatever their shapes and dtypes. Other frames, such as `a.T` and `a[::-1]`, only travel whole.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from taskgraph.graph.regions import Region, address_of
from taskgraph.offload.memory.ranges import Ranges, shifted

MOST_RANGES = 1 << 15  # in a frame whose bytes are tracked exactly
BYTE = np.dtype(np.uint8)

Layout: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], np.dtype[Any]]  # address, shape, strides, dtype
Place: TypeAlias = tuple[int, int, int]  # offset, row pitch and slice pitch, as in a `Patch`


class Frame(NamedTuple):
    layout: Layout
    region: Region
    nbytes: int  # of the dense copy
    ranges: Ranges  # its bytes; or, unless `exact`, all from the first to the last
    exact: bool
    ordered: bool
    linear: bool  # ordered, and one range

    @staticmethod
    def of(array: NDArray[Any]) -> "Frame":
        return _at_zero(array.shape, array.strides, array.dtype).moved(address_of(array))

    @staticmethod
    def at(address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> "Frame":
        return _at_zero(shape, strides, dtype).moved(address)

    @staticmethod
    def between(start: int, end: int) -> "Frame":
        size = end - start
        return Frame((start, (size,), (1,), BYTE), Region(start, end, size, ()), size, (start, end), True, True, True)

    def moved(self, distance: int) -> "Frame":
        (address, *rest), (start, end, run, steps), nbytes, ranges, exact, ordered, linear = self
        region = tuple.__new__(Region, (start + distance, end + distance, run, steps)) if run else self.region
        ranges = region[:2] if linear else shifted(ranges, distance)
        return tuple.__new__(Frame, ((address + distance, *rest), region, nbytes, ranges, exact, ordered, linear))

    @property
    def shape_and_dtype(self) -> tuple[tuple[int, ...], np.dtype[Any]]:
        return self.layout[1::2]

    def matches(self, other: "Frame") -> bool:
        """Whether the dense copies are the same bytes."""
        return self.ranges == other.ranges if self.ordered and other.ordered else self.layout == other.layout

    def contains(self, other: "Frame") -> bool:
        """Whether this is linear, and `other` lies within it."""
        return self.linear and self.region.start <= other.region.start and other.region.end <= self.region.end


def has_gaps(dtype: np.dtype[Any]) -> bool:
    """Whether an element spans bytes that aren't its own, as in a view of some of a record's fields. Writing such a
    view doesn't write all of its region."""
    if dtype.names is None:
        return False
    fields = [dtype[name] for name in dtype.names]
    return sum(field.itemsize for field in fields) != dtype.itemsize or any(has_gaps(field.base) for field in fields)


def root_of(array: NDArray[Any]) -> NDArray[Any]:
    """The array that a view keeps alive."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def array_at(layout: Layout, owner: object, writable: bool = True) -> NDArray[Any]:
    """An array over memory that `owner` keeps alive."""
    address, shape, strides, dtype = layout
    start, end, _, _ = _at_zero(shape, strides, dtype).region
    interface = {"version": 3, "typestr": "|u1", "data": (address + start, not writable), "shape": (end - start,)}
    memory = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    return np.ndarray(shape, dtype, memory, -start, strides)


@lru_cache(maxsize=256)
def _at_zero(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Frame:
    layout, region = (0, shape, strides, dtype), Region.at(0, shape, strides, dtype.itemsize)
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return Frame(layout, region, 0, (), False, False, False)
    if has_gaps(dtype) or not region.is_nested or math.prod(count for _, count in region.steps) > MOST_RANGES:
        return Frame(layout, region, nbytes, region[:2], False, False, False)
    starts = np.array([region.start], np.int64)
    for stride, count in region.steps:
        starts = np.add.outer(starts, np.arange(count) * stride).reshape(-1)
    edges, counts = np.unique((starts, starts + region.run), return_counts=True)
    ranges = tuple(edges[counts == 1].tolist())  # an edge that comes twice is where two runs touch
    reach, ordered = dtype.itemsize, True
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if length > 1:
            ordered &= stride >= reach
            reach += stride * (length - 1)
    return Frame(layout, region, nbytes, ranges, True, ordered, ordered and len(ranges) == 2)


class Rectangle(NamedTuple):
    source: Place
    target: Place
    box: tuple[int, int, int]  # width in bytes, rows, slices

    @property
    def nbytes(self) -> int:
        return math.prod(self.box)


def dense_place(box: tuple[int, int, int], offset: int = 0) -> Place:
    return offset, box[0], box[0] * box[1]


def is_dense(place: Place, box: tuple[int, int, int]) -> bool:
    width, rows, slices = box
    return (rows == 1 or place[1] == width) and (slices == 1 or place[2] == width * rows)


HOST = Frame.between(0, 1 << 62)  # host memory, as a buffer in which each byte's offset is its address


def rectangles(ranges: Ranges, source: Frame, target: Frame) -> Sequence[Rectangle]:
    """The copies that move `ranges`, which lie in both of these ordered frames."""
    if len(ranges) == 2 and source.linear and target.linear:
        box = ranges[1] - ranges[0], 1, 1
        here, there = ranges[0] - source.region.start, ranges[0] - target.region.start
        return [Rectangle(dense_place(box, here), dense_place(box, there), box)]
    return _rectangles(ranges, source.ranges, target.ranges)


@lru_cache(maxsize=64)  # a solver gathers the same few views in every step
def _rectangles(ranges: Ranges, source: Ranges, target: Ranges) -> Sequence[Rectangle]:
    starts, ends = np.array(ranges, np.int64).reshape(-1, 2).T
    a, b, widths = _offsets(starts, source), _offsets(starts, target), ends - starts
    apart = np.flatnonzero(np.concatenate(([True], (np.diff(a) != widths[:-1]) | (np.diff(b) != widths[:-1]))))
    return _stacked(_in_rows(a[apart], b[apart], np.add.reduceat(widths, apart)))


def _offsets(addresses: NDArray[np.int64], frame: Ranges) -> NDArray[np.int64]:
    starts, ends = np.array(frame, np.int64).reshape(-1, 2).T
    within = starts.searchsorted(addresses, "right") - 1
    offsets: NDArray[np.int64] = np.cumsum(ends - starts)[within] - (ends[within] - addresses)
    return offsets


def _in_rows(a: NDArray[np.int64], b: NDArray[np.int64], widths: NDArray[np.int64]) -> list[Rectangle]:
    """Joins runs that have one width and are evenly spaced on both sides."""
    links = np.stack((np.diff(a), np.diff(b), np.diff(widths)))  # from each run to the next
    turns = np.append(np.flatnonzero((links[:, 1:] != links[:, :-1]).any(axis=0)) + 1, len(widths) - 1)
    found, first = [], 0
    while first < len(widths):
        width, rows = int(widths[first]), 1
        pitch_a = pitch_b = width
        if first < len(widths) - 1 and not links[2, first]:
            rows = int(turns[turns.searchsorted(first, "right")]) - first + 1
            pitch_a, pitch_b = links[:2, first].tolist()
        places = (int(a[first]), pitch_a, pitch_a * rows), (int(b[first]), pitch_b, pitch_b * rows)
        found.append(Rectangle(*places, (width, rows, 1)))
        first += rows
    return found


def _stacked(flat: list[Rectangle]) -> list[Rectangle]:
    """Joins equal rectangles that are evenly spaced, as the slices of a box."""
    boxes = flat[:1]
    for rectangle in flat[1:]:
        last, places = boxes[-1], []
        width, rows, slices = last.box
        for (start, row_pitch, slice_pitch), (offset, pitch, _) in zip(last[:2], rectangle[:2], strict=True):
            slice_pitch = offset - start if slices == 1 else slice_pitch
            fits = pitch == row_pitch and slice_pitch >= rows * pitch and not slice_pitch % pitch
            if fits and offset == start + slices * slice_pitch:
                places.append((start, row_pitch, slice_pitch))
        if len(places) == 2 and rectangle.box == (width, rows, 1):
            boxes[-1] = Rectangle(places[0], places[1], (width, rows, slices + 1))
        else:
            boxes.append(rectangle)
    return boxes
