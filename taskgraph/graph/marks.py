"""Marks say how a task uses an argument. The order of tasks that share data is inferred from them."""

from typing import Any

import numpy as np

from taskgraph.access import Access
from taskgraph.errors import GraphError

_IMMUTABLE = (int, float, complex, str, bytes, frozenset, range, type(None), np.number, np.bool_)
_READ, _WRITE, _UPDATE, _ACCUMULATE = Access


class Mark:
    __slots__ = ("access", "target")

    def __init__(self, target: Any, access: Access) -> None:
        if type(target) is not np.ndarray:
            _check_target(target, access)
        self.target = target
        self.access = access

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
    return Mark(x, _READ)


def write(x: Any) -> Mark:
    """The task overwrites every element of `x`, and doesn't read what was there."""
    return Mark(x, _WRITE)


def update(x: Any) -> Mark:
    """The task reads and changes `x`."""
    return Mark(x, _UPDATE)


def accumulate(x: Any) -> Mark:
    """The task updates `x`, and may do so before or after its neighbours that also accumulate, but never with them."""
    return Mark(x, _ACCUMULATE)
