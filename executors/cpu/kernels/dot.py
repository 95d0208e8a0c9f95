"""`dot` on BLAS. Float16 is widened a block at a time, so that it is read from memory once."""

from collections.abc import Callable

import numpy as np

from executors.cpu.kernels import halves
from executors.cpu.kernels.support import WORTHWHILE, Array


def run(reference: Callable[..., None], a: Array, b: Array, out: Array) -> None:
    if out.dtype == halves.HALF and a.size >= WORTHWHILE:
        blocks = (slice(start, start + halves.BLOCK) for start in range(0, a.size, halves.BLOCK))
        out[...] = sum(float(np.dot(halves.widened(a[block]), halves.widened(b[block]))) for block in blocks)
    else:
        reference(a, b, out)
