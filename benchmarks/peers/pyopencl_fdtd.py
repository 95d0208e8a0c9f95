"""`examples/fdtd.py` in pyopencl: the same two steps, and a `simulate` that does the same."""

import pyopencl as cl

SOURCE = """
__kernel void step_h(__global const float *ez, __global float *hx, __global float *hy) {
    const size_t j = get_global_id(0), i = get_global_id(1), width = get_global_size(0);
    const size_t p = i * width + j;
    if (j < width - 1)
        hx[p] -= 0.5f * (ez[p + 1] - ez[p]);
    if (i < get_global_size(1) - 1)
        hy[p] += 0.5f * (ez[p + width] - ez[p]);
}

__kernel void step_e(__global const float *hx, __global const float *hy, __global float *ez) {
    const size_t j = get_global_id(0), i = get_global_id(1), width = get_global_size(0);
    const size_t p = i * width + j;
    if (i > 0 && j > 0)
        ez[p] += 0.5f * (hy[p] - hy[p - width] - hx[p] + hx[p - 1]);
}
"""


class Solver:
    def __init__(self, device):
        self.context = cl.Context([device])
        self.queue = cl.CommandQueue(self.context)
        program = cl.Program(self.context, SOURCE).build()
        self.step_h, self.step_e = program.step_h, program.step_e

    def simulate(self, ez, hx, hy, steps):
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        on_ez, on_hx, on_hy = (cl.Buffer(self.context, flags, hostbuf=field) for field in (ez, hx, hy))
        for _ in range(steps):
            self.step_h(self.queue, ez.shape[::-1], None, on_ez, on_hx, on_hy)
            self.step_e(self.queue, ez.shape[::-1], None, on_hx, on_hy, on_ez)
        for field, buffer in (ez, on_ez), (hx, on_hx), (hy, on_hy):
            cl.enqueue_copy(self.queue, field, buffer)
