"""Every benchmark runs at a tiny size, where it checks its own results. No test here looks at a time."""

import pytest

import taskgraph as tg
from benchmarks.cores import worker_counts
from benchmarks.harness import Bench, Missing, WrongResult, discovery
from benchmarks.peers import native
from benchmarks.workloads.compiled import Stamping, empty_on_peer
from benchmarks.workloads.shapes import chain, edges_of, independent


def run_quickly(section):
    bench = Bench(section.name, section.title, quick=True)
    section.run(bench)
    return bench


@pytest.mark.parametrize("section", discovery.select([]), ids=lambda section: section.name)
def test_every_contender_gets_the_right_result(section):
    bench = run_quickly(section)
    assert section.title
    assert bench.comparisons or bench.ratios


def test_a_peer_that_is_not_installed_is_reported_as_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    bench = run_quickly(*discovery.select(["overhead:compiled"]))
    assert [each.case for each in bench.comparisons] == ["chain", "independent", "tree", "wavefront", "stencil"]
    assert bench.ratios[0].figure == Missing("install it with `python -m benchmarks.peers`")


def test_the_order_check_notices_a_graph_run_backwards(monkeypatch):
    add_many = tg.Graph.add_many
    monkeypatch.setattr(tg.Graph, "add_many", lambda *args, edges: add_many(*args, edges=edges[::-1]))
    with tg.Runtime() as runtime, pytest.raises(WrongResult):
        Stamping(edges_of(chain, 8)).on(runtime)()


def test_the_order_check_notices_a_peer_that_ran_another_graph():
    try:
        program = native.build("taskflow", header="taskflow/taskflow.hpp")
    except native.NotInstalled as error:
        pytest.skip(f"Taskflow is missing: {error}")
    with native.running(program, 2) as peer, pytest.raises(WrongResult, match=r"Taskflow 4\.0"):
        empty_on_peer(peer, edges_of(independent, 8), Stamping(edges_of(chain, 8)), repeats=1)


@pytest.mark.parametrize(("cores", "counts"), [(1, [1]), (2, [1, 2]), (6, [1, 2, 4, 6]), (16, [1, 2, 4, 8, 16])])
def test_scaling_goes_from_one_worker_to_every_core(cores, counts):
    assert worker_counts(cores) == counts
