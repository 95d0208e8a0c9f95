"""Operators that work element by element, with NumPy's broadcasting and result types."""

from typing import Any

import numpy as np

from taskgraph.graph.op import In, Out, op
from taskgraph.graph.outputs import Layout, Outline
from taskgraph.ops.dtypes import compute_dtype, result_dtype
from taskgraph.ops.subclasses import for_subclasses, mask_elementwise


def _broadcast(a: Outline, b: Outline) -> Outline | Layout:
    dtype = a.dtype
    if dtype.kind not in "biufc" or b.dtype.kind not in "biufc":
        raise TypeError(f"expected arrays of numbers, got {dtype} and {b.dtype}")
    if a.shape == b.shape and dtype == b.dtype and dtype.isnative:
        return a
    return np.broadcast_shapes(a.shape, b.shape), np.result_type(dtype, b.dtype)


def _like_numbers(x: Outline) -> Outline | Layout:
    if x.dtype.kind not in "biufc":
        raise TypeError(f"expected an array of numbers, got {x.dtype}")
    return x if x.dtype.isnative else (x.shape, x.dtype.newbyteorder("="))


@op(out=_broadcast)
@for_subclasses(mask_elementwise)
def add(a: In, b: In, out: Out) -> None:
    """`a + b`."""
    np.add(a, b, out=out)


@op(out=_broadcast)
@for_subclasses(mask_elementwise)
def multiply(a: In, b: In, out: Out) -> None:
    """`a * b`."""
    np.multiply(a, b, out=out)


@op(out=_like_numbers)
@for_subclasses(mask_elementwise)
def relu(x: In, out: Out) -> None:
    """`max(x, 0)`. NaN stays NaN, and complex numbers compare as in `np.maximum`."""
    np.maximum(x, x.dtype.type(0), out=out)


def _broadcast_three(alpha: Outline, x: Outline, y: Outline) -> Layout:
    return np.broadcast_shapes(alpha.shape, x.shape, y.shape), result_dtype(alpha, x, y)


@op(out=_broadcast_three)
@for_subclasses(mask_elementwise)
def axpy(alpha: In, x: In, y: In, out: Out) -> None:
    """`alpha * x + y`. `alpha` is a number or an array, so one made by `dot` or `sum` can stay on its device."""
    work = compute_dtype(out.dtype)
    np.add(np.multiply(alpha, x, dtype=work), y, out=out, dtype=work)


def _converted(x: Outline, dtype: np.dtype[Any]) -> Layout:
    if x.dtype.kind not in "biufc" or dtype.kind not in "biufc":
        raise TypeError(f"expected to convert numbers to numbers, not {x.dtype} to {dtype}")
    if x.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"converting {x.dtype} to {dtype} would drop the imaginary part; pass x.real")
    return x.shape, dtype


@op(out=_converted)
@for_subclasses(mask_elementwise)
def cast(x: In, dtype: np.dtype[Any], out: Out) -> None:
    """`x.astype(dtype)`. Floats round to nearest, ties to even, and overflow to infinity; to integers they truncate."""
    out[...] = x.copy() if np.may_share_memory(x, out) else x  # NumPy misses some overlaps of unlike item sizes
