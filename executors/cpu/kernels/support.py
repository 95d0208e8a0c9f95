"""Decorators and layout checks shared by the compiled kernels.

A kernel may call only compiled functions in this folder, because the cache is invalidated by edits to no other.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from taskgraph.device import jit, jit_callee, jit_entry

Array: TypeAlias = NDArray[Any]

_NATIVE_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles on first call, to run without the GIL. Multiply-adds may fuse; NaN and infinity keep their meaning."""
    return _compile(function, {"contract"})


def compiled_exactly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Every step is rounded as written."""
    return _compile(function, False)


def compiled_sum(function: Callable[..., Any]) -> Callable[..., Any]:
    """Terms may be added in any order, so that a sum can be vectorised."""
    return _compile(function, {"contract", "reassoc"})


def entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `compiled`, but quicker to compile, for a function that keeps to the limits of `jit_entry`."""
    dispatcher: Callable[..., Any] = jit_entry(function, nogil=True, fastmath={"contract"})
    return dispatcher


def callee(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that an `entry` calls."""
    return jit_callee(function, fastmath={"contract"})


def _compile(function: Callable[..., Any], fastmath: set[str] | bool) -> Callable[..., Any]:
    dispatcher: Callable[..., Any] = jit(function, nogil=True, error_model="numpy", fastmath=fastmath)
    return dispatcher


def is_dense(array: Array, dtypes: tuple[np.dtype[Any], ...] = _NATIVE_FLOATS) -> bool:
    """Whether the array is a plain, contiguous, aligned ndarray with one of these dtypes."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype in dtypes and type(array) is np.ndarray
