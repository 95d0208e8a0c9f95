import gc
import operator
import random
import sys
import threading
import weakref

import numpy as np
import pytest

import taskgraph as tg
from executors import CPUExecutor
from tests.helpers import PATIENCE, cpu, inc, nothing, same, script, throw, value


class Blob:
    pass


def test_a_graph_is_run_again_and_extended_and_shared_between_runtimes():
    g = tg.Graph()
    first = g.add(inc, g.input("x"))
    with cpu() as one, cpu(1) as other:
        old = one.run(g, {"x": 1})
        second = g.add(inc, first)
        assert (other.run(g, {"x": 10})[second], one.run(g, {"x": 20})[second], old[first]) == (12, 22, 2)
        with pytest.raises(KeyError, match="not a task of this run"):
            old[second]


@pytest.mark.parametrize(
    ("inputs", "message"), [(None, "input 'x' is missing"), ({"x": 1, "y": 2}, "it has no input 'y'")]
)
def test_wrong_inputs_are_named(inputs, message):
    g = tg.Graph()
    g.add(inc, g.input("x"))
    with pytest.raises(tg.GraphError, match=message):
        tg.run(g, inputs)


@pytest.mark.parametrize(("on", "message"), [("tpu", "tpu"), ("cpu:1", "cpu:1"), ("npu", "plain function")])
def test_a_device_that_cannot_be_had_is_named(on, message):
    with pytest.raises(tg.GraphError, match=message):
        value(tg, nothing, on=on)


def test_wrong_executors_are_refused():
    with pytest.raises(TypeError, match="takes executors"):
        tg.Runtime(CPUExecutor)
    with pytest.raises(ValueError, match="one CPU executor"):
        tg.Runtime(CPUExecutor(), CPUExecutor())


def test_an_exception_arrives_with_its_traceback_and_its_task():
    error, g = ValueError("bad"), tg.Graph("job")
    line = sys._getframe().f_lineno + 1
    g.add(throw, error, name="culprit")
    with pytest.raises(tg.RunError, match="'job' failed") as caught:
        tg.run(g)
    assert caught.value.exceptions == (error,)
    assert error.__notes__ == [f"in task 'culprit' on cpu:0, added at {__file__}:{line}"]
    assert error.__traceback__.tb_frame.f_code is throw.__code__


def test_values_are_freed_after_their_last_use_unless_kept():
    alive = weakref.WeakSet()

    def make():
        alive.add(blob := Blob())
        return blob

    g = tg.Graph()
    used, kept, unused = g.add(make), g.add(make, keep=True), g.add(make)
    count = g.add(lambda: len(alive), after=[g.add(nothing, used, [used], kept), unused])
    run = tg.run(g)
    assert run[count] == 2 and {run[kept], run[unused]} == set(alive)
    with pytest.raises(LookupError, match=r"freed.*keep=True"):
        run[used]


def test_a_run_leaks_no_references():
    token, g = Blob(), tg.Graph()
    g.add_many(lambda i, x, y: x, 50, token, g.add(same, token))
    g.add(same, [g.add(same, token)], retries=1)
    with cpu() as rt:
        rt.run(g)
    before = sys.getrefcount(token)
    with cpu() as rt:
        for _ in range(100):
            rt.run(g)
    assert sys.getrefcount(token) == before


@pytest.mark.parametrize("threads", [2, 7])
def test_tasks_that_release_the_gil_all_run_at_once(threads):
    barrier, g = threading.Barrier(threads), tg.Graph()
    gate = g.add(nothing)
    for _ in range(20):
        for _ in range(threads):
            g.add(barrier.wait, PATIENCE, after=[gate])
        gate = g.add(nothing, after=list(g)[-threads:])
    with cpu(threads) as rt:
        assert rt.run(g).state(gate) == "done"


def test_tasks_written_in_c_do_not_starve_other_threads():
    g, seen = tg.Graph(), []
    g.add_many(operator.mul, 2_000_000, 3)
    last = g.add(seen.append, "last task")
    with cpu(1) as rt:
        run = rt.submit(g)
        while run.state(g["mul#0"]) == "pending":
            pass
        state = run.state(last)
        run.wait(PATIENCE)
    assert state == "pending"


def test_a_long_run_does_not_starve_a_later_one():
    release = threading.Event()

    def spin():
        return None if release.is_set() else tg.Graph().add(spin)

    g = tg.Graph()
    g.add(spin)
    with cpu(1) as rt:
        endless = rt.submit(g)
        value(rt, release.set)
        assert endless.wait(PATIENCE).done()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_random_graphs_of_every_kind_of_task_match_a_loop(threads, mixers):
    with cpu(threads) as rt:
        for seed in range(30):
            rng, g, tasks, expected = random.Random(seed), tg.Graph(), [], []
            for _ in range(200):
                picks = [rng.randrange(len(tasks)) if tasks and rng.random() < 0.8 else None for _ in range(2)]
                options = rng.choice([{}, {}, {}, {"retries": 1}, {"priority": seed % 3}])
                function = rng.choice(mixers) if seed % 2 else mixers[0]
                tasks.append(g.add(function, *(7 if i is None else tasks[i] for i in picks), keep=True, **options))
                expected.append(mixers[1](*(7 if i is None else expected[i] for i in picks)))
            runs = [rt.submit(g) for _ in range(3)]
            assert [[run.wait(PATIENCE)[task] for task in tasks] for run in runs] == [expected] * 3, seed


@pytest.fixture(scope="module")
def mixers():
    from numba import njit

    def mix(a, b):
        return (31 * a + b + 1) % 1_000_003

    return njit(mix), mix


def test_a_trace_has_one_span_for_each_task_beyond_the_size_of_a_ring():
    g = tg.Graph()
    group = g.add_many(nothing, 30_000, edges=([0], [29_999]))
    with cpu(trace=True) as rt:
        runs = [rt.submit(g), rt.submit(g)]
    for run in runs:
        spans = {span.name: span for span in run.trace.spans}
        assert len(run.trace.spans) == len(spans) == len(group)
        assert spans[group[0].name].end_ns <= spans[group[-1].name].start_ns
        assert {span.lane for span in spans.values()} <= {"worker 0", "worker 1"}


def test_no_trace_unless_asked_for():
    with pytest.raises(RuntimeError, match="trace=True"):
        tg.run(tg.Graph()).trace  # noqa: B018


def test_closing_or_dropping_a_runtime_ends_its_threads():
    before = set(threading.enumerate())
    with cpu(3) as rt:
        assert len(set(threading.enumerate()) - before) == 3
    assert set(threading.enumerate()) <= before
    with pytest.raises(RuntimeError, match="closed"):
        rt.run(tg.Graph())

    rt = cpu(3)
    assert value(rt, inc, 1) == 2
    threads = set(threading.enumerate()) - before
    del rt
    gc.collect()
    for thread in threads:
        thread.join(PATIENCE)
    assert not any(thread.is_alive() for thread in threads)


def test_inputs_that_overlap_written_data_are_refused():
    a, g = np.zeros(8), tg.Graph()
    g.add(np.add, g.input("x"), a[:4], tg.write(g.input("y")))
    tg.run(g, {"x": a[:4], "y": a[4:]})
    for inputs in ({"x": a[4:], "y": a[4:]}, {"x": np.ones(4), "y": a[2:6]}):
        with pytest.raises(tg.RaceError, match="input 'y' shares memory"):
            tg.run(g, inputs)
    with pytest.raises(tg.GraphError, match="read-only"):
        tg.run(g, {"x": a[:4], "y": np.broadcast_to(0.0, 4)})


def test_it_runs_with_the_jit_disabled_for_debugging():
    source = """
        import os; os.environ["NUMBA_DISABLE_JIT"] = "1"
        import numba, taskgraph as tg
        g = tg.Graph()
        task = g.add(numba.njit(lambda x: x + 1), 1)
        print(tg.run(g)[task])
    """
    assert script(source) == "2\n"
