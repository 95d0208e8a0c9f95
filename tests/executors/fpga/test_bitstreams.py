"""Loading a bitstream loses the card's buffers. The runtime must save them first, and load seldom."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import FPGAExecutor, fpga
from executors.dma.engines import EngineJob
from taskgraph.device import DeviceError
from taskgraph.offload.scheduling import reconfiguration

PATIENCE = 20


def in_bitstream(name, function, nbytes=80_000):
    @tg.op(out=lambda x: x)
    def operator(x: tg.In, out: tg.Out):
        out[...] = function(x)

    operator.register("fpga", fpga.Kernel(operator.reference, depth=8, bitstream=fpga.Bitstream(name, nbytes)))
    return operator


double = in_bitstream("doubler", lambda x: x * 2 % 1009)
increment = in_bitstream("counter", lambda x: x + 1)


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(reconfiguration, "PATIENCE_SECONDS", PATIENCE)


def test_a_chain_crosses_bitstreams_and_a_load_takes_its_time():
    slow, card = in_bitstream("large", np.negative, nbytes=8_000_000), FPGAExecutor()
    x, g = np.arange(-50.0, 50), tg.Graph()
    kept = g.add(tg.ops.relu, x, on="fpga")
    total = g.add(tg.ops.add, g.add(slow, g.add(increment, kept, on="fpga"), on="fpga"), kept, on="fpga")
    with tg.Runtime(card, trace=True) as rt:
        run = rt.run(g)
    assert_array_equal(run[total], np.full(100, -1.0))
    loads = [span for span in run.trace.spans if span.kind == "load"]
    assert len(loads) == card.counters.loads == 3
    assert [span.end_ns - span.start_ns >= ns for span, ns in zip(loads, (1e5, 1e7, 5e7), strict=True)] == [True] * 3
    others = [span for span in run.trace.spans if span.kind != "load"]
    assert all(span.end_ns <= load.start_ns or load.end_ns <= span.start_ns for span in others for load in loads)


def test_work_is_grouped_by_bitstream(patient):
    card, g = FPGAExecutor(), tg.Graph()
    start = g.add(tg.ops.relu, np.arange(8.0), on="fpga")
    results = []
    for i in range(20):
        first, second = (double, increment) if i % 2 else (increment, double)
        results.append((g.add(second, g.add(first, start, on="fpga"), on="fpga"), second(first(np.arange(8.0)))))
    with tg.Runtime(card) as rt:
        run = rt.run(g)
    assert card.counters.loads == 3  # the fewest possible; in the order given it would take 21
    for task, expected in results:
        assert_array_equal(run[task], expected)


def test_a_held_task_is_not_starved(monkeypatch):
    monkeypatch.setattr(reconfiguration, "PATIENCE_SECONDS", 0)
    g, x = tg.Graph(), np.ones(4)
    last = start = g.add(double, x, on="fpga")
    other = g.add(increment, start, on="fpga", name="other")
    for i in range(200):
        last = g.add(double, last, on="fpga", name=f"link {i}")
    with tg.Runtime(FPGAExecutor(), trace=True) as rt:
        run = rt.run(g)
    assert_array_equal(run[other], x * 3)
    assert_array_equal(run[last], x * pow(2, 201, 1009))
    assert [span.name for span in run.trace.spans if span.kind == "compute"][-1] == "link 199"


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_on_two_cards(seed, monkeypatch):
    monkeypatch.setattr(reconfiguration, "PATIENCE_SECONDS", seed % 2)
    rng, g = np.random.default_rng(seed), tg.Graph()
    data = rng.integers(0, 100, (6, 16)).astype(np.float64)
    expected, third = data.copy(), in_bitstream("third", lambda x: x[::-1] + 3)
    for _ in range(60):
        op, on = (double, increment, third)[rng.integers(3)], ("fpga:0", "fpga:1", "fpga", "cpu")[rng.integers(4)]
        source, target = (np.s_[row : row + 2, column : column + 8] for row, column in rng.integers(0, 5, (2, 2)))
        g.add(op, data[source], data[target], on=on)
        op(expected[source], expected[target])
    with tg.Runtime(FPGAExecutor(memory=1024), FPGAExecutor(completion="polling")) as rt:
        rt.submit(g).wait(PATIENCE)
    assert_array_equal(data, expected)


def test_resident_arrays_survive_a_load():
    x = np.ones(16)
    with tg.Runtime(FPGAExecutor()) as rt, rt.resident(x):
        for op, arguments in ((double, (x, x)), (increment, (np.ones(3),)), (double, (x, x)), (increment, (x, x))):
            g = tg.Graph()
            g.add(op, *arguments, on="fpga")
            rt.run(g)
    assert_array_equal(x, np.full(16, 5.0))


def test_nothing_is_loaded_over_a_result_that_could_not_be_saved():
    class Flaky(FPGAExecutor):
        broken = True

        def download(self, source, target, after):
            if self.broken:
                return self._submit(EngineJob("download", lambda: 1 / 0, lambda start: start), after)
            return super().download(source, target, after)

    card, x, first, second = Flaky(), np.ones(4), tg.Graph(), tg.Graph()
    first.add(double, x, x, on="fpga")
    second.add(increment, np.ones(4), on="fpga")
    with tg.Runtime(card) as rt, rt.resident(x):
        rt.run(first)
        with pytest.raises(tg.RunError) as failure:
            rt.submit(second).wait(PATIENCE)
        card.broken = False
    assert failure.group_contains(DeviceError, match="could not be saved")
    assert card.counters.loads == 1
    assert_array_equal(x, np.full(4, 2.0))


def test_a_cancelled_task_loads_nothing(patient):
    running, go_on, card, g = threading.Event(), threading.Event(), FPGAExecutor(), tg.Graph()
    blocks = tg.op(lambda: None)
    blocks.register("fpga", lambda: (running.set(), go_on.wait(PATIENCE)))
    g.add(blocks, on="fpga")
    g.add(double, np.ones(4), on="fpga")
    with tg.Runtime(card) as rt:
        run = rt.submit(g)
        assert running.wait(PATIENCE)
        run.cancel()
        go_on.set()
        with pytest.raises(tg.Cancelled):
            run.wait(PATIENCE)
    assert card.counters.loads == 0
