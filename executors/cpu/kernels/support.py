"""What the compiled kernels share. Compiled code calls only this folder, since the cache watches no other."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from taskgraph.device import jit

Array: TypeAlias = NDArray[Any]

WORTHWHILE = 4096  # elements; below this, NumPy has finished before the layout has been checked

_NATIVE_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles on first call, to run without the GIL. Multiply-adds may fuse; NaN and infinity keep their meaning."""
    return _compile(function, {"contract"})


def compiled_exactly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Every step is rounded as written."""
    return _compile(function, False)


def compiled_sum(function: Callable[..., Any]) -> Callable[..., Any]:
    """Terms may be added in any order, which a sum needs if it is to use vectors."""
    return _compile(function, {"contract", "reassoc"})


def _compile(function: Callable[..., Any], fastmath: set[str] | bool) -> Callable[..., Any]:
    dispatcher: Callable[..., Any] = jit(function, nogil=True, error_model="numpy", fastmath=fastmath)
    return dispatcher


def is_dense(array: Array, dtypes: tuple[np.dtype[Any], ...] = _NATIVE_FLOATS) -> bool:
    """Whether a compiled loop can treat it as one run of float32 or float64, or else of `dtypes`."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype in dtypes and type(array) is np.ndarray


def is_same(a: Array, b: Array) -> bool:
    """Whether two dense arrays of one size and dtype are the same memory."""
    return a is b or a.ctypes.data == b.ctypes.data


def map_elements(loop: Callable[[Array, Array], None], x: Array, out: Array) -> bool:
    """Runs a one-dimensional `loop(x, out)` if both are laid out alike, and returns whether it did."""
    if not (is_dense(x) and is_dense(out)):
        x, out = x.T, out.T
        if not (is_dense(x) and is_dense(out)):
            return False
    if np.may_share_memory(x, out):
        out[...] = x  # NumPy allows for any overlap, and skips the copy if they are the same view
        _in_place(loop, out.ravel())
    else:
        loop(x.ravel(), out.ravel())
    return True


def _in_place(loop: Callable[[Array, Array], None], values: Array, block: int = 1 << 15) -> None:
    """A block at a time through a copy that stays in cache: a loop that finds its arrays overlap won't use vectors."""
    for start in range(0, values.size, block):
        part = values[start : start + block]
        loop(part.copy(), part)
