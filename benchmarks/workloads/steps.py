"""Six steps, each written once for taskgraph, and again by hand in OpenCL C and in numba.

Every version takes the same arguments, with the output last. The hand-written ones assume dense float32 arrays and
check nothing. The OpenCL reductions use wide vectors, which is what a CPU's driver needs; they would not suit a GPU.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
import scipy.sparse

import taskgraph as tg

ITERATIONS = 100
PIECES = 256


@tg.fuse
def blend(a, b, c):
    return (a - b) / (a + b + 1e-6) * c


@tg.fuse
def stencil(u, out: tg.InOut):
    out[1:-1, 1:-1] = 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


@tg.fuse
def distance(a, b):
    return ((a - b) ** 2).sum()


@tg.fuse
def layer_norm(x, gain, bias):
    centred = x - x.mean(axis=1, keepdims=True)
    return centred * (1 / np.sqrt((centred**2).mean(axis=1, keepdims=True) + 1e-5)) * gain + bias


@tg.kernel
def mandelbrot(xs, ys, out: tg.Out):
    for i in numba.prange(len(ys)):
        for j in numba.prange(len(xs)):
            x = y = 0.0
            count = 0
            while count < ITERATIONS and x * x + y * y <= 4:
                x, y = x * x - y * y + xs[j], 2 * x * y + ys[i]
                count += 1
            out[i, j] = count


@tg.kernel
def csr(starts, columns, values, x, y: tg.Out):
    for row in numba.prange(len(y)):
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total


FIVE = [
    tg.fuse(lambda x, y: x * y),
    tg.fuse(lambda x, y: x + 0.5),
    tg.fuse(lambda x, y: np.sqrt(x)),
    tg.fuse(lambda x, y: x - y),
    tg.fuse(lambda x, y: np.maximum(x, 0)),
]


@tg.fuse
def all_five(x, y):
    return np.maximum(np.sqrt(x * y + 0.5) - y, 0)


OPENCL = f"""
#pragma OPENCL FP_CONTRACT OFF  // so that every version counts the same Mandelbrot iterations
#define IN __global const float *
#define OUT __global float *

float across(float16 v) {{
    const float8 a = v.lo + v.hi;
    const float4 b = a.lo + a.hi;
    return b.x + b.y + b.z + b.w;
}}
__kernel void blend(IN a, IN b, IN c, OUT out) {{
    const size_t i = get_global_id(0);
    out[i] = (a[i] - b[i]) / (a[i] + b[i] + 1e-6f) * c[i];
}}
__kernel void stencil(IN u, OUT out) {{
    const size_t w = get_global_size(0) + 2, p = (get_global_id(1) + 1) * w + get_global_id(0) + 1;
    out[p] = 0.2f * (u[p] + u[p - w] + u[p + w] + u[p - 1] + u[p + 1]);
}}
__kernel void distance_pieces(IN a, IN b, OUT pieces, long vectors) {{
    float16 sum = 0;
    for (long i = get_global_id(0) * vectors, end = i + vectors; i < end; ++i) {{
        const float16 gap = vload16(i, a) - vload16(i, b);
        sum += gap * gap;
    }}
    pieces[get_global_id(0)] = across(sum);
}}
__kernel void distance_total(IN pieces, OUT out) {{
    float16 sum = 0;
    for (int i = 0; i < {PIECES} / 16; ++i) sum += vload16(i, pieces);
    *out = across(sum);
}}
__kernel void layer_norm(IN x, IN gain, IN bias, OUT out, long n) {{
    x += get_global_id(0) * n, out += get_global_id(0) * n;
    float16 sum = 0, squares = 0;
    for (long i = 0; i < n / 16; ++i) sum += vload16(i, x);
    const float mean = across(sum) / n;
    for (long i = 0; i < n / 16; ++i) squares += (vload16(i, x) - mean) * (vload16(i, x) - mean);
    const float scale = 1 / sqrt(across(squares) / n + 1e-5f);
    for (long i = 0; i < n / 16; ++i)
        vstore16((vload16(i, x) - mean) * scale * vload16(i, gain) + vload16(i, bias), i, out);
}}
__kernel void mandelbrot(IN xs, IN ys, __global int *out) {{
    const size_t j = get_global_id(0), i = get_global_id(1);
    float x = 0, y = 0;
    int count = 0;
    for (; count < {ITERATIONS} && x * x + y * y <= 4; ++count) {{
        const float next = x * x - y * y + xs[j];
        y = 2 * x * y + ys[i], x = next;
    }}
    out[i * get_global_size(0) + j] = count;
}}
__kernel void csr(__global const int *starts, __global const int *columns, IN values, IN x, OUT y) {{
    const size_t row = get_global_id(0);
    float total = 0;
    for (long k = starts[row]; k < starts[row + 1]; ++k) total += values[k] * x[columns[k]];
    y[row] = total;
}}
"""

_jit = numba.njit(nogil=True, error_model="numpy")
_jit_sum = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc"})


@_jit
def _blend(a, b, c, out):
    for i in range(out.size):
        out[i] = (a[i] - b[i]) / (a[i] + b[i] + np.float32(1e-6)) * c[i]


@_jit
def _stencil(u, out):
    for i in range(len(u) - 2):
        above, row, below, result = u[i], u[i + 1], u[i + 2], out[i + 1]
        for j in range(len(row) - 2):
            result[j + 1] = np.float32(0.2) * (row[j + 1] + above[j + 1] + below[j + 1] + row[j] + row[j + 2])


@_jit_sum
def _distance(a, b, out):
    total = np.float32(0)
    for i in range(a.size):
        total += (a[i] - b[i]) * (a[i] - b[i])
    out[()] = total


@_jit_sum
def _layer_norm(x, gain, bias, out):
    n = x.shape[1]
    for i in range(len(x)):
        row, result, total, squares = x[i], out[i], np.float32(0), np.float32(0)
        for j in range(n):
            total += row[j]
        mean = total / np.float32(n)
        for j in range(n):
            squares += (row[j] - mean) * (row[j] - mean)
        scale = np.float32(1) / np.sqrt(squares / np.float32(n) + np.float32(1e-5))
        for j in range(n):
            result[j] = (row[j] - mean) * scale * gain[j] + bias[j]


@_jit
def _mandelbrot(xs, ys, out):
    for i in range(len(ys)):
        for j in range(len(xs)):
            x = y = np.float32(0)
            count = 0
            while count < ITERATIONS and x * x + y * y <= np.float32(4):
                x, y = x * x - y * y + xs[j], np.float32(2) * x * y + ys[i]
                count += 1
            out[i, j] = count


@_jit
def _csr(starts, columns, values, x, y):
    for row in range(len(y)):
        total = np.float32(0)
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total


def _neighbours(u):
    return {"c": u[1:-1, 1:-1], "n": u[:-2, 1:-1], "s": u[2:, 1:-1], "w": u[1:-1, :-2], "e": u[1:-1, 2:]}


def _layer_norm_in_jax(x, gain, bias, out):
    centred = x - x.mean(axis=1, keepdims=True)
    return centred * ((centred**2).mean(axis=1, keepdims=True) + 1e-5) ** -0.5 * gain + bias


# numexpr would make a literal a double. Its own sums are slower than NumPy's, and less exact.


def _blend_in_numexpr(evaluate, a, b, c, out):
    evaluate("(a - b) / (a + b + tiny) * c", {"a": a, "b": b, "c": c, "tiny": np.float32(1e-6)}, out=out)


def _stencil_in_numexpr(evaluate, u, out):
    evaluate("fifth * (c + n + s + w + e)", {**_neighbours(u), "fifth": np.float32(0.2)}, out=out[1:-1, 1:-1])


def _distance_in_numexpr(evaluate, a, b, out):
    out[...] = evaluate("(a - b) ** 2", {"a": a, "b": b}).sum()


def _layer_norm_in_numexpr(evaluate, x, gain, bias, out):
    names = {"x": x, "gain": gain, "bias": bias, "mean": x.mean(axis=1, keepdims=True)}
    names["scale"] = 1 / np.sqrt(evaluate("(x - mean) ** 2", names, out=out).mean(axis=1, keepdims=True) + 1e-5)
    evaluate("(x - mean) * scale * gain + bias", names, out=out)


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    group: tuple[int, ...] | None
    arguments: list[Any]  # an integer is a position among the case's arrays, and "pieces" is scratch memory


class Case(NamedTuple):
    name: str
    step: Any
    arrays: list[Any]
    in_numba: Callable[..., None]
    in_opencl: list[Launch]
    in_jax: Any = None  # None for loops, which array libraries can't express
    in_numexpr: Any = None
    in_arrays: Any = None  # pyopencl.array has no strided arithmetic, and no reduction along an axis


def cases(side: int) -> list[Case]:
    """`side` is a multiple of 64."""
    rng, n = np.random.default_rng(0), side * side

    def floats(*shape: int) -> Any:
        return rng.random(shape, np.float32)

    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (side // 2, side // 2))
    poisson = scipy.sparse.kronsum(line, line, "csr").astype(np.float32)
    rows, view = poisson.shape[0], side // 4
    axes = [np.linspace(low, high, view, dtype=np.float32) for low, high in ((-2, 1), (-1.2, 1.2))]
    halves = [
        Launch("distance_pieces", (PIECES,), (1,), [0, 1, "pieces", np.int64(n // PIECES // 16)]),
        Launch("distance_total", (1,), (1,), ["pieces", 2]),
    ]
    return [
        Case(
            "element-wise",
            blend,
            list(floats(4, n)),
            _blend,
            [Launch("blend", (n,), None, [0, 1, 2, 3])],
            in_jax=lambda a, b, c, out: (a - b) / (a + b + 1e-6) * c,
            in_numexpr=_blend_in_numexpr,
            in_arrays=lambda library, a, b, c: (a - b) / (a + b + np.float32(1e-6)) * c,
        ),
        Case(
            "stencil",
            stencil,
            list(floats(2, side, side)),
            _stencil,
            [Launch("stencil", (side - 2, side - 2), None, [0, 1])],
            in_jax=lambda u, out: out.at[1:-1, 1:-1].set(0.2 * sum(_neighbours(u).values())),
            in_numexpr=_stencil_in_numexpr,
        ),
        Case(
            "reduction",
            distance,
            [floats(n), floats(n), np.zeros((), np.float32)],
            _distance,
            halves,
            in_jax=lambda a, b, out: ((a - b) ** 2).sum(),
            in_numexpr=_distance_in_numexpr,
            in_arrays=lambda library, a, b: library.dot(gap := a - b, gap),
        ),
        Case(
            "layer norm",
            layer_norm,
            [floats(side, side), floats(side), floats(side), floats(side, side)],
            _layer_norm,
            [Launch("layer_norm", (side,), (8,), [0, 1, 2, 3, np.int64(side)])],
            in_jax=_layer_norm_in_jax,
            in_numexpr=_layer_norm_in_numexpr,
        ),
        Case(
            "Mandelbrot",
            mandelbrot,
            [*axes, np.zeros((view, view), np.int32)],
            _mandelbrot,
            [Launch("mandelbrot", (view, view), None, [0, 1, 2])],
        ),
        Case(
            "CSR",
            csr,
            [poisson.indptr, poisson.indices, poisson.data, floats(rows), floats(rows)],
            _csr,
            [Launch("csr", (rows,), None, [0, 1, 2, 3, 4])],
        ),
    ]
