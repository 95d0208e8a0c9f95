import json

import numpy as np
import pytest

import taskgraph as tg
from tests.helpers import cpu, nothing, script

PAIR = {"cpu": 1, "gpu": 1}


def copies(simulation):
    return [(span.kind, span.nbytes) for span in simulation.trace.spans if span.kind != "compute"]


def places(simulation):
    return {span.name: span.device for span in simulation.trace.spans if span.kind == "compute"}


def test_costs_and_on_say_where_a_task_may_run():
    g = tg.Graph()
    g.add(nothing, name="named", cost={"gpu": 5, "npu": 1})
    g.add(nothing, name="pinned", cost=5, on="gpu:1")
    g.add(nothing, name="plain")
    simulation = tg.simulate(g, tg.Machine({"gpu": 2, "cpu": 1}), "search")
    assert places(simulation) == {"named": "gpu:0", "pinned": "gpu:1", "plain": "cpu:0"}
    assert (simulation.makespan, simulation.unknown) == (5, ["plain"])
    with pytest.raises(tg.GraphError, match="'pinned' can run nowhere: its on= names gpu:1, and the machine has 1 cpu"):
        tg.simulate(g, tg.Machine(PAIR))


def test_a_second_device_halves_independent_work():
    g = tg.Graph()
    for _ in range(8):
        g.add(nothing, cost={"gpu": 1})
    machine = tg.Machine(PAIR)
    assert [tg.simulate(g, machine.with_devices({"gpu": count})).makespan for count in (1, 2)] == [8, 4]


@pytest.mark.parametrize(("contention", "makespan"), [(False, 1 + 10.5 + 1), (True, 1 + 21 + 1)])
def test_copies_from_one_device_take_turns_under_contention(contention, makespan):
    g = tg.Graph()
    first = g.add(nothing, cost={"a": 1})
    for kind in "bc":
        g.edge(first, g.add(nothing, cost={kind: 1}), 100)
    machine = tg.Machine(dict.fromkeys("abc", 1), {"a": 10, "b": 50, "c": 50}, 0.5, contention)
    assert tg.simulate(g, machine).makespan == makespan


def test_arrays_are_copied_once_and_results_come_home():
    g, x = tg.Graph(), np.ones(250, np.float32)
    on_gpu = {"on": "gpu", "cost": 1}
    g.add(tg.ops.add, g.add(tg.ops.relu, x, **on_gpu), x, **on_gpu)
    simulation = tg.simulate(g, tg.Machine(PAIR, bandwidth=100))
    assert (copies(simulation), simulation.makespan) == ([("h2d", 1000), ("d2h", 1000)], 22)


def test_views_and_inputs_carry_their_own_bytes():
    g, a = tg.Graph(), np.zeros(100, np.uint8)
    g.add(nothing, tg.write(a[:60]), cost={"gpu": 1})
    g.add(nothing, a, g.input("x")[:5], cost={"npu": 1})
    simulation = tg.simulate(g, tg.Machine({**PAIR, "npu": 1}), inputs={"x": np.zeros(9, np.uint8)})
    assert sorted(copies(simulation)) == [("d2d", 60), ("d2h", 60), ("h2d", 5), ("h2d", 40)]


def test_a_chain_moves_to_a_device_when_the_whole_of_it_gains():
    g, y = tg.Graph(), np.ones(250, np.float32)
    for _ in range(10):
        y = g.add(tg.ops.relu, y, cost={"cpu": 5, "gpu": 1})
    machine = tg.Machine(PAIR, bandwidth=100)
    assert [tg.simulate(g, machine, policy).makespan for policy in ("heft", "auto")] == [50, 30]


def test_priorities_groups_and_accumulations_keep_their_meaning():
    g, total = tg.Graph(), np.zeros(1)
    g.add_many(nothing, 3, tg.write(total))
    for priority in range(3):
        g.add(nothing, tg.accumulate(total), cost=1)
        g.add(nothing, name=str(priority), cost={"gpu": 0.5 - priority / 8}, priority=priority)
    simulation = tg.simulate(g, tg.Machine({"cpu": 3, "gpu": 1}, bandwidth=float("inf")))
    assert simulation.makespan == 3
    assert [name for name in places(simulation) if name.isdigit()] == ["2", "1", "0"]


def test_costs_come_from_a_traced_run_of_a_like_graph():
    def build():
        g = tg.Graph()
        g.add(sum, g.add(range, 100_000))
        return g

    with cpu(trace=True) as rt:
        run = rt.run(build())
    measured = sum(span.end_ns - span.start_ns for span in run.trace.spans) / 1e9
    assert tg.simulate(build(), tg.Machine(PAIR), costs=run).makespan == pytest.approx(measured)


def test_costs_come_only_from_namesakes_that_finished():
    def build(*names):
        g = tg.Graph()
        for name in names:
            g.add(int, "1" if name == "good" else "?", name=name, cost=1000)
        return g

    with cpu(trace=True) as rt:
        run = rt.submit(build("good", "bad"), keep_going=True)
    assert 1000 <= tg.simulate(build("good", "bad"), tg.Machine({"cpu": 1}), costs=run).makespan < 2000
    with pytest.raises(tg.GraphError, match="namesake"):
        tg.simulate(build("other"), tg.Machine(PAIR), costs=run)


def test_the_time_that_a_task_took_to_fail_is_not_its_cost():
    g = tg.Graph()
    g.add(lambda: 1 / 0, cost=5)
    with tg.Runtime(trace=True) as rt, pytest.raises(tg.RunError):
        rt.run(g)
    assert tg.simulate(g, tg.Machine({"cpu": 1})).makespan == 5


def test_cpop_moves_a_path_that_starts_and_ends_on_the_host():
    g = tg.Graph()
    first = g.add(tg.ops.relu, np.ones(4, np.float32), cost={"cpu": 5, "gpu": 1})
    g.add(nothing, g.add(tg.ops.relu, first, cost={"cpu": 5, "gpu": 1}), cost={"cpu": 1})
    assert list(places(tg.simulate(g, tg.Machine(PAIR), "cpop")).values()) == ["gpu:0", "gpu:0", "cpu:0"]


def test_a_graph_without_any_cost_is_counted_in_steps_with_a_warning():
    g = tg.Graph()
    assert tg.simulate(g, tg.Machine(PAIR), "search").makespan == 0
    g.add(nothing, g.add(nothing))
    with pytest.warns(UserWarning, match="each is taken to last 1 s"):
        assert tg.simulate(g, tg.Machine(PAIR)).makespan == 2


def test_the_trace_is_labelled_simulated_and_a_task_is_explained(tmp_path):
    g = tg.Graph()
    first, second = g.add(nothing, name="first", cost={"cpu": 1}), g.add(nothing, cost={"cpu": 9, "gpu": 2})
    g.edge(first, second, 3)
    simulation = tg.simulate(g, tg.Machine(PAIR, bandwidth=1))
    assert "gpu:0 (simulated)" in json.dumps(json.loads(simulation.trace.save(tmp_path / "t.json").read_text()))
    for words in ("on gpu:0 from 4 s to 6 s", "cpu:0: 9 s", "when 'first' ended", "3 s for its data"):
        assert words in simulation.explain(second)


def test_impossible_graphs_are_refused():
    g = tg.Graph()
    a, b = g.add(nothing, cost=1e308), g.add(nothing, cost=1e308)
    g.edge(a, b)
    with pytest.raises(tg.GraphError, match="would take over"):
        tg.simulate(g, tg.Machine(PAIR))
    g.edge(b, a)
    with pytest.raises(tg.CycleError):
        tg.simulate(g, tg.Machine(PAIR))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((4,), "dict of counts"),
        (({},), "from 1 to"),
        (({"gpu:0": 1},), "is a word"),
        (({"gpu": 1.5},), "whole number"),
        ((PAIR, 0), "above 0"),
        ((PAIR, float("nan")), "above 0"),
        ((PAIR, {"gpu": 1}), "exactly the machine's kinds"),
        ((PAIR, 1, -1), "0 or more"),
    ],
)
def test_a_wrong_machine_is_refused(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tg.Machine(*arguments)


def test_a_program_on_the_cpu_loads_no_planning():
    loaded = script("""
        import sys, taskgraph as tg
        g = tg.Graph(); g.add(abs, -1); tg.run(g)
        print([name for name in sys.modules if name.startswith(("taskgraph.scheduling.loops", "taskgraph.costs"))])
    """)
    assert loaded == "[]\n"
