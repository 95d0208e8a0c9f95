"""Every executor passes the suite, and the suite fails executors that are each broken in one way."""

import dataclasses
import runpy
import threading
import time
from functools import partial

import numpy as np
import pytest

from executors import DSPExecutor, FPGAExecutor, NPUExecutor
from executors.opencl import Routine
from taskgraph.device import Patch
from taskgraph.testing import CHECKS, ConformanceError, check_executor
from tests.helpers import ROOT, script

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "custom_executor.py"))
Toy = EXAMPLE["ToyExecutor"]


def fail(*arguments):
    raise ZeroDivisionError


def skipped(outcomes):
    assert tuple(outcomes) == CHECKS
    return [name for name, outcome in outcomes.items() if outcome != "passed"]


@pytest.mark.parametrize("make", [NPUExecutor, FPGAExecutor, DSPExecutor, partial(FPGAExecutor, streams=1)])
def test_simulated_devices_conform(make):
    assert skipped(check_executor(make, failing=fail)) == ["borrowing"]


@pytest.mark.parametrize(("options", "shared"), [({}, True), ({"streams": 1}, True), ({"memory": 8 << 20}, False)])
def test_opencl_conforms(opencl, monkeypatch, options, shared):
    device = opencl()._device
    monkeypatch.setattr(device, "shares_memory", shared)  # False: the paths of a card
    borrows = not options and device.borrowing_alignment
    outcomes = check_executor(partial(opencl, **options), failing=Routine(fail))
    assert skipped(outcomes) == ([] if borrows else ["borrowing"])


def test_an_executor_without_the_built_in_operators_brings_its_own_kernel():
    class Bare(Toy):
        def implements(self, op):
            return bool(op.implementations("toy"))

    assert skipped(check_executor(Bare, add=np.add)) == ["failures", "copies_within", "copies_from_peer", "borrowing"]
    with pytest.raises(ConformanceError, match="add="):
        check_executor(Bare, checks="kernels")


def described(**changes):
    return lambda self: dataclasses.replace(Toy.describe(self), **changes)


def started(**changes):
    def start(self, doorbell, timed):
        Toy.start(self, doorbell, timed)
        vars(self).update({name: make() for name, make in changes.items()})

    return start


def slow(self, *job):
    time.sleep(0.01)
    Toy.perform(self, *job)


def out_of_order(self, job, after, work, arguments):
    """Reports jobs in order, but kernels work late."""
    if work is np.copyto:
        Toy.perform(self, job, after, work, arguments)
    else:
        late, self.late = getattr(self, "late", int), partial(work, *arguments)
        Toy.perform(self, job, after, late, ())


def on_the_wall_clock(self):
    ended = Toy.poll(self)
    for job in ended:
        job.start_ns = job.end_ns = time.time_ns()
    return ended


def writing_anyway(self, job, after, work, arguments):
    if work is np.copyto:
        work(*arguments)
    Toy.perform(self, job, after, work, arguments)


def downloading_densely(self, source, target, after):
    return Toy.download(self, source, target if target.flags.c_contiguous else target.copy(), after)


class Mute:
    def ring(self):
        pass


class Lending(Toy):
    describe = described(shares_memory=True)

    def free(self, buffer):
        pass


class Pitchless(NPUExecutor):
    def copy(self, source, target, box, after):
        return super().copy(Patch(source.buffer, source.offset, box[0], box[0] * box[1]), target, box, after)


class Hasty(NPUExecutor):
    def copy_from(self, peer, source, target, after):
        return super().copy_from(self, target, target, after)


def broken(base=Toy, **methods):
    return type("Broken", (base,), methods)


FAULTS = [
    ("description", "can't be a device's kind", broken(describe=described(kind="toy:0"))),
    ("refusal", "didn't raise Unsupported", broken(prepare=lambda self, op, arguments: op.reference)),
    ("allocation", "share memory", broken(allocate=lambda self, nbytes, one=np.empty(4000, "u1"): one)),  # noqa: B008
    ("allocation", "MemoryError", broken(free=lambda self, buffer: None)),
    ("copies", "changed on its way", broken(upload=lambda self, x, *rest: Toy.upload(self, np.zeros_like(x), *rest))),
    ("views", "left the whole array wrong", broken(download=downloading_densely)),
    ("kernels", r"a \+ b is wrong", broken(prepare=lambda self, op, arguments: np.multiply)),
    ("kernels", "doorbell didn't ring", broken(start=started(doorbell=Mute), perform=slow)),
    ("kernels", "didn't come out of poll", broken(poll=lambda self: [])),
    ("kernels", "a job twice", broken(poll=lambda self: Toy.poll(self) * 2)),
    ("order", "didn't wait for its", broken(perform=out_of_order)),
    ("order", "before one in its", broken(poll=lambda self: (time.sleep(0.01), Toy.poll(self))[1][::-1])),
    ("times", "perf_counter_ns", broken(poll=on_the_wall_clock)),
    ("failures", "a job succeeded", broken(enqueue=lambda self, after, *rest: Toy.enqueue(self, (), *rest))),
    ("failures", "changed the host's array", broken(perform=writing_anyway)),
    ("restart", r"close\(\) returned", broken(perform=slow, close=lambda self: self.engine.shutdown(wait=False))),
    ("graphs", "is wrong", broken(prepare=lambda self, op, arguments: np.multiply)),
    ("copies_within", "copy of a box", Pitchless),
    ("copies_from_peer", "copy from a peer", Hasty),
    ("borrowing", "keeps its array alive", broken(Lending, borrow=lambda self, array, writable: array)),
    ("borrowing", "refuses even", Lending),
]


@pytest.mark.parametrize(("check", "complaint", "make"), FAULTS, ids=[f"{c}-{i}" for i, (c, _, _) in enumerate(FAULTS)])
def test_a_broken_executor_fails(check, complaint, make):
    with pytest.raises(ConformanceError, match=complaint) as raised:
        check_executor(
            make, failing=fail, checks=check, timeout=0.5 if "ring" in complaint or "out of poll" in complaint else 30
        )
    assert list(raised.value.failures) == [check]


def test_every_check_has_been_seen_to_fail():
    assert {check for check, _, _ in FAULTS} == set(CHECKS)


def test_a_call_that_never_returns_is_reported():
    released = threading.Event()
    try:
        with pytest.raises(ConformanceError, match="didn't return within"):
            check_executor(broken(allocate=lambda self, nbytes: released.wait()), checks="copies", timeout=0.1)
    finally:
        released.set()


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="pass a class or a function"):
        check_executor(Toy())
    for checks in ("speed", []):
        with pytest.raises(ValueError, match="checks must be one or more of description"):
            check_executor(Toy, checks=checks)
    with pytest.raises(ConformanceError, match=r"is not a taskgraph\.device\.Executor"):
        check_executor(dict, checks="copies")


def test_it_needs_neither_pytest_nor_a_driver():
    assert script("import sys, taskgraph.testing; print({'pytest', 'pyopencl'} & set(sys.modules))") == "set()\n"
