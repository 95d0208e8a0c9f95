"""Seeded random sessions: several programs on the same arrays, in and out of `resident` blocks, some as continuations,
with the host reading and writing in between. A plain NumPy loop over a second set of arrays says what they must give.
"""

import contextlib
import random

import numpy as np
from numpy.testing import assert_array_equal

import taskgraph as tg
from tests.programs import ARRAYS, SIDE, Program, View, _resolve

MIDDLE, HALF = slice(1, SIDE - 1), SIDE // 2


class Tiled(Program):
    """Its views are mostly plain boxes, which meet on the device."""

    def _view(self, shape):
        if len(shape) != 2 or self._random.random() < 0.1:
            return super()._view(shape)
        starts = [self._random.choice([0, 0, SIDE - n, self._random.randint(0, SIDE - n)]) for n in shape]
        return View(
            self._random.randrange(ARRAYS), False, tuple(slice(s, s + n) for s, n in zip(starts, shape, strict=True))
        )


def _graph_of(program, arrays):
    graph, tasks = tg.Graph(), []
    for step in program.steps:
        arguments = [(mark or (lambda x: x))(_resolve(argument, arrays, tasks)) for argument, mark in step.arguments]
        tasks.append(graph.add(step.fn, *arguments, on=step.on, keep=step.keep))
    return graph, tasks


def _marked(programs, arrays):
    """The arrays as a task that continues as `programs` must mark them. A value may be any of them."""
    written = set()
    for step in (step for program in programs for step in program.steps):
        for position, (argument, mark) in enumerate(step.arguments):
            if mark or (isinstance(step.fn, type(tg.ops.add)) and step.fn.accesses[position].writes):
                written |= {argument.array} if isinstance(argument, View) else set()
    return [tg.update(array) if index in written else array for index, array in enumerate(arrays)]


def _continue(programs, *arrays):
    graph, _ = _graph_of(programs[0], arrays)
    return graph.add(_continue, programs[1:], *_marked(programs[1:], arrays)) if programs[1:] else graph.add(int)


def check_session(runtime, seed, kinds, turns=10):
    chooser, numbers = random.Random(seed), np.random.default_rng(seed)
    arrays = [numbers.integers(-9, 10, (SIDE, SIDE)).astype(np.float32) for _ in range(ARRAYS)]
    model, pending, blocks = [array.copy() for array in arrays], [], []

    def program(length):
        made = chooser.choice([Program, Tiled, Tiled])(
            chooser.getrandbits(32), chooser.choice([kinds, kinds, kinds[:1], ("cpu",)]), length
        )
        values = []
        for step in made.steps:
            values.append(step.fn(*[_resolve(argument, model, values) for argument, _ in step.arguments]))
        return made, values

    def view():
        key = chooser.choice([..., ..., ..., (MIDDLE, MIDDLE), slice(HALF), (..., slice(None, None, 2))])
        index = chooser.randrange(ARRAYS)
        return arrays[index][key], model[index][key]

    def settle():
        while pending:
            run, kept = pending.pop()
            run.wait(60)
            for task, value in kept:
                assert_array_equal(run[task], value, f"seed {seed}, task {task.name}")

    with contextlib.ExitStack() as stack:
        for _ in range(turns):
            action = chooser.random()
            if action < 0.3 or not blocks:
                blocks.append(stack.enter_context(contextlib.ExitStack()))
                blocks[-1].enter_context(runtime.resident(*(view()[0] for _ in range(chooser.randint(1, 4)))))
            elif action < 0.4:
                blocks.pop(chooser.randrange(len(blocks))).close()
            elif action < 0.6:
                ours, theirs = view()
                assert_array_equal(runtime.fetch(ours), theirs, f"seed {seed}")
            elif action < 0.8:
                settle()
                ours, theirs = view()
                ours[...] = theirs[...] = numbers.integers(-9, 10, ours.shape)
                runtime.changed(ours)

            made, values = program(12)
            graph, tasks = _graph_of(made, arrays)
            own = [(task, value) for step, task, value in zip(made.steps, tasks, values, strict=True) if step.keep]
            kept = [(task, value) for task, value in own if _is_apart(value, model)]
            for _ in range(chooser.choice([0, 0, 1, 2])):
                inner = [program(chooser.randint(1, 5))[0] for _ in range(chooser.randint(1, 3))]
                graph.add(_continue, inner, *_marked(inner, arrays))
            if chooser.random() < 0.5:
                ours, theirs = view()
                theirs += 1
                graph.add(np.add, ours, 1, tg.write(ours))
                ours, theirs = view()
                kept.append((graph.add(tg.ops.relu, ours, on=kinds[0]), np.maximum(theirs, 0)))
            pending.append((runtime.submit(graph), kept))
    settle()
    assert_array_equal(arrays, model, f"seed {seed}")


def _is_apart(value, arrays):
    parts = value if isinstance(value, tuple) else [value]
    return not any(np.may_share_memory(part, array) for part in parts for array in arrays)
