"""Random programs, with exceptions, cancels and device errors at random points.

Every fault strikes before the work that it replaces, so the arrays must be exactly what the finished tasks made them.
The exception is a result that could not be copied back, and then the error must say so.
"""

import contextlib
import random
import threading
from collections import Counter

import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from executors.dma.engines import Engines
from taskgraph.device import DeviceError
from tests.helpers import PATIENCE, same
from tests.programs import Program, _resolve
from tests.sessions import Tiled


class Injected(DeviceError):
    pass


class Faults:
    def __init__(self):
        self.struck = Counter()
        self.arm(0, ())

    def arm(self, seed, places):
        self._random, self._places = random.Random(seed), places
        self.run, self.submitted = None, threading.Event()

    def strike(self, place):
        if "cancel" in self._places and self._random.random() < 0.01:
            assert self.submitted.wait(PATIENCE)
            self.struck["cancel"] += 1
            self.run.cancel()
        if place in self._places and self._random.random() < (0.3 if place == "copy" else 0.04):  # those are rare
            self.struck[place] += 1
            raise Injected(place)

    def before(self, place, function):
        def faulty(*args):
            self.strike(place)
            return function(*args)

        return faulty


class CountingNPU(NPUExecutor):
    buffers = 0

    def allocate(self, nbytes):
        buffer = super().allocate(nbytes)
        self.buffers += 1
        return buffer

    def free(self, buffer):
        self.buffers -= 1
        super().free(buffer)


PLACES = ["task", "cancel", "upload", "compute", "download", "copy", "refused"]


@pytest.mark.parametrize(("devices", "memory"), [(1, None), (2, None), (1, 4096)])
def test_every_run_ends_with_what_its_finished_tasks_wrote(devices, memory, monkeypatch):
    faults, submit = Faults(), Engines.submit

    def faulty_submit(engines, job, after):
        faults.strike("refused")
        job.work = faults.before(job.role, job.work)
        return submit(engines, job, after)

    monkeypatch.setattr(Engines, "submit", faulty_submit)
    host, npus = CPUExecutor(threads=2), [CountingNPU(memory=memory) for _ in range(devices)]
    host.kernel = faults.before("task", host.kernel)
    threads = set(threading.enumerate())
    with tg.Runtime(host, *npus) as rt:
        for seed in range(60):
            faults.arm(seed, random.Random(seed).sample(PLACES, 1 + seed % 3))
            program = (Tiled if seed % 4 < 2 else Program)(seed, kinds=("cpu", "npu", "npu"))
            check(rt, program, faults, keep_going=seed % 2)
        faults.arm(0, ())
        Program(0, kinds=("cpu", "npu")).check(rt)
    assert set(faults.struck) == set(PLACES)
    assert set(threading.enumerate()) <= threads and [npu.buffers for npu in npus] == [0] * devices


def check(rt, program, faults, keep_going):
    g, tasks = tg.Graph(), []
    for step in program.steps:
        function = step.fn if hasattr(step.fn, "register") else faults.before("task", step.fn)
        arguments = [(mark or same)(_resolve(x, program.arrays, tasks)) for x, mark in step.arguments]
        tasks.append(g.add(function, *arguments, on=step.on, keep=step.keep))
    before = [array.copy() for array in program.arrays]
    run = faults.run = rt.submit(g, keep_going=keep_going)
    faults.submitted.set()
    with contextlib.suppress(tg.RunError, tg.Cancelled):
        run.wait(PATIENCE)

    states = [run.state(task) for task in tasks]
    assert not {"pending", "running"} & set(states)
    assert run.error is not None or set(states) == {"done"}
    failure = run.error.__cause__ if isinstance(run.error, tg.Cancelled) else run.error
    errors = failure.exceptions if failure else ()
    assert all(isinstance(error, DeviceError) for error in errors), errors
    if any("could not be copied back" in str(error) for error in errors):
        return
    assert len(errors) == states.count("failed")
    after, program.arrays = program.arrays, before
    arrays, values = program.expected({step for step, state in enumerate(states) if state == "done"})
    assert_array_equal(after, arrays, f"seed {program.seed}")
    for step, task, state, value in zip(program.steps, tasks, states, values, strict=True):
        if step.keep and state == "done":
            assert_array_equal(run[task], value, f"seed {program.seed}")
