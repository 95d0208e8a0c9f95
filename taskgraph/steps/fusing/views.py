"""Views of an array whose strides aren't known yet.

A step is traced for shapes alone, and may then be given arrays with any strides. So a view says, for each of its axes,
which axis of the array it moves along and how far. `x[1:, ::2].T` of a matrix starts at (1, 0), and moves (axis 1, by
2), then (axis 0, by 1).

Only a reshape that merges axes can't be said that way. It moves along the array's last axis, past that axis's end,
which is right if the array is dense. Such a view is `flat`, and the array is made dense before a kernel sees it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from taskgraph.steps.programs import Shape

Move: TypeAlias = tuple[int, int]

STILL: Move = (0, 0)
_BYTE = np.zeros(1, np.uint8)
_MAX_WORK = 1000  # enough to tell tiles and interleaved views apart; a harder case counts as an overlap


def hollow(shape: Shape, dtype: Any = bool) -> Any:
    """An array that takes no memory. NumPy checks keys and shapes on it, and raises its own errors."""
    return np.broadcast_to(np.ones((), dtype), shape)


class View(NamedTuple):
    array: int  # the position of an argument, or the number of a temporary
    start: Shape
    shape: Shape
    moves: tuple[Move, ...]
    flat: bool = False

    @staticmethod
    def whole(array: int, shape: Shape) -> "View":
        return View(array, (0,) * len(shape), (), ()).along(shape, [(axis, 1) for axis in range(len(shape))])

    def along(self, shape: Sequence[int], moves: Sequence[Move]) -> "View":
        """With other axes. One that doesn't move is always written alike, so that equal views compare equal."""
        moves = [move if length > 1 and move[1] else STILL for length, move in zip(shape, moves, strict=True)]
        return self._replace(shape=tuple(shape), moves=tuple(moves))

    def from_element(self, index: Sequence[int]) -> "View":
        start = list(self.start)
        for at, (axis, step) in zip(index, self.moves, strict=True):
            if step:
                start[axis] += at * step
        return self._replace(start=tuple(start))

    def place(self, strides: Sequence[int]) -> tuple[int, Shape]:
        """Its offset and strides in an array that has these strides."""
        offset = sum(at * stride for at, stride in zip(self.start, strides, strict=True))
        return offset, tuple(step and step * strides[axis] for axis, step in self.moves)

    def index_by(self, key: Sequence[Any]) -> "View":
        """`key` is valid, and holds integers, slices, None and at most one ellipsis."""
        parts: list[Any] = list(key) if ... in key else [*key, ...]
        at = parts.index(...)
        parts[at : at + 1] = [slice(None)] * (len(self.shape) - sum(part is not None for part in parts) + 1)
        first: list[int] = []
        shape, moves = [], []
        for part in parts:
            if part is None:
                shape.append(1)
                moves.append(STILL)
                continue
            length, (axis, step) = self.shape[len(first)], self.moves[len(first)]
            if isinstance(part, slice):
                chosen = range(length)[part]
                first.append(chosen.start)
                shape.append(len(chosen))
                moves.append((axis, step * chosen.step))
            else:
                first.append(part % length)
        return self.from_element(first).along(shape, moves)

    def transpose(self, order: Sequence[int]) -> "View":
        return self.along([self.shape[axis] for axis in order], [self.moves[axis] for axis in order])

    def broadcast(self, shape: Shape) -> "View":
        return self.along(shape, [*[STILL] * (len(shape) - len(self.shape)), *self.moves])

    def reshape(self, shape: Shape, dense: Shape) -> "View | None":
        """None where NumPy would copy. `dense` are the array's strides if it is dense."""
        if 0 in shape:
            return self.along(shape, [STILL] * len(shape))
        old = [(length, move) for length, move in zip(self.shape, self.moves, strict=True) if length > 1]
        moves: list[Move] = []
        flat, left, (axis, step) = self.flat, 1, STILL  # what is left of the old axis that is being split
        for length in reversed(shape):
            if left == 1 and length > 1:
                left, (axis, step) = old.pop()
            while left % length:
                outer, (outer_axis, outer_step) = old.pop()
                if outer_step * dense[outer_axis] != left * step * dense[axis]:
                    return None
                if outer_axis != axis:
                    flat, axis, step = True, len(dense) - 1, step * dense[axis]
                left *= outer
            moves.append((axis, step))
            left, step = left // length, step * length
        return self._replace(flat=flat).along(shape, moves[::-1])

    def through(self, inner: "View") -> "View":
        """This view, which isn't flat, of an array that is itself the view `inner`."""
        moves = [(inner.moves[axis][0], inner.moves[axis][1] * step) if step else STILL for axis, step in self.moves]
        return inner.from_element(self.start).along(self.shape, moves)

    def overlaps(self, other: "View", dense: Shape) -> bool:
        """Whether two views of one array may share an element."""
        stand_ins = []  # NumPy compares their addresses, and reads nothing
        for view in self, other:
            offset, strides = view.place(dense)
            stand_ins.append(as_strided(as_strided(_BYTE, (offset + 1,), (1,))[offset:], view.shape, strides))
        return np.may_share_memory(stand_ins[0], stand_ins[1], _MAX_WORK)  # type: ignore[call-arg,arg-type,unused-ignore]
