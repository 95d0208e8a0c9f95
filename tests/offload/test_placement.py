"""Where tasks with a choice go. Where a decision rests on times, they are stated, so a busy machine changes none."""

import shutil
import time
from collections import Counter

import numba
import numpy as np
import pytest

import taskgraph as tg
from benchmarks.workloads.paced import paced, pipeline
from executors import CPUExecutor, NPUExecutor
from taskgraph.placement import calibration, learning, lookahead, settling
from taskgraph.scheduling import policies
from tests.helpers import PATIENCE, cpu, nothing

FAST, SLOW = 0.001, 0.06


@pytest.fixture
def stated(monkeypatch):
    """Makes operators that are measured at their pace, or at what a function of the bytes says, however long they took.

    They wait that long only with `sleep`. Links keep the speed that they claim.
    """
    paces, ran = {}, learning.Learner.ran

    def ran_as_stated(self, plan, op, size, site, seconds):
        pace = paces[op][self.keys(site)[0]]
        for task in seconds:
            seconds[task] = pace(size[0] // 2) if callable(pace) else pace
        ran(self, plan, op, size, site, seconds)

    def make(name, sleep=False, **pace):
        paces[op := paced(name, **(pace if sleep else dict.fromkeys(pace, 0)))] = pace
        return op

    monkeypatch.setattr(learning.Learner, "ran", ran_as_stated)
    monkeypatch.setattr(learning.Learner, "copied", nothing)
    return make


def runtime(threads=1, policy="auto", **link):
    return tg.Runtime(CPUExecutor(threads=threads), NPUExecutor(**link), trace=True, policy=policy)


def items(count, size=1 << 12):
    return [np.full(size, index, np.float32) for index in range(count)]


def places(rt, g):
    """The kind of device of each task, in the order they were added."""
    spans = sorted((span for span in rt.run(g).trace.spans if span.kind == "compute"), key=lambda span: span.task)
    return [span.device.partition(":")[0] for span in spans]


@pytest.mark.parametrize("policy", ["auto", "heft", "peft", "search"])
def test_each_stage_finds_its_device_by_the_third_run(policy, stated):
    stages = [stated("a", cpu=SLOW, npu=FAST), stated("b", cpu=FAST, npu=SLOW), stated("c", cpu=SLOW, npu=FAST)]
    with runtime(policy=policy) as rt:
        found = [places(rt, pipeline(stages, items(1))[0]) for _ in range(3)]  # a new graph each time
    assert (found[0], found[2]) == (["cpu"] * 3, ["npu", "cpu", "npu"])


def test_the_best_device_may_differ_by_size(stated):
    op = stated("scale", cpu=lambda nbytes: nbytes / 1e6, npu=0.1)
    with runtime() as rt:
        for size, best in ((1 << 18, "npu"), (1 << 8, "cpu"), (1 << 18, "npu")):
            g = pipeline([op], items(1, size))[0]
            assert [places(rt, g) for _ in range(3)][-1] == [best]


def test_two_devices_that_are_alike_share_the_work(stated):
    g, chains = pipeline([stated("even", sleep=True, cpu=0.02, npu=0.02)], items(12))
    with runtime() as rt:
        rt.run(g)
        assert min(Counter(places(rt, g))[kind] for kind in ("cpu", "npu")) >= 3
        run = rt.run(g)
    assert [run[task][0] for (task,) in chains] == list(range(1, 13))
    assert any("it was idle" in run.explain(task) for (task,) in chains)


def test_a_device_behind_a_very_slow_link_is_never_tried():
    g = pipeline([paced("far", cpu=0.002, npu=0)], items(6))[0]
    with runtime(bandwidth=1e3) as rt:
        assert {place for _ in range(3) for place in places(rt, g)} == {"cpu"}


def test_a_chain_crosses_a_link_that_no_one_of_its_tasks_would(stated):
    g, x, op = tg.Graph(), items(1)[0], stated("link", cpu=0.02, npu=0)
    for _ in range(8):
        x = g.add(op, x, cost={"cpu": 0.02, "npu": 0})
    with runtime(latency=0.03) as rt:
        assert places(rt, g) == ["npu"] * 8


def test_trials_of_a_slow_device_are_bounded(monkeypatch, stated):
    monkeypatch.setattr(calibration, "ALLOWANCE", 0.05)
    g = tg.Graph()
    for index in range(6):
        op = stated(f"op{index}", sleep=True, cpu=0.002, npu=0.3)
        for x in items(4):
            g.add(op, x)
    with runtime() as rt:
        assert 1 <= (places(rt, g) + places(rt, g)).count("npu") <= 2


def test_a_large_graph_is_not_planned_again_for_each_new_shape(monkeypatch):
    plans, advice, g = [], lookahead.ranks_and_lookahead, tg.Graph()
    monkeypatch.setattr(lookahead, "_PATIENCE", 1e9)
    monkeypatch.setattr(lookahead, "ranks_and_lookahead", lambda problem: plans.append(1) or advice(problem))
    for length in range(1, 201):
        g.add(tg.ops.relu, g.add(np.ones, length, np.float32))
    with runtime() as rt:
        rt.run(g)
    assert 1 <= len(plans) < 10


def test_a_slow_first_call_is_not_held_against_a_device(stated):
    times = iter([0.2, 0, 0])
    g = pipeline([stated("warm", cpu=0.03, npu=lambda _: next(times))], items(1))[0]
    with runtime() as rt:
        assert [places(rt, g)[0] for _ in range(4)] == ["cpu", "npu", "npu", "npu"]


def test_compiling_is_not_counted_as_running():
    op = paced("jit", cpu=0, npu=0)
    op.register("cpu", numba.njit(lambda x, out: out.fill(x.sum())))
    g = pipeline([op], items(1))[0]
    with runtime() as rt:
        (span,) = rt.run(g).trace.spans
        assert tg.simulate(g, rt.machine).makespan < (span.end_ns - span.start_ns) / 1e9 / 2


def test_what_was_learned_outlives_the_process(monkeypatch, stated, tmp_path):
    def first_run(number):
        """Each run gets a copy of the last one's folder, so it knows only what that run saved."""
        folder = tmp_path / str(number)
        if number:
            shutil.copytree(tmp_path / str(number - 1), folder)
        monkeypatch.setenv("TASKGRAPH_CACHE_DIR", str(folder))
        with runtime() as rt:
            return places(rt, pipeline([stated("kept", cpu=SLOW, npu=FAST)], items(1))[0])[0]

    assert [first_run(number) for number in range(3)] == ["cpu", "npu", "npu"]


def test_a_real_driver_is_tried_once_its_kernel_is_built(opencl):
    from executors.opencl import Kernel

    op = paced("plus", cpu=0.02)
    op.register("gpu", Kernel("__kernel void k(__global const float *x, __global float *y) { y[0] = x[0] + 1; }"))
    g, deadline = pipeline([op], items(1, 1))[0], time.monotonic() + PATIENCE
    with tg.Runtime(opencl(), trace=True) as rt:
        assert places(rt, g) == places(rt, g) == ["cpu"]
        while places(rt, g) != ["gpu"]:
            assert time.monotonic() < deadline


def test_a_device_that_refuses_a_call_is_not_asked_again():
    g, ((task,),) = pipeline([paced("large", cpu=0.002, npu=0)], items(1))
    with runtime(memory=64) as rt:
        stories = [rt.run(g).explain(task) for _ in range(3)]
    assert "npu:0 couldn't run it" in stories[1]
    assert "it has refused such a call" in stories[2]


@pytest.mark.parametrize("policy", policies.BUILT_IN)
def test_failures_and_results_are_the_same_under_every_policy(policy):
    good = paced("good", cpu=0.0004, npu=0.0004)
    g, chains = pipeline([good] * 2, items(150, 16))
    bad = g.add(tg.ops.add, chains[0][0], np.ones(3, np.float32))
    with runtime(2, policy) as rt:
        run = rt.submit(g, keep_going=True)
        with pytest.raises(tg.RunError):
            run.wait(PATIENCE)
        assert (run.state(bad), [run[chain[-1]][0] for chain in chains]) == ("failed", list(range(2, 152)))
        with pytest.raises((tg.RunError, tg.Cancelled)):
            run = rt.submit(g)
            run.cancel()
            run.wait(PATIENCE)


def test_a_policy_of_the_users_is_obeyed_and_its_error_is_raised_at_submit():
    def off_the_cpu(problem):
        return problem.schedule(problem.upward_ranks(), np.zeros_like(problem.costs) + np.array([np.inf, 0]))

    g = pipeline([paced("any", cpu=0, npu=0.002)], items(3))[0]
    with runtime(policy=off_the_cpu) as rt:
        assert places(rt, g) == places(rt, g) == ["npu"] * 3
    with runtime(policy=lambda problem: 1 / 0) as rt, pytest.raises(ZeroDivisionError):
        rt.run(g)


def test_a_run_explains_the_alternatives_and_the_wait():
    g = tg.Graph()
    source = g.add(np.ones, 4, name="source")
    task = g.add(tg.ops.relu, source, cost={"cpu": 2, "npu": 0.001})
    pinned = g.add(tg.ops.relu, task, on="npu")
    with runtime() as rt:
        run = rt.run(g)
    for words in ("ran on npu:0", "task 2 s (hinted)", "npu:0 (simulated)", "when 'source' ended", "being copied"):
        assert words in run.explain(task)
    assert "its on= is 'npu'" in run.explain(pinned)
    assert "a plain function runs only on the CPU" in run.explain("source")


def test_an_unchanged_program_is_simulated_from_its_last_run(tmp_path):
    def load(seconds):
        time.sleep(seconds)
        return np.ones(1000, np.float32)

    g, op = tg.Graph(), paced("work", cpu=0, npu=0.02)
    for _ in range(4):
        g.add(op, g.add(load, 0.002), on="npu")
    with tg.Runtime(CPUExecutor(threads=2), NPUExecutor()) as rt:  # with no trace
        rt.run(g)
        machine = rt.machine
    one, two = tg.simulate(g, machine), tg.simulate(g, machine.with_devices({"npu": 2}))
    assert (machine.devices, one.unknown) == ({"cpu": 2, "npu": 1}, [])
    assert one.makespan >= 0.082 and two.makespan >= 0.042
    assert {span.device for span in two.trace.spans} == {"cpu:0", "npu:0", "npu:1"}
    assert Counter((s.kind, s.nbytes) for s in one.trace.spans) == {
        ("compute", 0): 8,
        ("h2d", 4000): 4,
        ("d2h", 4000): 4,
    }
    assert "simulated" in str(one.stats)
    assert "simulated" in one.report(tmp_path / "report.html").read_text()


def test_a_traced_run_on_the_cpu_alone_gives_costs_too():
    g = tg.Graph()
    g.add(time.sleep, 0.01, cost=100)
    with cpu(trace=True) as rt:
        (span,) = rt.run(g).trace.spans
        assert tg.simulate(g, rt.machine).makespan == pytest.approx((span.end_ns - span.start_ns) / 1e9)


def passes_the_coordinator(run):
    return run._execution.on_devices


def test_a_graph_that_is_best_on_the_cpu_goes_straight_to_the_workers(stated):
    op, x = stated("near", cpu=FAST, npu=SLOW), items(1)[0]
    with runtime() as rt:
        g = pipeline([op] * 2, items(8))[0]
        assert [passes_the_coordinator(rt.run(g)) for _ in range(4)][2:] == [False, False]
        assert not passes_the_coordinator(rt.run(pipeline([op], items(3))[0]))  # a new graph of the same calls
        g = tg.Graph()
        task = g.add(op, g.input("x"))
        run = rt.run(g, {"x": x})
        assert not passes_the_coordinator(run) and "known to be best" in run.explain(task)
        assert passes_the_coordinator(rt.run(g, {"x": items(1, 1 << 20)[0]}))


def test_a_placement_on_a_device_is_kept_and_its_commands_replayed(stated, replays):
    g, chains = pipeline([stated("far", cpu=SLOW, npu=FAST / 10)] * 3, items(2))
    with runtime() as rt:
        for _ in range(6):
            rt.run(g)
        replays.clear()
        run = rt.run(g)
        assert replays == [6] and places(rt, g) == ["npu"] * 6
    assert [run[chain[-1]][0] for chain in chains] == [3, 4]
    assert "ran on npu:0" in run.explain(chains[0][0])


def test_a_loop_finds_its_device_as_it_goes(stated):
    x, g = items(1)[0], tg.Graph()
    g.add(stated("step", cpu=SLOW, npu=FAST), x, x)
    with runtime() as rt:
        run = rt.run(g, repeat=12)
    kinds = [span.device for span in run.trace.spans if span.kind == "compute"]
    assert (kinds[0], kinds[4:]) == ("cpu:0", ["npu:0"] * 8) and (x == 12).all()


def test_a_settled_operator_whose_time_changes_is_placed_again(monkeypatch, stated):
    monkeypatch.setattr(settling, "MEASURE_ONE_IN", 2)
    times = iter([1e-6])
    g = pipeline([stated("fickle", cpu=lambda _: next(times, SLOW), npu=FAST)], items(1))[0]
    with runtime() as rt:
        assert [places(rt, g) for _ in range(12)][-1] == ["npu"]


def test_a_device_that_lost_is_tried_again_only_at_a_hundredth_of_the_time(stated):
    g = pipeline([stated("tile", cpu=FAST, npu=30 * FAST)], items(40))[0]
    with runtime() as rt:
        tries = [places(rt, g).count("npu") for _ in range(120)]
    assert sum(tries[2:40]) == 0 and sum(tries[2:]) <= 2
