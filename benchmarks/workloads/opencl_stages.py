"""Three operators, whose kernels the hand-written peers use too."""

import numpy as np

import taskgraph as tg
from executors import opencl

SOURCE = """
__kernel void blur(__global const float *x, __global float *out) {
    int column = get_global_id(0), row = get_global_id(1), width = get_global_size(0), height = get_global_size(1);
    float sum = 0;
    for (int down = -1; down <= 1; down++)
        for (int right = -1; right <= 1; right++)
            sum += x[clamp(row + down, 0, height - 1) * width + clamp(column + right, 0, width - 1)];
    out[row * width + column] = sum / 9;
}

__kernel void tone(__global const float *x, __global float *out) {
    float value = x[get_global_id(0)];
    out[get_global_id(0)] = value * value * (3 - 2 * value);
}

__kernel void advance(__global const float *x, __global float *out) {
    out[get_global_id(0)] = x[get_global_id(0)] + 1;
}
"""


@tg.op(out=lambda x: x)
def blur(x: tg.In, out: tg.Out) -> None:
    (height, width), padded = x.shape, np.pad(x, 1, mode="edge")
    out[...] = sum(padded[i : i + height, j : j + width] for i in range(3) for j in range(3)) / 9


@tg.op(out=lambda x: x)
def tone(x: tg.In, out: tg.Out) -> None:
    out[...] = x * x * (3 - 2 * x)


@tg.op(out=lambda x: x)
def step(x: tg.In, out: tg.Out) -> None:
    out[...] = x + 1


blur.register("gpu", opencl.Kernel(SOURCE, "blur", grid=lambda x, out: x.shape[::-1]))
tone.register("gpu", opencl.Kernel(SOURCE, "tone"))
step.register("gpu", opencl.Kernel(SOURCE, "advance"))
