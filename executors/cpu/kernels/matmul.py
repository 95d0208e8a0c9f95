"""`matmul` on BLAS, which has no float16: that is widened first, by a faster loop than NumPy's."""

from collections.abc import Callable

from executors.cpu.kernels import halves
from executors.cpu.kernels.support import Array


def run(reference: Callable[..., None], a: Array, b: Array, out: Array) -> None:
    if out.dtype == halves.HALF:
        halves.through_float32(reference, [a, b], out)
    else:
        reference(a, b, out)
