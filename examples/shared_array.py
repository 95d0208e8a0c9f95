"""Tasks that share an array. Marks say what each one writes, and the edges follow from which views overlap."""

import numpy as np
from numba import njit

import taskgraph as tg

SIZE, TILE, STEPS = 100_000, 25_000, 10


@njit  # a compiled task runs without the GIL
def smooth(source, target):
    for i in range(len(target)):
        target[i] = (source[i] + source[i + 1] + source[i + 2]) / 3


start = np.pad(np.random.default_rng(0).random(SIZE), 1)
old, new = start.copy(), start.copy()

g = tg.Graph("smoothing")
for _ in range(STEPS):
    for i in range(0, SIZE, TILE):  # a tile waits only for itself and its two neighbours in the step before
        g.add(smooth, old[i : i + TILE + 2], tg.write(new[i + 1 : i + TILE + 1]))
    old, new = new, old
tg.run(g)

expected = start.copy()
for _ in range(STEPS):
    expected[1:-1] = (expected[:-2] + expected[1:-1] + expected[2:]) / 3
np.testing.assert_allclose(old, expected)
print(f"{len(g)} tasks and {g.to_networkx().number_of_edges()} inferred edges gave NumPy's result")
