"""Sets of host addresses, as sorted boundaries: (start, end, start, end, ...), with no two ranges touching.

A set is an immutable tuple, so a recording can keep one and compare it later at no cost. Most views are one range,
which takes two bisections. The rows of a tile or a column go through NumPy.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Ranges: TypeAlias = tuple[int, ...]


def union(a: Ranges, b: Ranges) -> Ranges:
    if not (a and b):
        return a or b
    if len(b) > 2:
        return _combine(a, b, np.logical_or)
    first, last = bisect_left(a, b[0]), bisect_right(a, b[1])
    return a[:first] + b[first & 1 : 2 - (last & 1)] + a[last:]


def subtract(a: Ranges, b: Ranges) -> Ranges:
    if not (a and b):
        return a
    if len(b) > 2:
        return _combine(a, b, np.greater)
    first, last = bisect_left(a, b[0]), bisect_right(a, b[1])
    return a[:first] + b[1 - (first & 1) : 1 + (last & 1)] + a[last:]


def intersect(a: Ranges, b: Ranges) -> Ranges:
    if len(a) < len(b):
        a, b = b, a
    if not b:
        return b
    first, last = bisect_right(a, b[0]), bisect_left(a, b[-1])
    inside = b[: first & 1] + a[first:last] + b[len(b) - (last & 1) :]
    return _combine(inside, b, np.logical_and) if inside and len(b) > 2 else inside


def covers(a: Ranges, b: Ranges) -> bool:
    """`b` is not empty."""
    at = bisect_right(a, b[0])
    if not at & 1:
        return False
    return b[-1] <= a[at] or (len(b) > 2 and (a == b or not subtract(b, a)))


def size(ranges: Ranges) -> int:
    return sum(ranges[1::2]) - sum(ranges[::2])


def shifted(ranges: Ranges, distance: int) -> Ranges:
    return tuple([edge + distance for edge in ranges]) if distance else ranges


def _combine(a: Ranges, b: Ranges, keep: Callable[[Any, Any], Any]) -> Ranges:
    """Only the ranges of `a` that reach `b` are looked at."""
    first, last = bisect_left(a, b[0]) & ~1, (bisect_right(a, b[-1]) + 1) & ~1
    ours, theirs = np.array(a[first:last], np.int64), np.array(b, np.int64)
    edges = np.sort(np.concatenate((ours, theirs)), kind="stable")
    inside = keep(ours.searchsorted(edges, "right") & 1, theirs.searchsorted(edges, "right") & 1)
    changes = inside != np.concatenate(([False], inside[:-1]))
    return a[:first] + tuple(edges[changes].tolist()) + a[last:]
