"""`sum` as a vector loop. Blocks are added up apart, and their totals in float64, so a long sum stays accurate."""

from collections.abc import Callable
from typing import Any

from executors.cpu.kernels import halves
from executors.cpu.kernels.support import WORTHWHILE, Array, compiled_exactly, compiled_sum, is_dense

_BLOCK = 1024


def run(reference: Callable[..., None], x: Array, out: Array) -> None:
    if x.size >= WORTHWHILE and is_dense(x):
        out[...] = _total(x.ravel())
    elif x.size >= WORTHWHILE and halves.is_dense_half(x):
        flat = x.ravel()
        out[...] = sum(_total(halves.widened(flat[i : i + halves.BLOCK])) for i in range(0, x.size, halves.BLOCK))
    else:
        reference(x, out)


@compiled_exactly
def _total(x: Array) -> float:
    total = 0.0
    for outer in range(0, x.size, _BLOCK * _BLOCK):
        blocks = 0.0
        for start in range(outer, min(outer + _BLOCK * _BLOCK, x.size), _BLOCK):
            blocks += _block_total(x[start : start + _BLOCK])
        total += blocks
    return total


@compiled_sum
def _block_total(x: Array) -> Any:
    total = x.dtype.type(0)
    for i in range(x.size):
        total += x[i]
    return total
