"""Tapes on a real driver: refusals part of the way through, cancels, and callers that drive the device themselves."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import taskgraph as tg
from executors import opencl
from executors.opencl import player, tape
from tests.helpers import PATIENCE, script


@tg.op
def bump(x: tg.InOut):
    x += 1


bump.register("gpu", opencl.Kernel("__kernel void f(__global float *x) { x[get_global_id(0)] += 1; }"))


@pytest.fixture
def gpu(opencl):
    with tg.Runtime(opencl(streams=2)) as rt:
        yield rt


@pytest.fixture
def tapes(monkeypatch):
    made, record = [], tape.TapeRecorder.record
    monkeypatch.setattr(tape.TapeRecorder, "record", lambda *given: made.append(record(*given)) or made[-1])
    return made


def spoil(tapes, launch):
    """Gives one launch of each tape a grid of no dimensions, which every driver refuses."""
    for each in tapes:
        rows = [at for at in range(0, len(each._rows), player.ROW) if each._rows[at] == player.KERNEL]
        for at in rows[launch : launch + 1]:
            each._rows[at + 3] = 0


@pytest.mark.parametrize("how", ["run", "submit", "loop"])
def test_what_precedes_a_refused_launch_stands_and_the_rest_goes_on_without_its_dependents(gpu, tapes, how):
    a, b, g = np.zeros(8, np.float32), np.zeros(8, np.float32), tg.Graph()
    made = g.add(tg.ops.relu, g.input("x"), on="gpu")
    tasks = [g.add(bump, array, on="gpu") for array in (a, a, a, b)]
    last, inputs = g.add(tg.ops.add, made, b, on="gpu"), {"x": np.ones(8, np.float32)}
    options = {"repeat": 3} if how == "loop" else {}
    with gpu.resident(a, b):
        passes = sum(gpu.run(g, inputs, **options).passes for _ in range(8))
        spoil(tapes, 2)
        with pytest.raises(tg.RunError) as caught:
            (gpu.submit if how == "submit" else gpu.run)(g, inputs, keep_going=True, **options).wait(PATIENCE)
    run = caught.value.run
    assert [run.state(task) for task in tasks] == ["done", "failed", "skipped", "done"]
    assert (a[0], b[0], run[last][0], run.passes) == (3 * passes + 1, passes + 1, passes + 2, 0)


def test_a_rerun_of_many_kernels_makes_no_python_call_for_each(gpu):
    def calls(count):
        x, g, made = np.zeros(8, np.float32), tg.Graph(), []
        for _ in range(count):
            g.add(bump, x, on="gpu")
        for _ in range(4):
            gpu.run(g)
        sys.setprofile(lambda *event: made.append(1))
        gpu.run(g)
        sys.setprofile(None)
        assert x[0] == 5 * count
        return len(made)

    assert calls(400) < 3000


def test_a_cancel_does_not_wait_for_a_long_segment(gpu):
    x, g, started = np.zeros(1 << 22, np.float32), tg.Graph(), threading.Event()
    tasks = [g.add(bump, x, on="gpu") for _ in range(1000)]
    g.add(started.set, after=tasks[:1])
    run = gpu.submit(g)
    assert started.wait(PATIENCE)
    run.cancel()
    with pytest.raises(tg.Cancelled):
        run.wait(PATIENCE)
    done = sum(run.state(task) == "done" for task in tasks)
    assert 0 < done < 900 and (x == done).all()


def test_threads_that_drive_one_device_keep_their_results_apart(gpu):
    def count(passes):
        x, g = np.zeros(8, np.float32), tg.Graph()
        g.add(bump, g.add(bump, x, on="gpu"), on="gpu")
        with gpu.resident(x):
            return [gpu.run(g, repeat=passes) and gpu.fetch(x[:1])[0] / (2 * passes) for _ in range(100)]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(count, [1, 1, 2, 5], timeout=PATIENCE)) == [list(range(1, 101))] * 4


@pytest.mark.skipif(sys.version_info[:2] == (3, 14), reason="there Ctrl-C can leave the lock of any `with` held")
def test_ctrl_c_while_the_caller_drives_loses_nothing(gpu):
    x, g = np.zeros(8, np.float32), tg.Graph()
    g.add(bump, x, on="gpu")
    handler = signal.getsignal(signal.SIGINT)
    for turn in range(40):
        with gpu.resident(x):
            before, runs = gpu.fetch(x)[0], 0
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.002 + turn * 1e-4, os.kill, (os.getpid(), signal.SIGINT)).start()
                while True:
                    runs += gpu.run(g).passes
                    gpu.fetch(x)
        assert x[0] - before - runs in (0, 1) and signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("until", [False, True])
def test_ctrl_c_ends_a_loop_that_the_caller_plays(gpu, until):
    x, g = np.zeros(8, np.float32), tg.Graph()
    g.add(bump, x, on="gpu")
    never = g.add(tg.ops.relu, np.zeros((), np.int32), on="gpu")
    options = {"until": never} if until else {}
    gpu.run(g, repeat=20, **options)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        gpu.run(g, repeat=10**12, **options)
    assert x[0] >= 20 and (x == x[0]).all()


def test_a_new_process_opens_two_devices_at_once(opencl):
    printed = script("""
        import numpy as np, taskgraph as tg
        from executors import OpenCLExecutor
        g = tg.Graph()
        tasks = [g.add(tg.ops.relu, np.ones(4, np.float32), on=f"gpu:{i}") for i in range(2)]
        with tg.Runtime(OpenCLExecutor(), OpenCLExecutor()) as rt:
            print(sum(rt.run(g)[task].sum() for task in tasks))
    """)
    assert printed == "8.0\n"
