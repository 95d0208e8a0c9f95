"""Runs that wait for each other task by task."""

import asyncio
import contextlib
import gc
import itertools
import sys
import threading
import time
import tracemalloc
import warnings
from functools import partial

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor, opencl
from taskgraph.runtime.admission.reservations import Reservations
from tests.helpers import PATIENCE, Gate, cpu, inc, nothing, same, single, throw, value
from tests.traffic import moved


def inputs(values):
    return ({"x": x} for x in values)


def note(log, x):
    log.append(x)
    return x


def stages(log, before=same, after=same, middle=note):
    """Three stages, of which the middle one has the state."""
    g = tg.Graph("stages")
    noted = g.add(middle, tg.update(log), g.add(before, g.input("x")), name="note")
    return g, g.add(after, noted)


def submitted(rt, g, items, **options):
    return [rt.submit(g, item, pipelined=True, **options) for item in items]


def streamed(rt, g, items, **options):
    return rt.stream(g, items, pipelined=True, **options)


def wait_until_done(run, task):
    for _ in range(PATIENCE * 1000):
        if run.state(task) == "done":
            return
        threading.Event().wait(0.001)
    raise TimeoutError


@pytest.mark.parametrize("how", [submitted, streamed, partial(streamed, live=True), partial(streamed, ordered=False)])
def test_the_stages_around_the_state_overlap_and_the_state_sees_items_in_order(how):
    log, before, after = [], threading.Barrier(3), threading.Barrier(3)
    g, last = stages(log, lambda x: (before.wait(PATIENCE), x)[1], lambda x: (after.wait(PATIENCE), x)[1])
    with cpu(3) as rt:
        assert sorted(run[last] for run in how(rt, g, inputs(range(3)))) == log == [0, 1, 2]


def test_a_waiting_task_holds_no_worker_and_a_late_first_item_still_goes_first():
    log, gate = [], Gate()
    g, _ = stages(log, lambda x: x or gate(x))
    with cpu(2) as rt:
        runs = submitted(rt, g, inputs(range(200)))
        assert value(rt, inc, 1) == 2 and not log and runs[1].state("note") == "pending"
        gate.open()
    assert log == list(range(200))


def test_without_the_option_runs_still_take_turns_as_a_whole():
    log, gate = [], Gate()
    g, _ = stages(log, after=gate)
    with cpu(3) as rt:
        rt.submit(g, {"x": 0}, pipelined=True)
        gate.reached()
        rt.submit(g, {"x": 1})
        rt.submit(g, {"x": 2}, pipelined=True)
        assert value(rt, inc, 1) == 2 and log == [0]
        gate.open()
    assert log == [0, 1, 2]


def test_different_graphs_wait_only_where_their_views_overlap():
    a, gate, tail = np.zeros(8), Gate(), Gate()
    first, second, third = tg.Graph(), tg.Graph(), tg.Graph()
    first.add(np.copyto, tg.write(a[:4]), first.add(gate, 1))
    left, right = second.add(np.sum, a[3:5]), second.add(np.sum, a[4:], name="right")
    second.add(tail, left)
    total = second.add(float, left)
    third.add(np.copyto, tg.write(a), 5)
    with cpu(3) as rt:
        runs = [rt.submit(g, pipelined=True) for g in (first, second, third)]
        wait_until_done(runs[1], right)
        assert runs[1].state(left) == "pending"
        gate.open()
        runs[2].wait(PATIENCE)
        tail.open()
        assert (runs[1][total], runs[1][right], a.sum()) == (1, 0, 40)


@numba.njit
def add_index(index, a):
    a[index] = 2 * a[index] + index


@numba.njit
def total_of(a):
    return a.sum()


def test_compiled_tasks_groups_and_accumulations_take_turns():
    a, sums, expected, g, reader = np.zeros(5), np.zeros(1), np.zeros(5), tg.Graph(), tg.Graph()
    g.add_many(add_index, 5, tg.update(a))
    for _ in range(3):
        g.add(lambda sums, a: np.add(sums, a.sum(), out=sums), tg.accumulate(sums), a)
    total = reader.add(total_of, a)
    with cpu(3) as rt:
        runs = [(rt.submit(g, pipelined=True), rt.submit(reader, pipelined=True))[1] for _ in range(20)]
    totals = [(expected := 2 * expected + np.arange(5)).sum() for _ in runs]
    assert [run[total] for run in runs] == totals and sums[0] == 3 * sum(totals)


def test_state_may_come_in_the_inputs():
    log, barrier, g = [], threading.Barrier(3), tg.Graph()
    item = g.input("item")
    g.add(note, tg.update(item["log"]), g.add(lambda x: (barrier.wait(PATIENCE), x)[1], item["x"][0]))
    with cpu(3) as rt:
        list(streamed(rt, g, ({"item": {"log": log, "x": [x]}} for x in range(9)), depth=3))
    assert log == list(range(9))


def test_an_item_may_read_what_the_item_before_wrote():
    cells, g = np.zeros((40, 1)), tg.Graph()
    g.add(np.add, g.input("old"), 1, tg.write(g.input("new")))
    with cpu(3) as rt:
        list(streamed(rt, g, ({"old": cells[i], "new": cells[i + 1]} for i in range(39))))
    assert_array_equal(cells[:, 0], np.arange(40))


def test_tiles_of_a_store_in_the_inputs_still_take_turns_at_a_chunk():
    def bump(store, tile):
        store[tile] = store[tile] + 1

    store, g = pytest.importorskip("zarr").zeros(8, chunks=8), tg.Graph()
    given = g.input("store")
    for tile in (np.s_[i : i + 2] for i in range(0, 8, 2)):
        g.add(bump, tg.update(given, at=tile), tile)
    with cpu(3) as rt:
        list(streamed(rt, g, [{"store": store}] * 10))
    assert_array_equal(store[:], 10)


def test_a_loop_keeps_its_turn_through_its_passes():
    log = []
    with cpu(3) as rt:
        submitted(rt, stages(log)[0], inputs(range(3)), repeat=50)
    assert log == [0] * 50 + [1] * 50 + [2] * 50


def test_a_task_with_the_turn_may_continue_or_run_a_graph_on_the_state():
    def continuing(log, x):
        return tg.Graph().add(nesting, tg.update(log), x)

    def nesting(log, x):
        return value(rt, note, tg.update(log), x)

    log = []
    with cpu(2) as rt:
        for middle in (continuing, nesting):
            for run in submitted(rt, stages(log, middle=middle)[0], inputs(range(30))):
                run.wait(PATIENCE)
    assert log == [*range(30)] * 2


def test_a_task_without_the_turn_may_not_run_a_graph_on_the_state():
    log = []
    g, _ = stages(log, lambda x: value(rt, note, tg.update(log), x))
    gate = Gate()
    with cpu(3) as rt:
        rt.submit(stages(log, gate)[0], {"x": 0}, pipelined=True)
        with pytest.raises(tg.RunError) as raised:
            rt.submit(g, {"x": 1}, pipelined=True).wait(PATIENCE)
        gate.open()
    assert raised.group_contains(tg.RaceError) and log == [0]


def test_a_task_that_waits_for_its_turn_holds_no_resource():
    log, gate, g = [], Gate(), tg.Graph()
    g.add(note, tg.update(log), g.add(lambda x: x or gate(x), g.input("x")), needs={"db": 1})
    with cpu(2, resources={"db": 1}) as rt:
        submitted(rt, g, inputs(range(5)))
        assert value(rt, inc, 1, needs={"db": 1}) == 2
        gate.open()
    assert log == list(range(5))


def test_a_cancelled_run_ends_at_once_and_later_ones_still_wait_for_earlier_ones():
    log, gate = [], Gate()
    g, _ = stages(log, lambda x: x or gate(x))
    with cpu(2) as rt:
        runs = submitted(rt, g, inputs(range(2000)))
        for run in runs[1:-1]:
            run.cancel()
        with pytest.raises(tg.Cancelled):
            runs[-2].wait(PATIENCE)
        assert value(rt, inc, 1) == 2 and not log
        gate.open()
    assert log == [0, 1999]


@pytest.mark.parametrize("options", [{}, {"live": True}, {"ordered": False}], ids=str)
@pytest.mark.parametrize("stage", ["before", "middle"])
def test_no_later_item_reaches_the_state_once_a_failure_has_ended_the_stream(stage, options):
    def fail_at_three(*arguments):
        if arguments[-1] == 3:
            reached.wait(PATIENCE)
            raise ValueError
        return note(*arguments) if stage == "middle" else arguments[0]

    def source():
        yield from inputs(range(6))
        reached.set()
        yield from inputs(range(6, 50))

    log, reached = [], threading.Event()
    with cpu(3) as rt, pytest.raises(tg.RunError):
        list(streamed(rt, stages(log, **{stage: fail_at_three})[0], source(), depth=8, **options))
    assert log == [0, 1, 2][: len(log) if "ordered" in options else 3]


def test_a_task_that_had_begun_when_a_failure_gave_it_its_turn_does_not_run(monkeypatch):
    def acquire_late(turns, execution, *task):
        if execution.submission.inputs == second:
            begun.set()
            while any(turn.after for turn in turns._turns):
                time.sleep(0.001)
        return acquire(turns, execution, *task)

    def fail_first(log, x):
        if x == 0:
            assert begun.wait(PATIENCE)
            raise ValueError
        return note(log, x)

    log, begun, acquire, (first, second) = [], threading.Event(), Reservations.acquire, inputs(range(2))
    monkeypatch.setattr(Reservations, "acquire", acquire_late)
    with cpu(3) as rt, pytest.raises(tg.RunError):
        list(streamed(rt, stages(log, middle=fail_first)[0], [first, second]))
    assert log == []


def test_with_keep_going_the_state_just_misses_the_failed_items():
    log = []
    g, _ = stages(log, lambda x: x if x % 3 else throw(ValueError()))
    with cpu(3) as rt:
        failed = [run.inputs["x"] for run in streamed(rt, g, inputs(range(30)), keep_going=True) if run.error]
    assert failed == list(range(0, 30, 3)) and log == [x for x in range(30) if x % 3]


def test_leaving_the_loop_leaves_the_state_with_no_gap():
    log = []
    with cpu(3) as rt:
        for run in streamed(rt, stages(log)[0], inputs(range(1000)), depth=16):
            if run.inputs["x"] == 20:
                break
        assert not rt._active_runs.has_any()
    assert log == list(range(len(log))) and 20 < len(log) <= 36


def test_an_interrupt_at_any_call_of_a_submit_leaves_the_order_whole():
    def trace(frame, event, arg):
        if "taskgraph" in frame.f_code.co_filename and next(calls) == stop:
            raise KeyboardInterrupt

    log = []
    g, _ = stages(log, lambda gate: gate(gate) if gate else gate)
    with cpu() as rt:
        for stop in itertools.count():  # noqa: B007
            gate, calls, previous = Gate(), itertools.count(), sys.gettrace()
            log.clear()
            rt.submit(g, {"x": gate}, pipelined=True)
            gc.disable()  # an interrupt in a finalizer would be ignored
            sys.settrace(trace)
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    rt.submit(g, {"x": 0}, pipelined=True)
            finally:
                sys.settrace(previous)
                gc.enable()
            last = rt.submit(g, {"x": None}, pipelined=True)
            gate.open()
            last.wait(PATIENCE)
            assert log in ([gate, None], [gate, 0, None])
            if len(log) == 3:
                break
    assert stop > 30


def test_a_value_that_later_items_overwrite_is_refused_until_the_stream_ends():
    buffer, g = np.zeros(3, np.float32), tg.Graph()
    task = g.add(tg.ops.relu, g.input("x"), buffer, on="cpu")
    copied = g.add(np.copy, buffer)
    with cpu() as rt:
        for i, run in enumerate(streamed(rt, g, inputs(np.full(3, i, np.float32) for i in range(9)))):
            assert run[copied][0] == i
            with pytest.raises(LookupError, match="every item of this pipelined stream"):
                run[task]
    assert run[task][0] == 8


@tg.op(out=lambda x, history: x)
def smooth(x: tg.In, history: tg.InOut, y: tg.Out):
    history[...] = history / 2 + x
    y[...] = history


smooth.register("npu", smooth.reference)
smooth.register(
    "gpu",
    opencl.Kernel(
        """__kernel void f(__global const float *x, __global float *h, __global float *y) {
            size_t i = get_global_id(0);
            y[i] = h[i] = h[i] / 2 + x[i];
        }"""
    ),
)


@pytest.fixture(params=["npu", "gpu"])
def device(request):
    """A runtime whose device copies, and that device's name."""
    executor = NPUExecutor if request.param == "npu" else request.getfixturevalue("opencl")
    with tg.Runtime(CPUExecutor(threads=2), executor(streams=2)) as rt:
        yield rt, request.param


def filtering(on, count, before=same):
    history, expected, g = np.ones(64, np.float32), np.ones(64, np.float32), tg.Graph()
    task = g.add(smooth, g.add(before, g.input("x")), history, on=on)
    frames = [np.full(64, x, np.float32) for x in range(count)]
    return g, task, history, frames, [smooth(frame, expected) for frame in frames]


@pytest.mark.parametrize("options", [{}, {"live": True}, {"depth": 1}], ids=str)
def test_a_streams_state_stays_on_its_device(device, options):
    rt, on = device
    g, task, history, frames, expected = filtering(on, 12)
    runs = []
    for run in streamed(rt, g, inputs(frames), **options):
        assert_array_equal(run[task], expected[len(runs)])
        runs.append(run)
    assert_array_equal(history, expected[-1])
    assert (moved(runs, "h2d"), moved(runs, "d2h")) == (13 * 256, 12 * 256)


def test_an_asynchronous_stream_keeps_its_state_on_the_device_too(device):
    async def consume():
        return [run async for run in rt.astream(g, inputs(frames), pipelined=True)]

    rt, on = device
    g, task, history, frames, expected = filtering(on, 12)
    runs = asyncio.run(consume())
    assert_array_equal([*(run[task] for run in runs), history], [*expected, expected[-1]])
    assert moved(runs, "h2d") == 13 * 256


def test_coroutines_take_turns_with_the_state():
    async def noting(log, x):
        await asyncio.sleep(0.002 * (x % 2))
        log.append(x)

    log, g = [], tg.Graph()
    g.add(noting, tg.update(log), g.input("x"), on="asyncio")
    with cpu() as rt:
        list(streamed(rt, g, inputs(range(20))))
    assert log == list(range(20))


def test_blocking_the_loop_that_an_earlier_runs_turn_needs_is_refused():
    async def main():
        reached, opened, log, g = asyncio.Event(), asyncio.Event(), [], tg.Graph()

        async def noting(log):
            reached.set()
            await opened.wait()

        g.add(noting, tg.update(log), on="asyncio")
        async with cpu() as rt:
            rt.submit(g, pipelined=True)
            await reached.wait()
            later = rt.submit(single(note, tg.update(log), 1)[0], pipelined=True)
            with pytest.raises(RuntimeError, match="await"):
                later.wait()
            opened.set()
        return log

    assert asyncio.run(main()) == [1]


def test_state_comes_home_when_the_loop_is_left(device):
    rt, on = device
    g, _, history, frames, expected = filtering(on, 12)
    for _ in streamed(rt, g, inputs(frames), depth=1):
        break
    assert_array_equal(history, expected[0])


def test_submitted_runs_hand_their_state_on_and_the_last_brings_it_home(device):
    rt, on = device
    gate = Gate()
    g, task, history, frames, expected = filtering(on, 12, lambda x: x if x[0] else gate(x))
    runs = submitted(rt, g, inputs(frames))
    reader, seen = single(np.copy, history)
    readers = [rt.submit(reader, pipelined=True), rt.submit(reader)]
    gate.open()
    assert_array_equal([run[task] for run in runs], expected)
    assert_array_equal([history, *(run[seen] for run in readers)], [expected[-1]] * 3)
    assert (moved(runs, "h2d"), moved(runs, "d2h")) == (13 * 256, 12 * 256)


@pytest.mark.parametrize("pipelined", [False, True])
def test_another_graph_may_use_the_state_between_two_runs_that_keep_it_on_a_device(device, pipelined):
    rt, on = device
    gate = Gate()
    g, task, history, frames, _ = filtering(on, 3, lambda x: x if x[0] else gate(x))
    submitted(rt, g, inputs(frames[:2]))
    rt.submit(single(np.negative, history, tg.write(history))[0], pipelined=pipelined)
    last = rt.submit(g, {"x": frames[2]}, pipelined=True)
    gate.open()
    assert_array_equal([last[task], history], np.full((2, 64), -(1 / 4 + 1) / 2 + 2))


def test_a_run_that_comes_after_a_device_task_has_ended_still_sees_its_result(device):
    rt, on = device
    gate = Gate()
    g, task, history, frames, expected = filtering(on, 1)
    g.add(gate, g.add(nothing, task))
    rt.submit(g, {"x": frames[0]}, pipelined=True)
    gate.reached()
    reader, seen = single(np.copy, history)
    run = rt.submit(reader, pipelined=True)
    assert value(rt, inc, 1) == 2
    gate.open()
    assert_array_equal(run[seen], expected[0])


@pytest.mark.parametrize("options", [{}, {"live": True, "ordered": False}], ids=str)
def test_a_long_pipelined_stream_takes_flat_memory_without_the_collector(options):
    g = tg.Graph()
    g.add(np.add, g.input("x"), 1, tg.update(np.zeros(1)))
    sizes = []
    gc.disable()
    tracemalloc.start()
    try:
        with cpu() as rt:
            for i, _ in enumerate(streamed(rt, g, inputs(np.zeros(1) for _ in range(1501)), **options)):
                if i in (300, 1500):
                    sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert sizes[1] - sizes[0] < 50_000


def pause(x):
    threading.Event().wait(0.01)
    return x


def suggests_pipelining(run):
    return any(text.startswith("Runs took turns as a whole") for text in run.stats.advice)


def test_advice_suggests_it_only_where_it_would_help():
    slow_around, slow_within = stages([], pause)[0], stages([], middle=lambda log, x: pause(x))[0]
    with cpu(2, trace=True) as rt:
        run = list(rt.stream(slow_around, inputs(range(2))))[-1]
        assert any("only 'note' uses" in text and "pipelined=True" in text for text in map(str, run.stats.advice))
        gate = Gate()
        g = stages([], pause, gate)[0]
        first, second = rt.submit(g, {"x": 0}), rt.submit(g, {"x": 1})
        gate.open()
        assert suggests_pipelining(second) and not suggests_pipelining(first)
        assert not suggests_pipelining(list(streamed(rt, slow_around, inputs(range(2))))[-1])
        assert not suggests_pipelining(list(rt.stream(slow_within, inputs(range(2))))[-1])


class Tracker:
    def __init__(self):
        self.count, self.seen, self.mean = 0, [], np.zeros(2)

    def bump(self, x):
        self.count += 1

    def append(self, x):
        self.seen.append(x)

    def blend(self, x):
        self.mean += x

    def look(self, x):
        return self.count + x


class Slotted:
    __slots__ = ("last",)

    def step(self, x):
        self.last = x


@pytest.mark.parametrize(
    "method",
    [Tracker().bump, Tracker().append, partial(Tracker().blend), Slotted().step, np.zeros(2).fill],
    ids=["attribute", "list", "array", "slot", "builtin"],
)
def test_checking_warns_once_of_a_bound_method_that_changes_its_object(method):
    g = tg.Graph()
    g.add(method, g.input("x"))
    with cpu(check=2) as rt, pytest.warns(RuntimeWarning, match=r"add it as g\.add\(\w+\.\w+, tg\.update") as caught:
        list(rt.stream(g, inputs([1, 2, 3]), depth=1))
    assert len(caught) == 1 and caught[0].filename == __file__


def test_checking_is_silent_about_methods_that_are_marked_or_only_read_or_lock():
    tracker, g = Tracker(), tg.Graph()
    g.add(Tracker.bump, tg.update(tracker), 1)
    g.add(tracker.append, tg.update(tracker))
    g.add(Tracker().look, 1)
    g.add(threading.Event().set)
    g.add([].append, 1)
    with cpu(check=2) as rt, warnings.catch_warnings(action="error"):
        rt.run(g)
    assert tracker.count == 1


def test_checking_refuses_a_view_of_the_state_that_the_next_item_would_overwrite():
    g = tg.Graph()
    g.add(np.sum, g.add(np.add, g.input("x"), 1, tg.write(np.zeros(1))))
    with cpu(check=2) as rt:
        rt.run(g, {"x": 1})
        with pytest.raises(tg.RunError) as raised:
            list(streamed(rt, g, inputs([1])))
    assert raised.group_contains(tg.RaceError, match="next pipelined run")
