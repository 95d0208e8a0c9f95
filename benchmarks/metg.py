"""METG, the minimum effective task granularity: how small tasks can be while a runtime still keeps its workers busy.

The measure is from Slaughter et al., "Task Bench" (SC20). The same stencil is run with tasks of different lengths. A
run's granularity is its time, times the workers, over the tasks. Its efficiency is its rate of work over the peak rate.
METG is the granularity at which efficiency crosses a threshold: 75% here, as a serial loop scores 50% on two workers.
"""

import functools
import importlib.util
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

import taskgraph as tg
from benchmarks.harness import WORKERS, Bench, Contender, Missing, expect_equal, section, timed
from benchmarks.peers import launch
from benchmarks.peers.native import Peer
from benchmarks.workloads.compiled import Integers, Stamping, send_graph, stamp, stamp_alone, stamp_on_peer
from benchmarks.workloads.shapes import Edges, edges_of, stencil
from executors import CPUExecutor

EFFICIENCY = 0.75
_ROUNDS = 11
_FIRST_ITERATIONS = 8
_PEAK_ITERATIONS = 100_000
_POINT_SECONDS = 0.01  # short runs are repeated for this long


@dataclass
class Sweep:
    """A contender that returns its METG. It doubles or halves the tasks' length until two runs straddle the threshold.

    Each search starts where the last one ended, so only the warm-up round has far to go.
    """

    tasks: int
    run_with: Callable[[int], Contender]  # the graph, with tasks of so many iterations
    alone: Callable[[int], float]  # one task, simply called; each contender's peak is its own compiler's
    longest_run: float  # seconds; the search ends here
    iterations: int = _FIRST_ITERATIONS
    gave_up: int = 0

    def _point(self) -> tuple[float, float]:
        """The granularity and the efficiency."""
        run = self.run_with(self.iterations)
        an_iteration = min(self.alone(_PEAK_ITERATIONS) for _ in range(3)) / _PEAK_ITERATIONS
        times = [run()]
        while sum(times) < min(_POINT_SECONDS, self.longest_run):
            times.append(run())
        granularity = statistics.median(times) * WORKERS / self.tasks
        return granularity, self.iterations * an_iteration / granularity

    def __call__(self) -> float:
        granularity, efficiency = self._point()
        growing = efficiency < EFFICIENCY
        while True:
            if growing and granularity * self.tasks / WORKERS > self.longest_run:
                self.gave_up += 1
                self.iterations = max(self.iterations // 2, 1)
                return granularity
            if not growing and self.iterations == 1:
                return granularity
            self.iterations = self.iterations * 2 if growing else self.iterations // 2
            last_granularity, last_efficiency = granularity, efficiency
            granularity, efficiency = self._point()
            if (efficiency >= EFFICIENCY) == growing:
                share = (EFFICIENCY - last_efficiency) / (efficiency - last_efficiency)
                return last_granularity * (granularity / last_granularity) ** share


@numba.njit(nogil=True)
def _stamp_without_gil(task: int, starts: Integers, before: Integers, stamps: Integers, iterations: int) -> None:
    stamp(task, starts, before, stamps, iterations)


def _on_dask(edges: Edges, expected: Integers, iterations: int) -> Contender:
    from dask import threaded
    from dask.task_spec import Task, TaskRef

    starts = np.searchsorted(edges.after, np.arange(edges.tasks + 1))
    stamps = np.zeros_like(expected)

    def work(task: int, *_: Any) -> None:
        _stamp_without_gil(task, starts, edges.before, stamps, iterations)

    graph = {}
    for task in range(edges.tasks):
        needs = [TaskRef(("task", each)) for each in edges.before[starts[task] : starts[task + 1]].tolist()]
        graph["task", task] = Task(("task", task), work, task, *needs)
    last_row = [("task", each) for each in np.setdiff1d(np.arange(edges.tasks), edges.before).tolist()]
    return timed(
        lambda: threaded.get(graph, last_row, num_workers=WORKERS),
        reset=lambda: stamps.fill(0),
        check=lambda _: expect_equal(stamps, expected),
    )


def _measure(bench: Bench, case: str, edges: Edges, fewer: Edges) -> None:
    """Dask gets the `fewer` tasks, as each of its takes a thousand times as long."""
    bench.note(f"{edges.tasks:,} tasks ({fewer.tasks:,} for Dask), {WORKERS} workers")
    stamping = functools.cache(functools.partial(Stamping, edges))
    longest = bench.size(0.3, quick=1e-4)

    def on_peer(peer: Peer | Missing) -> Sweep | Missing:
        if isinstance(peer, Missing):
            return peer
        send_graph(peer, edges)
        return Sweep(
            edges.tasks,
            lambda iterations: functools.partial(stamp_on_peer, peer, iterations, stamping(iterations).expected),
            lambda iterations: float(peer.ask("alone", iterations)),
            longest,
        )

    @functools.cache
    def on_dask(iterations: int) -> Contender:
        contender = _on_dask(fewer, Stamping(fewer, iterations).expected, iterations)
        _stamp_without_gil(0, *(np.zeros(length, np.int64) for length in (2, 0, 1)), 0)  # compiles it, off the clock
        return contender

    with tg.Runtime(CPUExecutor(threads=WORKERS)) as runtime, launch.peers(bench, *launch.RUNTIMES) as peers:

        @functools.cache
        def on_taskgraph(iterations: int) -> Contender:
            contender = stamping(iterations).on(runtime)
            contender()  # compiles the graph, off the clock
            return contender

        ours = Sweep(edges.tasks, on_taskgraph, stamp_alone, longest)
        sweeps = {"taskgraph": ours, **{name: on_peer(peer) for name, peer in peers.items()}}
        sweeps["Dask"] = (
            Sweep(fewer.tasks, on_dask, stamp_alone, longest, iterations=2**16)
            if importlib.util.find_spec("dask")
            else Missing("install it with `pip install dask`")
        )
        result = bench.compare(case, sweeps, unit="task", rounds=_ROUNDS)
    for name, sweep in sweeps.items():
        if isinstance(sweep, Sweep) and sweep.gave_up:
            bench.note(f"{name} fell short of {EFFICIENCY:.0%} in {sweep.gave_up} rounds, whose figures are too low")
    # A figure that is too low can't show that the target is met, unless such rounds are too few to set the median.
    fell_short = ours.gave_up > _ROUNDS // 2 and Missing(f"taskgraph did not reach {EFFICIENCY:.0%}")
    figure = fell_short or result.speedup("Taskflow", over="taskgraph")
    bench.ratio(f"METG({EFFICIENCY:.0%}) over Taskflow's", figure, at_most=1)


@section
def square(bench: Bench) -> None:
    """METG(75%) on the square stencil, in which many tasks are ready at once."""
    sizes = bench.size((4096, 144), quick=(64, 9))
    _measure(bench, "square stencil", *(edges_of(stencil, size) for size in sizes))


@section
def narrow(bench: Bench) -> None:
    """METG(75%) on a stencil with one column for each worker, so that every step waits for both."""
    steps = bench.size((1000, 50), quick=(16, 4))
    shape = functools.partial(stencil, width=WORKERS)
    _measure(bench, "narrow stencil", *(edges_of(shape, each * WORKERS) for each in steps))
