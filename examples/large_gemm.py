"""A matrix product with ten times the device's memory, double-buffered.

The graph only names the tiles. Given room for two panels of each matrix, the runtime uploads the next panel and
downloads the last tile while the device computes, and evicts what has been used.
"""

import numpy as np

import taskgraph as tg
from executors import FPGAExecutor


def gemm(a, b, c, tile, on):
    """The graph of `c = a @ b`."""
    g = tg.Graph("gemm")
    for i in range(0, c.shape[0], tile):
        for j in range(0, c.shape[1], tile):
            g.add(tg.ops.matmul, a[i : i + tile], b[:, j : j + tile], c[i : i + tile, j : j + tile], on=on)
    return g


if __name__ == "__main__":
    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024), np.float32)
    c = np.empty_like(a)
    memory = (a.nbytes + b.nbytes + c.nbytes) // 10
    with tg.Runtime(FPGAExecutor(memory=memory), trace=True) as rt:
        run = rt.run(gemm(a, b, c, tile=64, on="fpga"))

    np.testing.assert_allclose(c, a @ b, atol=1e-3)
    uploaded = sum(span.nbytes for span in run.trace.spans if span.kind == "h2d")
    print(f"{uploaded / 1e6:.0f} MB went through the {memory / 1e6:.2f} MB of a simulated FPGA; the product is right")
