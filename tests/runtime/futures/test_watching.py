"""`run.future`."""

import asyncio
import threading
from concurrent import futures

import numba
import numpy as np
import pytest

import taskgraph as tg
from tests.helpers import PATIENCE, Gate, cpu, inc, same, single, throw, value


@numba.njit
def doubled(x):
    return 2 * x


def test_a_future_of_a_run_gives_the_run_or_its_error():
    gate = Gate()
    with cpu() as rt:
        run = rt.submit(single(gate)[0])
        future = run.future()
        assert not future.done() and not future.cancel()
        gate.open()
        assert future.result(PATIENCE) is run and run.future().result(0) is run
        failed = rt.submit(single(throw, KeyError())[0])
        assert failed.future().exception(PATIENCE) is failed.error


@pytest.mark.parametrize("threads", [1, 2])
def test_a_tasks_future_is_done_while_the_run_goes_on(threads):
    first, last, g = Gate(), Gate(), tg.Graph()
    start = g.add(first, (1, 2), name="start", keep=True)
    compiled = g.add(doubled, 21, after=start)
    continued = g.add(lambda: tg.Graph().add(inc, 1), after=start)
    end = g.add(last, "end", after=[compiled, continued])
    with cpu(threads) as rt:
        run = rt.submit(g)
        early, late = [run.future(task) for task in ("start", start[1], compiled, continued)], run.future(end)
        first.open()
        assert [future.result(PATIENCE) for future in early] == [(1, 2), 2, 42, 2]
        assert run.future(compiled).result(PATIENCE) == 42 and not late.done()
        last.open()
        assert asyncio.run(asyncio.wait_for(_awaited(late), PATIENCE)) == "end"


async def _awaited(future):
    return await asyncio.wrap_future(future)


def test_no_task_that_ends_as_it_is_watched_is_missed():
    with cpu() as rt:
        for _ in range(40):
            gate, g = Gate(), tg.Graph()
            tasks = [*g.add_many(doubled, 25), *g.add_many(inc, 25)]
            g.add(gate, after=tasks)
            run = rt.submit(g)
            watched = [run.future(task) for task in reversed(tasks)]
            assert sum(future.result() for future in futures.as_completed(watched, PATIENCE)) == 600 + 325
            gate.open()


def test_a_task_that_fails_gives_its_own_error_and_one_that_never_ran_gives_the_runs():
    gate, error, g = Gate(), KeyError("mine"), tg.Graph()
    bad = g.add(throw, error, keep=True)
    skipped = g.add(same, bad)
    g.add(gate)
    with cpu() as rt:
        run = rt.submit(g, keep_going=True)
        assert run.future(bad).exception(PATIENCE) is error
        future = run.future(skipped)
        gate.open()
        assert future.exception(PATIENCE) is run.error and run.future(bad).exception(0) is error


def test_a_cancelled_run_fails_its_futures():
    gate, g = Gate(), tg.Graph()
    never = g.add(inc, g.add(gate, 1))
    with cpu() as rt:
        run = rt.submit(g)
        watched = [run.future(), run.future(never)]
        gate.reached()
        run.cancel()
        gate.open()
        assert all(isinstance(future.exception(PATIENCE), tg.Cancelled) for future in watched)


def test_a_value_that_will_be_freed_is_refused_at_once():
    g = tg.Graph()
    consumed = g.add(inc, 1)
    g.add(inc, consumed)
    with cpu() as rt, pytest.raises(LookupError, match="keep=True"):
        rt.submit(g).future(consumed)


def test_values_from_devices_and_loops_are_final():
    x, g = np.zeros(4, np.float32), tg.Graph()
    total = g.add(tg.ops.add, x, np.ones_like(x), x, on="npu")
    counts = iter(range(100))
    count = g.add(lambda: next(counts))
    with tg.Runtime() as rt:
        seen = []
        rt.submit(g).future(total).add_done_callback(lambda done: seen.append(done.result().tolist()))
        assert rt.submit(g, repeat=20).future(count).result(PATIENCE) == 20
    assert len(seen) == 1 and min(seen[0]) >= 1


def test_a_callback_may_wait_for_a_run_and_a_future_may_be_an_argument():
    gate, results, called = Gate(), [], threading.Event()
    g, task = single(gate, 1)
    with cpu(1) as rt:
        future = rt.submit(g).future(task)
        later = rt.futures().submit(inc, future)
        future.add_done_callback(lambda done: (results.append(value(rt, inc, done.result())), called.set()))
        gate.open()
        assert called.wait(PATIENCE) and results == [2] and later.result(PATIENCE) == 2
