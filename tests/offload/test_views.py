"""Using a view of an array that is on a device costs at most the view's own bytes, on that device."""

import gc
import itertools
import os
import random
import signal
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import NPUExecutor, opencl
from taskgraph.offload.issuing.issuer import Issuer
from taskgraph.offload.memory import ranges
from taskgraph.offload.memory.frames import HOST, Frame, rectangles
from tests.helpers import PATIENCE, single
from tests.programs import Program
from tests.sessions import Tiled
from tests.traffic import moved

SIDE = 64


@tg.op
def bump(x: tg.InOut):
    x += 1


bump.register("npu", bump.reference)
for _type in ("float", "int"):
    bump.register("gpu", opencl.Kernel(f"__kernel void f(__global {_type} *x) {{ x[get_global_id(0)] += 1; }}"))

VIEWS = {
    "a point": lambda u: u[5, 5:6],
    "a row": lambda u: u[7],
    "a column": lambda u: u[:, 3],
    "a tile": lambda u: u[8:24, 40:],
    "every other": lambda u: u.reshape(-1)[::2],
    "a face of a cube": lambda u: u.reshape(16, 16, 16)[1:-1, 1:-1, 0],
    "another dtype": lambda u: u[2].view(np.int32),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_of_a_resident_array_is_updated_on_the_device(rt, on, view):
    u, g = np.zeros((SIDE, SIDE), np.float32), tg.Graph()
    expected = u.copy()
    for _ in range(3):
        g.add(bump, u, on=on)
        g.add(bump, view(u), on=on)
    with rt.resident(u):
        rt.run(g)
        stats = rt.run(g).stats
    for _ in range(6):
        bump(expected), bump(view(expected))
    assert_array_equal(u, expected)
    assert stats.bytes_moved[f"{on}:0"] == {"h2d": 0, "d2h": 0, "d2d": 0}
    is_window = view(u).flags.c_contiguous and view(u).size > 1
    assert stats.bytes_copied_within[f"{on}:0"] == (0 if is_window else 3 * 2 * view(u).nbytes)
    assert ("Within" in str(stats)) != is_window


def test_strips_with_halos_are_windows_in_one_buffer(rt, on):
    u, v, g = np.ones((SIDE + 2, SIDE), np.float32), np.ones((SIDE + 2, SIDE), np.float32), tg.Graph()
    for _ in range(4):
        for row in range(1, SIDE + 1, 16):
            g.add(tg.ops.conv2d, u[row - 1 : row + 17], np.ones((3, 1), np.float32), v[row : row + 16], on=on)
        u, v = v, u
    run = rt.run(g)
    assert u[SIDE // 2, 0] == 81 and run.stats.bytes_copied_within[f"{on}:0"] == 0
    assert moved([run], "d2h") == 2 * SIDE * SIDE * 4


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_fetch_brings_home_only_its_view(rt, on, view):
    u = np.zeros((SIDE, SIDE), np.float32)
    expected, g = u.copy(), single(bump, u, on=on)[0]
    with rt.resident(u):
        for count in range(1, 5):  # a small view that is fetched twice is sent unasked from then on
            rt.run(g)
            rt.fetch(view(u))
            view(expected)[...] = view(np.full_like(u, count))
            assert_array_equal(u, expected)
    assert (u == 4).all()


def test_sliding_windows_are_uploaded_once(rt, on):
    samples, g = np.arange(1400, dtype=np.float32), tg.Graph()
    tasks = [g.add(tg.ops.relu, samples[start : start + 1000], on=on) for start in range(400)]
    run = rt.run(g)
    assert [run[task][0] for task in tasks] == list(range(400))
    assert moved([run], "h2d") == 1399 * 4


def test_a_run_does_not_look_at_resident_arrays_that_it_does_not_use(monkeypatch):
    arrays = [np.zeros(16, np.float32) for _ in range(2000)]
    with tg.Runtime(NPUExecutor()) as rt, rt.resident(*arrays):
        rt.run(single(bump, arrays[0], on="npu")[0])
        looks, overlaps = [], tg.graph.regions.Region.overlaps
        monkeypatch.setattr(tg.graph.regions.Region, "overlaps", lambda *pair: looks.append(1) or overlaps(*pair))
        rt.run(single(bump, arrays[1], on="npu")[0])
        assert 0 < len(looks) < 50


def test_ctrl_c_while_a_block_ends_leaves_no_download_behind():
    downloading, interrupted = threading.Event(), threading.Event()

    class Slow(NPUExecutor):
        def download(self, source, target, after):
            if not downloading.is_set():
                downloading.set()
                os.kill(os.getpid(), signal.SIGINT)
                assert interrupted.wait(PATIENCE)
            return super().download(source, target, after)

    def interrupt(*_):
        interrupted.set()
        raise KeyboardInterrupt

    u, previous = np.zeros(100, np.float32), signal.signal(signal.SIGINT, interrupt)
    try:
        with tg.Runtime(Slow(latency=0.05)) as rt:
            with pytest.raises(KeyboardInterrupt), rt.resident(u):
                rt.run(single(bump, u, on="npu")[0])
            assert (u == 1).all()
    finally:
        signal.signal(signal.SIGINT, previous)


def test_borrowed_buffers_never_overlap_and_go_before_their_arrays(opencl):
    class Strict(opencl):
        loans, count = {}, 0

        def borrow(self, array, writable):
            start, end = np.lib.array_utils.byte_bounds(array)
            assert all(end <= low or high <= start for low, high in self.loans.values())
            if (buffer := super().borrow(array, writable)) is not None:
                self.loans[buffer], self.count = (start, end), self.count + 1
            return buffer

        def free(self, buffer):
            if (loan := self.loans.pop(buffer, None)) is not None:
                assert any(low <= loan[0] < high and array() is not None for (low, high), array in made)
            super().free(buffer)

    def load():
        raw = np.ones(1 << 17, np.float32)
        made.append((np.lib.array_utils.byte_bounds(raw), weakref.ref(raw)))
        return raw[-raw.ctypes.data % 4096 // 4 :]

    gpu, made, g = Strict(), [], tg.Graph()
    if not gpu.describe().shares_memory:
        pytest.skip("the device has memory of its own")
    loaded, size = g.add(load), 1 << 16
    parts = [g.add(tg.ops.sum, loaded[start : start + size], on="gpu") for start in (0, 1024, 2048)]
    with tg.Runtime(gpu) as rt:
        run = rt.run(g)
    gc.collect()
    assert [run[part] for part in parts] == [size] * 3 and gpu.count and not gpu.loans


def as_set(edges):
    return {byte for start, end in zip(edges[::2], edges[1::2], strict=True) for byte in range(start, end)}


def test_spans_behave_as_sets():
    chooser = random.Random(0)
    for _ in range(3000):
        a, b = (tuple(sorted(chooser.sample(range(24), 2 * chooser.randrange(5)))) for _ in range(2))
        for operation, expected in [
            (ranges.union, "__or__"),
            (ranges.subtract, "__sub__"),
            (ranges.intersect, "__and__"),
        ]:
            result = operation(a, b)
            assert as_set(result) == getattr(as_set(a), expected)(as_set(b)) and list(result) == sorted(set(result))
        assert not b or ranges.covers(a, b) == (as_set(a) >= as_set(b))


def test_rectangles_move_exactly_the_bytes_that_two_views_share():
    chooser, memory = random.Random(1), np.arange(216, dtype=np.uint8).reshape(6, 6, 6)

    def view():
        starts = [chooser.randrange(4) for _ in range(3)]
        return memory[tuple(slice(start, chooser.randint(start + 1, 6), chooser.choice([1, 1, 2])) for start in starts)]

    for _ in range(500):
        source, target = view(), view()
        shared = ranges.intersect(Frame.of(source).ranges, Frame.of(target).ranges)
        copied, pieces = (
            np.full(target.size, 255, np.uint8),
            rectangles(shared, *map(Frame.of, (source, target))) if shared else (),
        )
        for (offset, row, plane), (to, to_row, to_plane), box in pieces:
            assert row >= box[0] and not plane % row and plane >= box[1] * row
            there = np.ndarray(box[::-1], np.uint8, source.copy(), offset, (plane, row, 1))
            np.ndarray(box[::-1], np.uint8, copied, to, (to_plane, to_row, 1))[...] = there
        assert_array_equal(copied, np.where(np.isin(target, source), target, 255).reshape(-1))
    inner = Frame.of(memory[1:-1, 1:-1, 1:-1])
    assert len(rectangles(inner.ranges, inner, HOST)) == 1


def test_small_views_that_lie_together_cross_a_slow_link_together():
    x = np.arange(480, dtype=np.float32).reshape(48, 10) - 100
    g, y = tg.Graph(), np.zeros((10, 48), np.float32)
    for row, column in zip(x, y.T, strict=True):
        g.add(tg.ops.relu, row, column, on="npu")
    with tg.Runtime(NPUExecutor(latency=1e-3), trace=True) as rt:
        kinds = [span.kind for span in rt.run(g).trace.spans]
        for seed in range(6):
            (Tiled if seed % 2 else Program)(seed, kinds=("npu", "npu", "cpu"), length=12).check(rt)
    assert_array_equal(y.T, np.maximum(x, 0))
    assert (kinds.count("h2d"), kinds.count("d2h")) == (1, 1)


def test_a_full_device_still_uploads_while_it_computes():
    """Panels make way for panels, though small tiles of the result are finished with."""
    a, b = np.ones((2, 64, 64), np.float32)
    g, c = tg.Graph(), np.empty_like(a)
    for i, j in itertools.product(range(0, 64, 4), repeat=2):
        g.add(tg.ops.matmul, a[i : i + 4], b[:, j : j + 4], c[i : i + 4, j : j + 4], on="npu")
    batches, start = [], Issuer.start
    with tg.Runtime(NPUExecutor(memory=3 * a.nbytes // 10)) as rt, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Issuer, "start", lambda issuer, batch: (batches.append(batch), start(issuer, batch)))
        rt.run(g)
    assert (c == 64).all() and len(batches) <= 3


def test_an_array_that_is_written_in_two_shapes_is_downloaded_once(rt, on):
    x, g = np.zeros((SIDE, SIDE), np.float32), tg.Graph()
    g.add(bump, x, on=on)
    g.add(bump, x.reshape(-1), on=on)
    assert moved([rt.run(g)], "d2h") == x.nbytes
    assert (x == 2).all()
