"""How fast the policies plan, and how good their schedules are."""

import time
from pathlib import Path
from typing import Any

import taskgraph as tg
from benchmarks.harness import Bench, Contender, Missing, Samples, WrongResult, section, timed
from benchmarks.peers.heft import heft
from benchmarks.workloads.schedules import graph_of, machine_of, random_problem

PROCESSORS = 8
POLICIES = ("eager", "heft", "cpop", "peft", "auto", "search")
WORKFLOWS = Path(__file__).resolve().parents[2] / "shared" / "data" / "workflows"


def _expect(makespan: float, expected: float) -> None:
    if abs(makespan - expected) > 1e-9 * expected:
        raise WrongResult(f"the makespan is {makespan}, not {expected}")


def _from_a_new_graph(costs: Any, edges: Any, check: Any) -> Contender:
    """All of `simulate` is timed: reading the hints, compiling the graph, and scheduling."""
    graphs, machine = [tg.Graph()], machine_of(costs, contention=False)
    return timed(
        lambda: tg.simulate(graphs[0], machine, "heft"),
        reset=lambda: graphs.__setitem__(0, graph_of(costs, edges)),
        check=check,
    )


@section
def speed(bench: Bench) -> None:
    """HEFT on eight processors, against a textbook version in plain Python, and at ten times the size."""
    costs, edges = random_problem(bench.size(1000, quick=30), PROCESSORS)
    expected = max(end for _, _, end in heft(costs, edges))
    alone: list[float] = []

    def policy(problem: Any) -> Any:
        start = time.perf_counter()
        schedule = problem.schedule(problem.upward_ranks())
        alone.append(time.perf_counter() - start)
        return schedule

    def planning_alone() -> float:
        _expect(tg.simulate(graph_of(costs, edges), machine_of(costs, contention=False), policy).makespan, expected)
        return alone.pop()

    contenders = {
        "simulate": _from_a_new_graph(costs, edges, lambda result: _expect(result.makespan, expected)),
        "the policy alone": planning_alone,
        "textbook": timed(lambda: heft(costs, edges), check=lambda all: _expect(max(p[2] for p in all), expected)),
    }
    result = bench.compare(f"{len(costs):,} tasks", contenders, count=len(costs), unit="task")
    bench.ratio("speed of the policy over the textbook's", result.speedup("the policy alone", "textbook"), at_least=20)
    bench.ratio("speed of all of simulate over the textbook's", result.speedup("simulate", "textbook"))

    def plausible(result: Any) -> None:
        if not result.makespan <= 2 * result.lower_bound:
            raise WrongResult(f"{result} is far from the bound of {result.lower_bound}")

    each = []
    for count in bench.size((10_000, 100_000), quick=(100, 200)):
        contender = _from_a_new_graph(*random_problem(count, PROCESSORS), plausible)
        times = bench.compare(f"{count:,} tasks", {"simulate": contender}, count=count, unit="task", rounds=2)
        each.append(times.seconds["simulate"].median)
    bench.ratio("time a task, at ten times the size", Samples((each[1] / each[0],)), at_most=1.5)


@section
def workflows(bench: Bench) -> None:
    """Real workflows on a simulated machine: each policy's makespan, and its ratio to a lower bound."""
    paths = sorted(WORKFLOWS.glob("*.json"))
    if not paths:
        bench.compare("workflows", {"WfInstances files": Missing(f"put some in {WORKFLOWS}")})
    machine = tg.Machine({"node": 8}, bandwidth=125e6)
    bench.note(f"times are simulated makespans on {machine}")
    for path in paths[: bench.size(None, quick=1)]:
        graph, name = tg.load(path), path.stem.partition("-")[0]
        options = {"search": bench.size({}, quick={"budget": 10})}
        results = {policy: tg.simulate(graph, machine, policy, **options.get(policy, {})) for policy in POLICIES}
        makespans = {policy: result.makespan for policy, result in results.items()}
        bench.compare(
            f"{name}, {len(graph):,} tasks", {policy: makespans[policy].__float__ for policy in POLICIES}, rounds=1
        )
        for policy, result in results.items():
            bench.ratio(f"{name}: {policy} over the lower bound", Samples((result.makespan / result.lower_bound,)))
        found = makespans.pop("search")
        bench.ratio(
            f"{name}: search over the best other policy", Samples((found / min(makespans.values()),)), at_most=1
        )
