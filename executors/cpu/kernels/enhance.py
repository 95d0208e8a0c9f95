"""`enhance` in one pass over memory, where NumPy makes six."""

from collections.abc import Callable

from executors.cpu.kernels import halves
from executors.cpu.kernels.support import Array, compiled, map_elements


def run(reference: Callable[..., None], image: Array, out: Array) -> None:
    if not (map_elements(_loop, image, out) or halves.map_blocks(_loop, [image], out)):
        reference(image, out)


@compiled
def _loop(image: Array, out: Array) -> None:
    real = image.dtype.type
    for i in range(image.size):
        c = image[i]
        c = real(0) if c < real(0) else c  # comparisons, so that NaN passes through
        c = real(1) if c > real(1) else c
        out[i] = c * (real(0.5) + c * (real(1.5) - c))
