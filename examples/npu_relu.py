"""A custom ReLU: a NumPy prototype, a kernel that the checks reject, one that is verified, and a run in a graph."""

import numpy as np

import taskgraph as tg
from executors import NPUExecutor, npu

TILE = 8192


@tg.op(out=lambda x, slope: x)
def leaky_relu(x: tg.In, slope: np.float32, out: tg.Out) -> None:
    out[...] = np.where(x > 0, x, slope * x)


@npu.kernel
def first_attempt(x, slope, out):
    local = npu.TBuf(npu.Position.VECCALC, 4 * TILE).get(np.float32)
    npu.data_copy(local, x, TILE)
    npu.relu(local, local)  # the copy may not have landed
    npu.data_copy(out, local, TILE)


@npu.kernel(block_dim=lambda x, slope, out: min(8, x.size // TILE + 1), dtypes=[np.float32])
def leaky_relu_kernel(x, slope, out):
    x, out = x.flatten(), out.flatten()
    x_queue = npu.TQue(npu.Position.VECIN, 2, 4 * TILE)
    out_queue = npu.TQue(npu.Position.VECOUT, 2, 4 * TILE)

    for start in range(npu.block_idx() * TILE, x.size, npu.block_dim() * TILE):
        count = min(TILE, x.size - start)
        x_local = x_queue.alloc_tensor(np.float32)
        npu.data_copy_pad(x_local, x[start], count)
        x_queue.enque(x_local)

        x_local, out_local = x_queue.deque(), out_queue.alloc_tensor(np.float32)
        npu.relu(out_local, x_local, count)
        npu.mins(x_local, x_local, 0, count)
        npu.axpy(out_local, x_local, slope, count)
        out_queue.enque(out_local)
        x_queue.free_tensor(x_local)

        out_local = out_queue.deque()
        npu.data_copy_pad(out[start], out_local, count)
        out_queue.free_tensor(out_local)


if __name__ == "__main__":
    data = np.random.default_rng(0).standard_normal((701, 303), np.float32)
    try:
        first_attempt.simulate(data, 0.1, np.empty_like(data))
    except npu.KernelError as error:
        print(error, end="\n\n")

    leaky_relu.register("npu", leaky_relu_kernel)
    for sample in (data, data[0, :5], data[:0]):
        tg.verify(leaky_relu, sample, 0.1)

    g = tg.Graph("activation")
    result = g.add(leaky_relu, data, 0.1, on="npu")
    with tg.Runtime(NPUExecutor(), trace=True) as rt:
        run = rt.run(g)
    np.testing.assert_allclose(run[result], leaky_relu(data, 0.1))
    print(run.stats)
