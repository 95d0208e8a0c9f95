"""`matmul` on BLAS. BLAS has no float16, so such inputs are first widened, by a faster loop than NumPy's."""

from collections.abc import Callable

from executors.cpu.kernels import float16
from executors.cpu.kernels.support import Array


def run(reference: Callable[..., None], a: Array, b: Array, out: Array) -> None:
    if out.dtype == float16.HALF:
        float16.through_float32(reference, [a, b], out)
    else:
        reference(a, b, out)
