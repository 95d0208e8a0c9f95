"""`relu` as a vector loop. NumPy's `maximum` leaves its fast path when one operand is a scalar."""

from collections.abc import Callable

from executors.cpu.kernels.support import Array, compiled, map_elements

_WORTHWHILE = 4096  # elements; below this, NumPy has finished before the layout has been checked


def run(reference: Callable[..., None], x: Array, out: Array) -> None:
    if x.size < _WORTHWHILE or not map_elements(_loop, x, out):
        reference(x, out)


@compiled
def _loop(x: Array, out: Array) -> None:
    zero = x.dtype.type(0)
    for i in range(x.size):
        out[i] = zero if x[i] <= zero else x[i]
