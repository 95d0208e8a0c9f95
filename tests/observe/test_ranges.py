import sys
import types

import pytest

import taskgraph as tg
from taskgraph.observe import ranges
from tests.helpers import cpu, script, single, value


@tg.span("decorated")
def marked():
    with tg.span("a\0\udc80"), pytest.raises(KeyError), tg.span("raises"):
        raise KeyError
    return 7


def test_ranges_nest_in_their_task_and_add_no_time():
    g = tg.Graph()
    g.add_many(lambda i: marked(), 20)
    with cpu(trace=True) as rt:
        run = rt.run(g)
    for task in range(20):
        spans = [span for span in run.trace.spans if span.task == task]
        assert [(s.kind, s.name) for s in spans[1:]] == [("range", n) for n in ("decorated", "a\0\udc80", "raises")]
        assert len({(span.device, span.lane) for span in spans}) == 1
        assert [span.end_ns for span in spans] == sorted((span.end_ns for span in spans), reverse=True)
    computing = sum(span.end_ns - span.start_ns for span in run.trace.spans if span.kind == "compute")
    assert run.stats.busy["cpu:0"] == pytest.approx(computing / 1e9)


def test_a_range_belongs_to_the_innermost_run():
    g = tg.Graph()
    with cpu(trace=True) as rt, cpu() as untraced:
        g.add(lambda: value(untraced, marked) + value(rt, marked))
        assert [span.kind for span in rt.run(g).trace.spans] == ["compute"]


def test_it_is_harmless_outside_a_task_and_loads_no_compiler():
    assert marked() == 7
    source = "import sys, taskgraph as tg\nwith tg.span('x'): print('numba' in sys.modules)"
    assert script(source) == "False\n"
    with pytest.raises(TypeError, match="must be a string, not a function"):
        tg.span(single)


def test_nvtx_gets_every_range(monkeypatch):
    calls = []
    fake = types.SimpleNamespace(push_range=calls.append, pop_range=lambda: calls.append(None))
    monkeypatch.setitem(sys.modules, "nvtx", fake)
    monkeypatch.setattr(ranges, "_nvtx", ranges._nvtx.__wrapped__)
    marked()
    assert calls == ["decorated", "a\\x00\\udc80", "raises", None, None, None]
    monkeypatch.setitem(sys.modules, "nvtx", None)  # so importing it fails
    assert marked() == 7
    assert len(calls) == 6
