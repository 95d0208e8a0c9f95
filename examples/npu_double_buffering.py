"""Where double buffering pays: a polynomial that takes as long to compute as its tile takes to arrive."""

import numpy as np

from executors import npu

TILE = 8192
COEFFICIENTS = (0.125, -0.25, 0.5, 1.0)


@npu.kernel
def polynomial(x, y, buffers):
    x_queue = npu.TQue(npu.Position.VECIN, buffers, 4 * TILE)
    y_queue = npu.TQue(npu.Position.VECOUT, buffers, 4 * TILE)
    total = npu.TBuf(npu.Position.VECCALC, 4 * TILE).get(np.float32)

    for start in range(0, x.size, TILE):
        x_local = x_queue.alloc_tensor(np.float32)
        npu.data_copy(x_local, x[start], TILE)
        x_queue.enque(x_local)

        x_local = x_queue.deque()
        npu.muls(total, x_local, COEFFICIENTS[0])
        for coefficient in COEFFICIENTS[1:-1]:
            npu.adds(total, total, coefficient)
            npu.mul(total, total, x_local)
        npu.adds(total, total, COEFFICIENTS[-1])
        y_local = y_queue.alloc_tensor(np.float32)
        npu.mul(y_local, total, x_local)
        y_queue.enque(y_local)
        x_queue.free_tensor(x_local)

        y_local = y_queue.deque()
        npu.data_copy(y[start], y_local, TILE)
        y_queue.free_tensor(y_local)


def simulate(buffers, tiles=128):
    x = np.random.default_rng(0).random(tiles * TILE, np.float32)
    y = np.zeros_like(x)
    timing = polynomial.simulate(x, y, buffers)
    np.testing.assert_allclose(y, x * np.polyval(np.array(COEFFICIENTS, np.float32), x), rtol=1e-5)
    return timing


if __name__ == "__main__":
    print("one buffer: ", simulate(1))
    print("two buffers:", simulate(2))
