"""`astype` for one number.

Float16 is converted with integer arithmetic, which has no branches and needs nothing of the device: numba has no half
type, and many GPUs lack cl_khr_fp16.
"""

from taskgraph.steps.scalar.expressions import (
    BOOL,
    F16,
    F32,
    F64,
    I32,
    I64,
    U16,
    U32,
    U64,
    DType,
    Expr,
    constant,
    convert,
    join,
    node,
    part_dtypes,
    parts,
    reinterpret,
    select,
)

_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL = (127 - 14) << 23  # these three are the float32 bits of float16's limits
_TOO_LARGE = (127 + 16) << 23
_INFINITY = 255 << 23


def cast(value: Expr, dtype: DType) -> Expr:
    source = value.dtype
    if source == dtype:
        return value
    if source == F16:
        (bits,) = parts(value)
        return cast(constant(bits.value.view(F16), F32) if bits.op == "constant" else node("widen", F32, bits), dtype)
    if dtype.kind == "c":
        real = part_dtypes(dtype)[0]
        pair = parts(value) if source.kind == "c" else (value, constant(0, real))
        return join(dtype, [cast(part, real) for part in pair])
    if source.kind == "c":
        x, y = parts(value)
        return x.ne(0) | y.ne(0) if dtype == BOOL else cast(x, dtype)
    if dtype == BOOL:
        return constant(bool(value.value), BOOL) if value.op == "constant" else value.ne(0)
    if dtype == F16:
        return join(F16, [_narrow(_round_to_odd(value) if source == F64 else cast(value, F32))])
    if source.kind == "f" and dtype.kind != "f":
        return _truncate(value, dtype)
    return convert(value, dtype)


def _truncate(x: Expr, dtype: DType) -> Expr:
    """C leaves a float that doesn't fit undefined. This gives on every device what NumPy gives on x86-64."""
    if dtype == U64:
        high = x >= 2.0**63
        low = convert(_truncate(select(high, x - 2.0**63, x), I64), U64)
        return select(high, low ^ (1 << 63), low)
    through = I64 if dtype.itemsize == 8 or dtype == U32 else I32
    limit = 2.0 ** (8 * through.itemsize - 1)
    return convert(convert(select(abs(x) < limit, x, -limit), through), dtype)


def widen(half: Expr) -> Expr:
    """What a backend puts in place of a `widen` node, unless it has something better."""
    bits = convert(half, U32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + select(magnitude >= 0x7C00, constant(2 * _REBIAS, U32), _REBIAS)
    subnormal = reinterpret(convert(convert(magnitude, I32), F32) * 2.0**-24, U32)
    return reinterpret((bits & 0x8000) << 16 | select(magnitude < 0x400, subnormal, normal), F32)


def _narrow(x: Expr) -> Expr:
    """Rounds to nearest, ties to even."""
    bits = reinterpret(x, U32)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - (_REBIAS - 0xFFF) + (magnitude >> 13 & 1)) >> 13
    # Floats near 0.5 are as far apart as subnormal halves, so adding 0.5 does the rounding.
    subnormal = reinterpret(abs(x) + 0.5, U32) - (126 << 23)
    finite = select(magnitude < _SMALLEST_NORMAL, subnormal, normal)
    special = select(magnitude > _INFINITY, constant(0x7E00, U32), 0x7C00)
    return convert(bits >> 16 & 0x8000 | select(magnitude < _TOO_LARGE, finite, special), U16)


def _round_to_odd(x: Expr) -> Expr:
    """A float32 that rounds to the same float16 as the float64 does. The nearest one may land on a tie."""
    nearest = convert(x, F32)
    back, bits = convert(nearest, F64), reinterpret(nearest, U32)
    towards_zero = select(abs(back) > abs(x), bits - 1, bits)
    return reinterpret(select(back.ne(x), towards_zero | 1, bits), F32)
