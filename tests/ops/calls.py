"""Calls of the built-in operators that every device must get right, with answers worked out apart from the references.

Sizes lie just off the kernels' tiles and vectors, and are small enough for Oclgrind.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

from taskgraph import ops

FLOATS = ["float16", "float32", "float64"]


def _softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)


def _conv2d(x, weights):
    windows = sliding_window_view(x, weights.shape[-2:], axis=(-2, -1))
    return np.einsum("ijrs,rs->ij" if x.ndim == 2 else "...cijrs,fcrs->...fij", windows, weights)


PLAIN = {
    ops.add: np.add,
    ops.multiply: np.multiply,
    ops.axpy: lambda alpha, x, y: alpha * x + y,
    ops.sum: np.sum,
    ops.dot: np.dot,
    ops.softmax: _softmax,
    ops.matmul: np.matmul,
    ops.conv2d: _conv2d,
}

SHAPES = {
    ops.axpy: [[(), (1031,), (1031,)], [(4, 1), (4, 5), (5,)], [(), (0,), (0,)]],
    ops.sum: [[()], [(0, 3)], [(7,)], [(33, 67)]],
    ops.dot: [[(0,), (0,)], [(1,), (1,)], [(1031,), (1031,)]],
    ops.softmax: [[(1,)], [(2, 3, 10)], [(2, 531)], [(0, 4)], [(4, 0)]],
    ops.matmul: [
        [(1, 1), (1, 2)],
        [(67, 5), (5, 19)],
        [(3, 70), (70, 69)],
        [(9,), (9,)],
        [(9,), (9, 3)],
        [(2, 3, 9), (9,)],
        [(3, 9), (9, 1)],
        [(2, 3, 9), (2, 9, 1)],
        [(2, 1, 3, 4), (2, 4, 5)],
        [(3, 0), (0, 4)],
        [(3, 0), (0,)],
        [(0, 3), (3, 4)],
    ],
    ops.conv2d: [
        [(1, 1), (1, 1)],
        [(20, 70), (2, 3)],
        [(11, 19), (9, 8)],
        [(2, 5, 6), (1, 2, 3, 3)],
        [(2, 3, 4, 21), (5, 3, 3, 1)],
        [(0, 2, 4, 4), (3, 2, 2, 2)],
        [(0, 4, 4), (3, 0, 2, 2)],
    ],
}


def numbers(shape, dtype, seed=0):
    """Floats from -2 to 2, or integers from the whole of their range."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return np.asarray(rng.uniform(-2, 2, shape), dtype)
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def operands(shapes, dtype):
    return [numbers(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def check(op, arrays, got):
    """Allows the rounding of the result, and that of sums in float32 or float64, but not of sums in float16."""
    dtype = np.result_type(*arrays)
    wide = [array.astype(np.float64) for array in arrays]
    exact = np.asarray(PLAIN[op](*wide))
    terms = 0 if op is ops.softmax else np.max(PLAIN[op](*map(np.abs, wide)), initial=0)
    eps = float(np.finfo(np.promote_types(dtype, np.float32)).eps)
    assert (type(got), got.shape, got.dtype) == (np.ndarray, exact.shape, dtype)
    rtol, least = float(np.finfo(dtype).eps) / 2 + 16 * eps, float(np.finfo(dtype).smallest_subnormal)
    assert_allclose(got.astype(np.float64), exact, rtol=rtol, atol=2 * eps * terms + least)


def hard_to_round():
    """Every float16, the float32 values halfway between neighbours and just either side, and some beyond the range."""
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.append(values, np.float32([1e-40, 1e-10, 7e4, 3e38, np.inf, np.nan]))
    return np.concatenate([values, -values])
