import json

import numpy as np

import taskgraph as tg
from taskgraph.device.span import Span
from taskgraph.observe.record import DeviceRecord, Record
from taskgraph.observe.trace import Trace
from taskgraph.planning.plan import plan_of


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
