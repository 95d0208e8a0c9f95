"""What must hold when Python threads really run at once. Most of it holds, and is tested, with the GIL too."""

import os
import random
import sys
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import pytest

import taskgraph as tg
from tests.helpers import PATIENCE, cpu, inc, script, single

free_threaded = pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this CPython has a GIL")


@numba.njit
def large(x):
    return x + 1000  # past the integers that CPython never frees


def mix(*values):
    return sum(values) % 1009 + 1000


@free_threaded
def test_importing_and_running_leave_the_gil_off():
    source = """
        import sys
        import numpy as np
        import taskgraph as tg

        g = tg.Graph()
        total = g.add(np.sum, g.add(tg.ops.relu, g.add(np.ones, 3), on="cpu"))
        g.add(tg.ops.relu, np.ones(3, np.float32), on="npu")
        with tg.Runtime(trace=True) as rt, rt.events.subscribe(lambda event: None):
            print(rt.run(g)[total], rt.futures().submit(sys._is_gil_enabled).result())
    """
    assert script(source, env={name: x for name, x in os.environ.items() if name != "PYTHON_GIL"}) == "3.0 False\n"


@free_threaded
@pytest.mark.skipif(getattr(sys, "_is_gil_enabled", lambda: True)(), reason="something has switched the GIL on")
@pytest.mark.parametrize("options", [{}, {"priority": 1}])
def test_two_busy_tasks_run_at_once(options, request):
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(10 * PATIENCE)  # a GIL would never change hands
    here, g, deadline = set(), tg.Graph(), time.monotonic() + PATIENCE

    def meet(me):
        here.add(me)
        while len(here) < 2 and time.monotonic() < deadline:
            pass
        return len(here)

    tasks = [g.add(meet, me, **options) for me in (0, 1)]
    with cpu() as rt:
        assert rt.run(g)[tasks] == [2, 2]


@pytest.mark.parametrize("options", [{}, {"priority": 1}, {"retries": 1}])
def test_values_and_events_survive_many_workers_and_submitters(options):
    rng, g = random.Random(1), tg.Graph()
    tasks, expected = [g.add(large, x) for x in range(4)], [x + 1000 for x in range(4)]
    for _ in range(300):
        picks = rng.choices(range(len(tasks)), k=3)
        tasks.append(g.add(mix, *[tasks[i] for i in picks], **options))
        expected.append(mix(*[expected[i] for i in picks]))
    total, events = g.add(lambda *values: tg.Graph().add(sum, values), *tasks), []
    with cpu(4, events=tg.EventOptions(ring_size=16)) as rt, ThreadPoolExecutor(3) as submitters:
        rt.events.subscribe(events.append, tg.EventType.TASK_READY)
        assert set(submitters.map(lambda _: rt.run(g)[total], range(12))) == {sum(expected)}
    assert len(events) == 12 * (len(g) + 1)


def test_a_graph_may_grow_while_it_runs():
    g, growing = tg.Graph(), threading.Event()
    first = g.add(growing.wait, PATIENCE)
    tasks = [g.add(mix, first, 2000 + x) for x in range(3000)]
    with cpu(3) as rt:
        run = rt.submit(g)
        growing.set()
        for x in range(30_000):
            g.add(inc, x)
        assert run[tasks] == [mix(1, 2000 + x) for x in range(3000)]


def test_an_endless_loop_starves_no_other_run_on_one_worker():
    finished, g = threading.Event(), tg.Graph()
    g.add(finished.set, after=g.add_many(inc, 500))
    with cpu(1) as rt:
        other = rt.submit(g)
        loop, is_over = single(finished.is_set)
        try:
            rt.submit(loop, until=is_over).wait(PATIENCE)
        finally:
            finished.set()
        other.wait(PATIENCE)
