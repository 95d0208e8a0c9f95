"""The table of NumPy's element-wise ufuncs, as expressions.

NumPy chooses the dtypes, through `ufunc.resolve_dtypes`. The table for each kind of number then says how its loop
computes: integers wrap around, division rounds down, NaN wins a maximum, and float16 is rounded after every operation.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from taskgraph.steps.scalar import complexes
from taskgraph.steps.scalar.casts import cast
from taskgraph.steps.scalar.expressions import (
    BOOL,
    F16,
    F32,
    I32,
    I64,
    U8,
    U32,
    U64,
    DType,
    Expr,
    call,
    constant,
    convert,
    is_finite,
    is_inf,
    is_nan,
    join,
    larger,
    node,
    parts,
    reinterpret,
    select,
    smaller,
)

Table = dict[str, Callable[..., Any]]

COMPARING = frozenset({np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal})
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_SAME_AS = {"float_power": "power", "degrees": "rad2deg", "radians": "deg2rad"}
_LOGICAL: Table = {
    "logical_and": operator.and_,
    "logical_not": operator.invert,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
}
_LARGEST_MULTIPLIED = 8  # a higher power of a float would gather too many roundings


def knows(function: object) -> bool:
    name = function.__name__ if isinstance(function, np.ufunc) else ""
    is_listed = any(name in table for table in (_FLOATS, _INTEGERS, _LOGICAL, _MIRRORED, _SAME_AS))
    return is_listed and getattr(np, name, None) is function  # SciPy has an expm1 too


def is_supported(dtype: DType) -> bool:
    return dtype.kind in "biu" or dtype.char in "efdFD"


def apply(ufunc: np.ufunc, operands: Sequence[Expr], results: Sequence[DType]) -> list[Expr]:
    """The operands have the dtypes of one of the ufunc's loops, and `results` are that loop's."""
    name = _SAME_AS.get(ufunc.__name__, ufunc.__name__)
    if name in _MIRRORED:
        name, operands = _MIRRORED[name], operands[::-1]
    if name in _LOGICAL:
        return [_LOGICAL[name](*(cast(operand, BOOL) for operand in operands))]
    if name not in ("nextafter", "spacing"):
        operands = [cast(operand, F32) if operand.dtype == F16 else operand for operand in operands]
    kind = operands[0].dtype.kind
    if kind == "b":
        operands = operands if name in _BOOLEANS else [convert(operand, U8) for operand in operands]
        function = _BOOLEANS.get(name) or _INTEGERS[name]
    else:
        function = {"f": _FLOATS, "c": complexes.UFUNCS}.get(kind, _INTEGERS)[name]
    values = function(*operands)
    return [cast(*pair) for pair in zip(values if ufunc.nout > 1 else (values,), results, strict=True)]


def compute(ufunc: np.ufunc, *operands: Expr) -> Expr:
    """The ufunc's result for operands of any dtypes."""
    dtypes = ufunc.resolve_dtypes((*(operand.dtype for operand in operands), None))
    return apply(ufunc, list(map(cast, operands, dtypes)), dtypes[-1:])[0]


def constant_power(x: Expr, exponent: float) -> Expr | None:
    """`x ** exponent` without `pow`, where that is possible. `x` has the result's dtype."""
    kind = x.dtype.kind
    if exponent == 0:
        return constant(1, x.dtype)
    if kind in "fc" and exponent in (0.5, -1):
        return compute(np.sqrt if exponent > 0 else np.reciprocal, x)
    if not (0 < exponent <= {"f": _LARGEST_MULTIPLIED, "c": 3}.get(kind, 64) and exponent == int(exponent)):
        return None
    product = base = cast(x, F32) if x.dtype == F16 else x
    for bit in f"{int(exponent):b}"[1:]:
        product = compute(np.multiply, product, product)
        if bit == "1":
            product = compute(np.multiply, base, product)
    return cast(product, x.dtype)


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _wrapping(function: Callable[..., Expr], *operands: Expr) -> Expr:
    """Only unsigned arithmetic of at least 32 bits is sure to wrap around, in C and in numba."""
    dtype = operands[0].dtype
    return convert(function(*(convert(x, U64 if dtype.itemsize == 8 else U32) for x in operands)), dtype)


def _negate(x: Expr) -> Expr:
    return _wrapping(lambda bits: 0 - bits, x)


def _magnitude(x: Expr) -> Expr:
    return x if x.dtype.kind == "u" else select(x < 0, _negate(x), x)


def _truncating_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Zero for a divisor of zero. The smallest integer over -1 wraps around, where the processor would trap."""
    signed = a.dtype.kind == "i"
    if b.op == "constant" and b.value > 0:
        return a // b, a % b
    divisor = select(b.eq(0) | b.eq(-1) if signed else b.eq(0), 1, b)
    quotient = select(b.eq(-1), _negate(a), a // divisor) if signed else a // divisor
    return select(b.eq(0), 0, quotient), a % divisor


def _integer_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    quotient, rest = _truncating_divmod(a, b)
    if a.dtype.kind == "u":
        return quotient, rest
    rounded_up = rest.ne(0) & ((rest ^ b) < 0)
    return quotient - convert(rounded_up, a.dtype), rest + select(rounded_up, b, 0)


def _shift(a: Expr, count: Expr, left: bool) -> Expr:
    width = 8 * a.dtype.itemsize
    if count.op == "constant":
        within = constant(0 <= count.value < width, BOOL)
    else:
        within = convert(count, _unsigned(count.dtype)) < width
    count = select(within, count, width - 1)
    if left:
        return select(within, _wrapping(operator.lshift, a, count), 0)
    return a >> count if a.dtype.kind == "i" else select(within, a >> count, 0)


def _looping(function: str, a: Expr, b: Expr) -> Expr:
    """Calls one of the two functions that need a loop, which each backend defines on uint64."""
    return node("loop", U64, convert(a, U64), convert(b, U64), value=function)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    power = convert(_looping("integer_power", base, exponent), base.dtype)
    return power if base.dtype.kind == "u" else select((exponent < 0) & _magnitude(base).ne(1), 0, power)


def _gcd(a: Expr, b: Expr, multiple: bool = False) -> Expr:
    x, y = (convert(convert(_magnitude(each), _unsigned(a.dtype)), U64) for each in (a, b))
    divisor = _looping("gcd", x, y)
    return convert(x // larger(divisor, 1) * y if multiple else divisor, a.dtype)


def _bit_count(x: Expr) -> Expr:
    bits = convert(convert(_magnitude(x), _unsigned(x.dtype)), U64)
    bits = bits - (bits >> 1 & 0x5555555555555555)
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333)
    return ((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56


def _compare(function: Callable[[Expr, Any], Expr], a: Expr, b: Expr) -> Expr:
    """NumPy has loops that compare int64 with uint64 exactly."""
    if a.dtype == b.dtype:
        return function(a, b)
    negative, order = (a < 0, (0, 1)) if a.dtype == I64 else (b < 0, (1, 0))
    return select(negative, function(*map(constant, order)), function(convert(a, U64), convert(b, U64)))


def _integer_sign(x: Expr) -> Expr:
    positive = convert(x > 0, x.dtype)
    return positive if x.dtype.kind == "u" else positive - convert(x < 0, x.dtype)


def _integer_reciprocal(x: Expr) -> Expr:
    return select(x.eq(0), cast(constant(np.inf, F32), x.dtype), select(_magnitude(x).eq(1), x, 0))


def _float_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Python's, which works from the exact remainder: `floor(a / b)` would make 1.0 // 0.1 ten."""
    exact = call("fmod", a, b)
    adjust = exact.ne(0) & ((b < 0) ^ (exact < 0))
    rest = select(exact.eq(0), call("copysign", 0, b), select(adjust, exact + b, exact))
    nearly = (a - exact) / b - convert(adjust, a.dtype)
    below = call("floor", nearly)
    quotient = select(nearly.eq(0), call("copysign", 0, a / b), select(nearly - below > 0.5, below + 1, below))
    return select(b.eq(0), a / b, quotient), rest


def _log_add_exp(x: Expr, y: Expr, exp: str, scale: float) -> Expr:
    gap = x - y
    return select(x.eq(y), x + math.log(2) * scale, larger(x, y) + call("log1p", call(exp, -abs(gap))) * scale)


def _bits(x: Expr) -> Expr:
    return parts(x)[0] if x.dtype == F16 else reinterpret(x, _unsigned(x.dtype))


def _from_bits(bits: Expr, dtype: DType) -> Expr:
    return join(F16, [bits]) if dtype == F16 else reinterpret(bits, dtype)


def _sign_bit(x: Expr) -> Expr:
    return (_bits(x) >> 8 * x.dtype.itemsize - 1).ne(0)


def _nextafter(a: Expr, b: Expr) -> Expr:
    x, y = (cast(each, F32) if each.dtype == F16 else each for each in (a, b))
    stepped = select((x < y) ^ (x < 0), _bits(a) + 1, _bits(a) - 1)
    least = _bits(b) & 1 << 8 * a.dtype.itemsize - 1 | 1
    result = select(x.eq(y), b, _from_bits(select(x.eq(0), least, stepped), a.dtype))
    return select(is_nan(x) | is_nan(y), np.nan, result)


def _spacing(a: Expr) -> Expr:
    """NumPy steps away from zero, but in float16 always upwards."""
    away = constant(np.inf, a.dtype)
    if a.dtype != F16:
        away = select(a < 0, -away, away)
    return select(compute(np.isinf, a), np.nan, compute(np.subtract, _nextafter(a, away), a))


def _frexp(x: Expr) -> tuple[Expr, Expr]:
    info = np.finfo(x.dtype)
    subnormal = abs(x) < float(info.tiny)
    bits = _bits(select(subnormal, x * 2.0**info.nmant, x))
    field, of_half = (1 << info.nexp) - 1 << info.nmant, info.maxexp - 2
    exponent = convert((bits & field) >> info.nmant, I32) - of_half - convert(subnormal, I32) * info.nmant
    fraction = _from_bits(bits ^ (bits & field) | of_half << info.nmant, x.dtype)
    ordinary = is_finite(x) & x.ne(0)
    return select(ordinary, fraction, x), select(ordinary, exponent, 0)


def _ldexp(x: Expr, exponent: Expr) -> Expr:
    return node("call", x.dtype, x, convert(smaller(larger(exponent, -9999), 9999), I32), value="ldexp")


def _modf(x: Expr) -> tuple[Expr, Expr]:
    whole = call("trunc", x)
    return call("copysign", select(is_inf(x), 0, x - whole), x), whole


def _same(x: Expr) -> Expr:
    return x


_ORDER: Table = {"equal": Expr.eq, "less": operator.lt, "less_equal": operator.le, "not_equal": Expr.ne}

_BOOLEANS: Table = {
    **dict.fromkeys(("add", "bitwise_or", "fmax", "maximum"), operator.or_),
    **dict.fromkeys(("bitwise_and", "fmin", "minimum", "multiply"), operator.and_),
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
}

_INTEGERS: Table = {
    **{name: partial(_compare, function) for name, function in _ORDER.items()},
    **dict.fromkeys(("ceil", "conjugate", "floor", "positive", "trunc"), _same),
    **dict.fromkeys(("fmax", "maximum"), larger),
    **dict.fromkeys(("fmin", "minimum"), smaller),
    **dict.fromkeys(("isinf", "isnan"), lambda x: constant(False, BOOL)),
    "absolute": _magnitude,
    "add": partial(_wrapping, operator.add),
    "bitwise_and": operator.and_,
    "bitwise_count": _bit_count,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "divmod": _integer_divmod,
    "floor_divide": lambda a, b: _integer_divmod(a, b)[0],
    "fmod": lambda a, b: _truncating_divmod(a, b)[1],
    "gcd": _gcd,
    "invert": operator.invert,
    "isfinite": lambda x: constant(True, BOOL),
    "lcm": partial(_gcd, multiple=True),
    "left_shift": partial(_shift, left=True),
    "multiply": partial(_wrapping, operator.mul),
    "negative": _negate,
    "power": _integer_power,
    "reciprocal": _integer_reciprocal,
    "remainder": lambda a, b: _integer_divmod(a, b)[1],
    "right_shift": partial(_shift, left=False),
    "sign": _integer_sign,
    "square": lambda x: _wrapping(operator.mul, x, x),
    "subtract": partial(_wrapping, operator.sub),
}

_AS_IN_C = "cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmod log log10 log1p log2 rint sin sinh sqrt tan tanh"
_FLOATS: Table = {
    **_ORDER,
    **{name: partial(call, name) for name in (*_AS_IN_C.split(), "trunc")},
    **{f"arc{name}": partial(call, f"a{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    "absolute": abs,
    "add": operator.add,
    "conjugate": _same,
    "deg2rad": lambda x: x * (math.pi / 180),
    "divide": operator.truediv,
    "divmod": _float_divmod,
    "floor_divide": lambda a, b: _float_divmod(a, b)[0],
    "fmax": lambda a, b: select((a > b) | is_nan(b), a, b),
    "fmin": lambda a, b: select((a < b) | is_nan(b), a, b),
    "frexp": _frexp,
    "heaviside": lambda x, middle: select(x.eq(0), middle, select(is_nan(x), x, convert(x > 0, x.dtype))),
    "hypot": complexes.hypot,
    "isfinite": is_finite,
    "isinf": is_inf,
    "isnan": is_nan,
    "ldexp": _ldexp,
    "logaddexp": partial(_log_add_exp, exp="exp", scale=1),
    "logaddexp2": partial(_log_add_exp, exp="exp2", scale=1 / math.log(2)),
    "maximum": lambda a, b: select((a > b) | is_nan(a), a, b),
    "minimum": lambda a, b: select((a < b) | is_nan(a), a, b),
    "modf": _modf,
    "multiply": operator.mul,
    "negative": operator.neg,
    "nextafter": _nextafter,
    "positive": _same,
    "power": partial(call, "pow"),
    "rad2deg": lambda x: x * (180 / math.pi),
    "reciprocal": lambda x: 1 / x,
    "remainder": lambda a, b: _float_divmod(a, b)[1],
    "sign": lambda x: select(is_nan(x), x, convert(x > 0, x.dtype) - convert(x < 0, x.dtype)),
    "signbit": _sign_bit,
    "spacing": _spacing,
    "square": lambda x: x * x,
    "subtract": operator.sub,
}
