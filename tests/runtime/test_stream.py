import contextvars
import gc
import itertools
import queue
import threading
import tracemalloc

import numpy as np
import pytest

import taskgraph as tg
from tests.helpers import PATIENCE, Gate, cpu, inc, same, value


def mapping(fn):
    g = tg.Graph("frames")
    return g, g.add(fn, g.input("x"))


def inputs(values):
    return ({"x": x} for x in values)


def test_results_come_in_order_with_depth_runs_in_flight():
    all_in = threading.Barrier(3)
    g, task = mapping(lambda x: (all_in.wait(PATIENCE), x)[1])
    with cpu(3) as rt:
        for i, run in enumerate(rt.stream(g, inputs(range(3)), depth=3)):
            assert run[task] == run.inputs["x"] == i


def test_the_source_is_read_only_as_far_as_needed():
    g, task = mapping(inc)
    source = itertools.count()
    with cpu() as rt:
        assert [run[task] for run in itertools.islice(rt.stream(g, inputs(source), depth=3), 50)] == list(range(1, 51))
    assert next(source) <= 50 + 3


def test_a_failure_ends_the_stream_unless_it_keeps_going():
    g, task = mapping(lambda x: 6 // x)
    with cpu() as rt:
        seen = []
        with pytest.raises(tg.RunError):
            seen.extend(run[task] for run in rt.stream(g, inputs([1, 2, 0, 3])))
        assert seen == [6, 3]
        runs = list(rt.stream(g, inputs([1, 0, 3]), keep_going=True))
    assert [(run.inputs["x"], type(run.error)) for run in runs] == [(1, type(None)), (0, tg.RunError), (3, type(None))]


@pytest.mark.parametrize(("last", "error"), [(lambda: 1 // 0, ZeroDivisionError), (dict, tg.GraphError)])
def test_a_bad_source_raises_bare_after_the_earlier_results(last, error):
    def source():
        yield from inputs(range(3))
        yield last()

    g, task = mapping(same)
    seen = []
    with cpu() as rt, pytest.raises(error):
        seen.extend(run[task] for run in rt.stream(g, source()))
    assert seen == [0, 1, 2]


@pytest.mark.parametrize("collected", [False, True])
def test_an_abandoned_stream_cancels_its_runs(collected):
    def turn(x):
        return x if x == 0 else tg.Graph().add(turn, x)

    def source():
        yield {"x": 0}
        yield {"x": 1}
        gate.open()
        yield {"x": 1}

    gate = Gate()
    g, _ = mapping(lambda x: turn(gate(x)))
    with cpu() as rt:  # which would wait for ever if the loops went on
        holder = [rt.stream(g, source(), depth=3)]
        assert next(holder[0]).inputs == {"x": 0}
        if collected:
            holder.append(holder)
        del holder
        with rt._active_runs._lock:  # the collector may run anywhere
            gc.collect()
        assert value(rt, inc, 1) == 2


def test_a_graph_that_writes_captured_data_goes_one_item_at_a_time():
    buffer, g = np.zeros(3, np.float32), tg.Graph()
    task = g.add(tg.ops.relu, g.input("x"), buffer)
    with cpu() as rt:
        assert [run[task][0] for run in rt.stream(g, inputs(np.full(3, i, np.float32) for i in range(20)))] == list(
            range(20)
        )


def test_a_long_stream_takes_flat_memory_without_the_collector():
    g, _ = mapping(inc)
    sizes = []
    gc.disable()
    tracemalloc.start()
    try:
        with cpu() as rt:
            for i, _ in enumerate(rt.stream(g, inputs(range(4001)))):
                if i in (1000, 4000):
                    sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert sizes[1] - sizes[0] < 30_000


def test_the_progress_bar_counts_and_its_label_stays_text(capsys):
    with cpu() as rt:
        list(rt.stream(mapping(inc)[0], list(inputs(range(7))), progress="[red]a\x1b[2J"))
    shown = capsys.readouterr().err
    assert "[red]a\\x1b[2J" in shown and "7/7" in shown


def test_bad_arguments_are_refused_at_once():
    g, _ = mapping(inc)
    with cpu() as rt:
        with pytest.raises(ValueError, match="depth"):
            rt.stream(g, [], depth=0)
        with pytest.raises(TypeError, match="series of dicts"):
            rt.stream(g, {"x": 1})


def test_all_that_has_finished_is_yielded_before_the_source_is_asked():
    gates, seen = [Gate(), Gate()], []
    g, task = mapping(lambda x: gates[x](x) if x < 2 else x)

    def source():
        yield from inputs(range(2))
        for gate in gates:
            gate.open()
        for submission in rt._active_runs.all():
            submission.wait()
        yield {"x": 2}
        assert seen[:2] == [0, 1]

    with cpu(3) as rt:
        seen.extend(run[task] for run in rt.stream(g, source(), depth=8))
    assert seen == [0, 1, 2]


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("depth", [1, 4])
def test_a_live_source_may_wait_for_each_reply(depth, ordered):
    g, task = mapping(inc)
    requests, replies = queue.SimpleQueue(), []
    requests.put(0)
    with cpu() as rt:
        source = inputs(iter(lambda: requests.get(timeout=PATIENCE), 20))
        for run in rt.stream(g, source, depth, live=True, ordered=ordered):
            replies.append(run[task])
            requests.put(run[task])
    assert replies == list(range(1, 21))


@pytest.mark.parametrize("live", [False, True])
def test_only_a_live_source_leaves_the_callers_thread_and_tasks_keep_the_callers_context(live):
    name = contextvars.ContextVar("name")
    name.set("ours")
    g, task = mapping(lambda x: (x, name.get()))
    with cpu() as rt:
        (run,) = rt.stream(g, inputs(threading.get_ident() for _ in range(1)), live=live)
    assert (run[task][0] != threading.get_ident(), run[task][1]) == (live, "ours")


@pytest.mark.parametrize("live", [False, True])
def test_unordered_results_pass_a_straggler(live):
    gate, seen = Gate(), []
    g, task = mapping(lambda x: x or gate(x))
    with cpu() as rt:
        for run in rt.stream(g, inputs(range(30)), depth=2, ordered=False, live=live):
            seen.append(run[task])
            if len(seen) == 29:
                gate.open()
    assert seen == [*range(1, 30), 0]


@pytest.mark.parametrize("options", [{"live": True}, {"ordered": False}, {"live": True, "ordered": False}], ids=str)
def test_failures_of_items_and_of_the_source_in_every_manner(options):
    g, task = mapping(lambda x: 6 // x)
    with cpu() as rt:
        with pytest.raises(tg.RunError):
            list(rt.stream(g, inputs([1, 0, 3]), **options))
        runs = rt.stream(g, inputs([1, 0, 3]), keep_going=True, **options)
        assert {run.inputs["x"]: run.error is None for run in runs} == {1: True, 0: False, 3: True}
        seen = set()
        with pytest.raises(ValueError, match="invalid literal"):
            seen.update(run[task] for run in rt.stream(g, inputs(map(int, "123x4")), **options))
        assert seen == {6, 3, 2}


def test_a_live_stream_reads_no_further_than_its_depth_and_can_be_left_while_its_source_blocks():
    g, _ = mapping(inc)
    gate, asked, called = Gate(), [], []
    g.add(called.append, g.input("y"))

    def source():
        for x in itertools.count():
            asked.append(threading.current_thread())
            yield {"x": gate(x) if x == 2 else x, "y": x}

    with cpu() as rt:
        for _ in rt.stream(g, source(), depth=3, live=True):
            gate.reached()
            break
        gate.open()
        asked[0].join(PATIENCE)
    assert len(asked) == 3 and 2 not in called and not asked[0].is_alive()


@pytest.mark.parametrize("options", [{"live": True}, {"ordered": False}], ids=str)
def test_a_task_may_consume_a_stream_on_the_only_worker(options):
    def count(into):
        g = tg.Graph()
        g.add(list.append, tg.update(into), g.input("x"))
        return len(list(rt.stream(g, inputs(range(5)), **options)))

    seen = []
    with cpu(1) as rt:
        assert value(rt, count, tg.update(seen)) == 5
    assert seen == list(range(5))
