"""`relu` as a vector loop. NumPy's `maximum` leaves its fast path when one operand is a scalar."""

from collections.abc import Callable

from executors.cpu.kernels import halves
from executors.cpu.kernels.support import WORTHWHILE, Array, compiled, map_elements


def run(reference: Callable[..., None], x: Array, out: Array) -> None:
    if x.size < WORTHWHILE or not (map_elements(_loop, x, out) or halves.map_blocks(_loop, [x], out)):
        reference(x, out)


@compiled
def _loop(x: Array, out: Array) -> None:
    zero = x.dtype.type(0)
    for i in range(x.size):
        out[i] = zero if x[i] <= zero else x[i]
