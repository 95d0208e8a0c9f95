"""`cast` between float16 and float32, as vector loops. NumPy's other conversions are that already."""

from collections.abc import Callable
from typing import Any

import numpy as np

from executors.cpu.kernels import halves
from executors.cpu.kernels.support import WORTHWHILE, Array, is_dense

_SINGLE = (np.dtype(np.float32),)


def run(reference: Callable[..., None], x: Array, dtype: np.dtype[Any], out: Array) -> None:
    suitable = x.size >= WORTHWHILE and x.shape == out.shape and not np.may_share_memory(x, out)
    if suitable and halves.is_dense_half(x) and is_dense(out, _SINGLE):
        halves.widen(x, out)
    elif suitable and is_dense(x, _SINGLE) and halves.is_dense_half(out):
        halves.narrow(x, out)
    else:
        reference(x, dtype, out)
