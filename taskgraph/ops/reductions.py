"""Operators that add up many elements. Float16 accumulates in float32.

A total is a 0-d array, not a number, so that it can stay on a device for the next operator.
"""

import numpy as np

from taskgraph.graph.op import In, Out, op
from taskgraph.graph.outputs import Layout, Outline
from taskgraph.ops.dtypes import compute_dtype, result_dtype
from taskgraph.ops.subclasses import for_subclasses, mask_softmax, mask_sum


def _total(x: Outline) -> Layout:
    dtype = result_dtype(x)
    return (), np.dtype({"b": np.int_, "i": np.int_, "u": np.uint}.get(dtype.kind, dtype))


@op(out=_total)
@for_subclasses(mask_sum)
def sum(x: In, out: Out) -> None:
    """The sum of all elements. As in NumPy, integers widen to 64 bits."""
    out[...] = np.sum(x, dtype=compute_dtype(out.dtype))


def _inner(a: Outline, b: Outline) -> Layout:
    if a.ndim != 1 or a.shape != b.shape:
        hint = ": use matmul for matrices" if max(a.ndim, b.ndim) > 1 else ""
        raise ValueError(f"expected two vectors of one length, got shapes {a.shape} and {b.shape}{hint}")
    return (), result_dtype(a, b)


@op(out=_inner)
@for_subclasses()
def dot(a: In, b: In, out: Out) -> None:
    """The inner product of two vectors of one length, without conjugation."""
    work = compute_dtype(out.dtype)
    out[...] = np.dot(a.astype(work, copy=False), b.astype(work, copy=False))


def _like_rows(x: Outline) -> Layout:
    if x.dtype.kind not in "fc":
        raise TypeError(f"expected an array of floats or complex numbers, got {x.dtype}: cast it first")
    if x.ndim == 0:
        raise ValueError("expected an array with at least one axis, got a single number")
    return x.shape, result_dtype(x)


@op(out=_like_rows)
@for_subclasses(mask_softmax)
def softmax(x: In, out: Out) -> None:
    """`exp(x) / sum(exp(x))` along the last axis, without overflow.

    An element of -inf gives 0. A row that holds NaN or +inf, or only -inf, gives NaN throughout.
    """
    if x.size == 0:
        return
    with np.errstate(under="ignore", over="ignore", invalid="ignore"):
        powers = np.subtract(x, x.max(axis=-1, keepdims=True), dtype=compute_dtype(out.dtype), order="C")
        np.exp(powers, out=powers)
        np.divide(powers, powers.sum(axis=-1, keepdims=True), out=out)
