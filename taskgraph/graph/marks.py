"""Marks say how a task uses an argument. The order of tasks that share data is inferred from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from taskgraph.access import Access
from taskgraph.errors import GraphError

_IMMUTABLE = (int, float, complex, str, bytes, frozenset, range, type(None), np.number, np.bool_)
_READ, _WRITE, _UPDATE, _ACCUMULATE = Access


class Mark:
    """Made by the four functions below. They fill it in themselves, as a constructor would double their cost."""

    __slots__ = ("access", "target")  # `core.adding` reads these too
    target: Any
    access: Access

    def __repr__(self) -> str:
        return f"{self.access.name.lower()}({self.target!r})"


@dataclass(frozen=True, eq=False, slots=True)
class At:
    """The task touches only this part of its argument."""

    key: Any


@dataclass(frozen=True, eq=False, slots=True)
class Reducer:
    """How private copies of an argument start, and how they are combined."""

    combine: Callable[..., Any]
    identity: Any  # None for the ufunc's own


DETAILS = (At, Reducer)  # on its way to the table, one of these follows an operand's keys


class DetailedMark(Mark):
    __slots__ = ("detail",)

    def __init__(self, target: Any, access: Access, detail: At | Reducer) -> None:
        _check_target(target, access)
        self.target, self.access, self.detail = target, access, detail


def _check_target(target: Any, access: Access) -> None:
    if isinstance(target, Mark):
        raise GraphError("this argument is marked twice; give it one mark")
    if access.writes and isinstance(target, _IMMUTABLE):
        hint = " (a[i] is a copy of an element; a[i:i + 1] is a view)" if isinstance(target, np.generic) else ""
        raise GraphError(f"a task can't {access.name.lower()} a {type(target).__name__}, which is immutable{hint}")


def read(x: Any, at: Any = None) -> Mark:
    """The task only reads `x`. This is what an unmarked argument means. With `at`, it reads only `x[at]`."""
    if at is not None:
        return DetailedMark(x, _READ, At(at))
    if type(x) is not ndarray:
        _check_target(x, _READ)
    mark = Mark()
    mark.target, mark.access = x, _READ
    return mark


def write(x: Any, at: Any = None) -> Mark:
    """The task overwrites every element of `x`, or of `x[at]`, and doesn't read what was there."""
    if at is not None:
        return DetailedMark(x, _WRITE, At(at))
    if type(x) is not ndarray:
        _check_target(x, _WRITE)
    mark = Mark()
    mark.target, mark.access = x, _WRITE
    return mark


def update(x: Any, at: Any = None) -> Mark:
    """The task reads and changes `x`. With `at`, it is given all of `x` and touches only `x[at]`."""
    if at is not None:
        return DetailedMark(x, _UPDATE, At(at))
    if type(x) is not ndarray:
        _check_target(x, _UPDATE)
    mark = Mark()
    mark.target, mark.access = x, _UPDATE
    return mark


def accumulate(x: Any, combine: Callable[..., Any] | None = None, identity: Any = None) -> Mark:
    """The task updates `x`, and may do so before or after its neighbours that also accumulate, but never with them.

    With `combine`, such as `np.add`, they do run together. Each worker or device updates a private array that starts as
    `identity`, by default the ufunc's, and `x` becomes `combine(x, private)` for each of those before its next use.
    """
    if combine is not None or identity is not None:
        return DetailedMark(x, _ACCUMULATE, _reducer(combine, identity))
    if type(x) is not ndarray:
        _check_target(x, _ACCUMULATE)
    mark = Mark()
    mark.target, mark.access = x, _ACCUMULATE
    return mark


def _reducer(combine: Any, identity: Any) -> Reducer:
    if combine is None:
        raise GraphError("identity= is what a private array starts as, so it needs combine=, such as np.add")
    if not callable(combine) or (isinstance(combine, np.ufunc) and (combine.nin, combine.nout) != (2, 1)):
        raise GraphError(f"combine= takes a function of two arrays, such as np.add, not {combine!r}")
    if identity is None and getattr(combine, "identity", None) is None:
        name = getattr(combine, "__name__", type(combine).__name__)
        raise GraphError(f"{name} has no identity of its own; give identity=, the value that combining ignores")
    return Reducer(combine, identity)
