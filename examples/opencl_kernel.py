"""An operator of your own: a NumPy body that defines the result, and an OpenCL kernel for the GPU."""

import sys

import numpy as np

import taskgraph as tg
from executors import opencl


@tg.op(out=lambda x, limit: x)
def soft_clip(x: tg.In, limit: np.float32, out: tg.Out) -> None:
    out[...] = x / (1 + np.abs(x) / limit)


SOURCE = """
__kernel void soft_clip(__global const float *x, float limit, __global float *out) {
    size_t i = get_global_id(0);
    out[i] = x[i] / (1 + fabs(x[i]) / limit);
}
"""
soft_clip.register("gpu", opencl.Kernel(SOURCE))

devices = opencl.discover()
if not devices:
    sys.exit(f"This example needs an OpenCL device. {opencl.INSTALL_HINT}")

signal = np.linspace(-10, 10, 100_000, dtype=np.float32)
g = tg.Graph("soft clip")
clipped = g.add(soft_clip, signal, 2.0, on="gpu")
with tg.Runtime(devices[0]) as rt:
    result = rt.run(g)[clipped]

np.testing.assert_allclose(result, soft_clip(signal, 2.0), rtol=1e-5)  # calling an operator runs its NumPy body
print(f"{devices[0].describe().name} agrees with NumPy")
