"""Tiled Cholesky, in place, on views of one matrix. It needs SciPy, for its BLAS.

The loops are the serial algorithm's. The order of the tasks comes from which tiles each one reads and updates.
"""

import ctypes

import numpy as np
from numba import njit
from numba.extending import get_cython_function_address

import taskgraph as tg


def cholesky(matrix, size):
    """The graph that overwrites the lower triangle of `matrix` with its factor."""
    g = tg.Graph("cholesky")
    for function, *inputs, tile in steps(matrix, size):
        g.add(function, *inputs, tg.update(tile))
    return g


def steps(matrix, size):
    """Each call, with the tiles that it reads, and then the one that it updates."""
    if matrix.shape != (len(matrix),) * 2 or matrix.dtype != np.float64 or not matrix.flags.c_contiguous:
        raise ValueError("expected a square, C-ordered matrix of float64")
    starts = range(0, len(matrix), size)
    tiles = [[matrix[i : i + size, j : j + size] for j in starts if j <= i] for i in starts]
    for k in range(len(tiles)):
        yield potrf, tiles[k][k]
        for i in range(k + 1, len(tiles)):
            yield trsm, tiles[k][k], tiles[i][k]
            yield syrk, tiles[i][k], tiles[i][i]
            for j in range(k + 1, i):
                yield gemm, tiles[i][k], tiles[j][k], tiles[i][j]


# The kernels call BLAS on the tiles where they lie, with no copy and no GIL. It takes every argument by address, and
# sees each tile transposed.
def blas(name, count):
    address = get_cython_function_address("scipy.linalg.cython_blas", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * count)(address)


dtrsm, dsyrk, dgemm = blas("dtrsm", 11), blas("dsyrk", 10), blas("dgemm", 13)
L, N, T, U = (np.frombuffer(letter, np.uint8) for letter in (b"L", b"N", b"T", b"U"))
ONE, MINUS = np.array([1.0]), np.array([-1.0])


@njit
def layout(a):
    """The addresses of a tile's width, height and pitch."""
    numbers = np.array([a.shape[1], a.shape[0], a.strides[0] // 8], np.int32)
    return numbers.ctypes, numbers[1:].ctypes, numbers[2:].ctypes


def potrf(a):
    a[...] = np.linalg.cholesky(a)


@njit(nogil=True)
def trsm(a, b):
    """b = b @ inverse(a).T"""
    width, height, pitch = layout(b)
    dtrsm(L.ctypes, U.ctypes, T.ctypes, N.ctypes, width, height, ONE.ctypes, a.ctypes, pitch, b.ctypes, pitch)


@njit(nogil=True)
def syrk(a, c):
    """c -= a @ a.T, in the lower triangle"""
    depth, side, pitch = layout(a)
    dsyrk(U.ctypes, T.ctypes, side, depth, MINUS.ctypes, a.ctypes, pitch, ONE.ctypes, c.ctypes, pitch)


@njit(nogil=True)
def gemm(a, b, c):
    """c -= a @ b.T"""
    (m, n, pitch), k = layout(c), layout(a)[0]
    dgemm(T.ctypes, N.ctypes, m, n, k, MINUS.ctypes, b.ctypes, pitch, a.ctypes, pitch, ONE.ctypes, c.ctypes, pitch)


if __name__ == "__main__":
    noise = np.random.default_rng(0).standard_normal((1000, 1000))
    matrix = noise @ noise.T + np.eye(1000)
    expected = np.linalg.cholesky(matrix)

    g = cholesky(matrix, 128)
    tg.run(g)
    np.testing.assert_allclose(np.tril(matrix), expected, atol=1e-9)
    print(f"{len(g)} tasks gave NumPy's factor")
