"""Where two views share elements, as rectangular copies between their dense replicas.

The answer is exact or absent. It is absent for views that no few rectangles relate, such as `a` and `a.T`, or `a` and
`a[::-1]`, and those meet through the host.
"""

import math
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from taskgraph.memory.replica import Layout

MOST_BOXES = 8  # for one pair of views
_MOST_TRIES = 64

Box: TypeAlias = tuple[tuple[int, int], ...]  # start and stop along each axis
Place: TypeAlias = tuple[int, int, int]  # offset, row pitch and slice pitch, as in a `Patch`


class Rect(NamedTuple):
    box: Box  # the target's elements that it fills
    source: Place
    target: Place
    size: tuple[int, int, int]  # width in bytes, rows, slices

    @property
    def nbytes(self) -> int:
        return math.prod(self.size)


def meet(target: Layout, source: Layout) -> tuple[Rect, ...] | None:
    """Copies that fill every element of `target` that overlaps `source`, or None if that can't be said simply."""
    dtype = target[3]
    if dtype != source[3] or dtype.names is not None:
        return None
    return _meet(target[1], target[2], source[1], source[2], source[0] - target[0], dtype.itemsize)


def is_contiguous(layout: Layout) -> bool:
    _, shape, strides, dtype = layout
    dense = _dense(shape, dtype.itemsize)
    return all(n == 1 or stride == step for n, stride, step in zip(shape, strides, dense, strict=True))


def flattened(layout: Layout) -> Layout:
    """A contiguous view as a vector, whose replica has the same bytes; any other as it is."""
    address, shape, _, dtype = layout
    return (address, (math.prod(shape),), (dtype.itemsize,), dtype) if is_contiguous(layout) else layout


def without(boxes: list[Box], hole: Box) -> list[Box]:
    """What is left of disjoint boxes when `hole` is taken out."""
    left = []
    for box in boxes:
        if any(start >= high or low >= stop for (start, stop), (low, high) in zip(box, hole, strict=True)):
            left.append(box)
            continue
        for axis, (low, high) in enumerate(hole):
            (start, stop), before, after = box[axis], box[:axis], box[axis + 1 :]
            left += [(*before, part, *after) for part in ((start, low), (high, stop)) if part[0] < part[1]]
            box = (*before, (max(start, low), min(stop, high)), *after)
    return left


class _Axis(NamedTuple):
    position: int
    length: int
    pitch: int  # in the dense replica


_ABSENT = _Axis(-1, 1, 0)


def _dense(shape: tuple[int, ...], itemsize: int) -> list[int]:
    return [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _axes(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> dict[int, _Axis] | None:
    """By stride on the host."""
    axes = {}
    for position, (length, stride, pitch) in enumerate(zip(shape, strides, _dense(shape, itemsize), strict=True)):
        if length > 1:
            if stride <= 0 or stride % itemsize or stride in axes:
                return None
            axes[stride] = _Axis(position, length, pitch)
    return axes


@lru_cache(maxsize=4096)
def _meet(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    source_shape: tuple[int, ...],
    source_strides: tuple[int, ...],
    distance: int,
    itemsize: int,
) -> tuple[Rect, ...] | None:
    ours, theirs = _axes(shape, strides, itemsize), _axes(source_shape, source_strides, itemsize)
    if ours is None or theirs is None or distance % itemsize:  # elements could overlap in part
        return None
    frame = [(s, ours.get(s, _ABSENT), theirs.get(s, _ABSENT)) for s in sorted({*ours, *theirs}, reverse=True)]
    shifts = _shifts(frame, distance)
    if shifts is None:
        return None
    rects = []
    for shift in shifts:
        box, runs, target_offset, source_offset = [(0, 1)] * len(shape), [], 0, 0
        for (_, axis, source_axis), by in zip(frame, shift, strict=True):
            start, stop = max(0, by), min(axis.length, source_axis.length + by)
            if axis is not _ABSENT:
                box[axis.position] = start, stop
            target_offset += start * axis.pitch
            source_offset += (start - by) * source_axis.pitch
            if stop - start > 1:
                runs.append((axis.pitch, source_axis.pitch, stop - start))
        rect = _rect(tuple(box), sorted(runs), target_offset, source_offset, itemsize)
        if rect is None:
            return None
        rects.append(rect)
    return tuple(rects)


def _shifts(frame: list[tuple[int, _Axis, _Axis]], distance: int) -> list[tuple[int, ...]] | None:
    """Every way for the target's index less the source's, axis by axis, to make up the distance between them."""
    partial: list[tuple[tuple[int, ...], int]] = [((), distance)]
    for level, (stride, axis, source_axis) in enumerate(frame):
        least = sum(inner * (1 - theirs.length) for inner, _, theirs in frame[level + 1 :])
        most = sum(inner * (ours.length - 1) for inner, ours, _ in frame[level + 1 :])
        extended: list[tuple[tuple[int, ...], int]] = []
        for shift, rest in partial:
            first = max(1 - source_axis.length, -((most - rest) // stride))
            last = min(axis.length - 1, (rest - least) // stride)
            if len(extended) + last - first >= _MOST_TRIES:
                return None
            extended += [((*shift, by), rest - by * stride) for by in range(first, last + 1)]
        partial = extended
    found = [shift for shift, rest in partial if not rest]
    return found if len(found) <= MOST_BOXES else None


def _rect(box: Box, runs: list[tuple[int, int, int]], target: int, source: int, itemsize: int) -> Rect | None:
    """`runs` are (pitch in the target, pitch in the source, count), innermost first."""
    merged = [(1, 1, itemsize)]
    for pitch, source_pitch, count in runs:
        inner, source_inner, n = merged[-1]
        if (pitch, source_pitch) == (inner * n, source_inner * n):
            merged[-1] = inner, source_inner, n * count
        else:
            merged.append((pitch, source_pitch, count))
    while len(merged) < 3:
        inner, source_inner, n = merged[-1]
        merged.append((inner * n, source_inner * n, 1))
    if len(merged) > 3:
        return None
    (_, _, width), (row, source_row, rows), (plane, source_plane, planes) = merged
    for row_pitch, slice_pitch in ((row, plane), (source_row, source_plane)):
        if row_pitch < width or slice_pitch < rows * row_pitch or slice_pitch % row_pitch:
            return None
    return Rect(box, (source, source_row, source_plane), (target, row, plane), (width, rows, planes))
