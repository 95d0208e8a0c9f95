import itertools
import operator
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest

import taskgraph as tg


def nothing(*args):
    pass


def test_every_kind_of_edge_is_exported():
    g, a = tg.Graph("all"), np.zeros(4)
    first = g.add(nothing, tg.write(a), name="first", on="cpu", cost=2, priority=1)
    g.add(nothing, a[1:], name="reader")
    g.add(nothing, first, name="user")
    g.edge(first, g.add(nothing, name="later"), nbytes=8)
    G = g.to_networkx()
    assert (G.name, G.nodes["first"]) == ("all", {"fn": nothing, "on": ("cpu",), "cost": 2, "priority": 1})
    assert dict(G["first"]) == {
        "reader": {"kind": "inferred", "nbytes": 0},
        "user": {"kind": "value", "nbytes": 0},
        "later": {"kind": "order", "nbytes": 8},
    }
    assert G.number_of_edges() == 3


def test_joins_are_expanded():
    g, a = tg.Graph(), np.zeros((30, 30))
    rows, columns = ([g.add(nothing, tg.update(line)).name for line in lines] for lines in (a, a.T))
    G = g.to_networkx()
    assert list(G) == rows + columns
    assert set(G.edges) == set(itertools.product(rows, columns))


def test_a_group_is_ordered_as_a_whole_and_by_its_own_edges():
    g, a = tg.Graph(), np.zeros(3)
    g.add(nothing, tg.write(a), name="before")
    group = g.add_many(nothing, 3, tg.update(a), g.add(nothing, name="value"), edges=([0], [2]))
    g.add(nothing, a, name="after")
    names, G = [task.name for task in group], g.to_networkx()
    expected = {(names[0], names[2]): "order"}
    for name in names:
        expected |= {("before", name): "inferred", ("value", name): "value", (name, "after"): "inferred"}
    assert nx.get_edge_attributes(G, "kind") == expected


def test_predecessors_become_arguments_in_their_order():
    G = nx.MultiDiGraph([((0, 1), "difference"), (7, "difference"), (7, "difference")])
    nx.set_node_attributes(G, {7: lambda: 7, (0, 1): lambda: 2, "difference": operator.sub}, "work")
    g = tg.from_networkx(G, fn="work")
    assert [task.name for task in g] == ["(0, 1)", "7", "difference"]
    assert list(g.to_networkx().predecessors("difference")) == ["(0, 1)", "7"]
    assert tg.run(g)["difference"] == -5


def test_a_graph_of_values_survives_a_round_trip():
    g = tg.Graph()
    x = g.input("x")
    last = g.add(operator.sub, g.add(operator.neg, x), x)
    assert tg.run(tg.from_networkx(g.to_networkx()), {"x": 4})[last.name] == -8


def with_functions(G, fn=nothing):
    nx.set_node_attributes(G, fn, "fn")
    return G


@pytest.mark.parametrize(
    ("G", "error", "message"),
    [
        (with_functions(nx.DiGraph(["za", "ab", "bc", "ca"])), tg.CycleError, "'a' -> 'b' -> 'c' -> 'a'"),
        (with_functions(nx.Graph(["ab"])), tg.GraphError, "directed"),
        (with_functions(nx.DiGraph([(1, "1")])), tg.GraphError, "both be named '1'"),
        (with_functions(nx.DiGraph(["ab"]), 3), tg.GraphError, "node 'a'.*can't be called"),
        (nx.DiGraph(["ab"]), tg.GraphError, "node 'a' has no attribute 'fn'"),
    ],
)
def test_graphs_that_cannot_be_imported(G, error, message):
    with pytest.raises(error, match=message):
        tg.from_networkx(G)


def test_networkx_is_not_imported_until_needed():
    code = "import sys, taskgraph as tg; tg.from_networkx; tg.Graph().to_dot(); sys.exit('networkx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=100).returncode == 0
