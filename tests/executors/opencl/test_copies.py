"""Tiles, borrowed memory and a second device."""

import os
import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors.opencl import Kernel, Routine, commands
from executors.opencl.layout import rectangle
from taskgraph.device import DeviceArray
from tests.executors.opencl.recording import Recording
from tests.executors.opencl.rig import Rig
from tests.helpers import script


@pytest.mark.parametrize("cut", [np.s_[1, 3:, 20:-7], np.s_[1:, 5:200, 100:], np.s_[:, ::2], np.s_[::2, None]])
def test_a_tile_goes_in_one_rectangular_copy(opencl, either_link, monkeypatch, cut):
    monkeypatch.setattr(commands, "LARGEST_BLOCK", 0)  # a card is given tiles only when they are too large to stage
    recording = Recording(monkeypatch)
    base = np.arange(4 * 256 * 300, dtype=np.float32).reshape(4, 256, 300)
    base.flags.writeable = False
    whole, expected = np.zeros_like(base), np.zeros_like(base)
    with Rig(opencl()) as rig:
        on_device = rig.like(base[cut])
        rig.wait(rig.executor.download(on_device, whole[cut], [rig.executor.upload(base[cut], on_device, ())]))
    expected[cut] = base[cut]
    assert_array_equal(whole, expected)
    assert recording.calls == {"write_buffer_rect": 1, "read_buffer_rect": 1}


def test_a_rectangle_covers_exactly_the_view():
    rng, found = np.random.default_rng(0), 0
    base = np.arange(3 * 4 * 6 * 40, dtype=np.int32).reshape(3, 4, 6, 40)
    for _ in range(2000):
        view = base[tuple(slice(rng.integers(3), None, rng.choice([1, 1, 1, 1, 2, 3, -1])) for _ in range(4))]
        view = [view, view, view.swapaxes(1, 2), np.broadcast_to(view[:1], view.shape)][rng.integers(4)]
        if tile := rectangle(view):
            found += 1
            (width, rows, slices), (row_pitch, slice_pitch) = tile
            assert row_pitch >= width and slice_pitch >= rows * row_pitch and slice_pitch % row_pitch == 0
            reached = as_strided(view, (slices, rows, width // 4), (slice_pitch, row_pitch, 4))
            assert_array_equal(reached.ravel(), view.ravel())
            assert tile.extent == 4 * (view.max() - view.min() + 1)
    assert found > 100


def test_memory_is_borrowed_only_if_the_user_set_neither_limit(opencl, device, monkeypatch):
    if not device.shares_memory:
        pytest.skip("the device has memory of its own")
    assert opencl().describe().shares_memory
    assert not opencl(streams=2).describe().shares_memory
    assert not opencl(memory=1 << 20).describe().shares_memory
    monkeypatch.setattr(device, "shares_memory", False)
    assert not opencl().describe().shares_memory


def test_a_graph_on_shared_memory_copies_nothing(opencl, device, monkeypatch):
    if not device.shares_memory or device.borrowing_alignment != 16:
        pytest.skip("the driver doesn't borrow arrays as NumPy aligns them")
    x, y = np.linspace(-1, 1, 100_000, dtype=np.float32), np.empty(100_000, np.float32)
    g = tg.Graph()
    g.add(tg.ops.relu, g.add(tg.ops.add, x, x, on="gpu"), y, on="gpu")
    with tg.Runtime(opencl()) as rt:
        recording = Recording(monkeypatch)
        for _ in range(2):
            x += 0.25
            rt.run(g)
            assert_array_equal(y, np.maximum(x + x, 0))
    assert recording.calls == {"nd_range_kernel": 2, "map_buffer": 2, "unmap": 2}  # the two tasks are fused


WIDE = Kernel(
    "__kernel void k(__global const float16 *x, __global float16 *y) { y[get_global_id(0)] += x[get_global_id(0)]; }",
    grid=lambda x, y: x.size // 16,
)
NARROW = Kernel(
    "__kernel void k(__global const float *x, __global float *y) { y[get_global_id(0)] += x[get_global_id(0)]; }"
)


@pytest.mark.parametrize(
    ("implementation", "skew", "copies"),
    [(NARROW, 16, 0), (WIDE, 0, 0), (WIDE, 16, 3), (Routine(lambda queue, x, y: y.set(y.get() + x.get())), 16, 3)],
)
def test_wide_vectors_never_see_a_misaligned_array(opencl, device, monkeypatch, implementation, skew, copies):
    """On a CPU, an aligned load from such an array would crash the process."""
    if not device.shares_memory or device.borrowing_alignment != 16:
        pytest.skip("the driver borrows no misaligned memory")

    @tg.op
    def increase(x: tg.In, y: tg.InOut):
        y += x

    increase.register("gpu", implementation)
    memory = np.zeros(4096, np.float32)
    start = (-memory.ctypes.data % 4096 + skew) // 4
    x, y = memory[start : start + 1024], memory[start + 1024 : start + 2048]
    x[:], y[:] = np.arange(1024), 1
    with Rig(opencl(), timed=True) as rig:
        kernel, executor, recording = rig.prepare(increase, x, y), rig.executor, Recording(monkeypatch)
        placed = [DeviceArray(executor.borrow(array, array is y), array.shape, array.dtype) for array in (x, y)]
        rig.wait(executor.download(placed[1], y, [executor.launch(kernel, placed, ())]))
    assert [job.error for job in rig.ended] == [None, None]
    assert_array_equal(y, np.arange(1024) + 1)
    assert (recording.calls["copy_buffer"], recording.calls["map_buffer"]) == (copies, 1)
    assert isinstance(implementation, Routine) or not recording.calls["read_buffer"]


TWO_DEVICES = """
import itertools
import numpy as np, pytest, taskgraph as tg
from executors import opencl
from executors.opencl import copies, staging
from taskgraph.testing import check_executor
from tests.executors.opencl.recording import Recording

devices = [executor._device for executor in opencl.discover()][:2]
print(len(devices))
if len(devices) == 2:
    x = np.arange(100_000, dtype=np.float32)
    g = tg.Graph()
    ends = [x] * 6
    for step in range(6):
        ends = [g.add(tg.ops.add, end, x, on=f"gpu:{(step + i) % 2}") for i, end in enumerate(ends)]
    recording = Recording(pytest.MonkeyPatch())
    staging.LIMIT = 1 << 20  # two blocks, so copies queue for them
    for shared, largest_block in (True, 1 << 20), (False, 1 << 20), (False, 0):
        for device in devices:
            device.shares_memory = shared
        copies.LARGEST_BLOCK = largest_block
        turns = itertools.cycle((0, 1))
        print(check_executor(lambda: opencl.OpenCLExecutor(next(turns)), checks="copies_from_peer"))
        with tg.Runtime(opencl.OpenCLExecutor(0), opencl.OpenCLExecutor(1), trace=True) as rt:
            run = rt.run(g)
        assert all(np.array_equal(run[end], 7 * x) for end in ends)
        assert {span.device for span in run.trace.spans} == {"gpu:0", "gpu:1"}
        assert sum(span.kind == "d2d" for span in run.trace.spans) >= 30
    assert not recording.faults
"""


def test_values_pass_between_two_devices(opencl, device):
    output = script(TWO_DEVICES, env=os.environ | {"POCL_DEVICES": "pthread pthread"})
    if output == "1\n" and not ("Portable" in device.name and sys.platform == "linux"):
        pytest.skip("there is only one OpenCL device")
    assert output == "2\n" + "{'copies_from_peer': 'passed'}\n" * 3
