"""The functions that a kernel may call: Python's built-ins, `math`, `cmath`, and NumPy's functions of scalars."""

import cmath
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from taskgraph.steps.scalar import complexes, ufuncs
from taskgraph.steps.scalar.casts import cast
from taskgraph.steps.scalar.expressions import BOOL, I64, DType, Expr, call, constant, part_dtypes, parts, select
from taskgraph.steps.translating import ranges
from taskgraph.steps.translating.values import (
    Arithmetic,
    Refusal,
    Scalar,
    as_expr,
    compute_on_host,
    dtype_of,
    is_host_number,
    python_type,
    range_of,
    truth,
)

_RENAMED = {"pow": "power", "degrees": "rad2deg", "radians": "deg2rad"}
_RENAMED |= {f"a{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")}
_ONLY_IN_C = {math.erf: "erf", math.erfc: "erfc", math.gamma: "tgamma", math.lgamma: "lgamma"}
_TO_INTEGERS = {int: None, math.trunc: None, math.floor: "floor", math.ceil: "ceil", round: "rint"}
_UFUNCS: dict[Any, Any] = {
    function: ufunc
    for module in (math, cmath)
    for name, function in vars(module).items()
    if ufuncs.knows(ufunc := getattr(np, _RENAMED.get(name, name), None)) and name not in ("remainder", "frexp", "modf")
}
_OTHERS = (abs, bool, complex, divmod, float, max, min, pow, cmath.phase, np.angle, np.clip, np.imag, np.real, np.where)


def knows(function: Any) -> bool:
    tables = (*_ONLY_IN_C, *_TO_INTEGERS, *_UFUNCS, *_OTHERS, np.round)
    return ufuncs.knows(function) or _is_scalar_type(function) or any(function is each for each in tables)


def _is_scalar_type(function: Any) -> bool:
    if not (isinstance(function, type) and issubclass(function, np.generic)):
        return False
    return function in np.sctypeDict.values() and ufuncs.is_supported(np.dtype(function))


def apply(numbers: Arithmetic, function: Any, values: Sequence[Any], guarded: bool) -> Any:
    def operate(operation: Callable[..., Any], *operands: Any) -> Any:
        return numbers.operate(operation, operands, guarded)

    if function is divmod:
        return operate(operator.floordiv, *values), operate(operator.mod, *values)
    if function in (abs, pow) and len(values) == 1 + (function is pow):
        return operate(operator.abs if function is abs else operator.pow, *values)
    if function in (min, max) and len(values) > 1:
        return reduce(lambda a, b: _extreme(numbers, function, a, b), values)
    if function is np.where and len(values) == 3:
        return choose(numbers, truth(values[0]), *values[1:])
    if is_host_number(*values) and getattr(function, "nout", 1) == 1:
        return compute_on_host(function, values, guarded)
    if isinstance(function, np.ufunc) and len(values) == function.nin:
        results = numbers.apply(function, values)
        return results[0] if function.nout == 1 else tuple(results)
    if function is np.clip and len(values) == 3:
        return numbers.apply(np.minimum, [*numbers.apply(np.maximum, values[:2]), values[2]])[0]
    if function is complex and len(values) == 2 and all(dtype_of(value).kind != "c" for value in values):
        real = numbers.python_kind(float, values).dtype
        return Scalar(complexes.make(*(as_expr(value, real) for value in values)), complex)
    if function in (math.log, cmath.log) and len(values) == 2:
        return operate(operator.truediv, *(apply(numbers, function, [value], guarded) for value in values))
    if function in _UFUNCS and function not in _TO_INTEGERS and len(values) == _UFUNCS[function].nin:
        return _from_math(numbers, function, values)
    if len(values) == 1 and (result := _of_one(numbers, function, values[0])) is not None:
        return result
    raise Refusal(f"{function.__name__} can't be called with {len(values)} such arguments in a kernel")


def choose(numbers: Arithmetic, condition: Expr, then: Any, otherwise: Any) -> Scalar:
    dtype, python = numbers.common([then, otherwise])
    return Scalar(select(condition, as_expr(then, dtype), as_expr(otherwise, dtype)), python)


def part_of(value: Any, name: str) -> Any:
    """`.real` or `.imag`."""
    if is_host_number(value):
        return compute_on_host(operator.attrgetter(name), [value], False)
    if dtype_of(value).kind == "c":
        return Scalar(parts(value.expr)[name == "imag"], value.python and float)
    return value if name == "real" else Scalar(constant(0, value.expr.dtype), value.python)


def _extreme(numbers: Arithmetic, function: Any, a: Any, b: Any) -> Any:
    """Python's keeps the first unless the second beats it, which decides what becomes of NaN."""
    if is_host_number(a, b) and a.__class__ is b.__class__:
        return compute_on_host(function, [a, b], False)
    chosen = choose(
        numbers, truth(numbers.operate(operator.lt if function is min else operator.gt, [b, a], True)), b, a
    )
    if chosen.expr.dtype.kind not in "iu":
        return chosen
    return Scalar(chosen.expr, chosen.python, ranges.combine(function, range_of(a), range_of(b)))


def _from_math(numbers: Arithmetic, function: Any, values: Sequence[Any]) -> Scalar:
    python = complex if function.__module__ == "cmath" else int if function in (math.gcd, math.lcm) else float
    if python is not complex:
        _require_real(function, *values)
    dtypes: list[DType] = [numbers.python_kind(python, values[:1] if function is math.ldexp else values).dtype] * len(
        values
    )
    if function is math.ldexp:
        dtypes[1] = I64
    result = ufuncs.compute(_UFUNCS[function], *map(as_expr, values, dtypes))
    return Scalar(result, bool if result.dtype == BOOL else python)


def _of_one(numbers: Arithmetic, function: Any, value: Scalar) -> Any:
    dtype = value.expr.dtype
    if _is_scalar_type(function):
        whole = np.dtype(function) == I64 and dtype.kind in "iu"
        return Scalar(cast(value.expr, np.dtype(function)), None, value.range if whole else ranges.UNKNOWN)
    if function in (np.real, np.imag):
        return part_of(value, function.__name__)
    if function is np.round:
        return numbers.apply(np.rint, [value])[0] if dtype.kind in "fc" else value
    if function in (np.angle, cmath.phase):
        angle = numbers.apply(np.arctan2, [part_of(value, "imag"), part_of(value, "real")])[0]
        return Scalar(angle.expr, float if function is cmath.phase else None)
    if function in (bool, complex):
        return Scalar(cast(value.expr, numbers.python_kind(function, [value]).dtype), function)
    _require_real(function, value)
    if function in _TO_INTEGERS and dtype.kind != "f":
        return Scalar(cast(value.expr, I64), int, value.range)
    real = cast(value.expr, part_dtypes(numbers.python_kind(float, [value]).dtype)[0])
    if function in _TO_INTEGERS:
        rounding = _TO_INTEGERS[function]
        return Scalar(cast(real if rounding is None else call(rounding, real), I64), int)
    if function in _ONLY_IN_C:
        return Scalar(call(_ONLY_IN_C[function], real), float)
    return Scalar(real, float) if function is float else None


def _require_real(function: Any, *values: Any) -> None:
    if any(dtype_of(value).kind == "c" for value in values):
        raise Refusal(f"{function.__name__} takes real numbers; use .real, or the function in cmath or NumPy")


def is_integer(value: Any) -> bool:
    return dtype_of(value).kind in "iu" and python_type(value) is not bool
