"""How each reduction folds its values, in a form that may be applied in any order and with vectors."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from taskgraph.steps.scalar.casts import cast
from taskgraph.steps.scalar.expressions import (
    F16,
    F32,
    DType,
    Expr,
    constant,
    is_nan,
    join,
    larger,
    node,
    parts,
    reinterpret,
    select,
    smaller,
)
from taskgraph.steps.scalar.ufuncs import compute

FOLDING = (np.add, np.multiply, np.maximum, np.minimum, np.logical_and, np.logical_or)


class Reducer(NamedTuple):
    identity: Expr  # in the accumulator's dtype
    enter: Callable[[Expr], Expr]  # from the result's dtype to the accumulator's
    combine: Callable[[Expr, Expr], Expr]
    leave: Callable[[Expr], Expr]
    rounds: bool = False  # a sum of floats, whose error grows unless it is taken in blocks


def reducer(ufunc: np.ufunc, dtype: DType) -> Reducer:
    work = F32 if dtype == F16 else dtype
    enter, leave = partial(cast, dtype=work), partial(cast, dtype=dtype)
    if ufunc in (np.maximum, np.minimum):
        if work.kind == "f":
            return _float_extreme(dtype, work, ufunc is np.maximum)
        low, high = _limits(work)
        return Reducer(constant(low if ufunc is np.maximum else high, work), enter, partial(compute, ufunc), leave)
    identity = constant(ufunc.identity, work)
    if ufunc is np.add and work.kind in "fc":
        return Reducer(identity, enter, partial(_in_any_order, "+"), leave, rounds=True)
    if ufunc is np.multiply and work.kind == "f":
        return Reducer(identity, enter, partial(_in_any_order, "*"), leave)
    return Reducer(identity, enter, partial(compute, ufunc), leave)


def _limits(dtype: DType) -> tuple[complex, complex]:
    if dtype.kind == "c":
        return complex(-np.inf, -np.inf), complex(np.inf, np.inf)
    return (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _in_any_order(op: str, a: Expr, b: Expr) -> Expr:
    pairs = zip(parts(a), parts(b), strict=True)
    return join(a.dtype, [node("fold", x.dtype, x, y, value=op) for x, y in pairs])


def _float_extreme(dtype: DType, work: DType, largest: bool) -> Reducer:
    """Compares integers that sort as the floats do, with NaN at the winning end. Compilers won't use vectors for a
    comparison of floats that has to keep NaN."""
    integer = np.dtype(f"i{work.itemsize}")
    info = np.iinfo(integer)

    def flip(bits: Expr) -> Expr:
        return bits ^ (bits >> info.bits - 1 & info.max)

    def enter(value: Expr) -> Expr:
        x = cast(value, work)
        return select(is_nan(x), info.max if largest else info.min, flip(reinterpret(x, integer)))

    identity = constant(info.min if largest else info.max, integer)
    return Reducer(
        identity, enter, larger if largest else smaller, lambda key: cast(reinterpret(flip(key), work), dtype)
    )
