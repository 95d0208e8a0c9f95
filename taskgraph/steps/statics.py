"""Static arguments: those that are neither arrays nor numbers, such as an `axis` of None, a flag or a function.

The body sees them as they are, so they become part of its code, and each value needs a program of its own.
"""

import dataclasses
import enum
import inspect
from functools import partial
from types import EllipsisType
from typing import Any

import numpy as np

from taskgraph.graph.op import Op

_IMMUTABLE = EllipsisType | str | bytes | range | enum.Enum | type | np.dtype | np.ufunc | Op


class Mutable(Exception):
    """A value could change with no change to its key. The argument is that value."""


def key_of(value: Any) -> Any:
    """Equal only for values that the body can't tell apart, which 1 and 1.0, or 0.0 and -0.0, are not."""
    if value is None or isinstance(value, _IMMUTABLE):
        return type(value), value
    if isinstance(value, int | float | complex | np.number | np.bool_):
        return type(value), repr(value)
    if (fields := _fields(value)) is not None:
        return type(value), *map(key_of, fields)
    if inspect.ismodule(value) or inspect.isfunction(value) or hasattr(value, "__wrapped__"):  # or NumPy's, or numba's
        return value
    raise Mutable(value)


def _fields(value: Any) -> Any:
    if isinstance(value, tuple | frozenset):
        return value
    if type(value) is slice:
        return value.start, value.stop, value.step
    if type(value) is partial:
        return value.func, value.args, *value.keywords.items()
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if inspect.isbuiltin(value):
        return value.__self__, value.__name__
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None
