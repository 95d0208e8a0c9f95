import json

import numpy as np
import pytest

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from taskgraph.device.span import Span
from taskgraph.observe.record import DeviceRecord, Record
from taskgraph.observe.trace import Trace
from taskgraph.planning.plan import plan_of
from tests.helpers import cpu, nothing, throw


def saved(tmp_path, spans, lanes=()):
    """The file's spans, and the (process, thread) names by (pid, tid)."""
    record = Record.of_plan(plan_of(tg.Graph()), spans, [DeviceRecord(device, [lane]) for device, lane in lanes])
    events = json.loads(Trace(record).save(tmp_path / "trace.json").read_text())["traceEvents"]
    processes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    threads = {
        (e["pid"], e["tid"]): (processes[e["pid"]], e["args"]["name"]) for e in events if e["name"] == "thread_name"
    }
    return [e for e in events if e["ph"] == "X"], threads


def test_each_device_is_a_process_and_each_lane_a_thread(tmp_path):
    name = 'a "b"\n\\ 数据 \udc80'
    spans = [
        Span(name, "compute", "cpu:0", "worker 10", 0, 1500),
        Span("x", "h2d", "npu:0", "dma in", np.int64(1), np.int64(2001), np.int64(64), np.True_),
    ]
    (first, second), threads = saved(tmp_path, spans, [("cpu:0", "worker 2")])
    assert list(threads.values()) == [("cpu:0", "worker 2"), ("cpu:0", "worker 10"), ("npu:0 (simulated)", "dma in")]
    assert (first["name"], first["ts"], first["dur"]) == (name, 0, 1.5)
    assert (second["cat"], second["ts"], second["dur"]) == ("h2d", 0.001, 2)
    assert second["args"] == {"device": "npu:0", "nbytes": 64, "simulated": True}
    assert threads[second["pid"], second["tid"]] == ("npu:0 (simulated)", "dma in")


def test_spans_that_do_not_nest_get_an_extra_row(tmp_path):
    times = [(0, 10), (2, 5), (8, 14), (10, 12)]
    events, threads = saved(tmp_path, [Span("t", "compute", "gpu:0", "queue", *pair) for pair in times])
    assert [threads[e["pid"], e["tid"]][1] for e in events] == ["queue", "queue", "queue (2)", "queue"]


def test_an_empty_trace_is_valid(tmp_path):
    assert saved(tmp_path, []) == ([], {})


def test_perfetto_loads_a_real_run_with_its_arrows_counters_and_ranges(perfetto, tmp_path):
    def load():
        with tg.span("outer"), tg.span("inner"):
            return np.ones(1000, np.float32)

    g = tg.Graph()
    positive = g.add(tg.ops.relu, g.add(load, name="load"), on="npu", name="relu")
    left, right = g.add(np.sum, positive, name='größe "数据"'), g.add(np.max, positive, name="max")
    g.add(throw, ValueError("no"), left, right, name="last")
    with tg.Runtime(CPUExecutor(threads=2), NPUExecutor(), trace=True) as rt, pytest.raises(tg.RunError) as failure:
        rt.run(g)
    run = failure.value.run
    complaints, slices, arrows, nested, counters, error = perfetto(
        run.trace.save(tmp_path / "trace.json"),
        "select name, value from stats where value > 0 and severity != 'info'",
        "select s.name, s.category, p.name as device, t.name as lane, s.dur from slice s join thread_track k on"
        " s.track_id = k.id join thread t using (utid) join process p using (upid)",
        "select a.name as tail, a.category as x, b.name as head, b.category as y from flow"
        " join slice a on slice_out = a.id join slice b on slice_in = b.id",
        "select a.name as parent, b.name as child from slice b join slice a on b.parent_id = a.id",
        "select p.name as device, k.name, max(value) as peak from counter join process_counter_track k"
        " on track_id = k.id join process p using (upid) group by k.id",
        "select extract_arg(arg_set_id, 'args.error') as error from slice where name = 'last'",
    )
    assert complaints == []
    label = {"cpu:0": "cpu:0", "npu:0": "npu:0 (simulated)"}
    spans = sorted((s.name, s.kind, label[s.device], s.lane, s.end_ns - s.start_ns) for s in run.trace.spans)
    assert [row[:4] for row in sorted(slices)] == [row[:4] for row in spans]
    assert [row[4] for row in sorted(slices)] == pytest.approx([row[4] for row in spans], abs=1)
    expected = [(before, "compute", after, "compute") for before, after in g.to_networkx().edges]
    expected += [("relu", "h2d", "relu", "compute"), ("relu", "compute", "relu", "d2h")]
    assert sorted(arrows) == sorted(expected)
    assert {("load", "outer"), ("outer", "inner")} <= set(nested)
    peaks = {(device, name): peak for device, name, peak in counters}
    assert peaks["cpu:0", "ready tasks"] == 2
    assert peaks["npu:0 (simulated)", "memory bytes"] == run.stats.peak_memory["npu:0"] >= 8000
    assert error == [("ValueError: no",)]


def test_of_the_tasks_behind_a_join_only_the_last_gets_an_arrow(tmp_path):
    a, g = np.zeros(4), tg.Graph()
    g.add_many(nothing, 30, tg.update(a))
    g.add_many(nothing, 30, tg.update(a))
    with cpu(trace=True) as rt:
        run = rt.run(g)
    events = json.loads(run.trace.save(tmp_path / "trace.json").read_text())["traceEvents"]
    at = {(e["tid"], e["ts"]): e["name"] for e in events if e["ph"] == "X"}
    tails, heads = ([at[e["tid"], e["ts"]] for e in events if e["ph"] == phase] for phase in "sf")
    assert sorted(heads) == sorted(f"nothing#{task}" for task in range(30, 60))
    assert set(tails) == {max((s for s in run.trace.spans if s.task < 30), key=lambda s: s.end_ns).name}
