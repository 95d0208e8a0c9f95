"""`add` and `multiply`. NumPy runs them at the speed of memory, except in float16."""

from collections.abc import Callable

from executors.cpu.kernels import halves
from executors.cpu.kernels.support import WORTHWHILE, Array


def run(reference: Callable[..., None], a: Array, b: Array, out: Array) -> None:
    if out.size < WORTHWHILE or not halves.map_blocks(reference, [a, b], out):
        reference(a, b, out)
