"""Matrix products and convolutions, on BLAS. Float16 accumulates in float32."""

import itertools

import numpy as np

from taskgraph.graph.op import In, Out, op
from taskgraph.graph.outputs import Layout, Outline
from taskgraph.ops.dtypes import compute_dtype, result_dtype
from taskgraph.ops.subclasses import for_subclasses


def _product(a: Outline, b: Outline) -> Layout:
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"expected vectors or matrices, got shapes {a.shape} and {b.shape}: use multiply to scale")
    columns, rows = a.shape[-1], b.shape[-2:][0]
    if columns != rows:
        raise ValueError(f"shapes {a.shape} and {b.shape} don't match: {columns} columns against {rows} rows")
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if max(a.ndim, b.ndim) > 2 else ()
    return (*stack, *a.shape[-2:-1], *b.shape[1:][-1:]), result_dtype(a, b)


@op(out=_product)
@for_subclasses()
def matmul(a: In, b: In, out: Out) -> None:
    """`a @ b`, as in NumPy: either may be a vector, and axes before the last two broadcast."""
    work = compute_dtype(out.dtype)
    np.matmul(a.astype(work, copy=False), b.astype(work, copy=False), out=out)


def _convolved(x: Outline, weights: Outline) -> Layout:
    if (x.ndim, weights.ndim) not in ((2, 2), (3, 4), (4, 4)):
        raise ValueError(
            "expected x (height, width) with weights (rows, columns), or x ([batch,] channels, height, width) with "
            f"weights (filters, channels, rows, columns), got shapes {x.shape} and {weights.shape}"
        )
    if x.ndim > 2 and x.shape[-3] != weights.shape[1]:
        raise ValueError(f"x has {x.shape[-3]} channels, and the weights are for {weights.shape[1]}")
    (height, width), (rows, columns) = x.shape[-2:], weights.shape[-2:]
    if not (1 <= rows <= height and 1 <= columns <= width):
        raise ValueError(f"a window of {rows} x {columns} doesn't fit in an image of {height} x {width}")
    return (*x.shape[:-3], *weights.shape[:-3], height - rows + 1, width - columns + 1), result_dtype(x, weights)


@op(out=_convolved)
@for_subclasses()
def conv2d(x: In, weights: In, out: Out) -> None:
    """Slides `weights` over `x`, one step at a time, with no flip and no padding:

        out[n, f, i, j] = sum of x[n, c, i + r, j + s] * weights[f, c, r, s] over c, r and s

    `x` is (batch, channels, height, width), `weights` is (filters, channels, rows, columns), and `out` is
    (batch, filters, height - rows + 1, width - columns + 1). The batch axis may be left off; so may all but the last
    two axes of both.
    """
    work = compute_dtype(out.dtype)
    x, weights = x.astype(work, copy=False), weights.astype(work, copy=False)
    height, width = out.shape[-2:]
    total = np.zeros_like(out, work, "C", subok=False)
    for r, s in itertools.product(*map(range, weights.shape[-2:])):
        shifted = x[..., r : r + height, s : s + width]
        if x.ndim == 2:
            total += weights[r, s] * shifted
        else:
            planes = shifted.reshape(*shifted.shape[:-2], height * width)
            total += (weights[:, :, r, s].copy() @ planes).reshape(out.shape)
    out[...] = total
