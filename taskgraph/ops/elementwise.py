"""Operators that work element by element, with NumPy's broadcasting and result types."""

import numpy as np

from taskgraph.graph.op import In, Out, op
from taskgraph.graph.outputs import Layout, Outline


def _broadcast(a: Outline, b: Outline) -> Outline | Layout:
    dtype = a.dtype
    if dtype.kind not in "biufc" or b.dtype.kind not in "biufc":
        raise TypeError(f"expected arrays of numbers, got {dtype} and {b.dtype}")
    if a.shape == b.shape and dtype == b.dtype and dtype.isnative:
        return a
    return np.broadcast_shapes(a.shape, b.shape), np.result_type(dtype, b.dtype)


def _like_real(x: Outline) -> Outline | Layout:
    if x.dtype.kind not in "biuf":
        raise TypeError(f"expected an array of real numbers, got {x.dtype}")
    return x if x.dtype.isnative else (x.shape, x.dtype.newbyteorder("="))


@op(out=_broadcast)
def add(a: In, b: In, out: Out) -> None:
    """`a + b`."""
    np.add(a, b, out=out)


@op(out=_broadcast)
def multiply(a: In, b: In, out: Out) -> None:
    """`a * b`."""
    np.multiply(a, b, out=out)


@op(out=_like_real)
def relu(x: In, out: Out) -> None:
    """`max(x, 0)`. NaN stays NaN."""
    np.maximum(x, x.dtype.type(0), out=out)
