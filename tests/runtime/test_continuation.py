import operator
import sys
import threading
import weakref

import numpy as np
import pytest
from numba import njit

import taskgraph as tg
from tests.helpers import PATIENCE, Gate, cpu, inc, nothing, single, throw, value


def fibonacci(n):
    if n < 2:
        return n
    g = tg.Graph()
    return g.add(operator.add, g.add(fibonacci, n - 1), g.add(fibonacci, n - 2))


def count(n):
    g = tg.Graph()
    return n and g.add(inc, g.add(count, n - 1))


@pytest.mark.parametrize("threads", [1, 3])
def test_recursion_blocks_no_thread_and_uses_no_stack(threads):
    with cpu(threads) as rt:
        assert (value(rt, fibonacci, 14), value(rt, count, 5000)) == (377, 5000)


def test_items_compose_through_a_loop():
    def wrap(n):
        return ((("core",),),) if n == 0 else tg.Graph().add(wrap, n - 1)[0]

    assert value(tg, wrap, 3) == "core"
    with pytest.raises(tg.RunError) as caught:
        value(tg, lambda: tg.Graph().add(tuple)[0], name="outer")
    assert caught.group_contains(IndexError) and "'outer'" in caught.value.exceptions[0].__notes__[0]


def test_it_takes_the_value_of_a_consumed_or_compiled_task():
    def consumed():
        g = tg.Graph()
        g.add(nothing, first := g.add(inc, 1))
        return first

    assert value(tg, consumed) == 2
    assert value(tg, lambda: tg.Graph().add(njit(lambda x: x / 2), 3)) == 1.5


@pytest.mark.parametrize("mark", [tg.update, tg.accumulate])
def test_marks_are_held_until_the_whole_graph_ends_but_resources_are_not(mark):
    def slow_bump(a):
        seen = a[0]
        value(rt, nothing)  # lets other tasks in
        a[0] = seen + 1

    def parent(a):
        g = tg.Graph()
        g.add(slow_bump, tg.update(a), needs={"db": 1})
        return g.add(inc, 1)

    a, g = np.zeros(1), tg.Graph()
    for _ in range(10):
        g.add(parent, mark(a), needs={"db": 1})
    total = g.add(np.sum, a)
    with cpu(3, resources={"db": 1}) as rt:
        assert rt.submit(g).wait(PATIENCE)[total] == 10


def test_a_failure_inside_fails_the_task_that_continued():
    def turn(n):
        return tg.Graph().add(turn, n - 1) if n else tg.Graph().add(throw, KeyError, name="deep")

    g, outer = single(turn, 5)
    dependent = g.add(nothing, outer)
    with pytest.raises(tg.RunError) as caught:
        tg.run(g, keep_going=True)
    (error,), run = caught.value.exceptions, caught.value.run
    assert "'deep'" in error.__notes__[0] and (run.state(outer), run.state(dependent)) == ("failed", "skipped")


def test_a_graph_that_cannot_run_fails_the_task_that_returned_it():
    g = tg.Graph()
    own = g.add(lambda: own)
    g.add(lambda: tg.Graph().input("x"))
    with pytest.raises(tg.RunError) as caught:
        tg.run(g, keep_going=True)
    assert caught.group_contains(tg.GraphError, match="its own graph")
    assert caught.group_contains(tg.GraphError, match="input 'x' is missing")


def test_no_consumer_of_a_cancelled_continuation_runs():
    def descend(n):
        g = tg.Graph()
        return g.add(called.append, g.add(descend, n - 1)) if n else g.add(spin)

    def spin():
        bottom.set()
        return tg.Graph().add(spin)

    called, interval = [], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with cpu() as rt:
            for _ in range(10):
                bottom = threading.Event()
                run = rt.submit(single(descend, 200)[0])
                assert bottom.wait(PATIENCE)
                run.cancel()
                with pytest.raises(tg.Cancelled):
                    run.wait(PATIENCE)
    finally:
        sys.setswitchinterval(interval)
    assert called == []


@pytest.mark.parametrize("side_task", [None, nothing, njit(lambda a: None)], ids=["alone", "python", "compiled"])
def test_a_loop_keeps_only_a_few_turns_alive(side_task):
    alive, most = weakref.WeakValueDictionary(), [0]

    def turn(n, carried):
        alive[n] = data = np.zeros(1)
        most[0] = max(most[0], len(alive))
        if n == 0:
            return "end"
        g = tg.Graph()
        following = g.add(turn, n - 1, data)
        if side_task:
            g.add(side_task, data)
        return following

    with cpu(1) as rt:
        assert value(rt, turn, 1000, None) == "end"
    assert most[0] < 25


def test_a_continuing_task_is_running():
    gate = Gate()
    g, task = single(lambda: tg.Graph().add(gate, 4))
    with cpu(trace=True) as rt:
        run = rt.submit(g)
        gate.reached()
        assert run.state(task) == "running"
        gate.open()
    assert run[task] == 4 and {span.name for span in run.trace.spans} == {"lambda#0", "Gate#0"}
