"""Marks say how a task uses an argument. The order of tasks that share data is inferred from them."""

from typing import Any

import numpy as np
from numpy import ndarray

from taskgraph.access import Access
from taskgraph.errors import GraphError

_IMMUTABLE = (int, float, complex, str, bytes, frozenset, range, type(None), np.number, np.bool_)
_READ, _WRITE, _UPDATE, _ACCUMULATE = Access


class Mark:
    """Made by the four functions below. They fill it in themselves, as a constructor would double their cost."""

    __slots__ = ("access", "target")
    target: Any
    access: Access

    def __repr__(self) -> str:
        return f"{self.access.name.lower()}({self.target!r})"


def _check_target(target: Any, access: Access) -> None:
    if isinstance(target, Mark):
        raise GraphError("this argument is marked twice; give it one mark")
    if access.writes and isinstance(target, _IMMUTABLE):
        hint = " (a[i] is a copy of an element; a[i:i + 1] is a view)" if isinstance(target, np.generic) else ""
        raise GraphError(f"a task can't {access.name.lower()} a {type(target).__name__}, which is immutable{hint}")


def read(x: Any) -> Mark:
    """The task only reads `x`. This is what an unmarked argument means."""
    if type(x) is not ndarray:
        _check_target(x, _READ)
    mark = Mark()
    mark.target, mark.access = x, _READ
    return mark


def write(x: Any) -> Mark:
    """The task overwrites every element of `x`, and doesn't read what was there."""
    if type(x) is not ndarray:
        _check_target(x, _WRITE)
    mark = Mark()
    mark.target, mark.access = x, _WRITE
    return mark


def update(x: Any) -> Mark:
    """The task reads and changes `x`."""
    if type(x) is not ndarray:
        _check_target(x, _UPDATE)
    mark = Mark()
    mark.target, mark.access = x, _UPDATE
    return mark


def accumulate(x: Any) -> Mark:
    """The task updates `x`, and may do so before or after its neighbours that also accumulate, but never with them."""
    if type(x) is not ndarray:
        _check_target(x, _ACCUMULATE)
    mark = Mark()
    mark.target, mark.access = x, _ACCUMULATE
    return mark
