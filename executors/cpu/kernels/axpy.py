"""`axpy` in one pass over memory, with no temporary array."""

from collections.abc import Callable
from typing import Any

import numpy as np

from executors.cpu.kernels import halves
from executors.cpu.kernels.support import WORTHWHILE, Array, compiled_exactly, is_dense, is_same


def run(reference: Callable[..., None], alpha: Array, x: Array, y: Array, out: Array) -> None:
    if out.size < WORTHWHILE or not (_run_dense(alpha, x, y, out) or halves.map_blocks(reference, [alpha, x, y], out)):
        reference(alpha, x, y, out)


def _run_dense(alpha: Array, x: Array, y: Array, out: Array) -> bool:
    alike = x.shape == y.shape == out.shape and x.dtype == y.dtype == out.dtype
    if alpha.ndim or not (alike and is_dense(x) and is_dense(y) and is_dense(out)):
        return False
    scale, x, y, out = out.dtype.type(alpha), x.ravel(), y.ravel(), out.ravel()
    # A loop that finds its arrays overlap won't use vectors, so each update in place has its own.
    on_x, on_y = np.may_share_memory(x, out), np.may_share_memory(y, out)
    if not (on_x or on_y):
        _apart(scale, x, y, out)
    elif not on_x and is_same(y, out):
        _into_y(scale, x, out)
    elif not on_y and is_same(x, out):
        _into_x(scale, out, y)
    else:
        return False
    return True


@compiled_exactly
def _apart(alpha: Any, x: Array, y: Array, out: Array) -> None:
    for i in range(out.size):
        out[i] = alpha * x[i] + y[i]


@compiled_exactly
def _into_y(alpha: Any, x: Array, y: Array) -> None:
    for i in range(y.size):
        y[i] = alpha * x[i] + y[i]


@compiled_exactly
def _into_x(alpha: Any, x: Array, y: Array) -> None:
    for i in range(x.size):
        x[i] = alpha * x[i] + y[i]
