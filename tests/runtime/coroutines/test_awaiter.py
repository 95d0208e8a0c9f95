"""`on="asyncio"`, and `async with`."""

import asyncio
import contextvars
import threading
import warnings

import numpy as np
import pytest

import taskgraph as tg
from tests.helpers import PATIENCE, Gate, cpu, inc, single, throw, value


async def later(x, error=None):
    await asyncio.sleep(0)
    return x if error is None else throw(error)


async def this_loop():
    return asyncio.get_running_loop()


async def forever(gate, *data):
    gate.open()
    await asyncio.Event().wait()


def in_loop(main):
    return asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_a_task_is_awaited_and_holds_no_worker():
    before, barrier, g = set(threading.enumerate()), asyncio.Barrier(50), tg.Graph()
    total = g.add(sum, [g.add(barrier.wait, on="asyncio") for _ in range(50)])
    result = g.add(inc, g.add(lambda x: later(x), total, on="asyncio"))
    with cpu(1) as rt:
        assert rt.submit(g).wait(PATIENCE)[result] == 1226
    assert set(threading.enumerate()) <= before


def test_it_holds_its_marks_and_resources_until_it_ends():
    async def add_slowly(x, amount):
        old = x.copy()
        await asyncio.sleep(0.001)
        x[:] = old + amount

    x, hidden, g = np.zeros(2, np.float32), np.zeros(1), tg.Graph()
    g.add(tg.ops.add, x, np.ones_like(x), x, on="npu")
    for mark in (tg.update, tg.accumulate, tg.accumulate, tg.accumulate):
        g.add(add_slowly, mark(x), 2, on="asyncio")
        g.add(lambda: add_slowly(hidden, 1), on="asyncio", needs={"db": 1})
    total = g.add(tg.ops.sum, x, on="npu")
    with tg.Runtime(resources={"db": 1}) as rt:
        assert rt.run(g)[total] == 18 and hidden == 4
        assert rt.run(g, repeat=3)[total] == 72


def test_the_loop_is_the_submitters_or_else_the_runtimes_own():
    g, task = single(this_loop, on="asyncio")
    outer, continued = single(lambda: tg.Graph().add(this_loop, on="asyncio"))

    async def main():
        async with cpu() as rt:
            here = asyncio.get_running_loop()
            assert (await rt.submit(g))[task] is here and (await rt.submit(outer))[continued] is here
            own = rt.run(g)[task]
            assert own is not here
            assert [run[task] for run in rt.stream(g, [{}], ordered=False)] == [own]
        assert own.is_closed()

    in_loop(main)


def test_it_sees_the_submitters_context_and_may_continue_as_a_graph():
    variable = contextvars.ContextVar("variable")
    variable.set(4)

    async def go_on():
        return tg.Graph().add(inc, variable.get())

    with cpu() as rt:
        assert value(rt, go_on, on="asyncio") == 5


def test_a_run_that_it_awaits_is_part_of_it():
    async def outer(x):
        await rt.submit(single(np.copyto, tg.write(x), 3)[0])
        with pytest.raises(RuntimeError, match="can't close"):
            rt.close()

    x = np.zeros(2)
    with cpu(1) as rt:
        rt.submit(single(outer, tg.update(x), on="asyncio")[0]).wait(PATIENCE)
    assert x.tolist() == [3, 3]


def test_a_failure_names_the_task_and_cancels_the_runs_other_coroutines():
    gate, x, g = Gate(), np.zeros(3), tg.Graph()
    other = g.add(forever, gate, tg.write(x), on="asyncio", name="other")
    g.add(later, g.add(lambda: gate()), KeyError("mine"), on="asyncio", name="bad")
    with cpu() as rt, pytest.raises(tg.RunError) as caught:
        rt.submit(g).wait(PATIENCE)
    (error,) = caught.value.exceptions
    assert "in task 'bad' on asyncio:0" in error.__notes__[0] and caught.value.run.state(other) == "cancelled"
    assert "task 'other' may have partly written" in caught.value.__notes__[0]


def test_a_timeout_stops_each_attempt():
    attempts = []

    async def slow_twice():
        attempts.append(None)
        await asyncio.sleep(1000 if len(attempts) % 3 else 0)
        return len(attempts)

    with cpu() as rt:
        assert value(rt, slow_twice, on="asyncio", timeout=0.05, retries=2) == 3
        with pytest.raises(tg.RunError) as caught:
            value(rt, slow_twice, on="asyncio", timeout=0.01)
    assert caught.group_contains(TimeoutError, match="timeout of 0.01 s")


def test_a_cancel_waits_for_the_coroutine_to_clean_up():
    gate, cleaned = Gate(), []

    async def careful():
        try:
            await forever(gate)
        finally:
            cleaned.append(await later(1))

    with cpu() as rt:
        run = rt.submit(single(careful, on="asyncio")[0])
        gate()
        run.cancel()
        run.cancel()
        with pytest.raises(tg.Cancelled):
            run.wait(PATIENCE)
        assert cleaned == [1]


def test_strange_errors_end_the_run_and_spare_the_loop():
    with cpu() as rt:
        with pytest.raises(SystemExit):
            value(rt, later, 0, SystemExit(), on="asyncio")
        with pytest.raises(tg.RunError) as caught:
            value(rt, later, 0, asyncio.CancelledError(), on="asyncio")
        assert caught.group_contains(tg.Cancelled) and value(rt, later, 1, on="asyncio") == 1


@pytest.mark.parametrize("how", ["wait", "value", "behind", "close"])
def test_blocking_the_loop_that_a_run_needs_is_refused(how):
    x = np.zeros(1)
    g, task = single(later, tg.update(x), on="asyncio")

    async def main():
        async with cpu() as rt:
            run = rt.submit(g)
            waits = {"wait": run.wait, "value": lambda: run[task], "behind": lambda: rt.run(g), "close": rt.close}
            with pytest.raises(RuntimeError, match="would block the event loop"):
                waits[how]()
            if how != "close":
                await run

    in_loop(main)


def test_a_loop_that_ends_first_ends_the_run():
    started, gate, g = Gate(), Gate(), tg.Graph()
    g.add(later, g.add(gate), on="asyncio")

    async def main():
        runs = rt.submit(single(forever, started, on="asyncio")[0]), rt.submit(g)
        await asyncio.to_thread(started)
        return runs

    with cpu() as rt:
        running, unstarted = in_loop(main)
        gate.open()
        with pytest.raises(tg.Cancelled):
            running.wait(PATIENCE)
        with pytest.raises(tg.RunError) as caught:
            unstarted.wait(PATIENCE)
    assert caught.group_contains(RuntimeError, match="has closed")


@pytest.mark.parametrize("ending", ["normal", "error", "cancel"])
def test_async_with_waits_for_the_runs_or_cancels_them(ending):
    runs, gate = [], Gate()

    async def block():
        async with cpu() as rt:
            call = (later, 1) if ending == "normal" else (forever, gate)
            runs.append(rt.submit(single(*call, on="asyncio")[0]))
            if ending == "error":
                raise KeyError

    async def main():
        task = asyncio.create_task(block())
        if ending == "cancel":
            await asyncio.to_thread(gate)
            task.cancel()
        return await asyncio.gather(task, return_exceptions=True)

    (outcome,) = in_loop(main)
    assert type(outcome) is {"normal": type(None), "error": KeyError, "cancel": asyncio.CancelledError}[ending]
    assert runs[0].done() and isinstance(runs[0].error, type(None) if ending == "normal" else tg.Cancelled)


def test_it_shows_in_events_traces_reports_and_simulations(tmp_path):
    async def meet():
        with tg.span("meeting"):
            return await barrier.wait()

    barrier, g, seen = asyncio.Barrier(2), tg.Graph(), []
    tasks = [g.add(meet, on="asyncio", name=name) for name in "ab"]
    g.add(max, tasks)
    with cpu(trace=True) as rt:
        rt.events.subscribe(seen.append, tg.EventType.COMPUTE_FINISHED)
        run = rt.run(g)
        assert tg.simulate(g, rt.machine).makespan >= 0
    spans = [span for span in run.trace.spans if span.device == "asyncio:0"]
    assert {span.name for span in spans} == {"a", "b"} and spans[0].lane != spans[1].lane
    assert {event.task for event in seen if event.device == "asyncio:0"} == {"a", "b"}
    assert "ran on asyncio:0" in run.explain("a") and "asyncio:0" in run.report(tmp_path / "run.html").read_text()


def test_what_cannot_be_awaited_is_refused():
    with pytest.raises(tg.GraphError, match="stands alone"):
        single(later, 1, on=("asyncio", "cpu"))
    with pytest.raises(tg.GraphError, match="can't be awaited"):
        single(tg.ops.relu, np.zeros(1), on="asyncio")


def test_a_coroutine_that_no_task_takes_gets_a_warning():
    with cpu() as rt:
        assert value(rt, inc, 1) == 2  # a graph of the same shape, whose plan must not be shared
        g, task = single(later, 1)
        with pytest.warns(RuntimeWarning, match="'later#0'.*on='asyncio'") as caught:
            coroutine = rt.run(g)[task]
        assert caught[0].filename.endswith("helpers.py") and asyncio.run(coroutine) == 1
        taken = g.add(asyncio.run, task)
        with warnings.catch_warnings(action="error"):
            assert rt.run(g)[taken] == 1
