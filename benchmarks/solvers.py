"""Whole device programs against ordinary pyopencl loops with the same kernels, on each OpenCL driver.

Times are warm. A program's first two laps, in which its arrays go to the device, are off the clock on both sides, and
so is bringing a solver's state home. Every value that a program yields is compared with the pyopencl loop's.
"""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import taskgraph as tg
from benchmarks.harness import WORKERS, Bench, Contender, Samples, expect_close, expect_equal, section, timed
from benchmarks.harness.opencl import Setup, setups
from benchmarks.workloads import opencl_solvers as programs
from benchmarks.workloads import opencl_stages as stages
from executors import CPUExecutor

Laps = Callable[[], Iterator[Any]]

_WARM_UP = 2  # laps


def _runtime(setup: Setup, **options: Any) -> tg.Runtime:
    return tg.Runtime(CPUExecutor(threads=WORKERS), setup.executor(), **options)


def _by_hand(setup: Setup, program: Any) -> Any:
    from benchmarks.peers import pyopencl_loops  # it imports pyopencl, which may not be installed

    return getattr(pyopencl_loops, type(program).__name__)(setup, program)


def _expect_all_close(values: Sequence[Any], expected: Sequence[Any]) -> None:
    expect_equal(len(values), len(expected))
    for value, wanted in zip(values, expected, strict=True):
        expect_close(value, wanted)


def _lapping(laps: Laps, expected: Sequence[Any], first: int, stop: int) -> Contender:
    """Times the laps from `first` up to `stop`."""

    def contender() -> float:
        values, times = [], [time.perf_counter()]
        for value in laps():
            times.append(time.perf_counter())
            values.append(value)
        _expect_all_close(values, expected)
        return times[stop] - times[first]

    return contender


def _report(bench: Bench, case: str, contenders: dict[str, Contender], count: int, unit: str, target: Any) -> None:
    result = bench.compare(case, contenders, count=count, unit=unit, rounds=9)
    bench.ratio(f"{case}: time over pyopencl's", result.speedup("pyopencl", over="taskgraph"), at_most=target)


def _against_pyopencl(
    bench: Bench, program: Any, kernels: int, target: float | None, *, ends_with_state: bool = True
) -> None:
    """`kernels` is the number in one lap."""
    for setup in setups(bench):
        peer = _by_hand(setup, program)
        expected = list(peer())
        laps = len(expected) - ends_with_state
        with _runtime(setup) as rt:
            sides = {"taskgraph": partial(program, rt), "pyopencl": peer}
            contenders = {name: _lapping(side, expected, _WARM_UP, laps) for name, side in sides.items()}
            _report(bench, setup.label, contenders, (laps - _WARM_UP) * kernels, "kernel", target)


def _fdtd(bench: Bench) -> programs.FDTD:
    return programs.FDTD(side=128, strips=4, steps=bench.size(50, quick=2), laps=bench.size(7, quick=3))


def _wave(bench: Bench) -> programs.Wave:
    return programs.Wave(*bench.size((256, 20, 12), quick=(16, 4, 3)))


def _chain(bench: Bench) -> programs.Chain:
    return programs.Chain(*bench.size((1000, 6), quick=(10, 3)))


@section
def fdtd(bench: Bench) -> None:
    """FDTD on 128x128 cells in four strips with halos, with a probe read every 50 steps."""
    program = _fdtd(bench)
    _against_pyopencl(bench, program, len(program.graph), 1.25)


@section
def cg(bench: Bench) -> None:
    """Conjugate gradients on 2,304 unknowns, in a host loop of `run` and `fetch`."""
    _against_pyopencl(bench, programs.ConjugateGradients(bench.size(48, quick=4)), 5, 1.5)


@section
def until(bench: Bench) -> None:
    """Conjugate gradients as one run with `until=`. The whole solve is on the clock, with its copies."""
    program = programs.ConjugateGradients(bench.size(48, quick=4))
    for setup in setups(bench):
        peer = _by_hand(setup, program)
        iterations, _ = expected = list(peer.until())
        with _runtime(setup) as rt:
            sides = {"taskgraph": partial(program.until, rt), "pyopencl": peer.until}
            contenders = {name: _lapping(side, expected, 0, 1) for name, side in sides.items()}
            _report(bench, setup.label, contenders, 6 * iterations, "kernel", 1.25)


@section
def wave(bench: Bench) -> None:
    """A wave on 256x256 cells in ping-pong buffers, with a row and a column set through views at each step."""
    program = _wave(bench)
    _against_pyopencl(bench, program, len(program.graph), None)


@section
def network(bench: Bench) -> None:
    """A diamond of dense layers on 64x128 inputs, with a CPU task in one branch, run once for each batch."""
    program = programs.Network(*bench.size((64, 128, 52), quick=(4, 8, 4)))
    _against_pyopencl(bench, program, 5, None, ends_with_state=False)


@section
def chain(bench: Bench) -> None:
    """A chain of 1,000 kernels on 1,024 floats, run again."""
    program = _chain(bench)
    _against_pyopencl(bench, program, len(program.graph), 1.1, ends_with_state=False)


@section
def stream(bench: Bench) -> None:
    """`rt.stream` of frames through a blur and a tone curve. The whole stream is on the clock."""
    cases = bench.size([(128, 256, 1.5), (512, 48, 1.1)], quick=[(16, 6, 1.5)])
    for setup, (side, count, target) in itertools.product(setups(bench), cases):
        program = programs.Frames(side, count)
        peer = _by_hand(setup, program)
        expected = list(peer())
        with _runtime(setup) as rt:
            sides = {"taskgraph": partial(program, rt), "pyopencl": peer}
            contenders = {name: _lapping(each, expected, 0, count) for name, each in sides.items()}
            _report(bench, f"{setup.label}, {side}x{side}", contenders, count, "frame", target)


def _subscribed(program: Any, rt: tg.Runtime) -> Iterator[Any]:
    """A lap ends only when a handler has had every one of its completions."""
    finished: list[tg.Event] = []
    with rt.events.subscribe(finished.append, tg.EventType.COMPUTE_FINISHED):
        for lap, value in enumerate(program(rt)):
            rt.events.flush()
            expect_equal(len(finished), len(program.graph) if lap < program.laps else 0)
            finished.clear()
            yield value


@section
def watched(bench: Bench) -> None:
    """Our own time with a subscriber to every completion, and with a trace, over our time without."""
    cases = {"FDTD": _fdtd(bench), "chain": _chain(bench)}
    for setup, (name, program) in itertools.product(setups(bench), cases.items()):
        case, expected, kernels = f"{setup.label}, {name}", list(_by_hand(setup, program)()), len(program.graph)
        with _runtime(setup) as plain, _runtime(setup) as heard, _runtime(setup, trace=True) as traced:
            sides = {
                "unwatched": partial(program, plain),
                "a subscriber": partial(_subscribed, program, heard),
                "a trace": partial(program, traced),
            }
            contenders = {name: _lapping(side, expected, _WARM_UP, program.laps) for name, side in sides.items()}
            result = bench.compare(case, contenders, count=(program.laps - _WARM_UP) * kernels, unit="kernel", rounds=5)
            expect_equal(sum(span.kind == "compute" for span in traced.run(program.graph).trace.spans), kernels)
        for way in ("a subscriber", "a trace"):
            bench.ratio(f"{case}: with {way}, over without", result.speedup("unwatched", over=way), at_most=1.4)


def _calls_in_first_run(setup: Setup, make: Callable[[], Any]) -> float:
    """Calls of Python and C functions for each kernel, on every thread, in the first lap of a new program."""
    calls = itertools.count()

    def count(frame: Any, event: str, argument: Any) -> None:
        if event in ("call", "c_call"):
            next(calls)

    program = make()
    threading.setprofile(count)  # only threads that start from now on get it
    try:
        with _runtime(setup) as rt:
            warming = make()(rt)  # another graph, on other arrays, builds the kernels
            next(warming)
            warming.close()
            laps, before = program(rt), next(calls)
            sys.setprofile(count)
            value = next(laps)
            sys.setprofile(None)
            made = next(calls) - before
            laps.close()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    expect_close(value, next(_by_hand(setup, program)()))
    return made / len(program.graph)


@section
def first_run(bench: Bench) -> None:
    """Function calls for each kernel in a graph's first run, which plans and lowers it."""
    # Each target is a third of the fewest calls that any setup made, on CPython 3.11, when every task was decided on
    # its own: 916, 707 and 375.
    cases = {"FDTD": (_fdtd, 305), "wave": (_wave, 235), "chain": (_chain, 125)}
    for setup, (name, (make, target)) in itertools.product(setups(bench), cases.items()):
        calls = Samples((_calls_in_first_run(setup, partial(make, bench)),))
        bench.ratio(f"{setup.label}, {name}: calls a kernel", calls, at_most=target, unit=" calls")


def _each(count: int, work: Callable[[], Any], expected: Any) -> Contender:
    whole = timed(work, check=lambda result: expect_equal(result, expected))
    return lambda: whole() / count


def _tasks(rt: tg.Runtime, count: int) -> Contender:
    return _each(count, lambda: next(programs.Chain(count, laps=1)(rt)), np.arange(1024) + count)


def _windows(rt: tg.Runtime, count: int) -> Contender:
    """Each window overlaps the 255 after it."""
    signal = np.arange(count + 255, dtype=np.float32)

    def work() -> list[Any]:
        g = tg.Graph("windows")
        tasks = [g.add(stages.step, signal[i : i + 256], on="gpu") for i in range(count)]
        run = rt.run(g)
        return [run[task][0] for task in tasks]

    return _each(count, work, signal[:count] + 1)


def _rows(rt: tg.Runtime, count: int) -> Contender:
    def work() -> Any:
        g, table = tg.Graph("rows"), np.zeros((count, 100), np.float32)
        whole = g.add(stages.step, table, on="gpu")
        for i in range(count):
            g.add(programs.fill, i, whole[i], on="gpu")
        last = g.add(stages.step, whole, on="gpu")
        return rt.run(g)[last][:, -1]

    return _each(count, work, np.arange(count) + 1)


def _residents(rt: tg.Runtime, count: int) -> Contender:
    """One block holds them all, and one in ten is written by a run of its own."""

    def work() -> list[Any]:
        arrays = [np.zeros(16, np.float32) for _ in range(count)]
        with rt.resident(*arrays):
            for array in arrays[::10]:
                g = tg.Graph("one task")
                g.add(programs.fill, 1, array, on="gpu")
                rt.run(g)
        return [array[0] for array in arrays]

    return _each(count, work, np.arange(count) % 10 == 0)


@section
def scaling(bench: Bench) -> None:
    """Ten times the device tasks, views and resident arrays, in new graphs that are built and run."""
    cases = {
        "a chain": (_tasks, 200, "task"),
        "sliding windows read": (_windows, 50, "view"),
        "rows of a device array written": (_rows, 50, "view"),
        "a resident block": (_residents, 200, "array"),
    }
    for setup, (name, (make, full, unit)) in itertools.product(setups(bench), cases.items()):
        count = bench.size(full, quick=2)
        with _runtime(setup) as rt:
            small, large = make(rt, count), make(rt, 10 * count)
            bench.growth(f"{setup.label}, {name}, N = {count}", small, large, unit=unit, rounds=3)
