"""Order, completion, timing and failure, with copies and kernels on a real driver."""

import gc
import itertools
import threading
import time
import weakref

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

from executors.opencl import commands, completion, queues, staging
from taskgraph import ops
from taskgraph.device import DeviceError
from tests.executors.opencl.rig import Rig

SMALL, LARGE = 1000, 100_000  # float32 elements: copied on the spot, and on a thread


class Gate:
    """A kernel that the test holds back, and then lets finish or fail on the device."""

    fault_word = None

    def __init__(self, device):
        self.event = cl.UserEvent(device.context)

    def enqueue(self, queue, arguments, wait_for):
        self.barrier = cl.enqueue_barrier(queue, [self.event])  # PoCL aborts if a released event fails
        return self.event  # the barrier's own event would hide a failure, on Intel's runtime


class Refusal:
    fault_word = None

    def enqueue(self, queue, arguments, wait_for):
        raise ZeroDivisionError


def pipeline(rig, x, after=()):
    """Uploads, doubles and downloads `x`. Returns the jobs and the array that they fill."""
    executor, source, target, out = rig.executor, rig.like(x), rig.like(x), np.full_like(x, -1)
    upload = executor.upload(x, source, ())
    launch = executor.launch(rig.prepare(ops.add, x, x, x), [source, source, target], [upload, *after])
    return [upload, launch, executor.download(target, out, [launch])], out


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_copies_take_any_view_and_touch_nothing_else(opencl, either_link, size):
    base = np.arange(8 * size, dtype=np.float32).reshape(-1, 20)
    views = [np.s_[:], np.s_[::2, 3:11], np.s_[::-1, ::-3], np.s_[:, 4], np.s_[:0], np.s_[2, 3, ...]]
    with Rig(opencl()) as rig:
        for view, order in itertools.product(views, "CF"):
            source, whole, expected = base[view], np.zeros_like(base, order=order), np.zeros_like(base)
            on_device = rig.like(source)
            rig.wait(rig.executor.download(on_device, whole[view], [rig.executor.upload(source, on_device, ())]))
            expected[view] = source
            assert_array_equal(whole, expected)
        assert not any(job.error for job in rig.ended)


@pytest.mark.parametrize("dtype", ["M8[s]", "i2,f8", "bool", ">i4"])
def test_copies_take_any_dtype_and_read_only_sources(opencl, either_link, dtype):
    source, target = np.arange(5).astype(dtype), np.zeros(5, dtype)
    source.flags.writeable = False
    with Rig(opencl()) as rig:
        on_device = rig.like(source)
        rig.wait(rig.executor.download(on_device, target, [rig.executor.upload(source, on_device, ())]))
    assert_array_equal(target, source)


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("native", [True, False], ids=["callbacks", "threads"])
def test_random_programs_keep_their_order_and_their_times(opencl, either_link, monkeypatch, streams, native):
    if not native:
        monkeypatch.setattr(completion, "entry_point", lambda name: None)
    monkeypatch.setattr(staging, "LIMIT", 1 << 20)  # two blocks, so copies queue for them
    rng = np.random.default_rng(streams)
    with Rig(opencl(streams=streams), timed=True) as rig:
        executor, zeros = rig.executor, np.zeros(LARGE, np.float32)
        add = rig.prepare(ops.add, zeros, zeros, zeros)
        arrays, model = [rig.like(zeros) for _ in range(5)], [zeros] * 5
        began = time.perf_counter_ns()
        users = [[executor.upload(zeros, array, ())] for array in arrays]  # each one's writer, then its readers
        before, checks = {writer: [] for (writer,) in users}, []
        for _ in range(150):
            a, b, c = rng.permutation(5)[:3]
            host = rng.random(2 * LARGE, np.float32)[:: rng.choice([1, 2])][:LARGE]
            match rng.integers(3):
                case 0:
                    after = users[c]
                    job = executor.upload(host, arrays[c], after)
                    users[c], model[c] = [job], host
                case 1:
                    after = [users[a][0], users[b][0], *users[c]]
                    job = executor.launch(add, [arrays[a], arrays[b], arrays[c]], after)
                    users[a].append(job)
                    users[b].append(job)
                    users[c], model[c] = [job], model[a] + model[b]
                case _:
                    after = users[a][:1]
                    job = executor.download(arrays[a], host, after)
                    users[a].append(job)
                    checks.append((host, model[a]))
            before[job] = after
            if rng.random() < 0.2:
                rig.ended += executor.poll()
        rig.wait(*before)
        finished = time.perf_counter_ns()

    for got, expected in checks:
        assert np.array_equal(got, expected)
    assert len(rig.ended) == len(before)
    for job, after in before.items():
        assert job.error is None
        assert began <= job.start_ns <= job.end_ns <= finished
        assert all(rig.ended.index(earlier) < rig.ended.index(job) for earlier in after)
        assert all(earlier.end_ns <= job.start_ns for earlier in after)
    assert sum(job.end_ns > job.start_ns for job in before) > len(before) / 2
    lanes = {job.lane for job in before}
    assert lanes == {"queue 0"} if streams == 1 else lanes >= {"upload 0", "compute 0", "compute 1", "download 0"}


def test_the_driver_rings_for_every_job_that_is_waited_for(rig):
    x = np.ones(4, np.float32)
    on_device = rig.like(x)
    for _ in range(1000):
        rig.wait(rig.executor.upload(x, on_device, ()))
        assert rig.ended.pop().error is None


def test_a_stalled_kernel_holds_up_only_its_followers(opencl, device, either_link):
    x, gate = np.arange(LARGE, dtype=np.float32), Gate(device)
    with Rig(opencl(streams=2)) as rig:
        stalled = rig.executor.launch(gate, (), ())
        try:
            held, late = pipeline(rig, x, after=[stalled])
            rig.wait(held[0], pipeline(rig, x)[0][1])
            assert not {stalled, *held[1:]} & set(rig.ended)
        finally:
            gate.event.set_status(0)
        rig.wait(*held)
    assert_array_equal(late, x + x)


def test_large_staging_copies_leave_the_calling_thread(opencl, either_link):
    writers = []

    class Watched(np.ndarray):
        def __setitem__(self, key, value):
            writers.append(threading.current_thread())
            super().__setitem__(key, value)

    source, target = np.ones(LARGE, np.float32), np.zeros(2 * LARGE, np.float32)[::2].view(Watched)
    with Rig(opencl()) as rig:
        on_device = rig.like(source)
        rig.wait(rig.executor.download(on_device, target, [rig.executor.upload(source, on_device, ())]))
    assert target.all()
    assert len(writers) == 1
    assert writers[0] is not threading.current_thread()


def test_copies_too_large_for_a_staging_block(opencl, either_link, monkeypatch):
    monkeypatch.setattr(commands, "LARGEST_BLOCK", 1024)
    monkeypatch.setattr(staging, "LIMIT", 0)
    x = np.arange(2 * LARGE, dtype=np.float32)
    with Rig(opencl()) as rig:
        assert_array_equal(rig.call(ops.relu, x), x)
        assert_array_equal(rig.call(ops.relu, x[::2], np.empty_like(x)[::2]), x[::2])


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_refused_launch_fails_its_followers_and_nothing_else(opencl, either_link, size):
    x = np.arange(size, dtype=np.float32)
    with Rig(opencl()) as rig:
        refused = rig.executor.launch(Refusal(), (), ())
        (doomed, untouched), (fine, doubled) = pipeline(rig, x, after=[refused]), pipeline(rig, x)
        rig.wait(*doomed, *fine)
    assert [type(job.error) for job in (refused, *doomed[1:])] == [ZeroDivisionError] * 3
    assert [job for job in rig.ended if job in doomed] == doomed
    assert (untouched == -1).all()
    assert_array_equal(doubled, x + x)


@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_failure_on_the_device_spares_the_host_and_later_work(
    opencl, device, either_link, monkeypatch, streams, size
):
    monkeypatch.setattr(queues, "_PATIENCE_NS", 50_000_000)
    x, gate = np.arange(size, dtype=np.float32), Gate(device)
    with Rig(opencl(streams=streams), timed=True) as rig:
        failing = rig.executor.launch(gate, (), ())
        doomed, untouched = pipeline(rig, x, after=[failing])
        rig.ended += rig.executor.poll()
        gate.event.set_status(cl.status_code.OUT_OF_RESOURCES)
        rig.wait(failing, *doomed, on_timer=True)
        assert [type(job.error) for job in (failing, *doomed[1:])] == [DeviceError] * 3
        assert_array_equal(rig.call(ops.add, x, x), x + x)
    assert (untouched == -1).all()


def test_an_ended_job_keeps_no_arrays_or_events(opencl, either_link):
    with Rig(opencl()) as rig:
        x = np.ones(LARGE, np.float32)
        jobs, out = pipeline(rig, x)
        rig.wait(*jobs)
        arrays = weakref.ref(x), weakref.ref(out)
        del x, out
        assert [array() for array in arrays] == [None, None]
        assert not any(isinstance(held, cl.Event) for held in gc.get_referents(*jobs))


def test_closing_finishes_the_work_and_the_executor_starts_again(opencl, either_link):
    executor, x, threads = opencl(), np.arange(LARGE, dtype=np.float32), set(threading.enumerate())
    for _ in range(2):
        with Rig(executor) as rig:
            _, out = pipeline(rig, x)
        assert_array_equal(out, x + x)
        assert set(threading.enumerate()) <= threads
