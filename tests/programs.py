"""Seeded random programs over overlapping views, and the plain NumPy loop that says what they must give.

    program = Program(seed, kinds=("cpu", "npu"))
    program.check(runtime)      # runs it, and compares every array and kept value
    program.disturb()           # the host changes the arrays

Values are float32, and each step rounds once, so every device must give exactly the same result.
"""

import math
import random
from typing import NamedTuple

import numpy as np
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import opencl

SIDE = 8
ARRAYS = 3
SHAPES = [(4, 4), (4, 4), (4, 4), (8, 8), (2, 4), (8,), (4,), (16,), (), (0, 4)]


@tg.op
def take_away(x: tg.In, y: tg.InOut):
    y[...] = y - x


@tg.op(out=lambda a, b: a)
def sum_and_difference(a: tg.In, b: tg.In, total: tg.Out, difference: tg.Out):
    total[...], difference[...] = a + b, a - b


for _op, _parameters, _body in [
    (take_away, "__global const float *x, __global float *y", "y[i] -= x[i];"),
    (
        sum_and_difference,
        "__global const float *a, __global const float *b, __global float *t, __global float *d",
        "t[i] = a[i] + b[i]; d[i] = a[i] - b[i];",
    ),
]:
    _op.register("gpu", opencl.Kernel(f"__kernel void f({_parameters}) {{ size_t i = get_global_id(0); {_body} }}"))
    _op.register("npu", _op.reference)
    _op.register("fpga", _op.reference)


def snapshot(x):
    return np.array(x)


def negate(x):
    x[...] = -x


def fill(x, value):
    x[...] = value


class View(NamedTuple):
    """A view of one of the arrays: `flat` or as a matrix, indexed, then perhaps transposed and broadcast."""

    array: int
    flat: bool
    key: tuple
    transposed: bool = False
    broadcast: tuple | None = None

    def of(self, arrays):
        base = arrays[self.array]
        view = (base.reshape(-1) if self.flat else base)[self.key]
        view = view.T if self.transposed else view
        return view if self.broadcast is None else np.broadcast_to(view, self.broadcast)


class Value(NamedTuple):
    """An earlier step's value, indexed by each of `keys` in turn."""

    step: int
    keys: tuple = ()


class Step(NamedTuple):
    fn: object
    arguments: tuple  # of (View, Value or number; mark or None)
    on: object
    keep: bool


class Program:
    def __init__(self, seed, kinds=("cpu", "gpu", "npu", "fpga"), length=40):
        self.seed = seed
        self.kinds = tuple(kinds)
        self.steps = []
        self._random = random.Random(seed)
        self._numbers = np.random.default_rng(seed)
        self._values = {}  # by shape, the arrays that steps have made
        self._views = {}  # by shape; reusing a view is what lets its replica be reused
        self._on = self.kinds[0]
        self._shape = SHAPES[0]
        for _ in range(length):
            self._add_step()
        self.arrays = [np.zeros((SIDE, SIDE), np.float32) for _ in range(ARRAYS)]
        self.disturb()
        self.graph = tg.Graph(f"program {seed}")
        self.tasks = []
        for step in self.steps:
            arguments = [
                (mark or (lambda x: x))(_resolve(argument, self.arrays, self.tasks))
                for argument, mark in step.arguments
            ]
            self.tasks.append(self.graph.add(step.fn, *arguments, on=step.on, keep=step.keep))

    def disturb(self):
        for array in self.arrays:
            array[...] = self._numbers.integers(-9, 10, array.shape)

    def expected(self, steps=None):
        """The arrays and the values after a plain loop over copies of the arrays. `steps` picks those that run."""
        arrays, values = [array.copy() for array in self.arrays], []
        for number, step in enumerate(self.steps):
            if steps is None or number in steps:
                values.append(step.fn(*[_resolve(argument, arrays, values) for argument, _ in step.arguments]))
            else:
                values.append(None)
        return arrays, values

    def check(self, runtime):
        arrays, values = self.expected()
        run = runtime.run(self.graph)
        assert_array_equal(self.arrays, arrays, f"seed {self.seed}")
        for step, task, value in zip(self.steps, self.tasks, values, strict=True):
            if step.keep:
                assert_array_equal(run[task], value, f"seed {self.seed}, task {task.name}", strict=True)
        return run

    def _add_step(self):
        chance, choice = self._random.random, self._random.choice
        if chance() < 0.4:  # stretches on one device and one shape make chains, which run ahead
            several = tuple(self._random.sample(self.kinds, min(2, len(self.kinds))))
            self._on = choice([*self.kinds, *self.kinds, several, None])
        if chance() < 0.3:
            self._shape = choice(SHAPES)
        shape, on, number = self._shape, self._on, len(self.steps)
        fn = choice(
            [tg.ops.add, tg.ops.add, tg.ops.relu, take_away, sum_and_difference, choice([snapshot, negate, fill])]
        )
        made = []
        if fn is snapshot:
            arguments, on, made = [(self._operand(shape), None)], None, [Value(number)]
        elif fn is negate:
            arguments, on = [(self._operand(shape, written=True), tg.update)], None
        elif fn is fill:
            arguments, on = [(self._operand(shape, written=True), tg.write), (number, None)], None
        elif fn is take_away:
            arguments = [(self._operand(shape), None), (self._operand(shape, written=True), None)]
            made = [Value(number)]
        else:
            arguments = [(self._operand(shape), None) for _ in range(1 if fn is tg.ops.relu else 2)]
            made = [Value(number, (0,)), Value(number, (1,))] if fn is sum_and_difference else [Value(number)]
            if fn is not sum_and_difference and chance() < 0.6:
                arguments.append((self._operand(shape, written=True), None))
        self._values.setdefault(shape, []).extend(made)
        self.steps.append(Step(fn, tuple(arguments), on, keep=bool(made) and chance() < 0.3))

    def _operand(self, shape, written=False):
        chance, choice = self._random.random, self._random.choice
        if shape in self._values and self._values[shape] and chance() < 0.35:
            value = choice(self._values[shape][-4:])
            return value._replace(keys=(*value.keys, slice(None, None, -1))) if shape and chance() < 0.2 else value
        if len(shape) == 2 and shape[0] and not written and chance() < 0.1:
            return self._view(shape[1:])._replace(broadcast=shape)
        views = self._views.setdefault(shape, [])
        if not views or chance() < 0.4:
            views.append(self._view(shape))
            return views[-1]
        return choice(views)

    def _view(self, shape):
        array, chance = self._random.randrange(ARRAYS), self._random.random
        if len(shape) == 2:
            transposed = chance() < 0.3
            return View(
                array, False, tuple(self._slice(n, SIDE) for n in shape[:: -1 if transposed else 1]), transposed
            )
        if math.prod(shape) > SIDE or (shape and chance() < 0.3):
            return View(array, True, (self._slice(shape[0], SIDE * SIDE),))
        key = [self._random.randrange(SIDE), self._slice(shape[0], SIDE) if shape else self._random.randrange(SIDE)]
        self._random.shuffle(key)
        return View(array, False, (*key, ...))

    def _slice(self, length, limit):
        if not length:
            return slice(0, 0)
        step = self._random.choice([step for step in (1, 1, 2, 3) if (length - 1) * step < limit])
        first = self._random.randrange(limit - (length - 1) * step)
        last = first + (length - 1) * step
        return (
            slice(last, first - 1 if first else None, -step)
            if self._random.random() < 0.3
            else slice(first, last + 1, step)
        )


def _resolve(argument, arrays, values):
    if isinstance(argument, View):
        return argument.of(arrays)
    if not isinstance(argument, Value):
        return argument
    value = values[argument.step]
    for key in argument.keys:
        value = value[key]
    return value
