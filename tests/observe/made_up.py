"""Records of runs that never happened, whose figures can be worked out by hand."""

import dataclasses

import taskgraph as tg
from taskgraph.device.span import Span
from taskgraph.observe.record import DeviceRecord, Record
from taskgraph.observe.tasks import GraphRecord
from taskgraph.planning.plan import plan_of
from tests.helpers import nothing

US, MS = 1_000, 1_000_000
CPU = DeviceRecord("cpu:0", ["worker 0", "worker 1"], slots=2)
NPU = DeviceRecord("npu:0", simulated=True, streams=4, bandwidth=25e9)

HOSTILE = [
    "</script><script>window.attacked=1</script>",
    '"><img src=x onerror="window.attacked=1">',
    "<!--<script>",
    "[bold red]x[/] :smile: &amp; ${1}",
    "\x1b[2Jline\nbreak\x00\u2028\u202e\udc80",
    'back\\slash "größe" 数据 😀',
    "__proto__",
    "long" * 5000,
]


def cpu(name, start, end, worker=0):
    return Span(name, "compute", "cpu:0", f"worker {worker}", start, end)


def npu(name, start, end, kind="compute", nbytes=0):
    return Span(name, kind, "npu:0", kind, start, end, nbytes, True)


def record(spans, edges=(), devices=(CPU,), needs=None, **changes):
    """Has a Python task for each name among the compute spans."""
    g = tg.Graph("made up")
    for name in dict.fromkeys(span.name for span in spans if span.kind == "compute"):
        g.add(nothing, name=name, needs=needs)
    for before, after in edges:
        g.edge(g[before], g[after])
    plan = plan_of(g)
    changes.setdefault("graphs", [GraphRecord(plan, python=range(len(g)))])
    return dataclasses.replace(Record.of_plan(plan, spans, devices), **changes)
