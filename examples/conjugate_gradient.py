"""Conjugate gradient until it converges. The graph is one step, and `until=` names the task that ends the loop."""

import numpy as np

import taskgraph as tg

SIZE, BLOCK, TOLERANCE = 1200, 300, 1e-10


def advance(product, x, residual, direction):
    """Returns whether it has converged."""
    error = residual @ residual
    length = error / (direction @ product)
    x += length * direction
    residual -= length * product
    direction[...] = residual + (residual @ residual / error) * direction
    return np.linalg.norm(residual) < TOLERANCE


rng = np.random.default_rng(0)
root = rng.normal(size=(SIZE, SIZE))
a, b = root @ root.T / SIZE + np.eye(SIZE), rng.normal(size=SIZE)
x, residual, direction, product = np.zeros(SIZE), b.copy(), b.copy(), np.empty(SIZE)

step = tg.Graph("conjugate gradient")
for start in range(0, SIZE, BLOCK):
    rows = slice(start, start + BLOCK)
    step.add(np.matmul, a[rows], direction, tg.write(product[rows]))
converged = step.add(advance, product, tg.update(x), tg.update(residual), tg.update(direction))
run = tg.run(step, repeat=SIZE, until=converged)

np.testing.assert_allclose(a @ x, b, atol=1e-8)
print(f"converged in {run.passes} steps")
