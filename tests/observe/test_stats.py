import itertools
import json
import random
import time

import networkx as nx
import numpy as np
import pytest

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from taskgraph.observe.stats import Stats
from tests import helpers
from tests.helpers import Gate, inc, nothing, throw
from tests.observe.made_up import CPU, HOSTILE, MS, NPU, cpu, npu, record


def traced(g, *executors, **options):
    with tg.Runtime(CPUExecutor(threads=2), *executors, trace=True) as rt:
        try:
            return rt.run(g, **options)
        except tg.RunError as error:
            return error.run


def test_the_figures_of_a_schedule_worked_out_by_hand():
    """
    ms        0    10   20   30   40   50   60   70   80   90   100
    worker 0  a-------- .    .    .    .    .    .    .    d----       a -> b -> d
    worker 1  .    c--------------------------- .                      a -> e -> d
    upload    .    .    b--- e--------                                 c -> d
    compute   .    .    .    b--- .    e--------------
    download  .    .    .    .    .    .    .    .    e---
    """
    spans = [cpu("a", 0, 20), cpu("c", 10, 65, 1), cpu("d", 90, 100), npu("b", 30, 40), npu("e", 50, 80)]
    spans += [npu("b", 20, 30, "h2d", 100), npu("e", 30, 50, "h2d", 200), npu("e", 80, 90, "d2h", 50)]
    spans += [npu("e", 40, 90, "pipe"), cpu("a", 1, 19)._replace(kind="range")]  # neither adds anything
    spans = [span._replace(start_ns=span.start_ns * MS, end_ns=span.end_ns * MS) for span in spans]
    stats = Stats(record(spans, ["ab", "ae", "bd", "ed", "cd"], [CPU, NPU]))
    assert stats.seconds == 0.1
    assert stats.utilisation == pytest.approx({"cpu:0": 85 / 200, "npu:0": 0.4})
    assert stats.overlap == pytest.approx(0.25)
    assert stats.bytes_moved == {"npu:0": {"h2d": 300, "d2h": 50, "d2d": 0}}
    assert stats.waits["npu:0"] == pytest.approx((0.02, 0.02, 0.0298, 0.03))
    assert stats.waits["cpu:0"].mean == pytest.approx(0.02 / 3)
    assert stats.queue_depth == {"cpu:0": pytest.approx((0.2, 1)), "npu:0": pytest.approx((0.4, 2))}
    assert (stats.critical_path, stats.critical_seconds) == (["c", "d"], 0.065)
    _, _, _, _, row, *_, path = str(stats).splitlines()
    assert " ".join(row.split()) == "npu:0 (simulated) 2 40% 0.4 / 2 20 ms / 30 ms 300 B 50 B 40 ms 25%"
    assert path == "Critical path: 65 ms, 65% of the run: c -> d"


@pytest.mark.parametrize("seed", range(5))
def test_waits_and_the_critical_path_agree_with_networkx(seed, tmp_path):
    rng, a, g = random.Random(seed), np.zeros(8), tg.Graph()
    for _ in range(40):  # groups and long lists of readers bring joins
        start = rng.randrange(7)
        mark = rng.choice([tg.read, tg.read, tg.update])(a[start : start + 2])
        g.add_many(nothing, 3, mark) if rng.random() < 0.2 else g.add(nothing, mark)
    run, G = traced(g), g.to_networkx()
    spans = {span.name: span for span in run.trace.spans}
    start_ns = json.loads(run.trace.save(tmp_path / "trace.json").read_text())["otherData"]["origin_ns"]
    longest, waits = {}, []
    for name in nx.topological_sort(G):
        span = spans[name]
        longest[name] = span.end_ns - span.start_ns + max((longest[p] for p in G.predecessors(name)), default=0)
        waits.append(span.start_ns - max((spans[p].end_ns for p in G.predecessors(name)), default=start_ns))
    assert run.stats.critical_seconds == max(longest.values()) / 1e9 <= run.stats.seconds
    assert nx.is_path(G, run.stats.critical_path)
    assert run.stats.waits["cpu:0"].mean == pytest.approx(np.mean(waits) / 1e9)


@pytest.mark.parametrize("trace", [False, True])
def test_bytes_and_memory_need_no_trace(trace):
    g = tg.Graph()
    g.add(tg.ops.relu, np.ones(1024, np.float32), on="npu")
    with tg.Runtime(NPUExecutor(), trace=trace) as rt:
        stats = rt.submit(g).stats  # which waits
    assert stats.bytes_moved == {"npu:0": {"h2d": 4096, "d2h": 4096, "d2d": 0}}
    assert (stats.peak_memory, stats.states) == ({"npu:0": 8192}, {"done": 1})
    assert "npu:0 (simulated)" in str(stats)
    assert "8 KiB" in str(stats)
    assert ("Runtime(trace=True)" in str(stats)) != trace
    for name in (
        () if trace else ("seconds", "utilisation", "waits", "queue_depth", "overlap", "critical_path", "advice")
    ):
        with pytest.raises(RuntimeError, match=r"need a Runtime\(trace=True\)"):
            getattr(stats, name)


def test_nothing_overlaps_on_one_stream():
    g = tg.Graph()
    for _ in range(6):
        g.add(tg.ops.relu, np.ones(1 << 16, np.float32), on="npu")
    stats = traced(g, NPUExecutor(streams=1, bandwidth=1e8)).stats
    assert stats.overlap == 0 < stats.copy_seconds["npu:0"]


def test_continuations_are_spliced_in_although_their_names_repeat():
    def loop(turns):
        g = tg.Graph()
        x = g.add(tg.ops.relu, np.ones(4, np.float32), on="npu", name="step")
        return g.add(lambda _: loop(turns - 1), x, name="again") if turns else x

    g = tg.Graph()
    g.add(nothing, g.add(loop, 2, name="loop"), name="after")
    run = traced(g, NPUExecutor())
    assert run.stats.critical_path == ["loop", "step", "again", "step", "again", "step", "after"]
    assert run.stats.states == {"done": 7}
    computes = [span for span in run.trace.spans if span.kind == "compute"]
    assert sorted(span.task for span in computes) == list(range(7))
    assert "when 'step' ended" in run.explain("after")  # not when "loop" returned its graph


def test_failures_and_retries_are_counted():
    errors = iter([OSError(), OSError()])

    def flaky():
        if error := next(errors, None):
            raise error

    g = tg.Graph("shaky")
    g.add(inc, g.add(throw, ValueError("no"), g.add(flaky, retries=5, name="flaky"), retries=1, name="broken"))
    stats = traced(g, keep_going=True).stats
    assert (stats.states, stats.retries) == ({"done": 1, "failed": 1, "skipped": 1}, 3)
    assert stats.critical_path == ["flaky", "broken"]
    assert str(stats).splitlines()[0].endswith("3 tasks (1 done, 1 failed, 1 skipped); 3 retries.")


def test_a_cancelled_run_and_an_empty_one():
    g, gate = tg.Graph(), Gate()
    g.add(nothing, g.add(gate, name="gate"))
    with helpers.cpu(trace=True) as rt:
        run = rt.submit(g)
        gate.reached()
        run.cancel()
        gate.open()
        assert (run.stats.states, run.stats.critical_path) == ({"done": 1, "cancelled": 1}, ["gate"])
        assert "was cancelled after" in str(run.stats)
        stats = rt.run(tg.Graph()).stats
    assert (stats.seconds, stats.utilisation, stats.overlap, stats.waits) == (0, {"cpu:0": 0}, 0, {})
    assert (stats.critical_path, stats.advice, stats.states) == ([], [], {})
    assert "0 tasks" in str(stats)


def test_stand_in_workers_never_take_utilisation_over_one():
    g = tg.Graph()
    with helpers.cpu(threads=1, trace=True) as rt:
        g.add_many(lambda i: helpers.value(rt, time.sleep, 0.01), 3)
        assert 0 < rt.run(g).stats.utilisation["cpu:0"] <= 1


def test_names_stay_text_in_the_table():
    names = HOSTILE[3:]
    spans = [cpu(name, 10 * i, 10 * i + 10) for i, name in enumerate(names)]
    text = str(Stats(record(spans, itertools.pairwise(names))))
    assert "[bold red]x[/] :smile: &amp; ${1} -> \\x1b[2Jline\\nbreak\\x00\\u2028\\u202e\\udc80 ->" in text
    assert len(text) < 1000
