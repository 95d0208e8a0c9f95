"""Signals, exit, fork, and other libraries' threads."""

import os
import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import taskgraph as tg
from executors import CPUExecutor
from taskgraph.runtime.workers import pool, thread_limits
from tests.helpers import PATIENCE, Gate, cpu, script, single, throw, value

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")


def forever():
    return tg.Graph().add(forever)


def interrupt_then_loop():
    os.kill(os.getpid(), signal.SIGINT)
    return forever()


@pytest.fixture
def interrupts():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    yield
    signal.signal(signal.SIGINT, previous)


@posix
def test_ctrl_c_cancels_run_and_stream_but_only_interrupts_wait(interrupts):
    g, _ = single(interrupt_then_loop)
    with cpu() as rt:
        for attempt in (lambda: rt.run(g), lambda: list(rt.stream(g, [{}]))):
            with pytest.raises(KeyboardInterrupt):
                attempt()
            assert rt._active_runs.all() == []
        gate = Gate()
        run = rt.submit(single(lambda: gate() or interrupt_then_loop())[0])
        with pytest.raises(KeyboardInterrupt):
            gate.open()
            run.wait(PATIENCE)
        assert not run.done()
        run.cancel()


@posix
def test_fork_and_exit_with_runs_in_flight():
    source = """
        import os, warnings, numba, taskgraph as tg
        from executors import CPUExecutor
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, on forking with threads

        def forever():
            return tg.Graph().add(forever)

        endless, compiled, small = tg.Graph(), tg.Graph(), tg.Graph()
        endless.add(forever)
        compiled.add_many(numba.njit(lambda i: None), 3_000_000)
        answer = small.add(sum, [1, 2])
        rt = tg.Runtime(CPUExecutor(threads=3))
        run = rt.submit(endless)
        tg.run(small)
        if os.fork() == 0:
            for attempt in (lambda: rt.run(small), run.wait):
                try:
                    attempt()
                except RuntimeError as error:
                    print("forked" in str(error))
            print(tg.run(small)[answer])
        else:
            print(os.wait()[1], tg.run(small)[answer])
            rt.submit(compiled)
            tg.Runtime().submit(endless)
    """
    assert script(source).split() == ["True", "True", "3", "0", "3"]


def test_idle_workers_sleep():
    def cpu_used_in_a_nap():
        start = time.process_time()
        time.sleep(0.3)
        return time.process_time() - start

    with cpu(4) as rt:
        assert max(value(rt, cpu_used_in_a_nap), cpu_used_in_a_nap()) < 0.15


def limits(api):
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == api}


def test_blas_is_limited_while_any_run_is_in_flight_and_then_put_back():
    np.ones((2, 2)) @ np.ones((2, 2))
    if not limits("blas"):
        pytest.skip("threadpoolctl doesn't know this NumPy's BLAS")
    crowded, gate = CPUExecutor().cores * 2, Gate()
    with threadpool_limits(3, "blas"), cpu(crowded) as one, cpu(crowded) as other, cpu(1) as alone:
        assert value(alone, limits, "blas") == {3}
        held = other.submit(single(gate)[0])
        assert value(one, limits, "blas") == limits("blas") == {1}
        gate.open()
        held.wait(PATIENCE)
        with pytest.raises(tg.RunError):
            value(one, throw, OSError)
        assert limits("blas") == {3}


def test_openmp_is_limited_in_workers_even_if_it_is_loaded_later():
    source = """
        import ctypes.util, os, sys, types
        os.environ["OMP_NUM_THREADS"] = "5"
        from tests.helpers import CPUExecutor, cpu, value
        with cpu(2 * CPUExecutor().cores) as rt:
            name = ctypes.util.find_library("gomp")
            if name:
                sys.modules["user_of_openmp"] = types.ModuleType("user_of_openmp")
                threads = ctypes.CDLL(name).omp_get_max_threads
                print(value(rt, threads), threads())
    """
    printed = script(source)
    if not printed:
        pytest.skip("libgomp isn't installed")
    assert printed == "1 5\n"


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_workers_are_pinned_on_request():
    allowed = os.sched_getaffinity(0)
    with tg.Runtime(CPUExecutor(affinity=[max(allowed)])) as rt:
        assert value(rt, os.sched_getaffinity, 0) == {max(allowed)}
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.parametrize(
    ("user_api", "internal_api", "prefix", "threading_layer", "in_tasks"),
    [
        ("openmp", "openmp", "vcomp", None, 1),
        ("blas", "blis", "libblis", "openmp", 1),
        ("blas", "openblas", "libopenblas", "openmp", 7),  # it follows its OpenMP library instead
    ],
)
def test_a_limit_of_the_process_is_put_back(monkeypatch, user_api, internal_api, prefix, threading_layer, in_tasks):
    """The libraries are stand-ins, with one limit for all threads, as threadpoolctl 3.5 presents them."""
    limit = [7]
    library = SimpleNamespace(user_api=user_api, internal_api=internal_api, prefix=prefix, filepath=prefix)
    library.threading_layer = threading_layer
    library.get_num_threads, library.set_num_threads = lambda: limit[-1], limit.append
    monkeypatch.setattr(thread_limits, "ThreadpoolController", lambda: SimpleNamespace(lib_controllers=[library]))
    monkeypatch.setattr(pool, "thread_limits", thread_limits.ThreadLimits())
    with cpu(2 * CPUExecutor().cores) as rt:
        assert value(rt, library.get_num_threads) == in_tasks
    assert limit[-1] == 7


@posix
def test_ctrl_c_at_any_moment_of_opening_a_runtime():
    source = """
        import gc, signal, sys, threading
        from tests.helpers import PATIENCE, cpu

        def interrupt(frame, event, argument):
            global countdown
            if event in ("call", "c_return"):  # the interpreter looks for signals at both
                countdown -= 1
                if countdown == 0:
                    signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = lambda _: None  # Python itself drops one that lands in a finalizer
        for _ in range(2):
            cpu(3).close()
        gc.disable()
        interrupted = countdown = 0
        for moment in range(1, 100_000):
            gc.collect(0)
            for thread in threading.enumerate()[1:]:
                thread.join(PATIENCE)
            assert threading.active_count() == 1, moment
            if countdown > 0:
                break
            countdown = moment
            try:
                sys.setprofile(interrupt)
                rt = cpu(3)
                sys.setprofile(None)
                rt.close()
            except KeyboardInterrupt:
                interrupted += 1
        print(interrupted > 20, countdown > 0)
    """
    assert script(source) == "True True\n"


@posix
def test_ctrl_c_at_any_moment_of_a_short_run_leaves_nothing_in_flight():
    """The caller of a short run ends it itself, so a signal can land in the middle of that."""
    source = """
        import signal, sys
        from threadpoolctl import threadpool_info
        from tests.helpers import cpu, nothing, single

        def interrupt(frame, event, argument):
            global countdown
            # CPython 3.14 itself leaves a lock held if the signal comes just after `with` has taken it.
            if event == "call" or (event == "c_return" and argument.__name__ != "__enter__"):
                countdown -= 1
                if countdown == 0:
                    signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        g, interrupted = single(nothing)[0], 0
        with cpu() as rt:
            before = threadpool_info()
            for moment in [*range(1, 90)] * 5:
                rt.run(g)  # so that a worker is awake
                countdown = moment
                try:
                    sys.setprofile(interrupt)
                    rt.run(g)
                    sys.setprofile(None)
                except KeyboardInterrupt:
                    interrupted += 1
                assert not rt._active_runs.all(), moment
            rt.run(g)
            print(interrupted > 100, threadpool_info() == before)
    """
    assert script(source) == "True True\n"


@posix
def test_ctrl_c_while_a_worker_is_being_started(interrupts, monkeypatch):
    start, started = threading.Thread.start, []

    def interrupted_start(thread):
        started.append(thread)
        if len(started) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", interrupted_start)
    with pytest.raises(KeyboardInterrupt):
        cpu(4)
    assert not any(thread.is_alive() for thread in started)


def test_a_thread_that_the_system_refuses_leaves_none_behind(monkeypatch):
    start, started = threading.Thread.start, []

    def start_two(thread):
        if len(started) == 2:
            raise RuntimeError("can't start new thread")
        started.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_two)
    with pytest.raises(RuntimeError, match="can't start"):
        cpu(4)
    assert [thread.is_alive() for thread in started] == [False, False]


@posix
def test_fork_and_exit_while_a_half_read_stream_redraws_its_bar():
    source = """
        import os, sys, warnings, taskgraph as tg
        from tests.helpers import PATIENCE
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, on forking with threads

        # In a namespace of its own: a frozen thread that held this module's would keep the stream from being closed.
        exec('''if True:
            import os, threading, time
            drawing = threading.Event()
            class SlowTerminal:
                def isatty(self): return True
                def flush(self): pass
                def write(self, text):
                    if "[?25h" in text:
                        os.write(1, b"cursor shown ")
                    if threading.current_thread() is not threading.main_thread():
                        drawing.set()
                        time.sleep(0.7)
        ''', terminal := {})
        sys.stderr = terminal["SlowTerminal"]()
        g = tg.Graph()
        g.add(abs, g.input("x"))
        with tg.Runtime() as rt:
            results = rt.stream(g, ({"x": x} for x in range(100)), progress=True)
            next(results)
        assert terminal["drawing"].wait(PATIENCE)
        if os.fork():
            os.write(1, b"child %d " % os.wait()[1])
            terminal["drawing"].clear()
            assert terminal["drawing"].wait(PATIENCE)
    """
    assert script(source, env=os.environ | {"TERM": "xterm"}) == "child 0 cursor shown "


@posix
@pytest.mark.parametrize("on", ["cpu", "process", "npu", "gpu"])
def test_a_signal_handler_that_raises_waits_or_closes_at_any_moment_of_a_run_never_hangs(on, request):
    if on == "gpu":
        request.getfixturevalue("opencl")
    source = f"""
        import signal, sys
        import numpy as np
        import taskgraph as tg
        from tests.helpers import single, throw

        def interrupt(frame, event, argument):
            global countdown
            countdown -= event == "call"
            if countdown == 0:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGTERM)

        def runs_until_signalled(rt, moment, handler):
            global countdown
            signal.signal(signal.SIGTERM, lambda *_: handler())
            for _ in range(5):  # so that the caller does the work itself
                rt.run(g)
            countdown = moment
            sys.setprofile(interrupt)
            try:
                while countdown > 0:
                    rt.run(g)
            except RuntimeError as error:
                return str(error)

        g, task = single(tg.ops.relu, np.ones(4), on={on!r})
        with tg.Runtime() as rt:
            for moment in range(1, 140):
                assert runs_until_signalled(rt, moment, lambda: throw(RuntimeError("stop"))) == "stop", moment
            errors = {{runs_until_signalled(rt, moment, lambda: rt.run(g)) for moment in range(1, 70, 2)}}
            assert all("a signal handler can't wait" in error for error in errors - {{None}}), errors
        for moment in range(5, 70, 8):
            with tg.Runtime() as rt:
                assert runs_until_signalled(rt, moment, rt.close) in (None, "this runtime is closed")
    """
    script(source)
