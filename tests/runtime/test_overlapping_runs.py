"""Random runs overlap on shared arrays and objects, with failures and cancels. They equal running one at a time."""

import contextlib
import random
import time
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from tests.helpers import PATIENCE
from tests.programs import negate, take_away

LENGTH = 16  # of every view
RUNS = 40
SEEDS = range(12)


def dawdle(seconds):
    time.sleep(seconds)


def log_sum(log, x):
    log.append(float(x.sum()))


def fill_from(x, log):
    x[...] = len(log) % 7


def add_to(total, x):
    total += x


def fail_after_writing(x, fails):
    x[0] = 1
    if fails:
        raise ValueError


def continuing(x, y, on):
    g = tg.Graph()
    g.add(take_away, x, y, on=on)
    return g.add(negate, tg.update(y))


def continued(x, y, on):
    take_away(x, y)
    negate(y)


class World:
    """The shared data. Steps name it by number, so that they can be played on a second world."""

    def __init__(self, seed):
        self.arrays = list(np.random.default_rng(seed).integers(-9, 10, (3, 2 * LENGTH)).astype(np.float32))
        self.logs = [[], []]
        keys = slice(LENGTH), slice(LENGTH, None), slice(LENGTH), slice(8, 8 + LENGTH), slice(None, None, 2)
        self.views = [array[key] for array in self.arrays for key in keys]


def random_steps(chooser, places):
    """Each is a function, its place, and its arguments as (what, which, mark)."""
    steps, home = [], chooser.randrange(3)
    for _ in range(chooser.randint(1, 6)):
        on, log = chooser.choice(places), ("log", chooser.randrange(2))
        x, y = (("view", 5 * chooser.choice([home, home, chooser.randrange(3)]) + chooser.randrange(5)) for _ in "xy")
        choices = [
            (take_away, on, [(*x, None), (*y, None)]),
            (take_away, on, [("input", "frame", None), (*y, None)]),
            (tg.ops.relu, on, [(*x, None), (*y, None)]),
            (take_away, on, [("input", "frame", None), ("input", "state", None)]),
            (negate, None, [(*y, tg.update)]),
            (add_to, None, [(*y, partial(tg.accumulate, combine=np.add)), ("input", "frame", None)]),
            (np.copy, None, [(*x, None)]),
            (log_sum, None, [(*log, tg.update), (*x, None)]),
            (fill_from, None, [(*y, tg.write), (*log, None)]),
            (fail_after_writing, None, [(*y, tg.update), ("input", "fails", None)]),
            (dawdle, None, [("input", "seconds", None)]),
            (continuing, None, [("input", "frame", None), (*y, tg.update), ("constant", on, None)]),
        ]
        steps.append(chooser.choice(choices))
    return steps


def continues(steps):
    """Such a run is never stopped, since a continuation that is stopped half-way doesn't say how far it got."""
    return any(step[0] is continuing for step in steps)


def arguments_of(step, world, inputs):
    sources = {"view": world.views, "log": world.logs, "input": inputs}
    return [which if what == "constant" else sources[what][which] for what, which, _ in step[2]]


def build(steps, world):
    g = tg.Graph()
    inputs = {name: g.input(name) for name in ("frame", "state", "fails", "seconds")}
    tasks = []
    for step in steps:
        marks = [mark or (lambda x: x) for _, _, mark in step[2]]
        arguments = [mark(x) for mark, x in zip(marks, arguments_of(step, world, inputs), strict=True)]
        tasks.append(g.add(step[0], *arguments, on=step[1]))
    return g, tasks


def check(rt, seed, places):
    chooser, ours, theirs = random.Random(seed), World(seed), World(seed)
    our_states, their_states = np.zeros((2, 2, LENGTH), np.float32)
    programs = [(steps := random_steps(chooser, places), *build(steps, ours)) for _ in range(chooser.randint(1, 4))]
    history, program = [], programs[0]
    with rt.resident(ours.arrays[0]) if chooser.random() < 0.25 else contextlib.nullcontext():
        for number in range(RUNS):
            program = program if chooser.random() < 0.7 else chooser.choice(programs)
            state = chooser.randrange(2)
            inputs = {
                "frame": np.full(LENGTH, number % 5, np.float32),
                "state": our_states[state],
                "fails": chooser.random() < 0.2,
                "seconds": chooser.choice([0, 0, 0.0005, 0.003]),
            }
            options = {"pipelined": chooser.random() < 0.9, "keep_going": chooser.random() < 0.5}
            options["keep_going"] |= continues(program[0])
            history.append((program, rt.submit(program[1], inputs, **options), inputs | {"state": their_states[state]}))
            (steps, _, _), victim, _ = chooser.choice(history[-6:])
            if chooser.random() < 0.15 and not continues(steps):
                victim.cancel()
            if chooser.random() < 0.2:
                time.sleep(0.001)
        for _, run, _ in history:
            with contextlib.suppress(tg.RunError, tg.Cancelled):
                run.wait(PATIENCE)

    for (steps, _, tasks), run, inputs in history:
        for step, task in zip(steps, tasks, strict=True):
            state = run.state(task)
            assert state == "done" or run.error, f"seed {seed}"
            assert state != "failed" or (step[0] is fail_after_writing and inputs["fails"]), f"seed {seed}: {run.error}"
            if state in ("done", "failed"):
                with contextlib.suppress(ValueError):
                    result = (continued if step[0] is continuing else step[0])(*arguments_of(step, theirs, inputs))
                if step[0] is np.copy:
                    assert_array_equal(run[task], result, f"seed {seed}")
    assert_array_equal(ours.arrays, theirs.arrays, f"seed {seed}")
    assert_array_equal(our_states, their_states, f"seed {seed}")
    assert ours.logs == theirs.logs, f"seed {seed}"


@pytest.mark.parametrize("machine", ["cpu", "npu", "copying gpu", "gpu and npu"])
def test_overlapping_runs_equal_running_them_one_after_another(machine, request):
    devices = [NPUExecutor()] if "npu" in machine else []
    if "gpu" in machine:
        devices.append(request.getfixturevalue("opencl")(streams=2 if "copying" in machine else None))
    kinds = [kind for kind in ("gpu", "npu") if kind in machine]
    places = ["cpu", *kinds, *kinds, *([("cpu", *kinds)] if kinds else [])]
    with tg.Runtime(CPUExecutor(threads=3), *devices) as rt:
        for seed in SEEDS:
            check(rt, seed, places)
    assert not (rt._active_runs._reservations._footprints or rt._active_runs._resident_states)
