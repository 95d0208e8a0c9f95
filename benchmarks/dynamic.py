"""What a continuation costs, and whether long loops and streams take flat memory."""

import operator
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import taskgraph as tg
from benchmarks.harness import WORKERS, Bench, Missing, expect_equal, section, timed
from benchmarks.harness.figures import Figure, Samples
from benchmarks.workloads import values
from benchmarks.workloads.shapes import chain
from executors import CPUExecutor

_STATUS = Path("/proc/self/status")


def _loop(left: int, value: int) -> Any:
    return tg.Graph().add(_loop, left - 1, values.combine(value)) if left else value


def _fibonacci(n: int) -> Any:
    if n < 2:
        return n
    g = tg.Graph()
    return g.add(operator.add, g.add(_fibonacci, n - 1), g.add(_fibonacci, n - 2))


def _value(runtime: tg.Runtime, function: Callable[..., Any], *arguments: Any) -> Any:
    g = tg.Graph()
    task = g.add(function, *arguments)
    return runtime.run(g)[task]


@section
def continuations(bench: Bench) -> None:
    """A loop of continuations, building each graph included, against a chain of Dask's threaded tasks."""
    turns, depth = bench.size((4096, 17), quick=(64, 6))
    (expected,) = chain(values.combine, turns)
    numbers = [0, 1]
    while len(numbers) < depth + 2:
        numbers.append(numbers[-1] + numbers[-2])
    on_dask = timed(
        partial(values.with_dask, chain, values.combine, turns, WORKERS),
        check=partial(expect_equal, expected=[expected]),
    )
    with tg.Runtime(CPUExecutor(threads=WORKERS)) as runtime:
        contenders = {
            "a continuation": timed(
                partial(_value, runtime, _loop, turns, 0), check=partial(expect_equal, expected=expected)
            ),
            "a Dask task": on_dask if find_spec("dask") else Missing("install it with `pip install dask`"),
        }
        result = bench.compare("loop", contenders, count=turns, unit="turn", rounds=5)
        bench.ratio(
            "a continuation's time over a Dask task's",
            result.speedup("a Dask task", over="a continuation"),
            at_most=0.2,
        )
        recursion = timed(
            partial(_value, runtime, _fibonacci, depth), check=partial(expect_equal, expected=numbers[depth])
        )
        bench.compare(
            "Fibonacci", {"taskgraph": recursion}, count=numbers[depth + 1] - 1, unit="graph of three", rounds=5
        )


def _resident_kib() -> int:
    return int(_STATUS.read_text().split("VmRSS:")[1].split()[0])


@section
def memory(bench: Bench) -> None:
    """Resident memory at the end of a long loop and a long stream, over that after the first tenth."""
    length = bench.size(1_000_000, quick=200)
    bench.note(f"{length:,} turns, and as many items")
    sizes: list[int] = []

    def note(step: int) -> None:
        if step in (length // 10, length - 1) and _STATUS.exists():
            sizes.append(_resident_kib())

    def growth() -> Figure:
        return Samples((sizes.pop() / sizes.pop(),)) if sizes else Missing("it needs Linux's /proc")

    def turn(step: int) -> Any:
        note(step)
        g = tg.Graph()  # two tasks, so that each turn is planned and run as a graph
        return g.add(turn, g.add(operator.add, step, 1)) if step < length else step

    with tg.Runtime(CPUExecutor(threads=WORKERS)) as runtime:
        expect_equal(_value(runtime, turn, 0), length)
        bench.ratio("growth over the loop", growth(), at_most=1.02)

        g, total = tg.Graph(), 0
        doubled = g.add(operator.mul, g.input("x"), 2)
        for step, run in enumerate(runtime.stream(g, ({"x": x} for x in range(length)))):
            total += run[doubled]
            note(step)
        expect_equal(total, length * (length - 1))
        bench.ratio("growth over the stream", growth(), at_most=1.02)
