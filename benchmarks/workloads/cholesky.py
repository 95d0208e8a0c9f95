"""A tiled Cholesky whose updates, which are most of its work, can run on the CPU or on OpenCL."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import taskgraph as tg
from executors import opencl

_SOURCE = """
__kernel void subtract_product(__global const double *a, __global const double *b, __global double *c) {
    long j = get_global_id(0), i = get_global_id(1), n = get_global_size(0);
    double sum = 0;
    for (long k = 0; k < n; k++) sum += a[i * n + k] * b[j * n + k];
    c[i * n + j] -= sum;
}
"""


@tg.op
def subtract_product(a: tg.In, b: tg.In, c: tg.InOut) -> None:
    c -= a @ b.T


subtract_product.register("gpu", opencl.Kernel(_SOURCE, grid=lambda a, b, c: c.shape[::-1]))


def _factor(tile: NDArray[Any]) -> NDArray[Any]:
    """Returns what the tiles below must be multiplied by."""
    tile[...] = np.linalg.cholesky(tile)
    return np.linalg.inv(tile).T


def _multiply(tile: NDArray[Any], by: NDArray[Any]) -> None:
    tile[...] = tile @ by


def tiled_cholesky(matrix: NDArray[Any], size: int, on: str | None) -> tg.Graph:
    """Overwrites the lower triangle with its factor. `size` must divide the matrix's side."""
    starts = range(0, len(matrix), size)
    g, tiles = tg.Graph("cholesky"), [[matrix[i : i + size, j : j + size] for j in starts] for i in starts]
    for k in range(len(tiles)):
        inverse = g.add(_factor, tg.update(tiles[k][k]))
        for i in range(k + 1, len(tiles)):
            g.add(_multiply, tg.update(tiles[i][k]), inverse)
            for j in range(k + 1, i + 1):
                g.add(subtract_product, tiles[i][k], tiles[j][k], tiles[i][j], on=on)
    return g
