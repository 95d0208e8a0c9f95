"""Pieces of a task's value, which doesn't exist yet when a graph is planned.

Nothing is known of the value's type or shape, so two parts are apart only if their keys prove it for an array, a
list, a dict and a data frame alike. Each part becomes a box, and parts overlap when their boxes do. Each kind of key
has axes of its own, and a box is unbounded along those it says nothing about. So `t["a"]`, `t[0]` and `t[1:]` all
overlap, as they can in a record array or a data frame, and a key that isn't understood overlaps everything.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

UNBOUNDED = 1 << 62

Box = dict[Hashable, tuple[int, int]]  # a half-open range for each axis that is bounded

_MAX_DEPTH = 4  # later keys are ignored, which keeps the axes few


class Part(NamedTuple):
    """The value of a task, or `value[keys[0]][keys[1]]...`."""

    task: int
    keys: tuple[Any, ...]


def identity(part: Part) -> Hashable:
    """Equal for two parts only if they are the same data. The parts must outlive it."""
    return (part.task, *map(_frozen, part.keys))


def _frozen(key: Any) -> Hashable:
    if type(key) is str or type(key) is int or key is None:
        return key
    if type(key) is slice:
        return "slice", _frozen(key.start), _frozen(key.stop), _frozen(key.step)
    if type(key) is tuple:
        return "tuple", *map(_frozen, key)
    if _is_integer(key):
        return int(key)
    return str.__str__(key) if isinstance(key, str) else ("object", id(key))


def box_of(part: Part, labels: dict[str, int]) -> Box:
    """`labels` numbers the strings seen so far; share it among the parts to be compared."""
    box: Box = {}
    path = ""  # the kinds of the keys so far: what follows is comparable only after the same kinds
    for key in part.keys[:_MAX_DEPTH]:
        if isinstance(key, str):
            path += "s"
            label = labels.setdefault(key, len(labels))
            box[path] = label, label + 1
        elif _is_index(key):
            path += "i"
            box[path] = int(key), int(key) + 1
        else:
            _bound_positions(box, path, key if type(key) is tuple else (key,))
            break  # later keys count from this one's start, so they can't be compared
    return box


def boxes_meet(a: Box, b: Box) -> bool:
    return all(low < b[axis][1] and b[axis][0] < high for axis, (low, high) in a.items() if axis in b)


def box_covers(a: Box, b: Box) -> bool:
    return all(axis in b and low <= b[axis][0] and b[axis][1] <= high for axis, (low, high) in a.items())


def _bound_positions(box: Box, path: str, keys: tuple[Any, ...]) -> None:
    for axis, key in enumerate(keys):
        if key is Ellipsis:
            trailing = keys[axis + 1 :]
            if all(type(key) is slice or _is_integer(key) for key in trailing):
                for back, last in enumerate(trailing, -len(trailing)):
                    _bound_axis(box, (path, back), last)
        if type(key) is not slice and not _is_integer(key):
            return  # it may stand for any number of axes
        _bound_axis(box, (path, axis), key)


def _bound_axis(box: Box, axis: Hashable, key: Any) -> None:
    if type(key) is not slice:
        if _is_index(key):
            box[axis] = int(key), int(key) + 1
        return
    start, stop, step = 0 if key.start is None else key.start, key.stop, 1 if key.step is None else key.step
    if not (_is_integer(start) and (stop is None or _is_integer(stop)) and _is_index(step) and step):
        return
    low = int(start) if _is_index(start) else 0
    box[axis] = low, max(int(stop), low + 1) if _is_index(stop) else UNBOUNDED
    if step > 1 and _is_index(start):
        phase = low % int(step)
        box[axis, int(step)] = phase, phase + 1


def _is_integer(key: Any) -> bool:
    return type(key) is int or (isinstance(key, np.integer) and not isinstance(key, np.timedelta64))


def _is_index(key: Any) -> bool:
    """Whether it is an integer that counts from the front."""
    return _is_integer(key) and 0 <= int(key) < UNBOUNDED
