import json
import pickle
import random

import numpy as np
import pytest

import taskgraph as tg
from benchmarks.peers.heft import heft
from benchmarks.workloads.schedules import graph_of, machine_of, random_problem
from taskgraph.scheduling import policies
from tests.simulation.checker import check


def checked(costs, edges, policy, contention=False, latency=0.0, **options):
    machine = machine_of(costs, contention=contention, latency=latency)
    simulation = tg.simulate(graph_of(costs, edges), machine, policy, **options)
    check(simulation, *by_name(costs, edges), latency=latency, contention=contention)
    return simulation


def by_name(costs, edges):
    table = {str(task): {f"p{index}": cost for index, cost in enumerate(row)} for task, row in enumerate(costs)}
    return table, {(str(before), str(after)): nbytes for (before, after), nbytes in edges.items()}


@pytest.mark.parametrize(
    ("paper", "makespans"),
    [
        ("heft_topcuoglu2002", {"heft": 80, "cpop": 86, "peft": 85, "search": 73}),
        ("peft_arabnejad2014", {"heft": 133, "cpop": 167, "peft": 122, "search": 113}),
    ],
)
def test_the_papers_examples(shared_data, paper, makespans):
    example = json.loads((shared_data / "papers" / f"{paper}.json").read_text())
    names = list(example["compute"])
    costs = list(example["compute"].values())
    edges = {(names.index(before), names.index(after)): nbytes for before, after, nbytes in example["edges"]}
    assert {policy: checked(costs, edges, policy).makespan for policy in makespans} == makespans
    assert {checked(costs, edges, "search", seed=seed).makespan for seed in range(1, 6)} == {makespans["search"]}


@pytest.mark.parametrize(("seed", "reach"), [(0, 3), (1, 20), (2, 100), (3, 1000)])
def test_heft_places_every_task_as_the_textbook_does(seed, reach):
    costs, edges = random_problem(400, 2 + seed, seed, reach)
    spans = {span.name: span for span in checked(costs, edges, "heft").trace.spans if span.kind == "compute"}
    for task, (processor, start, _) in enumerate(heft(costs, edges)):
        assert (spans[str(task)].device, spans[str(task)].start_ns) == (f"p{processor}:0", pytest.approx(start * 1e9))


@pytest.mark.parametrize("contention", [False, True])
def test_every_policy_gives_valid_schedules_and_search_is_never_worse(contention):
    for seed in range(25):
        dice = random.Random(seed)
        costs, edges = random_problem(dice.randint(1, 40), dice.randint(1, 4), seed, dice.choice([2, 10]))
        if seed % 2:  # ties, and tasks and edges that cost nothing
            costs = [[dice.choice([0, 10, 10, 20]) for _ in row] for row in costs]
            edges = {edge: dice.choice([0, nbytes]) for edge, nbytes in edges.items()}
        links = {"contention": contention, "latency": dice.choice([0, 1.5])}
        others = [checked(costs, edges, name, **links).makespan for name in policies.BUILT_IN if name != "search"]
        assert checked(costs, edges, "search", budget=300, **links).makespan <= min(others)


@pytest.mark.parametrize("workflow", ["1000genome", "epigenomics", "soykb"])
def test_search_improves_on_real_workflows(shared_data, workflow):
    g = tg.load(next((shared_data / "workflows").glob(f"{workflow}-*.json")))
    stated, machine = g.to_networkx(), tg.Machine({"node": 8}, bandwidth=125e6, contention=False)
    costs = {name: {"node": cost} for name, cost in stated.nodes(data="cost")}
    edges = {(before, after): nbytes for before, after, nbytes in stated.edges(data="nbytes")}
    others = [tg.simulate(g, machine, name) for name in policies.BUILT_IN if name != "search"]
    found = tg.simulate(g, machine, "search", budget=3000)
    for simulation in (*others, found):
        check(simulation, costs, edges, bandwidth=125e6)
    assert found.makespan < min(simulation.makespan for simulation in others)


def test_the_checker_notices_a_wrong_schedule():
    costs, edges = random_problem(30, 3, reach=10)
    simulation = checked(costs, edges, "heft")
    table, sizes = by_name(costs, edges)
    for wrong in ({"bandwidth": 0.5}, {"latency": 1}, {"contention": True}, {"edges": {**sizes, ("29", "0"): 0}}):
        with pytest.raises(AssertionError):
            check(simulation, **{"costs": table, "edges": sizes, **wrong})


def test_search_repeats_for_a_seed_and_starts_from_the_best():
    costs, edges = random_problem(40, 3, reach=10)
    first, again = (checked(costs, edges, "search", budget=2000, seed=7) for _ in range(2))
    assert first.trace.spans == again.trace.spans
    others = [checked(costs, edges, name).makespan for name in policies.BUILT_IN if name != "search"]
    assert first.makespan < checked(costs, edges, "search", budget=0).makespan == min(others)


def test_eager_ignores_costs():
    assert checked([[100, 1]], {}, "eager").makespan == 100


def test_the_lower_bound_counts_work_behind_a_bottleneck():
    fork = checked([[5, 5]] + [[1, 1]] * 10, {(0, task): 0 for task in range(1, 11)}, "eager")
    assert fork.lower_bound == fork.makespan == 10


def test_a_policy_can_be_added(monkeypatch):
    def last_device(problem):
        penalties = np.full(problem.costs.shape, np.inf)
        penalties[:, -1] = 0
        return problem.schedule(problem.upward_ranks(), penalties)

    monkeypatch.setattr(policies, "_added", {})
    tg.add_policy("last", last_device)
    for policy in ("last", last_device):
        assert checked([[1, 5], [1, 7]], {}, policy).makespan == 12
    with pytest.raises(ValueError, match="can't be replaced"):
        tg.add_policy("heft", last_device)


@pytest.mark.parametrize(
    ("policy", "error", "words"),
    [
        ("hefty", ValueError, "no policy called 'hefty'"),
        (lambda p: None, TypeError, "must return problem.schedule"),
        (lambda p: p.costs.fill(0), ValueError, "read-only"),
        (lambda p: p.look_ahead([1]), ValueError, "the shape of costs"),
        (lambda p: p.schedule([1]), ValueError, "one for each row"),
        (lambda p: p.schedule(p.upward_ranks() * np.nan), ValueError, "NaN"),
        (lambda p: p.schedule(p.upward_ranks(), p.costs + np.inf), ValueError, "leave task '0' no device"),
    ],
)
def test_a_faulty_policy_is_told_why(policy, error, words):
    with pytest.raises(error, match=words):
        checked([[1, 2]], {}, policy)


def test_a_schedule_pickled_by_the_first_release_still_loads():
    stored = b"ctaskgraph.planning.problem\nSchedule\n(F2.5\nNNtR."
    assert pickle.loads(stored).makespan == 2.5
