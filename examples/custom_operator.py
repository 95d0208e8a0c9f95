"""An operator from prototype to verified kernels: RMS normalisation of each row of a matrix."""

import sys

import numpy as np
from numba import njit

import taskgraph as tg
from executors import opencl


# 1. The prototype, in NumPy. It already works in a graph, and stays the definition of what is right.
@tg.op(out=lambda x, epsilon: x)
def rms_norm(x: tg.In, epsilon: np.float32, out: tg.Out) -> None:
    out[...] = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + epsilon)


# 2. A loop for the CPU, with no temporary arrays.
@njit(nogil=True, fastmath={"reassoc"})
def rms_norm_loop(x, epsilon, out):
    for row in range(len(x)):
        total = x.dtype.type(0)
        for i in range(x.shape[1]):
            total += x[row, i] * x[row, i]
        scale = x.dtype.type(1 / np.sqrt(total / x.shape[1] + epsilon))
        for i in range(x.shape[1]):
            out[row, i] = x[row, i] * scale


rms_norm.register("cpu", rms_norm_loop)

# 3. A kernel for the GPU: a group of work-items for each row, which add up their shares in local memory.
SOURCE = """
__kernel void rms_norm(__global const float *x, float epsilon, __global float *out, int width, __local float *sums) {
    const int me = get_local_id(0), team = get_local_size(0);
    const size_t row = get_global_id(1) * width;
    float total = 0;
    for (int i = me; i < width; i += team) total += x[row + i] * x[row + i];
    sums[me] = total;
    for (int apart = team / 2; apart > 0; apart /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me < apart) sums[me] += sums[me + apart];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const float scale = rsqrt(sums[0] / width + epsilon);
    for (int i = me; i < width; i += team) out[row + i] = x[row + i] * scale;
}
"""
TEAM = 64
kernel = opencl.Kernel(
    SOURCE,
    grid=lambda x, epsilon, out: (TEAM, x.shape[0]),
    group=(TEAM, 1),
    args=lambda x, epsilon, out: (x, epsilon, out, x.shape[1], opencl.Local(4 * TEAM)),
)
rms_norm.register("gpu", kernel)

if __name__ == "__main__":
    if not opencl.discover():
        sys.exit(f"This example needs an OpenCL device. {opencl.INSTALL_HINT}")

    # 4. Both against the prototype, on sizes that are awkward for the kernel. A difference raises.
    for shape in (3, 1), (100, 1001):
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        print(tg.verify(rms_norm, x, 1e-6))

    # 5. In use, here by name.
    np.testing.assert_allclose(tg.execute("rms_norm", x, 1e-6, on="gpu").std(axis=1), 1, atol=0.02)
