"""Adding two arrays on the simulated NPU, five ways: from a scalar loop to double buffering on every core."""

import numpy as np

from executors import npu


@npu.kernel
def scalar_add(x, y, z):
    for i in range(z.size):
        z.set_value(i, x.get_value(i) + y.get_value(i))


@npu.kernel
def vector_add(x, y, z, tile, buffers):
    nbytes = tile * z.dtype.itemsize
    x_queue = npu.TQue(npu.Position.VECIN, buffers, nbytes)
    y_queue = npu.TQue(npu.Position.VECIN, buffers, nbytes)
    z_queue = npu.TQue(npu.Position.VECOUT, buffers, nbytes)

    for start in range(npu.block_idx() * tile, z.size, npu.block_dim() * tile):
        count = min(tile, z.size - start)

        x_local, y_local = x_queue.alloc_tensor(x.dtype), y_queue.alloc_tensor(y.dtype)  # copy in
        npu.data_copy_pad(x_local, x[start], count)
        npu.data_copy_pad(y_local, y[start], count)
        x_queue.enque(x_local)
        y_queue.enque(y_local)

        x_local, y_local, z_local = x_queue.deque(), y_queue.deque(), z_queue.alloc_tensor(z.dtype)  # compute
        npu.add(z_local, x_local, y_local, count)
        z_queue.enque(z_local)
        x_queue.free_tensor(x_local)
        y_queue.free_tensor(y_local)

        z_local = z_queue.deque()  # copy out
        npu.data_copy_pad(z[start], z_local, count)
        z_queue.free_tensor(z_local)


VERSIONS = {  # elements in a tile, buffers in a queue, cores
    "vector, one core": (4096, 1, 1),
    "48 cores": (4096, 1, 48),
    "larger copies": (16384, 1, 48),
    "double buffering": (16384, 2, 48),
}

if __name__ == "__main__":
    x, y = np.random.default_rng(0).random((2, 3_000_001), np.float32).astype(np.float16)
    z = np.zeros_like(x)
    timing = scalar_add.simulate(x[:1000], y[:1000], z[:1000])
    np.testing.assert_array_equal(z[:1000], x[:1000] + y[:1000])
    print(f"{'scalar, 1,000 only':20}", timing)
    for name, (tile, buffers, cores) in VERSIONS.items():
        z[:] = 0
        timing = vector_add.simulate(x, y, z, tile, buffers, block_dim=cores)
        np.testing.assert_array_equal(z, x + y)
        print(f"{name:20}", timing)
