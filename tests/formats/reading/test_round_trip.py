import subprocess

import numpy as np
import pytest

import taskgraph as tg
from tests.formats.reading.views import sizes
from tests.helpers import PATIENCE, cpu, nothing

NAMES = ['a"b\\', "%41 & <b>", "node", "line\r\nbreak\0", "\ud800 é 下駄", " ", "nothing#1", "x" * 20_000]


def described(g):
    options = {name: (a["on"], a["cost"], a["priority"]) for name, a in g.to_networkx().nodes(data=True)}
    return g.name, list(options.items()), sizes(g)


def awkward():
    g = tg.Graph('my "graph"\n100%')
    last = g.input("frame")
    for name in NAMES:
        last = g.add(nothing, last, name=name)
    first = g.add(nothing, on=("gpu:1", "npu"), cost={"gpu": 1e-7, "npu": 0.1 + 0.2}, priority=2**70 + 1)
    g.edge(g.add(nothing, cost=0, priority=-0.25), first, nbytes=2**60 + 1)
    g.edge(first, last)
    return g


def rows_then_columns(n):
    g, a = tg.Graph(), np.zeros((n, n))
    for view in [*a, *a.T]:
        g.add(nothing, tg.update(view), cost=1)
    return g


def test_our_own_dot_loses_nothing(load):
    g = awkward()
    once = load(g.to_dot())
    assert described(once) == described(g)
    assert load(once.to_dot()).to_dot() == once.to_dot()
    assert once.input("frame").name == "frame" and len(once) == len(g)


def test_nor_after_graphviz_has_laid_it_out(load, dot_program):
    g = awkward()
    laid_out = subprocess.run(["dot", "-Tdot"], input=g.to_dot().encode(), capture_output=True, check=True).stdout
    (name, options, edges), expected = described(load(laid_out)), described(g)
    assert (name, dict(options), edges) == (expected[0], dict(expected[1]), expected[2])


def test_joins_stay_joins(load):
    g = rows_then_columns(30)
    group = g.add_many(nothing, 8, g.add(nothing), edges=([0], [1]))
    g.add(nothing, after=group)
    text = g.to_dot()
    loaded = load(text)
    assert described(loaded) == described(g)
    assert loaded.to_dot().count("tg_kind=join") == text.count("tg_kind=join") > 1
    assert loaded.to_dot().count("->") == text.count("->") < 30 * 30


def test_joins_hold_when_run_simulated_and_included(load):
    loaded = load(rows_then_columns(10).to_dot())
    assert tg.simulate(loaded, tg.Machine({"cpu": 20})).makespan == 2
    with cpu(4, trace=True) as rt:
        spans = {span.name: span for span in rt.submit(loaded).wait(PATIENCE).trace.spans}
    in_order = [spans[task.name] for task in loaded]
    assert max(span.end_ns for span in in_order[:10]) <= min(span.start_ns for span in in_order[10:])
    loaded.include(loaded)
    assert len(sizes(loaded)) == 2 * 10 * 10


def test_a_loaded_task_does_nothing_and_keeps_its_cost(load):
    g = load('digraph { node [size="3600e9"]; a -> b }')
    with cpu(trace=True) as rt:
        assert rt.submit(g).wait(PATIENCE)["b"] is None
    assert tg.simulate(g, tg.Machine({"cpu": 1})).makespan == 7200


def test_a_drawing_is_not_the_graph(load):
    g = rows_then_columns(2)
    with pytest.raises(tg.GraphError, match="it is a drawing"):
        load(g.to_dot(group=True))
    with pytest.raises(ValueError, match="the path of a file, not its text"):
        tg.load(g.to_dot())
