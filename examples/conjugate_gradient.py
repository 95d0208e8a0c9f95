"""Conjugate gradient until it converges. Each step is a graph whose last task decides whether there is another."""

import numpy as np

import taskgraph as tg

SIZE, BLOCK, TOLERANCE = 1200, 300, 1e-10


def step(a, x, residual, direction, count):
    if np.linalg.norm(residual) < TOLERANCE:
        return count
    g, product = tg.Graph(), np.empty_like(x)
    for start in range(0, len(a), BLOCK):
        rows = slice(start, start + BLOCK)
        g.add(np.matmul, a[rows], direction, tg.write(product[rows]))
    state = tg.update(x), tg.update(residual), tg.update(direction)
    g.add(advance, product, *state)
    return g.add(step, a, *state, count + 1)  # a loop written this way takes constant memory


def advance(product, x, residual, direction):
    error = residual @ residual
    length = error / (direction @ product)
    x += length * direction
    residual -= length * product
    direction[...] = residual + (residual @ residual / error) * direction


rng = np.random.default_rng(0)
root = rng.normal(size=(SIZE, SIZE))
a, b, x = root @ root.T / SIZE + np.eye(SIZE), rng.normal(size=SIZE), np.zeros(SIZE)

g = tg.Graph("conjugate gradient")
steps = g.add(step, a, tg.update(x), tg.update(b.copy()), tg.update(b.copy()), 0)
run = tg.run(g)

np.testing.assert_allclose(a @ x, b, atol=1e-8)
print(f"converged in {run[steps]} steps")
