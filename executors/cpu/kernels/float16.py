"""Converts between float16 and float32, so that kernels can compute float16 results in float32.

NumPy converts one element at a time and numba has no float16, so these loops work on the bits. They have no branches,
so LLVM vectorises them, and they need no conversion instructions, which some processors lack.
"""

from collections.abc import Callable, Sequence

import numpy as np

from executors.cpu.kernels import MIN_COMPILED_SIZE
from executors.cpu.kernels.support import Array, compiled_exactly, is_dense

HALF = np.dtype(np.float16)

_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL = (127 - 14) << 23  # these three are float32 bits
_TOO_LARGE = (127 + 16) << 23
_INFINITY = 255 << 23


def is_dense_half(array: Array) -> bool:
    return is_dense(array, (HALF,))


def widen(x: Array, out: Array) -> None:
    """Dense float16 to dense float32. The arrays must not overlap."""
    _widen(x.reshape(-1).view(np.uint16), out.reshape(-1).view(np.int32))


def narrow(x: Array, out: Array) -> None:
    """Dense float32 to dense float16, rounding to nearest, ties to even. The arrays must not overlap."""
    _narrow(x.reshape(-1).view(np.int32), out.reshape(-1).view(np.uint16))


def widened(x: Array) -> Array:
    """A dense float32 copy."""
    wide = np.empty(x.shape, np.float32)
    if x.dtype == HALF and x.size >= MIN_COMPILED_SIZE:
        widen(np.require(x, requirements=["C", "A", "E"]), wide)
    else:
        wide[...] = x
    return wide


def through_float32(function: Callable[..., None], inputs: Sequence[Array], out: Array) -> None:
    """Calls `function(*inputs, out)` on float32 copies, and rounds its result into `out`, which is float16."""
    wide = np.empty(out.shape, np.float32)
    function(*map(widened, inputs), wide)
    if out.size >= MIN_COMPILED_SIZE and is_dense_half(out):
        narrow(wide, out)
    else:
        out[...] = wide


@compiled_exactly
def _widen(x: Array, out: Array) -> None:
    for i in range(x.size):
        magnitude = np.int32(x[i] & 0x7FFF)
        normal = np.int32((magnitude << 13) + (2 * _REBIAS if magnitude >= 0x7C00 else _REBIAS))
        subnormal = np.float32(np.float32(magnitude) * np.float32(2.0**-24)).view(np.int32)
        out[i] = np.int32((x[i] & 0x8000) << 16) | (subnormal if magnitude < 0x400 else normal)


@compiled_exactly
def _narrow(x: Array, out: Array) -> None:
    for i in range(x.size):
        magnitude = np.int32(x[i] & 0x7FFFFFFF)
        odd = (magnitude >> 13) & 1
        normal = np.int32(np.int32(magnitude - _REBIAS + 0xFFF + odd) >> 13)
        # Floats near 0.5 are as far apart as subnormal halves, so adding it does the rounding.
        shifted = np.float32(np.int32(magnitude).view(np.float32) + np.float32(0.5))
        subnormal = np.int32(shifted.view(np.int32) - (126 << 23))
        finite = subnormal if magnitude < _SMALLEST_NORMAL else normal
        special = np.int32(0x7E00 if magnitude > _INFINITY else 0x7C00)
        out[i] = ((x[i] >> 16) & 0x8000) | (finite if magnitude < _TOO_LARGE else special)
