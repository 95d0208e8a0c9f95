"""NumPy's ufuncs on complex numbers, in terms of their real parts.

Infinities and NaNs follow Annex G of the C standard, as NumPy does. The inverse functions use the formulas of Kahan's
"Branch Cuts for Complex Elementary Functions", which keep the sign of a zero on a cut.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from taskgraph.steps.scalar.expressions import (
    I32,
    Expr,
    Operand,
    call,
    constant,
    convert,
    is_finite,
    is_inf,
    is_nan,
    join,
    parts,
    select,
)

_LN2 = math.log(2)
_MULTIPLIED_BELOW = 100  # NumPy computes smaller whole powers by multiplying


def make(x: Operand, y: Operand) -> Expr:
    real = next(part.dtype for part in (x, y) if isinstance(part, Expr))
    pair = [part if isinstance(part, Expr) else constant(part, real) for part in (x, y)]
    return join(np.dtype(f"c{2 * real.itemsize}"), pair)


def _each(function: Callable[..., Expr], *values: Expr) -> Expr:
    return make(*map(function, *map(parts, values)))


def _copysign(x: Operand, y: Expr) -> Expr:
    return call("copysign", x, y)


def multiply(a: Expr, b: Expr) -> Expr:
    (x, y), (u, v) = parts(a), parts(b)
    return make(x * u - y * v, x * v + y * u)


def _multiply_keeping_infinity(a: Expr, b: Expr) -> Expr:
    """C's product, which is infinite where a factor is, even if the plain formula gives NaN in both parts."""

    def direction(z: Expr) -> Expr:
        infinite = is_inf(parts(z)[0]) | is_inf(parts(z)[1])
        return _each(lambda x: select(infinite | is_nan(x), _copysign(convert(is_inf(x), x.dtype), x), x), z)

    plain = multiply(a, b)
    x, y = parts(plain)
    infinite = reduce(Expr.__or__, map(is_inf, (*parts(a), *parts(b))))
    recovered = _each(lambda part: part * np.inf, multiply(direction(a), direction(b)))
    return select(is_nan(x) & is_nan(y) & infinite, recovered, plain)


def divide(a: Expr, b: Expr) -> Expr:
    """Smith's method, which doesn't overflow where the quotient is finite."""
    (x, y), (u, v) = parts(a), parts(b)
    wide = abs(u) >= abs(v)
    large, small = select(wide, u, v), select(wide, v, u)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    quotient = make(
        select(wide, x + y * ratio, x * ratio + y) * scale, select(wide, y - x * ratio, y * ratio - x) * scale
    )
    return select(u.eq(0) & v.eq(0), make(x * np.inf, y * np.inf), quotient)


def reciprocal(z: Expr) -> Expr:
    x, y = parts(z)
    wide = abs(y) <= abs(x)
    large, small = select(wide, x, y), select(wide, y, x)
    ratio = small / large
    divisor = large + small * ratio
    return make(select(wide, 1, ratio) / divisor, -select(wide, ratio, 1) / divisor)


def hypot(x: Expr, y: Expr) -> Expr:
    """The C library's would keep a loop from using vectors."""
    wide = abs(x) > abs(y)
    large, small = select(wide, abs(x), abs(y)), select(wide, abs(y), abs(x))
    ratio = small / select(large.eq(0), 1, large)
    return select(is_inf(x) | is_inf(y), np.inf, large * call("sqrt", 1 + ratio * ratio))


def _sign(z: Expr) -> Expr:
    x, y = parts(z)
    size = hypot(x, y)
    infinite = select(is_inf(x), make(_copysign(1, x), 0), make(0, _copysign(1, y)))
    infinite = select(is_inf(x) & is_inf(y), constant(complex(np.nan, np.nan), z.dtype), infinite)
    return select(size.eq(0), 0, select(is_inf(size), infinite, make(x / size, y / size)))


def _is_huge(x: Expr, y: Expr) -> Expr:
    limit = float(np.finfo(x.dtype).max) / 4
    return (abs(x) > limit) | (abs(y) > limit)


def sqrt(z: Expr) -> Expr:
    x, y = parts(z)
    huge = _is_huge(x, y)
    shrink = select(huge, constant(0.25, x.dtype), 1)
    root = call("sqrt", (abs(x * shrink) + hypot(x * shrink, y * shrink)) * 0.5)
    root = select(huge, root * 2, root)
    other = select(root.eq(0), 0, abs(y) / (root * 2))
    root = select(is_inf(x), np.inf, root)
    result = make(select(x >= 0, root, other), _copysign(select(x >= 0, other, root), y))
    return select(is_inf(y), make(np.inf, y), result)


def _is_near_overflow(x: Expr) -> Expr:
    """Whether exp(x) may overflow although its product with a sine doesn't."""
    return x > math.log(np.finfo(x.dtype).max) - 1


def exp(z: Expr) -> Expr:
    x, y = parts(z)
    near = _is_near_overflow(x)
    first = call("exp", select(near, x * 0.5, x))
    second = select(near, first, 1)
    result = make(first * call("cos", y) * second, select(y.eq(0), y, first * call("sin", y) * second))
    return select(is_inf(x) & ~is_finite(y), select(x > 0, make(x, np.nan), 0), result)


def _log_size(x: Expr, y: Expr) -> Expr:
    huge = _is_huge(x, y)
    shrink = select(huge, constant(0.5, x.dtype), 1)
    size = hypot(x * shrink, y * shrink)
    wide = abs(x) > abs(y)
    large, small = select(wide, x, y), select(wide, y, x)
    near_one = call("log1p", (large - 1) * (large + 1) + small * small) * 0.5
    return select((size > 0.7) & (size < 1.4), near_one, call("log", size) + select(huge, constant(_LN2, x.dtype), 0))


def log(z: Expr) -> Expr:
    x, y = parts(z)
    return make(_log_size(x, y), call("atan2", y, x))


def _log1p(z: Expr) -> Expr:
    x, y = parts(z)
    return make(call("log", hypot(x + 1, y)), call("atan2", y, x + 1))


def _expm1(z: Expr) -> Expr:
    x, y = parts(z)
    half = call("sin", y * 0.5)
    return make(call("expm1", x) * call("cos", y) - 2 * half * half, call("exp", x) * call("sin", y))


def _power(z: Expr, exponent: Expr) -> Expr:
    (x, y), (u, v) = parts(z), parts(exponent)
    whole = v.eq(0) & (abs(u) < _MULTIPLIED_BELOW) & u.eq(call("trunc", u))
    count = convert(select(whole, abs(u), 0), I32)
    one = constant(1, z.dtype)
    product, square = one, z
    for bit in range(_MULTIPLIED_BELOW.bit_length()):
        product = select((count & 1 << bit).ne(0), multiply(product, square), product)
        square = multiply(square, square)
    product = select(u < 0, divide(one, product), product)
    square = multiply(z, z)
    product = select(u.eq(1), z, select(u.eq(2), square, select(u.eq(3), multiply(z, square), product)))
    result = select(whole, product, exp(_multiply_keeping_infinity(exponent, log(z))))
    of_zero = select(u > 0, 0, constant(complex(np.nan, np.nan), z.dtype))
    return select(u.eq(0) & v.eq(0), one, select(x.eq(0) & y.eq(0), of_zero, result))


def _hyperbolic(z: Expr, odd: bool) -> Expr:
    """sinh if `odd`, and otherwise cosh."""
    x, y = parts(z)
    near = _is_near_overflow(abs(x))
    root = select(near, call("exp", abs(x) * 0.5), 1)
    sinh, cosh = select(near, _copysign(root * 0.5, x), call("sinh", x)), select(near, root * 0.5, call("cosh", x))
    first, second = (sinh, cosh) if odd else (cosh, sinh)
    real, imaginary = first * call("cos", y) * root, second * call("sin", y) * root
    lost = ~is_finite(y)
    real = select(is_inf(x) & lost, np.inf, real)
    if odd:
        return make(select(x.eq(0) & lost, x, real), select(y.eq(0), y, imaginary))
    return make(real, select(y.eq(0) | (x.eq(0) & lost), _zero_like(x, y), imaginary))


def _zero_like(x: Expr, y: Expr) -> Expr:
    """A zero with the sign of x * y."""
    return _copysign(0, x) * _copysign(1, y)


def _tanh(z: Expr) -> Expr:
    x, y = parts(z)
    sinh, cosh, sin, cos = (call(name, part) for name, part in (("sinh", x), ("cosh", x), ("sin", y), ("cos", y)))
    divisor = sinh * sinh + cos * cos
    result = make(select(x.eq(0), x, sinh * cosh / divisor), select(y.eq(0), y, sin * cos / divisor))
    far = make(_copysign(1, x), 4 * sin * cos * call("exp", -2 * abs(x)))
    far = select(is_inf(x) & ~is_finite(y), make(_copysign(1, x), 0), far)
    return select((abs(x) > 22) & (is_finite(y) | is_inf(x)), far, result)


def _rotated(function: Callable[[Expr], Expr], z: Expr) -> Expr:
    """-i f(iz), which turns each hyperbolic function into the circular one, and back."""
    x, y = parts(z)
    u, v = parts(function(make(-y, x)))
    return make(v, -u)


def _sin(z: Expr) -> Expr:
    x, y = parts(_rotated(partial(_hyperbolic, odd=True), z))
    return make(x, select(is_nan(x), abs(y), y))


def _is_far(x: Expr, y: Expr) -> Expr:
    """Whether 1 is lost beside z squared."""
    limit = 1 / float(np.finfo(x.dtype).eps)
    return (abs(x) > limit) | (abs(y) > limit)


def _arcsine(z: Expr, cosine: bool) -> Expr:
    x, y = parts(z)
    (a, b), (c, d) = parts(sqrt(make(1 - x, -y))), parts(sqrt(make(1 + x, y)))
    far = _is_far(x, y)
    height = select(far, _copysign(_log_size(x, y) + _LN2, y), call("asinh", a * d - b * c))
    if cosine:
        angle = select(far, call("atan2", abs(y), x), 2 * call("atan2", a, c))
        return make(select(x.eq(0), math.pi / 2, angle), -height)
    return make(select(x.eq(0), x, call("atan2", x, select(far, abs(y), a * c - b * d))), height)


def _arccosh(z: Expr) -> Expr:
    angle, height = parts(_arcsine(z, cosine=True))
    return make(abs(height), _copysign(angle, parts(z)[1]))


def _arctanh(z: Expr) -> Expr:
    x, y = parts(z)
    size, gap, far = hypot(x, y), hypot(1 - abs(x), y), _is_far(x, y)
    close = call("log", hypot(1 + abs(x), y)) - call("log", gap)
    real = select(gap < 0.5, close * 0.5, call("log1p", 4 * abs(x) / (gap * gap)) * 0.25)
    real = select(x.eq(0) | is_inf(size), 0, select(far, abs(x) / size / size, real))
    imaginary = call("atan2", 2 * y, (1 - x) * (1 + x) - y * y) * 0.5
    imaginary = select(is_inf(y) | (far & ~is_nan(size + y)), _copysign(math.pi / 2, y), imaginary)
    return make(_copysign(real, x), imaginary)


def has_nan(z: Expr) -> Expr:
    x, y = parts(z)
    return is_nan(x) | is_nan(y)


def _before(a: Expr, b: Expr, or_equal: bool) -> Expr:
    """NumPy orders complex numbers by their real parts, and then by their imaginary parts."""
    (x, y), (u, v) = parts(a), parts(b)
    return ((x < u) & ~is_nan(y) & ~is_nan(v)) | (x.eq(u) & (y <= v if or_equal else y < v))


def _equal(a: Expr, b: Expr) -> Expr:
    (x, y), (u, v) = parts(a), parts(b)
    return x.eq(u) & y.eq(v)


UFUNCS: dict[str, Callable[..., Expr]] = {
    "absolute": lambda z: hypot(*parts(z)),
    "add": partial(_each, Expr.__add__),
    "arccos": partial(_arcsine, cosine=True),
    "arccosh": _arccosh,
    "arcsin": partial(_arcsine, cosine=False),
    "arcsinh": partial(_rotated, partial(_arcsine, cosine=False)),
    "arctan": partial(_rotated, _arctanh),
    "arctanh": _arctanh,
    "conjugate": lambda z: make(parts(z)[0], -parts(z)[1]),
    "cos": lambda z: _hyperbolic(make(-parts(z)[1], parts(z)[0]), odd=False),
    "cosh": partial(_hyperbolic, odd=False),
    "divide": divide,
    "equal": _equal,
    "exp": exp,
    "exp2": lambda z: exp(_each(lambda part: part * _LN2, z)),
    "expm1": _expm1,
    "fmax": lambda a, b: select(_before(b, a, True) | has_nan(b), a, b),
    "fmin": lambda a, b: select(_before(a, b, True) | has_nan(b), a, b),
    "isfinite": lambda z: is_finite(parts(z)[0]) & is_finite(parts(z)[1]),
    "isinf": lambda z: is_inf(parts(z)[0]) | is_inf(parts(z)[1]),
    "isnan": has_nan,
    "less": partial(_before, or_equal=False),
    "less_equal": partial(_before, or_equal=True),
    "log": log,
    "log10": lambda z: _each(lambda part: part * (1 / math.log(10)), log(z)),
    "log1p": _log1p,
    "log2": lambda z: _each(lambda part: part * (1 / _LN2), log(z)),
    "maximum": lambda a, b: select(_before(b, a, True) | has_nan(a), a, b),
    "minimum": lambda a, b: select(_before(a, b, True) | has_nan(a), a, b),
    "multiply": multiply,
    "negative": partial(_each, Expr.__neg__),
    "not_equal": lambda a, b: ~_equal(a, b),
    "positive": lambda z: z,
    "power": _power,
    "reciprocal": reciprocal,
    "rint": partial(_each, partial(call, "rint")),
    "sign": _sign,
    "sin": _sin,
    "sinh": partial(_hyperbolic, odd=True),
    "sqrt": sqrt,
    "square": lambda z: multiply(z, z),
    "subtract": partial(_each, Expr.__sub__),
    "tan": partial(_rotated, _tanh),
    "tanh": _tanh,
}
