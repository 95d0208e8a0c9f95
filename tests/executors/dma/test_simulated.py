"""The simulated devices, driven through the executor contract alone."""

import itertools
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import FPGAExecutor, NPUExecutor
from executors.dma import Workload
from taskgraph.device import DeviceArray, DeviceError, Unsupported

PATIENCE = 20


class Bench:
    """Plays the coordinator."""

    def __init__(self, executor):
        self.executor = executor
        self.rung = threading.Event()
        executor.start(self, True)

    def ring(self):
        self.rung.set()

    def array(self, like):
        return DeviceArray(self.executor.allocate(like.nbytes), like.shape, like.dtype)

    def launch(self, op, *arguments, after=()):
        outlines = [a._replace(buffer=None) if isinstance(a, DeviceArray) else a for a in arguments]
        return self.executor.launch(self.executor.prepare(op, outlines), arguments, after)

    def collect(self, count):
        ended = []
        while len(ended) < count:
            assert self.rung.wait(PATIENCE)
            self.rung.clear()
            ended += self.executor.poll()
        return ended


@pytest.fixture
def bench():
    benches = []

    def start(executor):
        benches.append(Bench(executor))
        return benches[-1]

    yield start
    for started in benches:
        started.executor.close()


@pytest.mark.parametrize("kind", [NPUExecutor, FPGAExecutor])
@pytest.mark.parametrize("streams", [1, 4])
def test_strided_arrays_go_through_a_kernel_in_order(bench, kind, streams):
    b = bench(kind(streams=streams))
    x, out = np.arange(-30.0, 30).reshape(6, 10)[::-1, ::2].T, np.full((5, 12), 7.0)
    source, target = b.array(x), b.array(x)
    up = b.executor.upload(x, source, ())
    kernel = b.launch(tg.ops.relu, source, target, after=[up])
    down = b.executor.download(target, out[:, ::2], [kernel])
    assert b.collect(3) == [up, kernel, down]
    assert up.end_ns <= kernel.start_ns < kernel.end_ns <= down.start_ns
    assert_array_equal(out[:, ::2], np.maximum(x, 0))
    assert (out[:, 1::2] == 7).all()


def test_memory_starts_out_poisoned(bench):
    b, out = bench(NPUExecutor()), np.zeros(9, np.float32)
    b.executor.download(b.array(out), out, ())
    b.collect(1)
    assert np.isnan(out).all()


def test_memory_is_limited(bench):
    executor = bench(NPUExecutor(memory=100)).executor
    buffer = executor.allocate(60)
    with pytest.raises(MemoryError, match="40 bytes free"):
        executor.allocate(41)
    executor.free(buffer)
    executor.allocate(100)


def test_engines_share_the_link(bench):
    b, x = bench(FPGAExecutor(streams=4, bandwidth=1e6, latency=0)), np.zeros(5000, np.uint8)
    began = time.perf_counter_ns()
    for _ in range(8):
        b.executor.upload(x, b.array(x), ())
    ends = sorted(job.end_ns for job in b.collect(8))
    assert time.perf_counter_ns() >= ends[-1]
    assert all(end - began >= (i + 1) * 5_000_000 for i, end in enumerate(ends))


def test_upload_and_download_go_on_while_a_kernel_runs(bench):
    b, x, copied = bench(NPUExecutor()), np.zeros(4), threading.Event()
    waits = tg.op(lambda: None)
    waits.register("npu", lambda: copied.wait(PATIENCE))
    kernel = b.launch(waits)
    copies = {b.executor.upload(x, b.array(x), ()), b.executor.download(b.array(x), x.copy(), ())}
    assert set(b.collect(2)) == copies
    copied.set()
    assert b.collect(1) == [kernel]


def test_one_stream_overlaps_nothing(bench):
    b, x = bench(NPUExecutor(streams=1, latency=1e-3)), np.zeros(4)
    for _ in range(3):
        b.executor.upload(x, b.array(x), ())
        b.executor.download(b.array(x), x.copy(), ())
        b.launch(tg.ops.relu, b.array(x), b.array(x))
    assert all(a.end_ns <= z.start_ns for a, z in itertools.pairwise(b.collect(9)))


def test_a_late_wake_is_not_passed_on(bench):
    b, x = bench(NPUExecutor(streams=1, latency=2e-3)), np.zeros(4)
    for _ in range(20):
        b.executor.upload(x, b.array(x), ())
    assert any(a.end_ns == z.start_ns for a, z in itertools.pairwise(b.collect(20)))


def test_a_failure_spreads_and_spares_the_host(bench):
    @tg.op
    def scribble(x: tg.In):
        x[0] = 1

    scribble.register("npu", scribble.reference)
    b, out = bench(NPUExecutor()), np.zeros(4)
    x = b.array(out)
    kernel = b.launch(scribble, x)
    early = b.executor.download(x, out, [kernel])
    b.collect(2)
    late = b.executor.download(x, out, [kernel])
    b.collect(1)
    assert "read-only" in str(kernel.error)
    assert isinstance(early.error, DeviceError) and isinstance(late.error, DeviceError)
    assert not out.any()


def test_only_built_in_and_registered_operators_are_implemented():
    mine, npu = tg.op(lambda: None), NPUExecutor()
    assert npu.implements(tg.ops.add) and not npu.implements(mine)
    with pytest.raises(Unsupported, match="register"):
        npu.prepare(mine, [])
    mine.register("npu", object())
    assert not npu.implements(mine)
    with pytest.raises(Unsupported, match="Python callable"):
        npu.prepare(mine, [])
    assert not FPGAExecutor().implements(mine)


def test_an_executor_serves_one_runtime_at_a_time(bench):
    executor = bench(NPUExecutor()).executor
    with pytest.raises(DeviceError, match="in use"):
        bench(executor)
    executor.close()
    bench(executor)


def test_the_npu_model_matches_the_published_addition():
    n = 8192 * 8192
    assert NPUExecutor.profile.kernel_seconds(Workload(n, 2, 3 * 2 * n)) == pytest.approx(264e-6, rel=0.03)


@pytest.mark.parametrize(
    "options",
    [{"streams": 0}, {"streams": 1.5}, {"memory": "1G"}, {"memory": np.inf}, {"bandwidth": np.nan}, {"latency": -1}],
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        NPUExecutor(**options)
