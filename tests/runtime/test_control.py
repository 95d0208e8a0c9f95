"""Submitting, waiting, cancelling, and the keywords that steer a run."""

import asyncio
import contextvars
import gc
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import taskgraph as tg
from taskgraph.runtime.workers import pool
from tests.helpers import PATIENCE, Gate, cpu, inc, nothing, same, single, throw, value


def test_a_timeout_cancels_nothing_and_a_cancel_lets_running_tasks_finish():
    gate, g = Gate(), tg.Graph()
    head = g.add(gate)
    tail = g.add(nothing, head)
    with cpu() as rt:
        run = rt.submit(g)
        gate.reached()
        with pytest.raises(TimeoutError):
            run.wait(0.01)
        run.cancel()
        assert (run.state(head), run.state(tail), run.done(), run.error) == ("running", "pending", False, None)
        gate.open()
        with pytest.raises(tg.Cancelled):
            run.wait(PATIENCE)
        assert (run.state(head), run.state(tail)) == ("done", "cancelled")
        finished = rt.run(g)
        finished.cancel()
        assert finished.wait() is finished


def test_await_leaves_the_loop_free_and_raises_like_wait():
    async def main(rt):
        gate = Gate()
        g, task = single(gate, 5)
        run = rt.submit(g)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run, 0.01)
        asyncio.get_running_loop().call_soon(gate.open)
        assert (await run)[task] == 5
        with pytest.raises(tg.RunError):
            await rt.submit(single(throw, OSError)[0])

    with cpu() as rt:
        asyncio.run(main(rt))


def test_many_threads_get_their_own_answers():
    g = tg.Graph()
    last = g.add(inc, g.add(inc, g.input("x")))
    with cpu(3) as rt, ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(lambda x: rt.submit(g, {"x": x}).wait(PATIENCE)[last], range(2000)))
    assert answers == list(range(2, 2002))


def test_runs_that_share_written_data_go_in_order_and_others_do_not_wait():
    log, gate = [], Gate()
    blocked = tg.Graph()
    blocked.add(gate, tg.update(log))
    append = tg.Graph()
    append.add(list.append, tg.update(append.input("log")), append.input("x"))
    with cpu() as rt:
        rt.submit(blocked)
        runs = [rt.submit(append, {"log": log, "x": x}) for x in range(6)]
        runs[2].cancel()
        with pytest.raises(tg.Cancelled):
            runs[2].wait(PATIENCE)
        assert rt.run(append, {"log": [], "x": 0}).done() and log == []
        gate.open()
    assert log == [0, 1, 3, 4, 5]


def test_items_of_one_input_must_be_apart_if_one_is_written():
    a, g = np.zeros(4), tg.Graph()
    g.add(np.copyto, tg.write(g.input("x")["to"]), 1)
    g.add(np.sum, g.input("x")["from"])
    tg.run(g, {"x": {"to": a[:2], "from": a[2:]}})
    with pytest.raises(tg.RaceError, match="item 'from' of input 'x'"):
        tg.run(g, {"x": {"to": a, "from": a[2:]}})


def test_priority_is_strict_with_one_worker():
    order, g = [], tg.Graph()
    priorities = np.random.default_rng(0).permutation(300) - 100
    root = g.add(nothing, priority=1000)
    for priority in priorities.tolist():
        g.add(order.append, priority, priority=priority, after=[root] if priority % 2 else [])
    with cpu(1) as rt:
        rt.run(g)
    assert order == sorted(priorities, reverse=True)


@pytest.mark.parametrize("priority", [0, 1])
def test_consumers_go_before_new_roots(priority):
    order, g = [], tg.Graph()
    for i in range(200):
        g.add(order.append, ("use", i), after=[g.add(order.append, ("load", i), priority=priority)], priority=priority)
    with cpu(1) as rt:
        rt.run(g)
    assert order == [(step, i) for i in range(200) for step in ("load", "use")]


class Occupancy:
    def __init__(self):
        self.now = self.most = 0
        self._lock = threading.Lock()

    def __call__(self, amount, *args):
        with self._lock:
            self.now += amount
            self.most = max(self.most, self.now)
        time.sleep(0.001)  # the task's work, during which others may come in
        with self._lock:
            self.now -= amount


def test_needs_are_shared_by_all_runs_and_waiting_for_them_blocks_no_worker():
    db, gate, g = Occupancy(), Gate(), tg.Graph()
    for i in range(30):
        g.add(db, 1 + i % 3, needs={"db": 1 + i % 3, "disk": i % 2})
    with cpu(4, resources={"db": 3, "disk": 1}) as rt:
        holder = rt.submit(single(gate, needs={"db": 3})[0])
        gate.reached()
        runs = [rt.submit(g) for _ in range(3)]
        assert value(rt, inc, 1) == 2 and db.most == 0
        runs[0].cancel()
        with pytest.raises(tg.Cancelled):
            runs[0].wait(PATIENCE)
        gate.open()
        assert all(run.wait(PATIENCE).done() for run in (holder, *runs[1:]))
    assert db.most == 3


@pytest.mark.parametrize(("needs", "message"), [({"db": 3}, "only 2"), ({"disk": 1}, "'disk'")])
def test_needs_that_can_never_be_met_are_refused(needs, message):
    with cpu(resources={"db": 2}) as rt, pytest.raises(tg.GraphError, match=message):
        value(rt, nothing, needs=needs)


def test_tasks_that_hold_a_resource_and_wait_for_runs_that_need_it_do_not_hang():
    both = threading.Barrier(2)

    def outer():
        both.wait(PATIENCE)
        return value(rt, inc, 1, needs={"db": 1})

    g = tg.Graph()
    tasks = [g.add(outer, needs={"db": 1}) for _ in range(2)]
    with cpu(resources={"db": 2}) as rt:
        with pytest.raises(tg.RunError) as caught:
            rt.submit(g, keep_going=True).wait(PATIENCE)
        assert sorted(map(caught.value.run.state, tasks)) == ["done", "failed"]
        assert caught.group_contains(tg.GraphError, match="hold too much")
        with pytest.raises(tg.RunError) as caught:
            value(rt, lambda: value(rt, nothing, needs={"db": 1}), needs={"db": 2})
        assert caught.group_contains(tg.GraphError, match="started this run holds 2")


def test_accumulations_go_in_any_order_but_one_at_a_time():
    total, busy, gate, g = np.zeros(1), Occupancy(), Gate(), tg.Graph()

    def add(a, x):
        busy(1)
        a += x

    g.add(add, tg.accumulate(total), g.add(gate, 1000))
    later = [g.add(add, tg.accumulate(total), x) for x in range(20)]
    g.add(gate.open, after=later)
    result = g.add(np.copy, total)
    with cpu(4) as rt:
        assert rt.submit(g).wait(PATIENCE)[result] == 1190 and busy.most == 1


def test_a_task_that_writes_what_it_reads_is_never_tried_twice():
    def step(source, target):
        target[...] = source + 1
        raise OSError

    x = np.zeros(4)
    with pytest.raises(tg.GraphError, match="writes memory it also reads"):
        tg.Graph().add(step, x[1:], tg.write(x[:3]), retries=1)
    tg.Graph().add(step, x[2:], tg.write(x[:2]), retries=1)

    g = tg.Graph()
    given = g.input("x")
    g.add(step, given, tg.write(given), retries=1)
    with pytest.raises(tg.RunError) as failure:
        tg.run(g, {"x": x})
    assert x.tolist() == [1] * 4
    assert "not retried" in failure.value.exceptions[0].__notes__[0]


def test_a_task_that_writes_a_list_it_reads_is_never_tried_twice():
    class RefusesNotesError(Exception):
        __notes__ = ()

    def step(source, target):
        target[0] = source[0] + 1
        raise RefusesNotesError

    cell, g = [0], tg.Graph()
    g.add(step, cell, tg.write(cell), retries=1)
    with pytest.raises(tg.RunError) as failure:
        tg.run(g)
    assert (cell, type(failure.value.exceptions[0])) == ([1], RefusesNotesError)


def test_a_task_that_reads_and_writes_different_parts_of_a_named_tuple_is_retried():
    class Pair(NamedTuple):
        source: np.ndarray
        target: np.ndarray

    failures = [OSError()]

    def step(source, target):
        target[...] = source + 1
        if failures:
            raise failures.pop()

    g = tg.Graph()
    pair = g.add(lambda: Pair(np.ones(2), np.zeros(2)), keep=True)
    g.add(step, pair[0], tg.write(pair[1]), retries=1)
    assert tg.run(g)[pair].target.tolist() == [2, 2]


def test_cancelling_some_waiters_leaves_the_others_their_turns():
    gate = Gate()
    with cpu(2, resources={"db": 2}) as rt:
        holder = rt.submit(single(gate, needs={"db": 1})[0])
        gate.reached()
        greedy = [rt.submit(single(nothing, needs={"db": 2})[0]) for _ in range(50)]
        for run in greedy[::2]:
            run.cancel()
            with pytest.raises(tg.Cancelled):
                run.wait(PATIENCE)
        gate.open()
        assert [run.wait(PATIENCE).error for run in (holder, *greedy[1::2])] == [None] * 26
        assert not (rt._resources._waiters or rt._resources._parked or rt._resources._lines)


def test_retries_count_extra_attempts():
    def flaky(attempts):
        if next(attempts) < 2:
            raise OSError("not yet")
        return "ok"

    assert value(tg, flaky, iter(range(9)), retries=2) == "ok"
    with pytest.raises(tg.RunError) as caught:
        value(tg, flaky, iter(range(9)), retries=1)
    assert len(caught.value.exceptions) == 1


def test_keep_going_finishes_all_that_does_not_depend_on_a_failure():
    class Falsy(Exception):
        def __bool__(self):
            return False

    a, g = np.zeros((2, 3)), tg.Graph()
    bad, worse = g.add(throw, Falsy, tg.write(a), name="bad"), g.add(throw, KeyError)
    by_value, by_data, fine = g.add(inc, g.add(inc, worse)), g.add(np.sum, a), g.add(inc, 1)
    with pytest.raises(tg.RunError) as caught:
        tg.run(g, keep_going=True)
    run = caught.value.run
    assert [run.state(t) for t in (bad, by_value, by_data, fine)] == ["failed", "skipped", "skipped", "done"]
    assert run[fine] == 2 and run.error is caught.value
    assert caught.value.__notes__ == ["task 'bad' may have partly written a float64 array of shape (2, 3)"]
    with pytest.raises(LookupError, match="'skipped'"):
        run[by_data]
    assert all(part.run is run for part in caught.value.split(KeyError))
    assert type(pickle.loads(pickle.dumps(caught.value.subgroup(KeyError))).exceptions[0]) is KeyError


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt(), asyncio.CancelledError()])
def test_what_is_no_exception_cancels_the_run_and_arrives_bare(error):
    g, bad = single(throw, error, retries=1)
    rest = g.add(nothing)
    with cpu(1) as rt:
        run = rt.submit(g, keep_going=True)
        with pytest.raises(type(error)) as caught:
            run.wait(PATIENCE)
        assert caught.value is error and (run.state(bad), run.state(rest)) == ("failed", "cancelled")
        assert value(rt, inc, 1) == 2


def test_each_task_sees_its_own_copy_of_the_submitters_context():
    variable, g = contextvars.ContextVar("variable"), tg.Graph()
    variable.set("mine")
    seen = g.add(variable.get, after=[g.add(variable.set, "changed")])
    assert tg.run(g)[seen] == variable.get() == "mine"
    with np.errstate(divide="raise"), pytest.raises(tg.RunError) as caught:
        value(tg, np.divide, 1.0, 0.0)
    assert caught.group_contains(FloatingPointError)


def test_nested_waits_work_with_one_thread_at_any_depth():
    def count(n):
        return 0 if n == 0 else 1 + value(rt, count, n - 1)

    with cpu(1) as rt:
        assert rt.submit(g := single(count, 50, name="n")[0]).wait(PATIENCE)[g["n"]] == 50


def test_nested_waits_may_cross_between_runtimes():
    with cpu(1) as one, cpu(1) as other:
        assert value(one, lambda: value(other, lambda: value(one, inc, 1))) == 2


@pytest.mark.parametrize("options", [{}, {"priority": 1}])
def test_nested_waits_do_not_start_a_thread_each(options):
    g, before = tg.Graph(), threading.active_count()
    counts = [g.add(lambda: value(rt, threading.active_count), **options) for _ in range(400)]
    with cpu() as rt:
        run = rt.run(g)
    assert max(run[count] for count in counts) - before < 100


def test_a_task_cannot_wait_for_its_own_run_or_close_its_runtime():
    with cpu() as rt:
        for attempt in (lambda: run.wait(), lambda: rt.close()):  # noqa: B023
            g = tg.Graph()
            g.add(attempt, after=[g.add(gate := Gate())])
            run = rt.submit(g)
            gate.open()
            with pytest.raises(tg.RunError) as caught:
                run.wait(PATIENCE)
            assert caught.group_contains(RuntimeError, match="a task can't")


def test_leaving_a_runtime_waits_or_on_an_exception_cancels():
    g = tg.Graph()
    last = g.add(same, g.add(lambda: value(rt, inc, 1), after=[g.add(time.sleep, 0.01)]))
    with cpu() as rt:
        run = rt.submit(g)
    assert run.done() and run[last] == 2

    def forever():
        return tg.Graph().add(forever)

    with pytest.raises(ZeroDivisionError), cpu() as rt:
        run = rt.submit(single(forever)[0])
        throw(ZeroDivisionError)
    assert isinstance(run.error, tg.Cancelled)


def test_too_many_runs_in_flight_are_refused_and_the_rest_go_on(monkeypatch):
    gate = Gate()
    g, _ = single(gate)
    with cpu() as rt:
        monkeypatch.setattr(pool, "MAX_RUNS", 5)
        runs = [rt.submit(g) for _ in range(5)]
        with pytest.raises(tg.GraphError, match="at most 5 runs"):
            rt.submit(g)
        gate.open()
        assert all(run.wait(PATIENCE).done() for run in runs) and rt.run(g).done()


def test_an_interrupt_at_any_call_of_a_submit_leaves_the_runtime_usable():
    log, g = [], tg.Graph()
    g.add(list.append, tg.update(log), g.input("x"))

    def interrupt_at(line):
        def trace(frame, event, arg):
            nonlocal line
            if event == "call" and "taskgraph" in frame.f_code.co_filename:
                line -= 1
                if line == 0:
                    raise KeyboardInterrupt
            return trace

        return trace

    with cpu() as rt:
        rt.run(g, {"x": 0})
        interrupted = 0
        for line in range(1, 80):
            previous = sys.gettrace()
            gc.disable()  # an interrupt in a finalizer of other tests' garbage would be ignored
            sys.settrace(interrupt_at(line))
            try:
                rt.run(g, {"x": line})
            except KeyboardInterrupt:
                interrupted += 1
            finally:
                sys.settrace(previous)
                gc.enable()
            assert rt.submit(g, {"x": "after"}).wait(PATIENCE).done() and log[-1] == "after"
    assert interrupted > 10
