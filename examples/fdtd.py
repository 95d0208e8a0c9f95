"""Maxwell's equations on a 2-D Yee grid. The two steps are NumPy, and run as generated OpenCL kernels."""

import numpy as np

import taskgraph as tg


@tg.fuse
def step_h(ez, hx: tg.InOut, hy: tg.InOut):
    hx[:, :-1] -= 0.5 * (ez[:, 1:] - ez[:, :-1])
    hy[:-1] += 0.5 * (ez[1:] - ez[:-1])


@tg.fuse
def step_e(hx, hy, ez: tg.InOut):
    ez[1:, 1:] += 0.5 * (hy[1:, 1:] - hy[:-1, 1:] - hx[1:, 1:] + hx[1:, :-1])


def simulate(rt, ez, hx, hy, steps):
    g = tg.Graph("fdtd")
    g.add(step_h, ez, hx, hy, on="gpu")
    g.add(step_e, hx, hy, ez, on="gpu")
    rt.run(g, repeat=steps)  # the fields stay on the device between steps


if __name__ == "__main__":
    from executors import opencl

    i, j = np.ogrid[-64:64, -64:64]
    fields = np.zeros((3, 128, 128), np.float32)
    fields[0] = np.exp(-(i**2 + j**2) / 30)
    ez, hx, hy = expected = fields.copy()
    for _ in range(200):  # calling a step runs it in NumPy
        step_h(ez, hx, hy)
        step_e(hx, hy, ez)

    ez, hx, hy = fields
    with tg.Runtime(opencl.OpenCLExecutor()) as rt:
        simulate(rt, ez, hx, hy, steps=200)
    np.testing.assert_allclose(fields, expected, atol=1e-5)
    print(f"after 200 steps, the field's peak is {fields[0].max():.4f}")
