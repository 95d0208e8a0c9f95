"""The order and extents of a group's loops, for arrays with given strides.

Axes are sorted so that the innermost loop walks through memory, and neighbours that every view steps through evenly are
merged. Dense arrays of any rank, and transposed ones that all agree, thus take one flat loop.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from taskgraph.steps.fusing.schedule import Group
from taskgraph.steps.fusing.views import View
from taskgraph.steps.programs import Layouts, Shape


class Axis(NamedTuple):
    length: int
    strides: Shape  # of each view


class Geometry(NamedTuple):
    offsets: Shape
    outer: list[Axis]  # they number the rows of a reduction
    inner: list[Axis]

    @property
    def rows(self) -> int:
        return math.prod(axis.length for axis in self.outer)

    @property
    def row_length(self) -> int:
        return math.prod(axis.length for axis in self.inner)


def geometry(group: Group, views: Sequence[View], layouts: Layouts, merge: bool = True) -> Geometry:
    places = [view.place(layouts[view.array][1]) for view in views]
    offsets = tuple(layouts[view.array][0] + offset for view, (offset, _) in zip(views, places, strict=True))
    axes = [Axis(length, tuple(strides[at] for _, strides in places)) for at, length in enumerate(group.shape)]
    lead = leading(axes)
    inner = group.axes or range(len(axes))
    outer = [axis for at, axis in enumerate(axes) if at not in inner]
    return Geometry(offsets, _arranged(outer, lead, merge), _arranged([axes[at] for at in inner], lead, merge))


def leading(axes: Sequence[Axis]) -> int:
    """The first of the views that are broadcast least, whose layout decides the order."""
    moving = [sum(map(bool, strides)) for strides in zip(*(axis.strides for axis in axes), strict=True)]
    return moving.index(max(moving)) if moving else 0


def _arranged(axes: Sequence[Axis], lead: int, merge: bool) -> list[Axis]:
    result: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.length > 1), key=lambda axis: -pace(axis, lead)):
        if merge and result and result[-1].strides == tuple(stride * axis.length for stride in axis.strides):
            axis = axis._replace(length=axis.length * result.pop().length)
        result.append(axis)
    return result


def pace(axis: Axis, lead: int) -> float:
    return abs(axis.strides[lead]) or math.inf
