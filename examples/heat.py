"""Heat spreading over a plate, in strips that read one row of each neighbour.

The halos are just views that overlap. The plate stays on the device through all the passes, and comes back once.
"""

from itertools import pairwise

import numpy as np

import taskgraph as tg
from executors import FPGAExecutor

WEIGHTS = np.array([[0, 0.2, 0], [0.2, 0.2, 0.2], [0, 0.2, 0]], np.float32)


def heat(plate, spare, strips, steps, on):
    """The graph of an even number of steps. `spare` starts as a copy of `plate`; the edges of both stay as they are."""
    g = tg.Graph("heat")
    cuts = np.linspace(1, len(plate) - 1, strips + 1, dtype=int)
    for _ in range(steps):
        for top, bottom in pairwise(cuts):
            g.add(tg.ops.conv2d, plate[top - 1 : bottom + 1], WEIGHTS, spare[top:bottom, 1:-1], on=on)
        plate, spare = spare, plate
    return g


def with_numpy(plate, steps):
    u = plate.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


if __name__ == "__main__":
    plate = np.random.default_rng(0).uniform(0, 40, (258, 258)).astype(np.float32)
    plate[0] = 100
    spare, expected = plate.copy(), with_numpy(plate, 30)

    two_steps = heat(plate, spare, strips=4, steps=2, on="fpga")
    with tg.Runtime(FPGAExecutor()) as rt:
        run = rt.run(two_steps, repeat=15)
    moved = run.stats.bytes_moved["fpga:0"]
    print(f"{2 * run.passes} steps on a simulated FPGA: {moved['h2d']:,} bytes up, and {moved['d2h']:,} down")
    np.testing.assert_allclose(plate, expected, rtol=1e-4)
