"""Conjugate gradients on a sparse Poisson matrix. The whole solve stays on an OpenCL device, scalars included."""

import numba
import numpy as np

import taskgraph as tg
from executors import opencl

SIDE, TOLERANCE = 48, 1e-4


@tg.kernel(out=lambda starts, columns, values, x: x)
def multiply(starts, columns, values, x, y: tg.Out):
    for row in numba.prange(len(y)):
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total


@tg.fuse
def descend(product, x: tg.InOut, residual: tg.InOut, direction: tg.InOut):
    error = residual @ residual
    length = error / (direction @ product)
    x += length * direction
    residual -= length * product
    left = residual @ residual
    direction[...] = residual + left / error * direction
    return left < TOLERANCE**2


def poisson(side):
    """The five-point Laplacian, as compressed sparse rows."""
    i, j = np.divmod(np.arange(side * side), side)
    present = np.stack([i > 0, j > 0, i >= 0, j < side - 1, i < side - 1], axis=1)
    columns = np.arange(side * side)[:, None] + [-side, -1, 0, 1, side]
    values = np.broadcast_to(np.array([-1, -1, 4, -1, -1], np.float32), present.shape)
    return np.append(0, present.sum(axis=1).cumsum()), columns[present], values[present]


matrix = poisson(SIDE)
b = np.random.default_rng(0).normal(size=SIDE * SIDE).astype(np.float32)
x, residual, direction = np.zeros_like(b), b.copy(), b.copy()

g = tg.Graph("conjugate gradients")
converged = g.add(descend, g.add(multiply, *matrix, direction, on="gpu"), x, residual, direction, on="gpu")
with tg.Runtime(opencl.OpenCLExecutor()) as rt:
    run = rt.run(g, repeat=1000, until=converged)

np.testing.assert_allclose(multiply(*matrix, x), b, atol=1e-3)
print(f"converged in {run.passes} iterations")
