"""An index that comes from the data, and is out of bounds on OpenCL, fails the run by whichever way it was issued."""

import numpy as np
import pytest
from numba import prange
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor
from executors.opencl.tape import TapeRecorder
from tests.helpers import PATIENCE

X = np.arange(5, dtype=np.float32)


@tg.kernel(out=lambda x, where: (where.shape, x.dtype))
def gather(x, where, out: tg.Out):
    for i in prange(len(where)):
        out[i] = x[where[i]]


@tg.kernel
def count(where, counts: tg.InOut):
    for i in prange(len(where)):
        counts[where[i]] += 1


@tg.fuse
def advance(where: tg.InOut):
    where += 1


@tg.fuse
def is_negative(x):
    return x.min() < 0


@pytest.fixture(params=["in place", "copying", "traced", "without tapes"])
def rt(request, opencl, monkeypatch):
    if request.param == "without tapes":
        monkeypatch.setattr(TapeRecorder, "of", lambda *arguments: None)
    device = opencl() if request.param == "in place" else opencl(streams=2)
    with tg.Runtime(CPUExecutor(2), device, trace=request.param == "traced") as runtime:
        yield runtime


def fails_at(line):
    return pytest.raises(tg.RunError, check=lambda error: any(line in str(each) for each in error.exceptions))


@pytest.mark.parametrize("good_runs", [0, 1, 6])
@pytest.mark.parametrize("size", [3, 1 << 20])
def test_no_task_takes_the_result_and_the_next_run_is_right(rt, good_runs, size):
    where, taken, g = np.zeros(size, int), [], tg.Graph()
    g.add(taken.append, g.add(tg.ops.relu, g.add(gather, X, where, on="gpu"), on="gpu"))
    for _ in range(good_runs):
        rt.run(g)
    for where[-1] in 5, -6:
        with fails_at("`out[i] = x[where[i]]`: an index is out of bounds for axis 0 of 'x', of size 5"):
            rt.submit(g, keep_going=True).wait(PATIENCE)
    assert len(taken) == good_runs
    where[-1] = -1
    rt.run(g)
    assert_array_equal(taken[-1], X[where])


def test_a_replayed_graph_names_whichever_kernel_strayed(rt):
    reads, writes, counts, g = np.zeros(3, int), np.zeros(3, int), np.zeros(4, np.int32), tg.Graph()
    gathered = g.add(gather, X, reads, on="gpu")
    g.add(count, writes, counts, on="gpu")
    for indices, line in (reads, "x[where[i]]"), (writes, "counts[where[i]] += 1"), (reads, "x[where[i]]"):
        for _ in range(8):
            assert_array_equal(rt.run(g)[gathered], X[reads])
        indices[1] = 9
        with fails_at(line):
            rt.run(g)
        indices[1] = 2


@pytest.mark.parametrize("has_until", [False, True])
def test_a_loop_ends_at_the_fault(rt, has_until):
    where, g = np.zeros(2, int), tg.Graph()
    gathered = g.add(gather, np.ones(300, np.float32), where, on="gpu")
    g.add(advance, where, on="gpu")
    until = g.add(is_negative, gathered, on="gpu") if has_until else None
    assert rt.run(g, repeat=300, until=until).passes == 300
    for repeat in 301, 10**9:
        where[:] = 0
        with fails_at("x[where[i]]"):
            rt.run(g, repeat=repeat, until=until)


@pytest.mark.parametrize("streams", [None, 2])
def test_only_the_passes_before_a_fault_count(opencl, streams):
    """A loop's passes are enqueued in bursts, well ahead of the one that the device is running."""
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


@tg.kernel
def collatz(x, steps: tg.Out):
    for i in prange(len(x)):
        n, taken = x[i], 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            taken += 1
        steps[i] = taken


@tg.kernel
def churn(x, steps: tg.Out):
    for i in prange(len(x)):
        n = x[i]
        for _ in range((x[i] - 1) & ((1 << 60) - 1)):
            n = n * n % 7 + 1
        steps[i] = n


@tg.kernel
def count_down(x, steps: tg.InOut):
    for i in prange(len(x)):
        steps[(x[i] - 1) >> 2 << 2] += 1


@pytest.mark.parametrize("follower", [collatz, churn, count_down])
def test_a_later_kernel_neither_hangs_on_what_a_fault_left_nor_takes_the_blame(rt, follower):
    where, picked, steps, g = np.array([2, 9]), np.zeros(2, int), np.zeros(2, np.int32), tg.Graph()
    g.add(gather, np.arange(1, 5), where, picked, on="gpu")
    g.add(follower, picked, steps, on="gpu")
    with fails_at("x[where[i]]"):
        rt.submit(g).wait(PATIENCE)
    where[1], expected = 1, np.zeros_like(steps)
    steps[:] = 0
    rt.run(g)
    follower(np.array([3, 2]), expected)
    assert_array_equal(steps, expected)
