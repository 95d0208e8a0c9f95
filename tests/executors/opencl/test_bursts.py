"""A loop's passes are enqueued in bursts, well ahead of the one that the device is running."""

import numpy as np
import pytest
from numba import prange

import taskgraph as tg


@tg.kernel(out=lambda x, where: (where.shape, x.dtype))
def gather(x, where, out: tg.Out):
    for i in prange(len(where)):
        out[i] = x[where[i]]


@tg.fuse
def advance(where: tg.InOut):
    where += 1


@pytest.mark.parametrize("streams", [None, 2])
def test_only_the_passes_before_a_fault_count(opencl, streams):
    where, g = np.zeros(2, int), tg.Graph()
    g.add(gather, np.ones(100, np.float32), where, on="gpu")
    g.add(advance, where, on="gpu")
    with tg.Runtime(opencl(streams=streams)) as rt:
        for good in 100, 99, 64, 37, 20, 1, 0:
            where[:] = 100 - good
            assert not good or rt.run(g, repeat=good).passes == good
            for repeat in good + 1, good + 2, 10**9:
                where[:] = 100 - good
                with pytest.raises(tg.RunError) as caught:
                    rt.run(g, repeat=max(repeat, 2))
                assert caught.value.run.passes == good
