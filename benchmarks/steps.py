"""Steps that are written once, against the same steps written by hand for each device, and against array libraries.

taskgraph's side is a whole `rt.run` of several passes. The hand-written side is bare calls, or bare enqueues and one
wait. Arrays are on the device already for both, and every result is compared with NumPy's or with numba's.
"""

import importlib
import inspect
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import taskgraph as tg
from benchmarks.harness import Bench, Contender, Missing, Samples, WrongResult, section, timed
from benchmarks.harness.opencl import Setup, setups
from benchmarks.workloads import steps as workloads
from benchmarks.workloads.steps import Case
from examples import fdtd as example
from executors import CPUExecutor

_BY_HAND = 1.25


def _passes(bench: Bench) -> int:
    return bench.size(10, quick=1)


def _checked(work: Callable[[], Any], expected: Any) -> Contender:
    """`work` returns its result, or a function that fetches it."""

    def check(result: Any) -> None:
        if not np.allclose(result() if callable(result) else result, expected, rtol=2e-3, atol=1e-4):
            raise WrongResult("it differs from the expected result")

    return timed(work, check=check)


def _repeated(passes: int, call: Callable[[], Any], result: Any = None) -> Callable[[], Any]:
    def work() -> Any:
        for _ in range(passes):
            value = call()
        return value if result is None else result

    return work


def _with_own_output(case: Case) -> list[Any]:
    return [*case.arrays[:-1], case.arrays[-1].copy()]


def _expected(case: Case) -> Any:
    """Python is too slow for the kernels' own bodies."""
    arrays = _with_own_output(case)
    (case.step if case.in_jax else case.in_numba)(*arrays)
    return arrays[-1]


def _in_taskgraph(rt: tg.Runtime, step: Any, arrays: list[Any], on: str, passes: int) -> Callable[[], Any]:
    g = tg.Graph()
    g.add(step, *arrays, on=on)
    return partial(_run, rt, g, passes, arrays[-1])


def _run(rt: tg.Runtime, g: tg.Graph, passes: int, out: Any) -> Callable[[], Any]:
    rt.run(g, repeat=passes)
    return partial(rt.fetch, out)


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def _in_libraries(case: Case, passes: int, expected: Any) -> dict[str, Contender | Missing]:
    """Each on as many threads as it chooses, except for numexpr, which is given one as taskgraph is."""
    if case.in_jax is None:
        return {}
    arrays, absent = _with_own_output(case), Missing("install the `peers` extra")
    found: dict[str, Contender | Missing] = {
        "NumPy": _checked(_repeated(passes, partial(case.step, *arrays), arrays[-1]), expected),
        "numexpr": absent,
        "JAX": absent,
    }
    if (numexpr := _library("numexpr")) is not None:
        numexpr.set_num_threads(1)
        own = _with_own_output(case)
        found["numexpr"] = _checked(
            _repeated(passes, partial(case.in_numexpr, numexpr.evaluate, *own), own[-1]), expected
        )
    if (jax := _library("jax")) is not None:
        compiled = jax.jit(case.in_jax)
        placed = [jax.device_put(array, jax.devices("cpu")[0]) for array in case.arrays]
        found["JAX"] = _checked(_repeated(passes, lambda: compiled(*placed).block_until_ready()), expected)
    return found


@section
def cpu(bench: Bench) -> None:
    """On one thread: against hand-written numba, with NumPy, numexpr and JAX beside them."""
    passes, side = _passes(bench), bench.size(2048, quick=64)
    with tg.Runtime(CPUExecutor(threads=1)) as rt:
        for case in workloads.cases(side):
            expected, ours, theirs = _expected(case), _with_own_output(case), _with_own_output(case)
            contenders = {
                "taskgraph": _checked(_in_taskgraph(rt, case.step, ours, "cpu", passes), expected),
                "numba by hand": _checked(_repeated(passes, partial(case.in_numba, *theirs), theirs[-1]), expected),
            }
            contenders |= _in_libraries(case, passes, expected)
            result = bench.compare(case.name, contenders, count=passes, unit="step")
            over = result.speedup("numba by hand", over="taskgraph")
            bench.ratio(f"{case.name}: time over hand-written numba's", over, at_most=_BY_HAND)
            if case.step is workloads.stencil:
                bench.ratio(
                    f"stencil on {side}x{side}: speed over NumPy's",
                    result.speedup("taskgraph", over="NumPy"),
                    at_least=3,
                )


@section
def opencl(bench: Bench) -> None:
    """On each OpenCL driver: against hand-written OpenCL C, with pyopencl.array beside them."""
    passes = _passes(bench)
    for setup in (each for each in setups(bench) if not each.in_place):
        from benchmarks.peers import pyopencl_steps as peers  # it imports pyopencl, which may not be installed

        by_hand = peers.ByHand(setup.device)
        with tg.Runtime(setup.executor()) as rt:
            for case in workloads.cases(bench.size(2048, quick=64)):
                expected, arrays, label = _expected(case), _with_own_output(case), f"{setup.label}, {case.name}"
                work = {
                    "taskgraph": _in_taskgraph(rt, case.step, arrays, "gpu", passes),
                    "OpenCL C by hand": by_hand.kernels(case, passes),
                }
                if case.in_arrays is not None and _library("mako") is not None:  # which its reductions need
                    work["pyopencl.array"] = by_hand.arrays(case, passes)
                with rt.resident(*arrays):
                    contenders = {name: _checked(each, expected) for name, each in work.items()}
                    result = bench.compare(label, contenders, count=passes, unit="step")
                over = result.speedup("OpenCL C by hand", over="taskgraph")
                bench.ratio(f"{label}: time over hand-written OpenCL C's", over, at_most=_BY_HAND)


@section
def fusion(bench: Bench) -> None:
    """Five element-wise tasks, against one step that does all five."""
    passes = _passes(bench)
    x, y, out = np.random.default_rng(0).random((3, bench.size(1 << 22, quick=100)), np.float32)
    expected = workloads.all_five(x, y)
    places: dict[str, tuple[Any, str]] = {"CPU": (partial(CPUExecutor, threads=1), "cpu")}
    places |= {setup.label: (setup.executor, "gpu") for setup in setups(bench) if not setup.in_place}
    for label, (executor, on) in places.items():
        g, value = tg.Graph(), x
        for step in workloads.FIVE[:-1]:
            value = g.add(step, value, y, on=on)
        g.add(workloads.FIVE[-1], value, y, out, on=on)
        with tg.Runtime(executor()) as rt, rt.resident(x, y, out):
            work = {
                "five tasks": partial(_run, rt, g, passes, out),
                "fused by hand": _in_taskgraph(rt, workloads.all_five, [x, y, out], on, passes),
            }
            result = bench.compare(
                label, {name: _checked(each, expected) for name, each in work.items()}, count=passes, unit="pass"
            )
        bench.ratio(f"{label}: time over one task's", result.speedup("fused by hand", over="five tasks"), at_most=1.3)


def _lines(*definitions: Any) -> int:
    """Without blank lines and comments."""
    texts = [each if isinstance(each, str) else inspect.getsource(inspect.unwrap(each)) for each in definitions]
    return sum(bool(line.partition("#")[0].strip()) for text in texts for line in text.splitlines())


def _solving(simulate: Callable[..., None], start: Any, steps: int, expected: Any) -> Contender:
    fields = [field.copy() for field in start]

    def work() -> Any:
        simulate(*fields, steps)
        return fields

    def reset() -> None:
        for field, initial in zip(fields, start, strict=True):
            field[...] = initial

    def check(result: Any) -> None:
        if not np.allclose(result, expected, atol=1e-3):
            raise WrongResult("the fields differ from NumPy's")

    return timed(work, check=check, reset=reset)


@section
def fdtd(bench: Bench) -> None:
    """examples/fdtd.py against its twin in pyopencl, from the fields' upload to their return."""
    found: list[Setup] = [each for each in setups(bench) if not each.in_place]
    if not found:
        return
    from benchmarks.peers import pyopencl_fdtd as twin  # it imports pyopencl, which may not be installed

    ours, theirs = _lines(example.step_h, example.step_e, example.simulate), _lines(twin.SOURCE, twin.Solver)
    bench.note(f"{ours} lines against {theirs}, without imports, blank lines and comments")
    bench.ratio("lines over the twin's", Samples((ours / theirs,)), at_most=0.5)
    for side, steps in bench.size([(128, 1000), (1024, 100)], quick=[(16, 3)]):
        start = np.zeros((3, side, side), np.float32)
        start[0] = 1 + np.sin(np.linspace(0, 4 * math.pi, side * side)).reshape(side, side) ** 2
        start[1:] = np.random.default_rng(0).random((2, side, side))  # zeros would decay into slow subnormal numbers
        ez, hx, hy = expected = start.copy()
        for _ in range(steps):
            example.step_h(ez, hx, hy)
            example.step_e(hx, hy, ez)
        for setup in found:
            with warnings.catch_warnings(action="ignore"):  # pyopencl warns of any chatter from a compiler
                solver = twin.Solver(setup.device)
            with tg.Runtime(setup.executor()) as rt:
                sides = {"taskgraph": partial(example.simulate, rt), "pyopencl": solver.simulate}
                contenders = {name: _solving(each, start, steps, expected) for name, each in sides.items()}
                label = f"{setup.label}, {side}x{side}"
                result = bench.compare(label, contenders, count=steps, unit="step")
            bench.ratio(f"{label}: time over the twin's", result.speedup("pyopencl", over="taskgraph"), at_most=1)
