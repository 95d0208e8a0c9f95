"""Random programs, run again and again while the host changes all that it may, equal a NumPy loop."""

import contextlib
import random
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor, opencl
from taskgraph.offload.replay.guards import ArgumentGuards, ReplicaGuard
from taskgraph.placement.choices import Choices
from tests.helpers import PATIENCE
from tests.programs import Program, _resolve
from tests.sessions import Tiled


def gpu_kernel(parameters, body, **options):
    return opencl.Kernel(f"__kernel void f({parameters}) {{ size_t i = get_global_id(0); {body} }}", **options)


@tg.op(out=lambda x, factor: x)
def scale(x: tg.In, factor: float, out: tg.Out):
    out[...] = x * np.float32(factor)


@tg.op(out=lambda x, count: ((count,), x.dtype))
def head(x: tg.In, count: int, out: tg.Out):
    out[...] = x.reshape(-1)[:count]


scale.register("gpu", gpu_kernel("__global const float *x, float k, __global float *y", "y[i] = x[i] * k;"))
head.register("gpu", gpu_kernel("__global const float *x, int n, __global float *y", "y[i] = x[i];"))
for _op in (scale, head):
    _op.register("npu", _op.reference)


class Session:
    """One random program, and beside it a few tasks for each thing that can change between runs."""

    def __init__(self, seed, on, with_cpu):
        self.seed, self.on, self.random, self.numbers = seed, on, random.Random(seed), np.random.default_rng(seed)
        self.program = (Tiled if seed % 2 else Program)(seed, (on, on, on, "cpu") if with_cpu else (on,), length=8)
        self.arrays, self.graph = self.program.arrays, self.program.graph
        self.model = [array.copy() for array in self.arrays]
        self.captured = self.grid(16).reshape(4, 4).copy()
        self.inputs = {"x": self.grid(16).reshape(4, 4), "factor": 2.0, "count": 3, "number": 1.0}
        self.aliases, self.shift, self.mishap, self.run = False, 0, None, None
        self.submitted = threading.Event()

        @tg.op(out=lambda x: x)
        def shifted(x: tg.In, out: tg.Out):
            out[...] = x + self.shift

        @tg.op
        def tripwire(x: tg.In):
            pass

        self.shifted, self.extras = shifted, []
        self.register()
        tripwire.register("npu", self.trip)
        tripwire.register("gpu", opencl.Routine(self.trip))
        x, factor, count, number = map(self.graph.input, self.inputs)
        self.add(shifted, self.add(tg.ops.add, x, number))
        self.add(tg.ops.relu, self.captured)
        for array in self.arrays[:2]:
            self.add(tg.ops.relu, array, after=self.program.tasks)
        if seed % 4 < 2:
            self.add(head, self.add(scale, x, factor), count)
        self.free, self.overwritten = self.grid(16), self.grid(16)
        self.model_overwritten = self.overwritten.copy()
        if with_cpu:  # the value is sometimes the very array that a device then overwrites
            value = self.add(lambda a: a if self.aliases else a.copy(), self.overwritten, on="cpu")
            self.add(tg.ops.add, value, self.add(tg.ops.relu, self.free, self.overwritten, after=[value]))
        if seed % 3 == 0:
            first, second = sorted(self.random.sample(range(len(self.program.tasks)), 2))
            wire = self.graph.add(tripwire, self.captured, on=on, after=[self.program.tasks[first]])
            self.graph.edge(wire, self.program.tasks[second])

    def grid(self, count):
        return self.numbers.integers(-9, 10, count).astype(np.float32)

    def add(self, function, *arguments, on=None, after=()):
        task = self.graph.add(function, *arguments, on=on or self.on, keep=True, after=after)
        self.extras.append((task, function, arguments))
        return task

    def register(self):
        shift = self.shift = self.random.choice([n for n in range(3) if n != self.shift])
        self.shifted.register("npu", lambda x, out: np.add(x, shift, out))
        self.shifted.register(
            "gpu", gpu_kernel("__global const float *x, __global float *y", f"y[i] = x[i] + {shift};")
        )

    def trip(self, *arguments):
        if self.mishap == "failure":
            raise ValueError("tripped")
        if self.mishap == "cancel" and self.submitted.wait(PATIENCE):
            self.run.cancel()

    def change(self, rt, blocks):
        choice, inputs = self.random.choice, self.inputs
        match self.random.randrange(12):
            case 0 | 1:
                index, key = self.random.randrange(len(self.arrays)), choice([..., np.s_[2:5], np.s_[:, 3]])
                self.arrays[index][key] = self.model[index][key] = self.grid(self.model[index][key].shape)
                rt.changed(self.arrays[index][key])
            case 2:
                inputs["x"] = choice([np.array, np.transpose, np.flipud])(
                    self.grid(16).reshape(choice([(4, 4), (2, 8)]))
                )
            case 3:
                self.captured.resize(choice([(4, 4), (8, 2)]), refcheck=False)
            case 4:
                inputs.update(factor=choice([2.0, -3.0, 0.5]), count=8 - inputs["count"], number=choice([1.0, 4.0]))
            case 5:
                self.aliases = not self.aliases
            case 6:
                self.register()
            case 7:
                blocks.close()
                blocks.enter_context(rt.resident(*self.random.sample(self.arrays, choice([0, 2, 3, 3]))))
            case 8:
                index, key = self.random.randrange(len(self.arrays)), choice([..., np.s_[1, 1:2], np.s_[1, 1:2]])
                assert_array_equal(rt.fetch(self.arrays[index][key]), self.model[index][key], f"seed {self.seed}")
        inputs["x"] = inputs["x"].copy(order="K") if self.random.random() < 0.5 else inputs["x"]
        inputs["x"][...] = self.grid(inputs["x"].shape)
        self.mishap = choice([None] * 6 + ["failure", "cancel"]) if self.seed % 3 == 0 else None

    def run_once(self, rt):
        self.submitted.clear()
        try:
            if self.mishap is None:
                self.run = rt.run(self.graph, self.inputs)
            else:
                self.run = rt.submit(self.graph, self.inputs, keep_going=self.random.random() < 0.5)
                self.submitted.set()
                self.run.wait(PATIENCE)
        except (tg.RunError, tg.Cancelled):
            assert self.mishap is not None, self.run.error
        self.follow_with_the_model()

    def follow_with_the_model(self):
        run, values, note = self.run, [], f"seed {self.seed}"
        for step, task in zip(self.program.steps, self.program.tasks, strict=True):
            is_done = run.state(task) == "done"
            values.append(step.fn(*[_resolve(x, self.model, values) for x, _ in step.arguments]) if is_done else None)
        for step, task, value in zip(self.program.steps, self.program.tasks, values, strict=True):
            is_apart = isinstance(value, np.ndarray) and not any(np.may_share_memory(value, x) for x in self.model)
            if step.keep and is_apart:
                assert_array_equal(run[task], value, note, strict=True)
        twins = {id(ours): theirs for ours, theirs in zip(self.arrays, self.model, strict=True)}
        twins[id(self.overwritten)] = self.model_overwritten
        known = {self.graph[name].name: value for name, value in self.inputs.items()}
        for task, function, arguments in self.extras:
            if run.state(task) == "done":
                given = [known[x.name] if isinstance(x, tg.Task) else x for x in arguments]
                given = [twins.get(id(x), x) for x in given]
                known[task.name] = function(*given)
        for task, _, _ in self.extras:
            if task.name in known:
                assert_array_equal(run[task], known[task.name], note, strict=True)

    def check(self, rt, turns=20):
        with contextlib.ExitStack() as blocks:
            blocks.enter_context(rt.resident(*self.arrays[: self.seed % 4]))
            for _ in range(turns):
                self.free[...] = self.grid(16)
                self.run_once(rt)
                self.change(rt, blocks)
                if max(np.abs(array).max() for array in self.model) > 1e5:  # keeps the arithmetic exact
                    for ours, theirs in zip(self.arrays, self.model, strict=True):
                        ours[...] = theirs[...] = self.grid(ours.shape)
                        rt.changed(ours)
        assert_array_equal(self.arrays, self.model, f"seed {self.seed}")


@pytest.mark.parametrize("trace", [False, True], ids=["untraced", "traced"])
@pytest.mark.parametrize("memory", [None, 1536], ids=["roomy", "cramped"])
def test_reruns_equal_a_loop_and_reuse_their_recordings(device, on, trace, memory, replays):
    seeds = range(6 * trace, 6 * trace + 7)
    with tg.Runtime(CPUExecutor(threads=2), device(streams=2, memory=memory), trace=trace) as rt:
        for seed in seeds:
            Session(seed, on, with_cpu=seed % 5 < 2).check(rt)
    assert len(replays) > (2 if memory else 8) * len(seeds)


@pytest.mark.parametrize(
    ("owner", "guard"),
    [(ArgumentGuards, name) for name in ("captured", "layouts", "numbers", "aliasing")]
    + [(ReplicaGuard, "replicas"), (Choices, "is_current")],
)
def test_every_guard_is_needed(owner, guard, monkeypatch):
    check = getattr(owner, guard)
    monkeypatch.setattr(owner, guard, lambda *arguments: check(*arguments) or True)
    with pytest.raises(AssertionError), tg.Runtime(CPUExecutor(threads=2), NPUExecutor()) as rt:
        for seed in range(12):
            Session(seed, "npu", with_cpu=seed % 5 < 2).check(rt)
