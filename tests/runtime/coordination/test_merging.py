"""Small copies over a link with a long latency cross it together, and nothing else shows it."""

import numpy as np
import pytest

import taskgraph as tg
from executors import CPUExecutor, DSPExecutor
from taskgraph.device import DeviceError
from taskgraph.runtime.coordination import merging
from tests.helpers import PATIENCE
from tests.programs import Program

ROWS = 48


class Counting(DSPExecutor):
    def __init__(self, **options):
        super().__init__(**{"latency": 0.005, **options})
        self.uploads, self.downloads = [], []

    def upload(self, source, target, after):
        self.uploads.append(source.nbytes)
        return super().upload(source, target, after)

    def download(self, source, target, after):
        self.downloads.append(target.nbytes)
        return super().download(source, target, after)


def rows(op=tg.ops.relu):
    x = np.arange(ROWS * 10, dtype=np.float32).reshape(10, ROWS).T  # each row is strided
    g, y = tg.Graph(), np.zeros_like(x)
    return g, x, y, [g.add(op, source, target, on="dsp") for source, target in zip(x, y, strict=True)]


def test_small_copies_cross_together_and_each_task_keeps_its_spans():
    g, x, y, tasks = rows()
    device = Counting()
    with tg.Runtime(device, trace=True) as rt:
        spans = rt.run(g).trace.spans
    np.testing.assert_array_equal(y, x)
    assert max(len(device.uploads), len(device.downloads)) < ROWS * 2 / 3
    for task in tasks:
        up, compute, down = (span for span in spans if span.name == task.name and span.kind != "pipe")
        assert (up.kind, up.nbytes, compute.kind, down.kind, down.nbytes) == ("h2d", 40, "compute", "d2h", 40)
        assert up.end_ns <= compute.start_ns <= compute.end_ns <= down.start_ns


def test_a_failed_kernel_costs_only_its_own_result():
    @tg.op
    def picky(x: tg.In, out: tg.Out):
        if x[0] == 7:
            raise ValueError("seven")
        out[...] = x

    picky.register("dsp", picky.reference)
    g, x, y, tasks = rows(picky)
    with tg.Runtime(Counting()) as rt, pytest.raises(tg.RunError) as caught:
        rt.submit(g, keep_going=True).wait(PATIENCE)
    assert [task for task in tasks if caught.value.run.state(task) != "done"] == [tasks[7]]
    np.testing.assert_array_equal(np.delete(y, 7, 0), np.delete(x, 7, 0))


@pytest.mark.parametrize("method", ["upload", "download"])
@pytest.mark.parametrize("at_once", [False, True])
def test_a_packed_copy_that_fails_is_made_again_piece_by_piece(method, at_once):
    device, failed = Counting(), []
    plain = getattr(device, method)

    def flaky(source, target, after):
        if source.dtype != np.uint8:
            return plain(source, target, after)
        failed.append(source)
        if at_once:
            raise DeviceError("refused")
        wrong = np.zeros(source.nbytes + 1, np.uint8)  # the engine fails on the shapes
        return plain(wrong, target, after) if method == "upload" else plain(source, wrong, after)

    setattr(device, method, flaky)
    g, x, y, _ = rows()
    with tg.Runtime(device) as rt:
        rt.submit(g).wait(PATIENCE)
    np.testing.assert_array_equal(y, x)
    assert failed


def test_a_piece_that_fails_too_fails_its_own_task():
    device = Counting()
    plain = device.upload

    def upload(source, target, after):
        if source.dtype == np.uint8 or source[0] == 3:
            raise DeviceError("refused")
        return plain(source, target, after)

    device.upload = upload
    g, _, _, tasks = rows()
    with tg.Runtime(device) as rt, pytest.raises(tg.RunError) as caught:
        rt.submit(g, keep_going=True).wait(PATIENCE)
    assert [str(error) for error in caught.value.exceptions] == ["refused"]
    assert caught.value.run.state(tasks[3]) == "failed"


def test_merging_keeps_within_a_small_memory():
    g, x, y, _ = rows()
    with tg.Runtime(Counting(memory=400, latency=0.001)) as rt:
        rt.submit(g).wait(PATIENCE)
    np.testing.assert_array_equal(y, x)


def test_tasks_known_to_be_brief_are_enqueued_beyond_the_window(monkeypatch):
    def largest_upload(brief_seconds):
        monkeypatch.setattr(merging, "BRIEF_SECONDS", brief_seconds)
        g, device = rows()[0], Counting()
        with tg.Runtime(CPUExecutor(threads=1), device) as rt:
            for _ in range(3):
                rt.run(g)
        return max(device.uploads) // 64

    assert largest_upload(0) <= 16 < largest_upload(1)


@pytest.mark.parametrize("memory", [None, 8192])
def test_random_programs_give_the_same_results_with_merging(device, on, memory, monkeypatch):
    monkeypatch.setattr(merging, "SLOW_LATENCY", 0)
    options = {"streams": 2, "memory": memory} | ({"latency": 5e-4} if on == "npu" else {})
    with tg.Runtime(CPUExecutor(threads=2), device(**options)) as rt:
        for seed in range(500, 510):
            Program(seed, kinds=(on, on, on, "cpu")).check(rt)
        assert isinstance(rt._devices[0]._catalogue.devices[0].port, merging.Merger)
