"""Handlers' threads, priorities and endings."""

import asyncio
import os
import threading
import time

import pytest

import taskgraph as tg
from tests.helpers import PATIENCE, cpu, inc, nothing, value

ONE_THREAD = tg.EventOptions(handler_threads=1)


def occupy(rt):
    """Holds one handler thread until the event returned is set."""
    held, gate = threading.Event(), threading.Event()
    rt.events.subscribe(lambda event: held.set() or gate.wait(PATIENCE), "hold")
    rt.events.record("hold")
    assert held.wait(PATIENCE)
    return gate


def test_each_subscription_gets_everything_in_order_on_handler_threads_that_then_end():
    before, seen, threads = set(threading.enumerate()), [[] for _ in range(5)], set()
    with cpu(events=tg.EventOptions(handler_threads=3, batch_size=7)) as rt:
        for log in seen:
            rt.events.subscribe(lambda e, log=log: log.append(e.type) or threads.add(threading.current_thread().name))
        for number in range(2000):
            rt.events.record(number)
    assert seen == [list(range(2000))] * 5
    assert all(name.startswith("taskgraph handler") for name in threads)
    assert set(threading.enumerate()) <= before


def test_higher_priorities_go_first():
    order = []
    with cpu(events=ONE_THREAD) as rt:
        gate = occupy(rt)
        for priority in ("low", "normal", "high"):
            rt.events.subscribe(lambda event, priority=priority: order.append(priority), "go", priority=priority)
        rt.events.record("go")
        gate.set()
    assert order == ["high", "normal", "low"]


def test_a_high_priority_that_never_rests_does_not_starve_a_low_one():
    served = threading.Event()
    with cpu(events=ONE_THREAD) as rt:
        rt.events.subscribe(lambda event: served.is_set() or rt.events.record("again"), "again", priority="high")
        rt.events.subscribe(lambda event: served.set(), "once", priority="low")
        rt.events.record("again")
        rt.events.record("once")
        was_served = served.wait(PATIENCE)
        served.set()
    assert was_served


def test_an_idle_thread_serves_the_others_while_one_handler_is_stuck():
    arrived = threading.Semaphore(0)
    with cpu() as rt:
        gate = occupy(rt)
        for _ in range(4):
            rt.events.subscribe(lambda event: arrived.release(), "go")
        rt.events.record("go")
        assert all(arrived.acquire(timeout=PATIENCE) for _ in range(4))
        with pytest.raises(TimeoutError):
            rt.events.flush(0.01)
        gate.set()


def test_async_handlers_keep_their_order_and_hold_no_thread_while_they_wait():
    seen, released = [], asyncio.Event()

    async def waits(event):
        await released.wait()
        await asyncio.sleep(0.001 * (event.type % 2))
        seen.append(event.type)

    async def releases(event):
        released.set()

    with cpu(events=ONE_THREAD) as rt:
        rt.events.subscribe(waits, range(20))
        rt.events.subscribe(lambda event: releases(event), "release")
        for kind in (*range(20), "release"):
            rt.events.record(kind)
    assert seen == list(range(20))


@pytest.mark.parametrize("error", [ValueError("oops"), SystemExit(1)])
def test_a_handler_that_raises_is_logged_and_harms_nothing(error, caplog):
    def fails(event):
        raise error

    async def fails_later(event):
        raise error

    seen = []
    with cpu(events=ONE_THREAD) as rt:
        subscriptions = [rt.events.subscribe(each, "x") for each in (fails, fails_later, seen.append)]
        rt.events.record("x")
        rt.events.record("x")
        assert value(rt, inc, 1) == 2
    assert [each.delivered for each in subscriptions] == [2, 2, 2]
    assert [(record.name, record.exc_info[1]) for record in caplog.records] == [("taskgraph.events", error)] * 4


def test_close_delivers_what_came_before_and_nothing_after():
    seen = []
    with cpu() as rt:
        for round_ in range(3):  # the threads end with the last subscription, and start again
            with rt.events.subscribe(lambda event: time.sleep(0.002) or seen.append(event.type)) as subscription:
                rt.events.record(round_)
            assert seen == list(range(round_ + 1))
            rt.events.record("late")
            subscription.close()
    assert seen == [0, 1, 2]


def test_a_handler_may_close_its_own_subscription_but_not_wait_for_itself():
    refusals = []

    def once(event):
        subscription.close()
        for wait in (rt.events.flush, rt.close):
            with pytest.raises(RuntimeError, match="a handler can't") as refusal:
                wait()
            refusals.append(refusal)

    with cpu(events=ONE_THREAD) as rt:
        gate = occupy(rt)
        subscription = rt.events.subscribe(once, "x")
        for _ in range(5):
            rt.events.record("x")
        gate.set()
    assert (len(refusals), subscription.delivered, subscription.dropped, subscription.pending) == (2, 1, 4, 0)


def test_leaving_the_runtime_waits_for_runs_that_handlers_go_on_to_submit():
    g, ended = tg.Graph(), []
    g.add(nothing)

    def again(event):
        time.sleep(0.005)
        ended.append(event.run)
        if len(ended) < 4:
            rt.submit(g)

    with cpu() as rt:
        rt.events.subscribe(again, tg.EventType.RUN_FINISHED)
        rt.submit(g)
    assert len(set(ended)) == 4


def test_leaving_the_runtime_on_an_exception_still_delivers():
    seen = []
    with pytest.raises(KeyError), cpu() as rt:
        rt.events.subscribe(lambda event: time.sleep(0.005) or seen.append(event.type))
        rt.events.record("last words")
        raise KeyError
    assert seen == ["last words"]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="threads can't be pinned here")
def test_handlers_run_on_the_cpus_given():
    cpus, seen = {max(os.sched_getaffinity(0))}, []
    with cpu(events=tg.EventOptions(affinity=cpus)) as rt:
        rt.events.subscribe(lambda event: seen.append(os.sched_getaffinity(0)))
        rt.events.record("x")
    assert seen == [cpus]


def test_a_run_that_a_handler_happens_to_return_is_not_waited_for():
    both, g = threading.Barrier(2), tg.Graph()
    arrive = g.add(both.wait, PATIENCE)
    runs = []
    with cpu(2) as rt:
        rt.events.subscribe(lambda event: runs.append(rt.submit(g)) or runs[-1], "go")
        rt.events.record("go")
        rt.events.record("go")
    assert sorted(run[arrive] for run in runs) == [0, 1]


def test_a_generator_is_refused_as_a_handler():
    def handler(event):
        yield event

    with cpu() as rt, pytest.raises(TypeError, match="yield"):
        rt.events.subscribe(handler)
