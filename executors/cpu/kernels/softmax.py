"""`softmax` as vector loops over one row at a time, so that memory is read and written once."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from executors.cpu.kernels import MIN_COMPILED_SIZE, float16
from executors.cpu.kernels.support import Array, compiled, compiled_sum, is_dense

_SERIES = tuple(1 / math.factorial(n) for n in reversed(range(14)))  # of exp, highest power first
_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_LN2_LOW = -2.1219444005469058e-4
_BLOCK = 1024  # exponentials are summed in blocks, and the blocks in float64, to limit rounding


def run(reference: Callable[..., None], x: Array, out: Array) -> None:
    if x.size < MIN_COMPILED_SIZE or x.shape != out.shape or x.dtype.kind == "c":
        reference(x, out)
    elif out.dtype == float16.HALF:
        float16.through_float32(partial(run, reference), [x], out)
    elif is_dense(x) and is_dense(out):
        rows = (x.copy() if np.may_share_memory(x, out) else x).reshape(-1, x.shape[-1])
        _softmax(rows, rows.view(f"i{x.itemsize}"), out.reshape(rows.shape))
    else:
        reference(x, out)


@compiled
def _softmax(x: Array, bits: Array, out: Array) -> None:
    real = x.dtype.type
    for row in range(len(x)):
        values, powers = x[row], out[row]
        top = _largest(bits[row], values[0])
        for i in range(values.size):
            powers[i] = _exp(values[i] - top, real)
        total = 0.0
        for start in range(0, values.size, _BLOCK):
            total += _total(powers[start : start + _BLOCK])
        scale = real(1 / total)
        for i in range(values.size):
            powers[i] *= scale


@compiled
def _largest(bits: Array, like: Any) -> Any:
    """The maximum of a row, comparing floats as integers, because NaN's rules stop LLVM vectorising a float max."""
    integer = bits.dtype.type
    magnitude = np.iinfo(bits.dtype).max
    top = integer(np.iinfo(bits.dtype).min)
    for i in range(bits.size):
        top = max(top, integer(bits[i] ^ magnitude if bits[i] < 0 else bits[i]))
    return _from_bits(top ^ magnitude if top < 0 else top, like)


@compiled
def _exp(x: Any, real: Any) -> Any:
    """exp(x) for x <= 0. Calling the C library would stop the surrounding loop from being vectorised."""
    single = isinstance(x, np.float32)
    vanishes = x < real(-104 if single else -746)
    bounded = real(0) if vanishes else x
    whole = np.rint(bounded * real(1 / math.log(2)))
    rest = bounded - whole * real(_LN2_HIGH) - whole * real(_LN2_LOW)
    power = real(0)
    for n in range(6 if single else 0, len(_SERIES)):  # as many terms as the precision can show
        power = power * rest + real(_SERIES[n])
    exponent = np.int32(whole if whole < 0 else real(0))
    half = np.int32(exponent >> 1)  # in two steps, since 2**exponent may be subnormal
    return real(0) if vanishes else power * _two_to(half, x) * _two_to(np.int32(exponent - half), x)


@compiled
def _two_to(exponent: Any, like: Any) -> Any:
    return _from_bits((exponent + 127) << 23 if isinstance(like, np.float32) else (exponent + 1023) << 52, like)


@compiled
def _from_bits(bits: Any, like: Any) -> Any:
    if isinstance(like, np.float32):
        return np.int32(bits).view(np.float32)
    return np.int64(bits).view(np.float64)


@compiled_sum
def _total(x: Array) -> Any:
    total = x.dtype.type(0)
    for i in range(x.size):
        total += x[i]
    return total
