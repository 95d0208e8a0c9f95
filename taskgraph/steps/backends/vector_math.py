"""Elementary functions for numba's loops, as polynomials.

A call to the C library keeps LLVM from using vectors for the whole loop, which would make a fused `np.exp` several
times slower than NumPy's own. These have no calls and no branches, and are within a few units in the last place.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from taskgraph.steps.scalar.casts import widen
from taskgraph.steps.scalar.expressions import (
    F32,
    F64,
    DType,
    Expr,
    call,
    constant,
    convert,
    is_finite,
    is_nan,
    reinterpret,
    select,
    smaller,
)
from taskgraph.steps.statements import Function

_LN2 = math.log(2)
# The first has few enough bits that its product with an exponent is exact.
_LN2_PARTS = {F32: (0.693359375, -2.1219444005469058e-4), F64: (0.6931471803691238, 1.9082149292705877e-10)}


def with_vector_math(function: Function) -> Function:
    def replace(each: Expr) -> Expr | None:
        if each.op == "widen":
            return widen(*each.args)
        return _FUNCTIONS[each.value](*each.args) if each.op == "call" and each.value in _FUNCTIONS else None

    return function.rewritten(replace)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The lowest power comes first."""
    result = constant(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        result = call("fma", result, x, coefficient)
    return result


def _integer(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def _reduced(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Splits exp(x) into (1 + small) * a * b. The power of two is in halves, since it may overflow or be subnormal."""
    info, integer = np.finfo(x.dtype), _integer(x.dtype)
    limit = (info.maxexp + info.nmant + 2) * _LN2
    x = select(x > limit, limit, select(x < -limit, -limit, x))
    shifter = constant(1.5 * 2.0**info.nmant, x.dtype)  # adding it rounds to a whole number, in the lowest bits
    shifted = call("fma", x, 1 / _LN2, shifter)
    whole, exponent = shifted - shifter, reinterpret(shifted, integer) - reinterpret(shifter, integer)
    high, low = _LN2_PARTS[x.dtype]
    rest = call("fma", whole, -low, call("fma", whole, -high, x))
    series = [1 / math.factorial(n) for n in range(2, 8 if x.dtype == F32 else 14)]
    half = exponent >> 1
    a, b = (reinterpret(part + (info.maxexp - 1) << info.nmant, x.dtype) for part in (half, exponent - half))
    return call("fma", rest * rest, _polynomial(rest, series), rest), a, b


def _exp(x: Expr) -> Expr:
    small, a, b = _reduced(x)
    return (small + 1) * a * b


def _expm1(x: Expr) -> Expr:
    small, a, b = _reduced(x)
    return select(x > 40, (small + 1) * a * b, select(x.eq(0), x, call("fma", small, a * b, a * b - 1)))


def _tanh(x: Expr) -> Expr:
    grown = _expm1(2 * smaller(20, abs(x)))
    return select(is_nan(x), x, call("copysign", grown / (grown + 2), x))


def _log(x: Expr) -> Expr:
    """With x = m * 2**e and m near 1, log(m) is 2 atanh((m - 1) / (m + 1))."""
    info, integer = np.finfo(x.dtype), _integer(x.dtype)
    subnormal = x < float(info.tiny)
    bits = reinterpret(abs(select(subnormal, x * 2.0**info.nmant, x)), integer)
    exponent = bits - reinterpret(constant(math.sqrt(0.5), x.dtype), integer) >> info.nmant
    above = reinterpret(bits - (exponent << info.nmant), x.dtype) - 1
    whole = convert(convert(exponent, np.dtype(np.int32)), x.dtype) - select(
        subnormal, constant(info.nmant, x.dtype), 0
    )
    ratio = above / (above + 2)
    square = ratio * ratio
    tail = square * _polynomial(square, [2 / n for n in range(3, 11 if x.dtype == F32 else 23, 2)])
    high, low = _LN2_PARTS[x.dtype]
    result = call("fma", whole, high, above - call("fma", ratio, above - tail, whole * -low))
    return select(x > 0, select(is_finite(x), result, x), select(x.eq(0), constant(-np.inf, x.dtype), np.nan))


def _log1p(x: Expr) -> Expr:
    """The second term makes up for the rounding of 1 + x."""
    rounded = 1 + x
    corrected = _log(rounded) + select(is_finite(x) & (rounded > 0), (x - (rounded - 1)) / rounded, 0)
    return select(x.eq(0), x, corrected)


_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
}
