"""What other people's drivers do, acted out on the driver that is here."""

import time

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors.opencl import Routine, clock, loader, player
from executors.opencl import device as devices
from taskgraph.device import DeviceError
from tests.executors.opencl.rig import Rig
from tests.helpers import script, value

X = np.float32([-1, 2])


@pytest.fixture
def new_devices(opencl, monkeypatch):
    """What a test teaches a device is forgotten afterwards."""
    monkeypatch.setattr(devices, "_devices", {})


class Ticking:
    """A host's clock and a device's, on which a kernel ends somewhere in a launch that takes `launch_ns`."""

    def __init__(self, monkeypatch, tick_ns, launch_ns, resolution=1):
        self.now, self._rng = 10**12, np.random.default_rng(0)
        self._tick_ns, self._launch_ns, self._resolution = tick_ns, launch_ns, resolution
        monkeypatch.setattr(clock, "perf_counter_ns", lambda: self.now)
        monkeypatch.setattr(clock, "sleep", lambda seconds: setattr(self, "now", self.now + int(seconds * 1e9)))

    def wait(self):
        self._end = self.now + self._rng.integers(self._launch_ns)
        self.now += self._launch_ns

    def get_profiling_info(self, what):
        return int(self._end / self._tick_ns) // self._resolution * self._resolution


@pytest.mark.parametrize("launch_ns", [10_000, 400_000])
@pytest.mark.parametrize(
    ("tick_ns", "resolution"), [(1, 1), (1.0001, 1), (1, 10**6), (1, 10**15), (125 / 3, 1), (0.5, 1)]
)
def test_a_tick_is_measured_and_a_nanosecond_is_taken_as_exact(monkeypatch, tick_ns, resolution, launch_ns):
    event = Ticking(monkeypatch, tick_ns, launch_ns, resolution)
    expected = 1 if tick_ns == pytest.approx(1, rel=0.01) else pytest.approx(tick_ns, rel=0.01)
    assert clock.measure_tick(lambda: event) == expected


def test_a_device_that_counts_apples_ticks_is_timed_in_nanoseconds(opencl, new_devices, monkeypatch):
    read = cl.Event.get_profiling_info
    monkeypatch.setattr(cl.Event, "get_profiling_info", lambda event, what: read(event, what) * 3 // 125)

    @tg.op
    def dawdle(x: tg.InOut):
        raise NotImplementedError

    dawdle.register("gpu", Routine(lambda queue, x: (queue.finish(), time.sleep(0.05))))
    with Rig(opencl(), timed=True) as rig:
        job = rig.executor.launch(rig.prepare(dawdle, X), [rig.like(X)], ())
        rig.wait(job)
    assert job.end_ns - job.start_ns > 40e6


@pytest.fixture
def kill(new_devices, monkeypatch):
    """Makes contexts act as a card's does after a kernel's fault. With `memory_only`, they are merely full."""
    full, dead, enqueue, allocate = [], [], cl.enqueue_nd_range_kernel, cl.Buffer
    play, code = player.enqueue, cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE

    def error(routine):
        return cl.MemoryError(cl._cl._ErrorRecord(routine, code, ""))

    def enqueue_unless_dead(queue, *arguments):
        if queue.context in dead:
            raise error("clEnqueueNDRangeKernel")
        return enqueue(queue, *arguments)

    def play_unless_dead(entry_points, queue, *arguments):
        return code if cl.CommandQueue.from_int_ptr(queue).context in dead else play(entry_points, queue, *arguments)

    def allocate_unless_full(context, *arguments, **options):
        if context in full:
            raise error("clCreateBuffer")
        return allocate(context, *arguments, **options)

    def kill(memory_only=False):
        full.append(devices.choose_device(None).context)
        dead.extend([] if memory_only else full)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", enqueue_unless_dead)
    monkeypatch.setattr(player, "enqueue", play_unless_dead)
    monkeypatch.setattr(cl, "Buffer", allocate_unless_full)
    return kill


def test_a_full_device_is_out_of_memory_and_keeps_its_context(opencl, kill):
    with Rig(opencl()) as rig:
        device = devices.choose_device(None)
        kill(memory_only=True)
        with pytest.raises(MemoryError):
            rig.like(X)
    assert devices.choose_device(None) is device


@pytest.mark.parametrize("size", [2, 100_000], ids=["at a launch", "at an allocation"])
def test_a_dead_context_is_named_and_the_next_runtime_has_a_new_one(opencl, kill, size):
    executor = opencl(streams=2)
    with tg.Runtime(executor) as rt:
        value(rt, tg.ops.relu, X, on="gpu")
        kill()
        with pytest.raises(tg.RunError) as failure:
            value(rt, tg.ops.relu, np.ones(size, np.float32), on="gpu")
    assert failure.group_contains(DeviceError, match="has lost its context")
    for later in (executor, opencl()):
        with tg.Runtime(later) as rt:
            assert_array_equal(value(rt, tg.ops.relu, X, on="gpu"), [0, 2])


def test_the_loaders_functions_are_found(opencl):
    assert loader.entry_point("clSetEventCallback")
    assert loader.entry_point("clNoSuchFunction") is None


def test_without_pyopencl_graphs_run_on_the_cpu_and_errors_give_the_cause():
    source = """
        import os, sys
        import numpy as np
        import taskgraph as tg

        os.environ["OCL_ICD_FILENAMES"] = "libnvidia-opencl.so.1"
        sys.modules["pyopencl"] = None
        from executors import OpenCLExecutor, opencl

        x = np.float32([-1, 2])
        print(tg.execute("relu", x), tg.execute("relu", x, on=("gpu", "cpu")), opencl.discover())
        print(tg.verify("relu", x).skipped["gpu"])
        for attempt in (OpenCLExecutor, lambda: tg.execute("relu", x, on="gpu")):
            try:
                attempt()
            except (tg.device.DeviceError, tg.GraphError) as error:
                print(error)
    """
    values, verified, *errors = script(source).splitlines()
    assert values == "[0. 2.] [0. 2.] []"
    assert "no OpenCL device works" in verified
    assert ["pyopencl can't be imported" in error for error in errors] == [True, True]
