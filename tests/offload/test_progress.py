"""Runs with devices end: under contention, when cancelled during builds, and whatever breaks on the coordinator."""

import contextlib
import itertools
import random
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor, FPGAExecutor, NPUExecutor
from taskgraph.device import DeviceError, Unsupported
from taskgraph.offload.scheduling.throttle import BACKLOG
from tests.helpers import PATIENCE, Gate, single, throw, value
from tests.programs import Program, take_away

X = np.arange(-4, 4, dtype=np.float32)


@pytest.mark.parametrize("policy", ["auto", "eager", "heft"])
def test_tasks_that_wait_for_a_resource_leave_room_for_the_one_that_has_it(policy):
    """The holder continues as a graph that needs the very site that the others would wait at."""
    x, total, g = np.ones(1 << 14, np.float32), np.zeros(1 << 14, np.float32), tg.Graph()
    g.add(lambda total: tg.Graph().add(take_away, x, total), tg.accumulate(total))
    for number in range(80):
        g.add(take_away, x, tg.accumulate(total), priority=number % 3)
        g.add(tg.ops.relu, x, needs={"licence": 1})
    with tg.Runtime(CPUExecutor(threads=2), NPUExecutor(), policy=policy, resources={"licence": 1}) as rt:
        for _ in range(3):
            rt.submit(g).wait(PATIENCE)
    assert (total == -3 * 81).all()


def test_loaders_go_on_when_all_that_were_let_go_had_to_wait_for_a_resource(monkeypatch):
    holder, g, refusals = Gate(), tg.Graph(), threading.Semaphore(0)
    tasks = [g.add(tg.ops.relu, g.add(X.copy, needs={"disk": 1}), on="npu") for _ in range(40)]
    with tg.Runtime(CPUExecutor(threads=2), NPUExecutor(), resources={"disk": 1}) as rt:
        acquire = rt._resources.acquire
        monkeypatch.setattr(rt._resources, "acquire", lambda *task: acquire(*task) or refusals.release())
        rt.submit(single(holder, needs={"disk": 1})[0])
        holder.reached()
        run = rt.submit(g)
        assert all(refusals.acquire(timeout=PATIENCE) for _ in range(BACKLOG + 4))
        holder.open()
        run.wait(PATIENCE)
    assert_array_equal([run[task] for task in tasks], [np.maximum(X, 0)] * 40)


def test_a_cancel_waits_for_one_build_at_most():
    gate, built, g = Gate(), [], tg.Graph()

    class Slow(NPUExecutor):
        def prepare(self, op, arguments):
            built.append(gate())
            return super().prepare(op, arguments)

    for size in range(1, 8):
        g.add(tg.ops.relu, X[:size], on="npu")
    with tg.Runtime(Slow()) as rt:
        run = rt.submit(g)
        gate.reached()
        run.cancel()
        gate.open()
        with pytest.raises(tg.Cancelled):
            run.wait(PATIENCE)
        assert len(built) == 1
        rt.submit(g).wait(PATIENCE)
    assert len(built) == 7


def test_a_refusal_of_one_number_is_not_held_against_another():
    @tg.op(out=lambda x, n: x)
    def scale(x: tg.In, n: int, out: tg.Out):
        out[...] = x * n

    class Narrow(FPGAExecutor):
        def prepare(self, op, arguments):
            return (
                throw(Unsupported(f"{arguments[1]} is too many"))
                if arguments[1] > 9
                else super().prepare(op, arguments)
            )

    scale.register("fpga", scale.reference)
    with tg.Runtime(Narrow()) as rt:
        for n in (10, 11):
            with pytest.raises(tg.RunError) as caught:
                value(rt, scale, X, n, on="fpga")
            assert str(caught.value.exceptions[0]) == f"{n} is too many"
        assert_array_equal(value(rt, scale, X, 2, on="fpga"), 2 * X)


class Unprintable(Exception):
    def __repr__(self):
        raise RuntimeError

    __str__ = __repr__


@pytest.mark.parametrize("method", ["start", "prepare", "allocate", "upload", "launch", "download", "poll"])
@pytest.mark.parametrize("kind", [Unprintable, SystemExit])
def test_an_executor_may_raise_anything(method, kind):
    npu, g = NPUExecutor(), tg.Graph()
    for _ in range(3):
        g.add(tg.ops.relu, X, on="npu")
    with tg.Runtime(npu) as rt:
        setattr(npu, method, lambda *arguments: throw(kind()))
        with pytest.raises((tg.RunError, SystemExit)):
            rt.submit(g, keep_going=True).wait(PATIENCE)
        delattr(npu, method)
        rt.submit(g).wait(PATIENCE)


class Injected(Exception):
    pass


def raising_at_call(number, struck):
    """A profile function. The coordinator's own loop and its plain records are what recovery stands on."""
    calls, trusted = itertools.count(), ("coordinator.py", "lifecycle.py", "run.py")

    def profile(frame, event, argument):
        path = frame.f_code.co_filename
        inside = ("/offload/" in path or "/placement/" in path) and not path.endswith(trusted)
        inside = inside and frame.f_back.f_code.co_name != "_serve"  # that loop reads one property between its turns
        if event == "call" and inside and not frame.f_code.co_flags & 0x20 and next(calls) == number:  # no generators
            struck.append(frame.f_code.co_qualname)
            raise Injected

    return profile


@pytest.mark.parametrize("policy", ["auto", "eager"])
def test_an_exception_at_any_call_on_the_coordinator_fails_the_run_or_changes_nothing(policy):
    struck = []
    with tg.Runtime(NPUExecutor(memory=1024), FPGAExecutor(), policy=policy) as rt:
        coordinator = rt._devices_on_demand()._started()
        for seed in range(100):
            program = Program(seed % 10, kinds=("npu", "fpga", "cpu"), length=6)
            profile = raising_at_call(random.Random(seed).randrange(1200), struck)
            expected, _ = program.expected()
            coordinator.post(lambda profile=profile: sys.setprofile(profile))
            with contextlib.suppress(tg.RunError):
                rt.submit(program.graph, keep_going=seed % 2).wait(PATIENCE)
                assert_array_equal(program.arrays, expected, f"seed {seed}")
        coordinator.post(lambda: sys.setprofile(None))
        Program(0, kinds=("npu", "fpga", "cpu")).check(rt)
    assert len(set(struck)) > 20


def test_a_run_ends_even_if_recovery_raises_too(monkeypatch):
    with tg.Runtime(NPUExecutor()) as rt:
        monkeypatch.setattr(rt._devices_on_demand()._placing(), "forget", lambda execution: throw(Injected()))
        with pytest.raises(tg.RunError) as caught:
            rt.submit(single(tg.ops.relu, X, on="npu")[0]).wait(PATIENCE)
        assert caught.value.subgroup(DeviceError)
        monkeypatch.undo()
        assert_array_equal(value(rt, tg.ops.relu, X, on="npu"), np.maximum(X, 0))
