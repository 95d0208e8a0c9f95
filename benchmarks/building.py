"""What it costs to say what to run: adding tasks on views of arrays, inferring their order, and compiling the graph."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

import taskgraph as tg
from benchmarks.harness import WORKERS, Bench, Contender, Missing, expect_equal, section, timed
from benchmarks.peers import launch
from benchmarks.workloads import bulk
from executors import CPUExecutor

Array = NDArray[Any]
TILE = 4


def multiply(a: Array, b: Array, c: Array) -> None:
    """Touches only the tiles' corners, in a way that depends on the order of the calls."""
    c[0, 0] = (3 * c[0, 0] + a[0, 0] * b[0, 0]) % 1_000_003


def _tiled_matrices(side: int) -> tuple[Array, list[list[list[Array]]]]:
    """The last of three matrices, and the tiles of all three."""
    width = side * TILE
    matrices = [np.arange(first, first + width**2).reshape(width, width) for first in range(3)]
    return matrices[-1], [[np.hsplit(rows, side) for rows in np.vsplit(matrix, side)] for matrix in matrices]


@section
def views(bench: Bench) -> None:
    """Building and compiling a tiled product, three known views a task, against StarPU's insert in C++."""
    side = bench.size(24, quick=3)
    order = [(i, j, k) for k, i, j in itertools.product(range(side), repeat=3)]
    bench.note(f"{len(order):,} tasks on {3 * side**2:,} tiles. The clock stops when `submit` returns")
    expected, (a, b, c) = _tiled_matrices(side)
    for i, j, k in order:
        multiply(a[i][k], b[k][j], c[i][j])

    with tg.Runtime(CPUExecutor(threads=WORKERS)) as runtime, launch.peers(bench, "StarPU") as peers:
        starpu = peers["StarPU"]

        def on_taskgraph(function: Callable[..., None]) -> float:
            product, (a, b, c) = _tiled_matrices(side)
            start = time.perf_counter()
            graph = tg.Graph("product")
            for i, j, k in order:
                graph.add(function, a[i][k], b[k][j], tg.update(c[i][j]))
            run = runtime.submit(graph)
            seconds = time.perf_counter() - start
            run.wait()
            expect_equal(product, expected)
            return seconds

        def on_starpu() -> float:
            seconds, checksum = starpu.ask("insert", side).split()
            expect_equal(int(checksum), expected.sum())
            return float(seconds)

        compiled = numba.njit(multiply)
        contenders = {
            "taskgraph, Python tasks": lambda: on_taskgraph(multiply),
            "taskgraph, compiled tasks": lambda: on_taskgraph(compiled),
            "StarPU": starpu if isinstance(starpu, Missing) else on_starpu,
        }
        result = bench.compare("tiled product", contenders, count=len(order), unit="task")
    for kind in ("Python tasks", "compiled tasks"):
        bench.ratio(f"{kind}: time over StarPU's", result.speedup("StarPU", over=f"taskgraph, {kind}"), at_most=2)


# A pattern gives, for about so many tasks, the shape of an array and a function that yields each task's arguments.
Calls = Callable[[Array], Iterator[tuple[Array, Array, int]]]
Pattern = Callable[[int], tuple[tuple[int, ...], Calls]]
_CONSTANT = np.ones(1, np.uint8)


def _mix(target: Array, source: Array, position: int) -> None:
    """Takes the same time whatever the size of its views, so that only the scheduler's share can grow."""
    target.flat[position] = (3 * target.item(position) + source.item(0) + source.item(-1) + 1) % 251


def halos(tasks: int) -> tuple[tuple[int, ...], Calls]:
    """From one plate to another and back. A task writes a tile, and reads the same tile with a rim of one cell."""
    width = math.isqrt(tasks // 2) * TILE

    def calls(plates: Array) -> Iterator[tuple[Array, Array, int]]:
        for old, new in (plates, plates[::-1]):
            for i, j in itertools.product(range(1, width, TILE), repeat=2):
                yield new[i : i + TILE, j : j + TILE], old[i - 1 : i + TILE + 1, j - 1 : j + TILE + 1], 0

    return (2, width + 2, width + 2), calls


def rows_then_columns(tasks: int) -> tuple[tuple[int, ...], Calls]:
    """Every column overlaps every row."""

    def calls(square: Array) -> Iterator[tuple[Array, Array, int]]:
        yield from ((row, _CONSTANT, i) for i, row in enumerate(square))
        yield from ((column, column[:1], i) for i, column in enumerate(square.T))

    return (tasks // 2, tasks // 2), calls


def growing_prefixes_read(tasks: int) -> tuple[tuple[int, ...], Calls]:
    """A task reads all that the earlier ones wrote."""
    return (tasks + 1,), lambda line: ((line[i : i + 1], line[:i], 0) for i in range(1, tasks + 1))


def growing_prefixes_written(tasks: int) -> tuple[tuple[int, ...], Calls]:
    """Every view overlaps every other."""
    return (tasks,), lambda line: ((line[: i + 1], _CONSTANT, i // 2) for i in range(tasks))


def _per_task(runtime: tg.Runtime, pattern: Pattern, tasks: int) -> Contender:
    shape, calls = pattern(tasks)
    data, expected = np.zeros(shape, np.uint8), np.zeros(shape, np.uint8)
    count = len([_mix(*arguments) for arguments in calls(expected)])

    def build_and_run() -> None:
        graph = tg.Graph(pattern.__name__)
        for target, source, position in calls(data):
            graph.add(_mix, tg.update(target), source, position)
        runtime.run(graph)

    whole = timed(build_and_run, reset=lambda: data.fill(0), check=lambda _: expect_equal(data, expected))
    return lambda: whole() / count


def _per_bulk_task(runtime: tg.Runtime, tasks: int) -> Contender:
    side = math.isqrt(tasks)
    whole = timed(lambda: bulk.wavefront(runtime, side), check=lambda in_order: expect_equal(in_order, side**2))
    return lambda: whole() / side**2


@section
def scaling(bench: Bench) -> None:
    """Ten times the tasks, built, compiled and run: in bulk, and on views that overlap in awkward ways."""
    in_bulk, on_views = bench.size((400_000, 1500), quick=(16, 8))
    bench.note(f"N is about {in_bulk:,} tasks in bulk and {on_views:,} on views, {WORKERS} workers")

    with tg.Runtime(CPUExecutor(threads=WORKERS)) as runtime:
        small, large = (_per_bulk_task(runtime, tasks) for tasks in (in_bulk, 10 * in_bulk))
        bench.growth("bulk", small, large, unit="task", at_most=13)
        for pattern in (halos, rows_then_columns, growing_prefixes_read, growing_prefixes_written):
            sizes = (_per_task(runtime, pattern, tasks) for tasks in (on_views, 10 * on_views))
            bench.growth(pattern.__name__.replace("_", " "), *sizes, unit="task")
