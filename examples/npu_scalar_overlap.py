"""Hiding scalar work behind vector work, with flags in place of queues.

Each step scales a vector by a factor that takes the scalar unit a while to work out, and adds up the result. Reading
that sum makes the scalar unit wait for the vector unit, so the next factor is best worked out before it.
"""

import math

import numpy as np

from executors import npu
from executors.npu import Pipe

LENGTH, STEPS = 16384, 64


def factor(step):
    npu.scalar_work(500)
    return math.cos(step)


@npu.kernel
def scaled_sums(x, sums, look_ahead):
    x_local, scaled, total = (npu.TBuf(npu.Position.VECCALC, 4 * n).get(np.float32) for n in (LENGTH, LENGTH, 1))
    npu.data_copy(x_local, x)
    npu.set_flag(Pipe.MTE2, Pipe.VECTOR)
    npu.wait_flag(Pipe.MTE2, Pipe.VECTOR)

    upcoming = factor(0)
    for step in range(STEPS):
        npu.muls(scaled, x_local, upcoming)
        npu.reduce_sum(total, scaled)
        npu.set_flag(Pipe.VECTOR, Pipe.SCALAR)
        if look_ahead:
            upcoming = factor(step + 1)  # while the vector unit is busy
        npu.wait_flag(Pipe.VECTOR, Pipe.SCALAR)
        sums.set_value(step, total.get_value(0))
        if not look_ahead:
            upcoming = factor(step + 1)  # while it is idle


def simulate(look_ahead):
    x, sums = np.random.default_rng(0).random(LENGTH, np.float32), np.zeros(STEPS, np.float32)
    timing = scaled_sums.simulate(x, sums, look_ahead)
    np.testing.assert_allclose(sums, np.cos(np.arange(STEPS)) * x.sum(), rtol=1e-5)
    return timing


if __name__ == "__main__":
    print("in turn:", simulate(False))
    print("hidden: ", simulate(True))
