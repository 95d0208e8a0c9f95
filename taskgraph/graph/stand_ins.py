"""Stand-ins for values that don't exist yet: arrays with the right shape and dtype, in the memory of one element."""

import functools
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from taskgraph.graph.arguments import view_of


def stand_in(value: Any) -> Any:
    """The stand-in for an array, or for a tuple with arrays. None for any other value."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return hollow(value.shape, value.dtype)
    if type(value) is tuple and any(isinstance(item, np.ndarray) for item in value):
        return tuple(stand_in(item) if isinstance(item, np.ndarray) else None for item in value)
    return None


@functools.lru_cache(maxsize=1024)
def hollow(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    return as_strided(np.zeros(1, dtype), shape, (0,) * len(shape))


def narrowed(value: Any, keys: tuple[Any, ...]) -> Any:
    """`value[keys[0]][keys[1]]...` for a stand-in, or None if that can't be told."""
    for key in keys:
        if isinstance(value, np.ndarray):
            value = view_of(value, key)
        elif type(value) is tuple and type(key) is int and -len(value) <= key < len(value):
            value = value[key]
        else:
            return None
    return value
