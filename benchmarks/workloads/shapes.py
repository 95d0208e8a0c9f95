"""Five shapes of graph, each a plain program of about `size` calls to `step`. It returns the values nothing consumed.

Given a function as `step`, a shape is the plain loop. Given something that adds a task, it builds the graph.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Step = Callable[..., Any]
Shape = Callable[[Step, int], list[Any]]


def chain(step: Step, size: int) -> list[Any]:
    value = 0
    for _ in range(size):
        value = step(value)
    return [value]


def independent(step: Step, size: int) -> list[Any]:
    return [step(i) for i in range(size)]


def tree(step: Step, size: int) -> list[Any]:
    """Leaves, reduced in pairs."""
    level = [step(i) for i in range(size // 2)]
    while len(level) > 1:
        unpaired = level[-1:] if len(level) % 2 else []
        level = [step(left, right) for left, right in zip(level[::2], level[1::2], strict=False)] + unpaired
    return level


def wavefront(step: Step, size: int) -> list[Any]:
    """A square in which each cell needs the one above it and the one to its left."""
    side = math.isqrt(size)
    row = list(range(side))
    for _ in range(side):
        left = 0
        for column in range(side):
            left = row[column] = step(row[column], left)
    return row[-1:]


def stencil(step: Step, size: int, width: int | None = None) -> list[Any]:
    """A square in which each cell needs the three nearest cells of the row before. Or rows of a given `width`."""
    side = math.isqrt(size)
    row = list(range(width or side))
    for _ in range(size // width if width else side):
        padded = [0, *row, 0]
        row = [step(left, above, right) for left, above, right in zip(padded, row, padded[2:], strict=False)]
    return row


def diamond(step: Step, size: int) -> list[Any]:
    """One task, then all but two side by side, then one that needs them all."""
    first = step(0)
    return [step(*[step(first) for _ in range(size - 2)])]


SHAPES: tuple[Shape, ...] = (chain, independent, tree, wavefront, stencil)


class Edges(NamedTuple):
    """A shape without its values. Tasks are numbered in the order of the calls, and the edges are sorted by `after`."""

    tasks: int
    before: NDArray[np.int64]
    after: NDArray[np.int64]


class _Result(int):
    """A task's number, told apart from a constant argument by its type."""


def edges_of(shape: Shape, size: int) -> Edges:
    calls: list[tuple[int, ...]] = []

    def record(*arguments: int) -> _Result:
        calls.append(arguments)
        return _Result(len(calls) - 1)

    shape(record, size)
    pairs = [(value, task) for task, arguments in enumerate(calls) for value in arguments if isinstance(value, _Result)]
    before, after = np.array(pairs, dtype=np.int64).reshape(-1, 2).T.copy()
    return Edges(len(calls), before, after)
