"""The numbers in a kernel, with the types that they have when the body runs as Python.

An element of an array is a NumPy scalar, and a Python number beside it adopts its dtype, so `0.5 * x[i]` is float32 if
`x` is. A value is one of three things here: a plain number, if it is written in the code; a `Number`, if the host can
work it out from the arguments; or a `Scalar`.

Python's integers become int64. Its floats are float64, except that in a kernel whose only floats are float32, those
that come from an array or from constants, as with `math.sqrt(x[i])` or `total = 0.0`, stay float32.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from taskgraph.steps.numbers import NUMBERS, Number, concrete, derive, formula_of, sample_of
from taskgraph.steps.scalar import ufuncs
from taskgraph.steps.scalar.casts import cast
from taskgraph.steps.scalar.expressions import BOOL, F32, F64, I64, U64, DType, Expr, constant, part_dtypes
from taskgraph.steps.statements import number
from taskgraph.steps.translating import ranges
from taskgraph.steps.translating.ranges import UNKNOWN, Range

_PYTHON = (bool, int, float, complex)  # in the order of promotion
_MACHINE = (operator.add, operator.sub, operator.mul)
OPERATORS: dict[Any, np.ufunc] = {
    getattr(operator, name): getattr(np, ufunc)
    for name, ufunc in (
        pair.split(":")
        for pair in [
            "add:add",
            "sub:subtract",
            "mul:multiply",
            "truediv:divide",
            "floordiv:floor_divide",
            "mod:remainder",
            "pow:power",
            "lshift:left_shift",
            "rshift:right_shift",
            "and_:bitwise_and",
            "or_:bitwise_or",
            "xor:bitwise_xor",
            "neg:negative",
            "pos:positive",
            "invert:invert",
            "abs:absolute",
            "lt:less",
            "le:less_equal",
            "gt:greater",
            "ge:greater_equal",
            "eq:equal",
            "ne:not_equal",
        ]
    )
}


class Refusal(Exception):
    """The translator adds the line."""


class Kind(NamedTuple):
    dtype: DType
    python: type | None = None  # for a Python number, its type


@dataclass(frozen=True, eq=False)
class Scalar:
    expr: Expr
    python: type | None = None
    range: Range = UNKNOWN


def is_number(value: Any) -> bool:
    return type(value) is Scalar or isinstance(value, NUMBERS)


def is_host_number(*values: Any) -> bool:
    return all(isinstance(value, NUMBERS) for value in values)


def python_type(value: Any) -> type | None:
    if type(value) is Scalar:
        return value.python
    return None if isinstance(value, np.generic) else next(kind for kind in _PYTHON if isinstance(value, kind))


def dtype_of(value: Any) -> DType:
    if type(value) is Scalar:
        return value.expr.dtype
    return np.dtype(python_type(value) or sample_of(value).dtype)


def range_of(value: Any) -> Range:
    if type(value) is Scalar:
        return value.range
    return (
        Range.of(int(sample_of(value)), *[value] * (type(value) is Number))
        if dtype_of(value).kind in "biu"
        else UNKNOWN
    )


def as_expr(value: Any, dtype: DType) -> Expr:
    if type(value) is Scalar:
        return cast(value.expr, dtype)
    literal = constant(sample_of(value), dtype)  # raises as NumPy does, for a number that doesn't fit
    return number(formula_of(value), dtype) if type(value) is Number else literal


def truth(value: Any) -> Expr:
    return as_expr(value, BOOL)


class Arithmetic:
    """`single` says that the kernel's only floats are float32 or narrower."""

    def __init__(self, single: bool, has_double: bool) -> None:
        self.double = F64 if has_double else F32
        self._usual = F32 if single else self.double

    def python_kind(self, python: type, values: Sequence[Any]) -> Kind:
        """How a Python number of this type is held, if it is made from these values."""
        if python in (bool, int):
            return Kind(BOOL if python is bool else I64, python)
        reals = [self._precision(value) for value in values]
        real = np.result_type(*[each for each in reals if each is not None] or [self._usual])
        return Kind(np.promote_types(real, np.complex64) if python is complex else real, python)

    def _precision(self, value: Any) -> DType | None:
        if type(value) is Scalar:
            dtype = value.expr.dtype
            return (
                None
                if dtype == BOOL
                else self.double
                if dtype.kind in "iu"
                else part_dtypes(np.promote_types(dtype, F32))[0]
            )
        if python_type(value) is None:
            return part_dtypes(np.promote_types(dtype_of(value), F32))[0] if dtype_of(value).kind in "fc" else None
        size = abs(sample_of(value)) if type(value) is not Number else 1
        return None if size in (0, np.inf) or not (size < 1e-37 or size > 1e38) else self.double

    def common(self, values: Sequence[Any]) -> Kind:
        """The type of a variable that may hold any of these."""
        pythons = [python for value in values if (python := python_type(value))]
        dtypes = [dtype_of(value) for value in values if not python_type(value)]
        widest = max(pythons, key=_PYTHON.index, default=bool)
        if not dtypes:
            return self.python_kind(widest, values)
        dtype = np.result_type(*dtypes)
        if widest in (float, complex) and dtype.kind in "biu":
            return self.python_kind(widest, values)
        if widest is int and dtype.kind in "biu" and dtype != U64:
            ints = [value for value in values if python_type(value) is int]
            if dtype == BOOL or not all(type(value) is int and _fits(value, dtype) for value in ints):
                return Kind(I64, int)
        return Kind(np.result_type(dtype, widest(0)))

    def operate(self, function: Callable[..., Any], values: Sequence[Any], guarded: bool) -> Any:
        """One of Python's operators. `guarded` says that it may be in a branch that is never taken."""
        if is_host_number(*values) and (
            function is not operator.pow or type(values[1]) is int or not any(type(x) is Number for x in values)
        ):
            return compute_on_host(function, values, guarded)
        ufunc, pythons = OPERATORS[function], [python_type(value) for value in values]
        if None in pythons:
            return self.apply(ufunc, values)[0]
        python = max((each for each in pythons if each), key=_PYTHON.index)
        if python is bool and function not in (operator.and_, operator.or_, operator.xor):
            python = int
        if python is int and (function is operator.truediv or (function is operator.pow and _is_negative(values[1]))):
            python = float
        dtype = self.python_kind(python, values).dtype
        if python is not int or len(values) == 1 or ufunc in ufuncs.COMPARING:
            if function is operator.neg and python is int:
                return self.operate(operator.sub, [0, *values], guarded)
            result = self._call(ufunc, values, [dtype] * len(values))[0]
            return Scalar(result, {"b": bool, "i": int, "f": float, "c": complex}[result.dtype.kind])
        a, b = (_wrapped(function, value) for value in values)
        known_range = ranges.combine(function, range_of(a), range_of(b))
        if not _fits_int64(known_range):
            return Scalar(self._call(ufunc, (a, b), (I64, I64))[0], int, Range(in_segment=known_range.in_segment))
        divides = (
            function in (operator.floordiv, operator.mod)
            and range_of(a).within(0, 1 << 63)
            and range_of(b).within(1, 1 << 63)
        )
        if function in _MACHINE or divides:
            return Scalar(function(as_expr(a, I64), as_expr(b, I64)), int, known_range)
        return Scalar(self._call(ufunc, (a, b), (I64, I64))[0], int, known_range)

    def apply(self, ufunc: np.ufunc, values: Sequence[Any]) -> list[Scalar]:
        """One of NumPy's ufuncs, whose results are NumPy scalars."""
        types: list[Any] = [BOOL if python_type(x) is bool else python_type(x) or dtype_of(x) for x in values]
        if all(python_type(value) for value in values):  # float32 if they are Python floats that are held so
            types = [self.python_kind(python_type(value) or int, [value]).dtype for value in values]
        loop = ufunc.resolve_dtypes((*types, *[None] * ufunc.nout))
        if not all(map(ufuncs.is_supported, loop)):
            raise Refusal(f"np.{ufunc.__name__} doesn't take these types")
        segment = Range(in_segment=any(range_of(value).in_segment for value in values))
        return [Scalar(result, None, segment) for result in self._call(ufunc, values, loop[: ufunc.nin])]

    def _call(self, ufunc: np.ufunc, values: Sequence[Any], dtypes: Sequence[DType]) -> list[Expr]:
        if ufunc in ufuncs.COMPARING and dtypes[0].kind in "iu":  # a Python integer needn't fit the other's dtype
            wide = [U64 if type(x) is int and x >= 1 << 63 else dtype_of(x) for x in values]
            wide = [
                dtype if type(x) is int and _fits(x, dtype) else own
                for x, dtype, own in zip(values, dtypes, wide, strict=True)
            ]
            return [ufuncs.compute(ufunc, *map(as_expr, values, wide))]
        is_written_out = ufunc is np.power and type(values[1]) in (int, float)
        if is_written_out and (power := ufuncs.constant_power(as_expr(values[0], dtypes[0]), values[1])) is not None:
            return [power]
        results = ufunc.resolve_dtypes((*dtypes, *[None] * ufunc.nout))[ufunc.nin :]
        return ufuncs.apply(ufunc, list(map(as_expr, values, dtypes)), results)


def compute_on_host(function: Callable[..., Any], values: Sequence[Any], guarded: bool) -> Any:
    """The host works out both sides of every branch, so in a branch a division by zero mustn't raise."""

    def quietly(*numbers: Any) -> Any:
        try:
            with np.errstate(all="ignore"):
                return function(*numbers)
        except (ArithmeticError, ValueError):
            if not guarded:
                raise
            kind = type(function(*(type(each)(1) for each in numbers)))
            return kind(np.nan if kind in (float, complex) else 0)

    if function is operator.pow and type(values[1]) is Number:
        values = concrete(tuple(values))
    return derive(quietly, *values)


def _fits(value: int, dtype: DType) -> bool:
    return bool(np.iinfo(dtype).min <= value <= np.iinfo(dtype).max)


def _fits_int64(known_range: Range) -> bool:
    return known_range.bounds is not None and all(abs(bound) < 1 << 62 for bound in known_range.bounds)


def _is_negative(value: Any) -> bool:
    """Of an exponent. One that follows a loop's counter, as in `2 ** -k`, counts if it is ever negative."""
    if is_host_number(value):
        return bool(concrete(derive(operator.lt, value, 0)))
    span = range_of(value)
    span.guard()
    return _fits_int64(span) and not span.within(0, 1 << 63)


def _wrapped(function: Callable[..., Any], value: Any) -> Any:
    """A hash's multiplier may need all 64 bits. A mask of 64 bits would give a negative number, unlike Python."""
    if type(value) is not int or not 1 << 63 <= value < 1 << 64:
        return value
    if function not in _MACHINE:
        raise Refusal(f"a kernel's Python integers are int64, which can't hold {value:#x}; work in np.uint64")
    return value - (1 << 64)
