"""Crashes, timeouts, cancels, and what is left afterwards. Only processes that a test started are killed."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback

import numpy as np
import psutil
import pytest

import taskgraph as tg
from executors import ProcessExecutor
from taskgraph.device import DeviceError
from taskgraph.runtime.remote.processes.dispatcher import Dispatcher
from tests.executors.process.remote import PATIENCE, counters, die, error_of, hang, value, wait_until
from tests.helpers import ROOT, script


def text_of(error):
    return "".join(traceback.format_exception(error))


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def failed_run(rt, g, **options):
    with pytest.raises(tg.RunError) as caught:
        rt.submit(g, **options).wait(PATIENCE)
    return caught.value


def test_an_exception_has_its_task_and_its_remote_traceback(rt):
    def divide(x):
        return 1 / x

    error = error_of(rt, divide, 0, name="odd")
    assert type(error) is ZeroDivisionError
    assert "return 1 / x" in text_of(error) and "in task 'odd' on process:0" in text_of(error)
    with pytest.raises(SystemExit):
        value(rt, sys.exit, 3)


def test_a_crash_gives_its_signal_or_code_and_where_it_was(rt):
    def read_nowhere():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    error = error_of(rt, read_nowhere)
    assert isinstance(error, tg.WorkerLost) and isinstance(error, RuntimeError)
    assert error.exitcode == -signal.SIGSEGV and "SIGSEGV" in str(error)
    assert "in read_nowhere" in text_of(error) and "in task 'read_nowhere#0'" in text_of(error)
    assert "exited with code 7" in str(error_of(rt, os._exit, 7))
    assert value(rt, abs, -1) == 1


def test_a_crash_in_a_batch_costs_one_task_and_repeats_none(rt):
    def step(calls, i, fatal):
        calls[i] += 1
        return die() if i in fatal else str(i)

    calls, fatal, g = counters(1000), counters(2), tg.Graph()
    tasks = [g.add(step, calls, i, fatal, on="process") for i in range(1000)]
    fatal[:] = -1
    rt.run(g)
    calls[:], fatal[:] = 0, (300, 301)
    error = failed_run(rt, g, keep_going=True)
    assert [type(each) for each in error.exceptions] == [tg.WorkerLost] * 2
    assert set(calls) == {1}
    assert all(error.run[task] == str(i) for i, task in enumerate(tasks) if i not in fatal)


def test_a_crash_lets_the_other_running_task_finish(rt):
    def outlive(pid):
        pid[1] = 1
        wait_until(lambda: pid[0] and not psutil.pid_exists(int(pid[0])))
        time.sleep(0.05)
        return "fine"

    def crash(pid):
        wait_until(lambda: pid[1])
        pid[0] = os.getpid()
        die()

    pid, g = counters(2), tg.Graph()
    survivor = g.add(outlive, pid, on="process")
    g.add(crash, pid, on="process")
    assert failed_run(rt, g).run[survivor] == "fine"


@pytest.mark.parametrize("trouble", [die, lambda: time.sleep(300), lambda: 1 / 0], ids=["crash", "timeout", "raise"])
def test_retries_apply(rt, trouble):
    def flaky(attempts, out):
        attempts[0] += 1
        out[attempts[0]] = 1
        return trouble() if attempts[0] < 3 else "at last"

    attempts, out = counters(), np.zeros(4)
    assert value(rt, flaky, attempts, tg.write(out), retries=2, timeout=0.5) == "at last"
    assert out.tolist() == [0, 0, 0, 1]
    attempts[0] = 0
    error_of(rt, flaky, attempts, tg.write(out), retries=1, timeout=0.5)
    assert attempts[0] == 2


def test_a_timeout_stops_the_task_and_the_programs_that_it_started(rt):
    def stuck(pids):
        pids[:] = os.getpid(), subprocess.Popen(["sleep", "300"]).pid
        time.sleep(300)

    pids = counters(2)
    error = error_of(rt, stuck, pids, timeout=0.5)
    assert type(error) is TimeoutError and "after 0.5 s" in str(error) and "in stuck" in text_of(error)
    wait_until(lambda: all(map(is_gone, pids)))


def test_a_timeout_stops_a_task_that_blocks_signals(rt):
    def deaf():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(300)

    assert type(error_of(rt, deaf, timeout=0.1)) is TimeoutError


def test_waiting_for_a_worker_is_no_part_of_a_timeout():
    g = tg.Graph()
    g.add(time.sleep, 0.5, on="process")
    task = g.add(abs, -1, on="process", timeout=0.3)
    with tg.Runtime(ProcessExecutor(1)) as rt:
        assert rt.run(g)[task] == 1


def test_what_a_killed_task_was_writing_is_reported(rt):
    g = tg.Graph()
    g.add(die, tg.update(counters(5)), on="process", name="writer")
    assert "'writer' may have partly written a int64 array of shape (5,)" in text_of(failed_run(rt, g))


class Fussy(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


class Unloadable:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def raise_it(kind, *arguments):
    raise kind(*arguments)


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((max, 1, LOCK), "its argument 2 (a lock) can't be pickled"),
        ((lambda: LOCK,), "its function, or something that it refers to, can't be pickled"),
        ((threading.Lock,), "its result (a lock) can't be pickled"),
        ((lambda: raise_it(ValueError, threading.Lock()),), "it raised ValueError: <unlocked"),
        ((raise_it, Fussy, 1, 2), "Fussy: 1 and 2, an exception that can't be pickled"),
        ((id, Unloadable(int, "x")), "can't be unpickled in a worker process: ValueError"),
        ((Unloadable, int, "x"), "its result can't be unpickled here: ValueError"),
        ((id, Unloadable(die)), "SIGKILL"),
    ],
)
def test_what_cannot_travel_is_named_and_fails_alone(rt, call, message):
    g = tg.Graph()
    tasks = [g.add(*(call if i == 30 else (abs, -i)), on="process") for i in range(60)]
    failure = failed_run(rt, g, keep_going=True)
    (error,) = failure.exceptions
    assert message in str(error) and "#30'" in text_of(error)
    assert sum(failure.run[task] for task in tasks if task != tasks[30]) == sum(range(60)) - 30


@pytest.mark.parametrize("after_failure", [False, True])
def test_a_cancel_ends_running_tasks(rt, after_failure):
    pid, g = counters(), tg.Graph()
    task = g.add(hang, pid, on="process", retries=3)
    other = g.add(lambda: (wait_until(pid.all), 1 / (not after_failure)))
    run = rt.submit(g)
    wait_until(lambda: run.state(other) in ("done", "failed"))
    run.cancel()
    with pytest.raises(tg.RunError if after_failure else tg.Cancelled):
        run.wait(PATIENCE)
    assert run.state(task) == "cancelled" and is_gone(pid[0])


def test_ctrl_c_at_any_moment_leaves_the_runtime_working():
    printed = script("""
        import os, random, signal, threading, time, taskgraph as tg
        quick, slow = tg.Graph(), tg.Graph()
        task = quick.add(abs, -1, on="process")
        slow.add(time.sleep, 300, on="process")
        tg.run(quick)
        def run_for_ever(g):  # CPython 3.14 leaves a jump of this loop outside a `try` that is in the same function
            while True:
                assert tg.run(g)[task] == 1
        dice, caught = random.Random(0), 0
        for g in [quick] * 30 + [slow]:
            delay = 0.3 if g is slow else 0.002 + dice.random() / 500
            going = threading.Event()
            interrupt = lambda: (going.wait(), time.sleep(delay), os.kill(os.getpid(), signal.SIGINT))
            threading.Thread(target=interrupt).start()
            try:
                going.set()
                run_for_ever(g)
            except KeyboardInterrupt:
                caught += 1
        print(caught, tg.run(quick)[task], signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """)
    assert printed == "31 1 True\n"


@pytest.mark.parametrize("has_fork", [False, True])
def test_nothing_outlives_a_parent_that_is_killed(has_fork):
    source = f"""
        import os, sys, time, taskgraph as tg
        from executors import ProcessExecutor
        def stuck():
            os.write(1, b"%d %d\\n" % (os.getpid(), os.getppid()))
            sum(range(1 << 60))  # never offers the GIL
        g = tg.Graph()
        g.add(stuck, on="process")
        run = tg.Runtime(ProcessExecutor(1)).submit(g)
        sys.stdin.readline()
        if {has_fork} and not os.fork():  # it holds the parent's sockets open
            sys.stdin.read()
            os._exit(0)
        print(flush=True)
        run.wait()
    """
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(source)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as parent:
        try:
            pids = parent.stdout.readline().split()
            parent.stdin.write(b"go\n")
            parent.stdout.readline()
        finally:
            parent.kill()
        assert len(pids) == 2
        wait_until(lambda: all(map(is_gone, pids)))


def test_the_supervisors_death_fails_only_what_was_running():
    with tg.Runtime(ProcessExecutor(1)) as rt:
        pid, g = counters(), tg.Graph()
        supervisor = value(rt, os.getppid)
        g.add(hang, pid, on="process")
        run = rt.submit(g)
        wait_until(pid.all)
        os.kill(supervisor, signal.SIGKILL)
        with pytest.raises(tg.RunError) as caught:
            run.wait(PATIENCE)
        assert caught.group_contains(tg.WorkerLost, match="supervises")
        assert value(rt, abs, -1) == 1 and is_gone(pid[0])


def test_an_idle_workers_death_costs_nothing(rt):
    os.kill(pid := value(rt, os.getpid), signal.SIGKILL)
    assert value(rt, os.getpid, retries=0) != pid


@pytest.mark.parametrize(("executable", "kind"), [("false", tg.WorkerLost), ("/no/such/python", DeviceError)])
def test_workers_that_cannot_start_fail_the_run(monkeypatch, executable, kind):
    with tg.Runtime(ProcessExecutor(1)) as rt:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", executable)
            assert type(error_of(rt, abs, 1)) is kind
        assert value(rt, abs, -1) == 1


def test_a_fault_in_the_dispatcher_fails_the_run_and_no_later_one(rt, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Dispatcher, "_collect", lambda *_: raise_it(MemoryError))
        assert "abandoned: MemoryError" in str(error_of(rt, abs, 1))
    assert value(rt, abs, -1) == 1


def test_spawned_workers(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda _: "spawn")
    with tg.Runtime(ProcessExecutor(1)) as rt:
        assert error_of(rt, die).exitcode == -signal.SIGKILL
        assert "processes.child" in value(rt, lambda: " ".join(sys.orig_argv))


def test_a_runtime_that_is_dropped_ends_its_processes():
    pid = value(tg.Runtime(ProcessExecutor(1)), os.getpid)
    gc.collect()
    wait_until(lambda: is_gone(pid))


def test_soak():
    """Kills workers at random through 10,000 tasks with retries."""

    full = np.full  # for a function that names a package, cloudpickle searches all the modules loaded so far

    def square(i, previous):
        time.sleep(1e-4)
        return full(5000 if i % 50 == 0 else 1, i * i + (previous is not None and int(previous[0]) % 7))

    gc.collect()
    me, dice, g, tasks, expected = psutil.Process(), random.Random(0), tg.Graph(), [], []
    before = me.num_fds(), set(me.children(recursive=True))
    for i in range(10_000):
        tasks.append(g.add(square, i, tasks[i - 100] if i >= 100 else None, on="process", retries=20))
        expected.append(i * i + (i >= 100 and expected[i - 100] % 7))
    with tg.Runtime(ProcessExecutor(2)) as rt:
        supervisor, kills = psutil.Process(value(rt, os.getppid)), 0
        run = rt.submit(g)
        for goal in sorted(dice.sample(range(9000), 8 if os.environ.get("TEST_START_METHOD") else 40)):
            wait_until(lambda goal=goal: run.state(tasks[goal]) == "done")
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                dice.choice(supervisor.children()).kill()
                kills += 1
        run.wait(4 * PATIENCE)
    assert [run[task][-1] for task in tasks[-100:]] == expected[-100:]
    assert kills >= 5 and 0 < run.stats.retries <= kills
    run = rt = None
    gc.collect()
    assert me.num_fds() <= before[0] and set(me.children(recursive=True)) <= before[1]
