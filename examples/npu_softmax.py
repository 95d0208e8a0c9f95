"""Softmax, one row at a time and two.

Each of a row's five instructions needs the result of the one before, so the vector unit idles for that one's latency.
Another row's instructions need none of those results, and fill the gaps.
"""

import numpy as np

import taskgraph as tg
from executors import npu

COLUMNS, ROWS_PER_TILE = 512, 16


@npu.kernel
def softmax(x, y, together):
    x_queue = npu.TQue(npu.Position.VECIN, 2, 4 * ROWS_PER_TILE * COLUMNS)
    y_queue = npu.TQue(npu.Position.VECOUT, 2, 4 * ROWS_PER_TILE * COLUMNS)
    numbers = [npu.TBuf(npu.Position.VECCALC, 4).get(np.float32)[:1] for _ in range(together)]

    for top in range(0, x.shape[0], ROWS_PER_TILE):
        x_local = x_queue.alloc_tensor(np.float32).reshape(ROWS_PER_TILE, COLUMNS)
        npu.data_copy(x_local, x[top : top + ROWS_PER_TILE])
        x_queue.enque(x_local)

        x_local, y_local = x_queue.deque(), y_queue.alloc_tensor(np.float32).reshape(ROWS_PER_TILE, COLUMNS)
        for first in range(0, ROWS_PER_TILE, together):
            rows = [(x_local[first + i], y_local[first + i], numbers[i]) for i in range(together)]
            for source, _, number in rows:
                npu.reduce_max(number, source)
            for source, row, number in rows:
                npu.sub(row, source, number)
            for _, row, _ in rows:
                npu.exp(row, row)
            for _, row, number in rows:
                npu.reduce_sum(number, row)
            for _, row, number in rows:
                npu.div(row, row, number)
        y_queue.enque(y_local)
        x_queue.free_tensor(x_local)

        y_local = y_queue.deque()
        npu.data_copy(y[top : top + ROWS_PER_TILE], y_local)
        y_queue.free_tensor(y_local)


def simulate(together):
    x = np.random.default_rng(0).standard_normal((16 * ROWS_PER_TILE, COLUMNS), np.float32)
    y = np.zeros_like(x)
    timing = softmax.simulate(x, y, together)
    np.testing.assert_allclose(y, tg.ops.softmax(x), rtol=1e-5)
    return timing


if __name__ == "__main__":
    print("one row: ", simulate(1))
    print("two rows:", simulate(2))
