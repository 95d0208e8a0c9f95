"""What runs copied, and a stencil whose copies show whether halos meet on the device."""

import itertools

import numpy as np

import taskgraph as tg
from executors import opencl


def moved(runs, kind):
    """Bytes in copies of one kind: "h2d", "d2h", "d2d", or "local" for those within a device."""
    figures = [run.wait().stats for run in runs]
    if kind == "local":
        return sum(sum(stats.bytes_copied_within.values()) for stats in figures)
    return sum(by_kind[kind] for stats in figures for by_kind in stats.bytes_moved.values())


@tg.op
def neighbours(padded: tg.In, out: tg.Out):
    out[...] = (padded[:-2, 1:-1] + padded[2:, 1:-1]) - (padded[1:-1, :-2] + padded[1:-1, 2:])


neighbours.register("npu", neighbours.reference)
neighbours.register("fpga", neighbours.reference)
neighbours.register(
    "gpu",
    opencl.Kernel(
        """__kernel void f(__global const float *p, __global float *out) {
            size_t x = get_global_id(0), y = get_global_id(1), w = get_global_size(0) + 2, i = (y + 1) * w + x + 1;
            out[y * (w - 2) + x] = (p[i - w] + p[i + w]) - (p[i - 1] + p[i + 1]);
        }""",
        grid=lambda padded, out: out.shape[::-1],
    ),
)


def run_stencil(runtime, places, tiles, steps, side=32):
    """Runs and checks a stencil on `tiles` by `tiles` tiles, whose bands go to `places` in turn. Returns the run."""
    grids = np.random.default_rng(0).integers(-2, 3, (2, side + 2, side + 2)).astype(np.float32)
    expected, g, size = grids.copy(), tg.Graph(), side // tiles
    for step in range(steps):
        old, new = grids[step % 2], grids[1 - step % 2]
        neighbours(expected[step % 2], expected[1 - step % 2][1:-1, 1:-1])
        for i, j in itertools.product(range(0, side, size), repeat=2):
            padded, tile = old[i : i + size + 2, j : j + size + 2], new[i + 1 : i + size + 1, j + 1 : j + size + 1]
            g.add(neighbours, padded, tile, on=places[i // size % len(places)])
    run = runtime.run(g)
    np.testing.assert_array_equal(grids, expected)
    return run
