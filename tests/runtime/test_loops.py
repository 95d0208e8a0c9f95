"""`repeat=` and `until=`: many passes over a graph as one run."""

import gc
import itertools
import threading
import tracemalloc

import numba
import numpy as np
import pytest

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor, opencl
from tests.helpers import PATIENCE, cpu, nothing, throw


@tg.op(out=lambda x, limit: ((), np.bool_))
def count_up(x: tg.InOut, limit: float, reached: tg.Out):
    x += 1
    reached[...] = x[0] >= limit


count_up.register("npu", count_up.reference)
count_up.register(
    "gpu",
    opencl.Kernel(
        """__kernel void f(__global float *x, float limit, __global bool *reached) {
            size_t i = get_global_id(0);
            x[i] += 1;
            if (i == 0) *reached = x[0] >= limit;
        }""".replace("bool *", "uchar *"),
        grid=lambda x, limit, reached: x.shape,
    ),
)


@pytest.fixture(params=["cpu", "npu", "gpu"])
def on(request):
    return request.param


@pytest.fixture
def devices(request, on):
    made = [NPUExecutor()] if on == "npu" else [request.getfixturevalue("opencl")(streams=2)] if on == "gpu" else []
    return [CPUExecutor(threads=2), *made]


@pytest.fixture
def rt(devices):
    with tg.Runtime(*devices) as runtime:
        yield runtime


def counting(on, limit=np.inf):
    x, g = np.zeros(8, np.float32), tg.Graph()
    return x, g, g.add(count_up, x, limit, on=on)


@pytest.mark.parametrize("passes", [1, 2, 700])
def test_repeat_makes_that_many_passes_and_arrays_stay_on_their_device(rt, on, passes):
    x, g, _ = counting(on)
    for turn in (1, 2):
        run = rt.run(g, repeat=passes)
        assert (run.passes, x.tolist()) == (passes, [turn * passes] * 8)
        assert all(moved == {"h2d": 32, "d2h": 33, "d2d": 0} for moved in run.stats.bytes_moved.values())


@pytest.mark.parametrize(("limit", "repeat", "passes"), [(1, None, 1), (900, None, 900), (900, 40, 40), (5, 5, 5)])
def test_until_stops_after_the_first_pass_in_which_it_is_true(rt, on, limit, repeat, passes):
    x, g, reached = counting(on, limit)
    run = rt.run(g, repeat=repeat, until=reached)
    assert (run.passes, x[0], bool(run[reached])) == (passes, passes, limit == passes)
    if on != "cpu":
        assert run.stats.bytes_moved[f"{on}:0"]["d2h"] == 32 + passes


def test_until_may_be_a_cpu_task_an_item_or_one_that_others_consume(rt, on):
    x, g, reached = counting(on, 4)
    seen, test = [], g.add(lambda x: {"big": x[0] >= 6}, x)
    g.add(lambda flag: seen.append(bool(flag)), reached)
    assert rt.run(g, until=reached).passes == 4 and seen == [False] * 3 + [True]
    assert rt.run(g, until=test["big"]).passes == 2
    assert rt.submit(g, until=test.name).wait(PATIENCE).passes == 1


def test_every_pass_gets_the_inputs_and_the_values_are_the_last_one_s(rt, on):
    g, total = tg.Graph(), np.zeros(4, np.float32)
    doubled = g.add(tg.ops.add, total, g.add(tg.ops.relu, g.input("step"), on=on), total, on=on)
    last = g.add(tg.ops.add, doubled, doubled, on=on)
    assert rt.run(g, {"step": np.full(4, 3, np.float32)}, repeat=300)[last].tolist() == [1800] * 4


def test_compiled_tasks_and_continuations_loop():
    @numba.njit
    def step(counts):
        counts[0] += 1
        return counts[0] == 50

    counts, g = np.zeros(1), tg.Graph()
    assert tg.run(g, until=g.add(step, tg.update(counts))).passes == 50
    numbers, g = itertools.count(1), tg.Graph()
    assert tg.run(g, until=g.add(lambda: tg.Graph().add(lambda: next(numbers) == 7))).passes == 7


@numba.njit
def tick(counts, fails_at):
    counts[0] += 1
    if counts[0] == fails_at:
        raise ValueError("tick")
    return counts[0]


def ticking(is_compiled, fails_at=-1):
    """A loop of this graph needs nothing of the runtime between its passes."""
    counts, g = np.zeros(1, np.int64), tg.Graph()
    return counts, g, g.add(tick if is_compiled else tick.py_func, tg.update(counts), fails_at, keep=True)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_plain_loop_hands_each_pass_its_own_values_and_the_inputs(is_compiled):
    _, g, count = ticking(is_compiled)
    seen = []
    g.add(lambda count, step: seen.append(count * step), count, g.input("step"))
    run = tg.run(g, {"step": 3}, repeat=500)
    assert (run.passes, run[count], seen) == (500, 500, list(range(3, 1503, 3)))


@pytest.mark.parametrize("keep_going", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_failure_ends_a_plain_loop(is_compiled, keep_going):
    counts, g, _ = ticking(is_compiled, fails_at=40)
    with pytest.raises(tg.RunError) as caught:
        tg.run(g, repeat=100, keep_going=keep_going)
    assert (caught.value.run.passes, counts[0]) == (39, 40)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_endless_plain_loop_shares_its_only_worker_and_can_be_cancelled(is_compiled):
    counts, g, _ = ticking(is_compiled)
    others = [tg.Graph(), tg.Graph()]
    others[0].add_many(tick_at, 3000, tg.update(ticks := np.zeros(3000)))
    others[1].add(nothing)
    with cpu(1) as rt:
        loop = rt.submit(g, repeat=10**30)
        for other in others:
            rt.submit(other).wait(PATIENCE)
        loop.cancel()
        with pytest.raises(tg.Cancelled):
            loop.wait(PATIENCE)
    assert ticks.all() and counts[0] == loop.passes > 0


@numba.njit
def tick_at(index, ticks):
    ticks[index] += 1


@pytest.mark.parametrize("falsy", [False, np.False_, 0, None, np.zeros(1)])
@pytest.mark.parametrize(("repeat", "passes"), [(None, 30), (30, 30), (12, 12)])
def test_a_plain_loop_goes_on_while_its_until_is_false_in_any_way(falsy, repeat, passes):
    numbers, g = itertools.count(1), tg.Graph()
    reached = g.add(lambda: next(numbers) == 30 or falsy)
    g.add(nothing, reached)
    run = tg.run(g, repeat=repeat, until=reached)
    assert (run.passes, next(numbers) - 1, bool(run[reached])) == (passes, passes, passes == 30)


def test_each_pass_of_a_plain_loop_has_its_own_retries():
    calls, g = itertools.count(1), tg.Graph()
    g.add(lambda: next(calls) % 3 or throw(OSError()), retries=1)
    assert tg.run(g, repeat=50).passes == 50


@pytest.mark.parametrize("keep_going", [False, True])
def test_a_failure_ends_the_loop(rt, on, keep_going):
    x, g, _ = counting(on)
    g.add(lambda x: x[0] < 4 or throw(ValueError("four")), x)
    with pytest.raises(tg.RunError) as caught:
        rt.run(g, repeat=10, keep_going=keep_going)
    assert (caught.value.run.passes, x[0], len(caught.value.exceptions)) == (3, 4, 1)


def test_a_cancel_ends_a_loop_that_never_would(rt, on):
    x, g, reached = counting(on)
    run, pause = rt.submit(g, until=reached), threading.Event()
    while run.passes < 20:
        assert not run.done() and not pause.wait(0.001)
    run.cancel()
    with pytest.raises(tg.Cancelled):
        run.wait(PATIENCE)
    assert x.tolist() == [run.passes] * 8


def test_a_value_with_no_truth_fails_the_run_and_says_whose():
    g = tg.Graph()
    with pytest.raises(tg.RunError) as caught:
        tg.run(g, until=g.add(np.ones, 3, name="three"))
    assert "task 'three', the until=" in caught.value.exceptions[0].__notes__[0]


def test_bad_loops_are_refused_before_they_start():
    g, other = tg.Graph(), tg.Graph()
    g.add(throw, ValueError())
    for options, kind, message in [
        ({"repeat": 0}, ValueError, "at least 1"),
        ({"repeat": 2.0}, TypeError, "an integer"),
        ({"repeat": True}, TypeError, "an integer"),
        ({"until": lambda: True}, TypeError, "add a function to the graph"),
        ({"until": other.add(bool)}, tg.GraphError, "not a task of graph"),
    ]:
        with pytest.raises(kind, match=message):
            tg.run(g, **options)
    assert (tg.run(tg.Graph(), repeat=10**9).passes, tg.run(other).passes) == (10**9, 1)


def test_a_trace_and_events_cover_every_pass_as_one_run(devices, on):
    _, g, reached = counting(on, 30)
    events = []
    with tg.Runtime(*devices, trace=True) as rt, rt.events.subscribe(events.append):
        run = rt.run(g, until=reached)
        rt.events.flush()
    kinds = [event.type.name for event in events]
    assert [kinds.count(kind) for kind in ("RUN_STARTED", "COMPUTE_FINISHED", "RUN_FINISHED")] == [1, 30, 1]
    assert {event.run for event in events} == {run.id}
    assert sorted(span.task for span in run.trace.spans if span.kind == "compute") == list(range(30))
    assert "30 tasks" in str(run.stats) and "ran on" in run.explain(reached) and run.to_dot()


def test_memory_does_not_grow_with_the_passes(rt, on):
    x, g, _ = counting(on)
    passes, sizes = itertools.count(1), []

    def measure(_):
        if next(passes) in (200, 700):
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])

    g.add(measure, g.add(tg.ops.relu, x, on=on))
    tracemalloc.start()
    try:
        rt.run(g, repeat=700)
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 500 * 100
