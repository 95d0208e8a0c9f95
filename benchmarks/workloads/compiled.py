"""Compiled tasks, for taskgraph and the C++ peers.

An empty task leaves nothing to check, so each contender first runs the same shape with tasks that stamp their order.
"""

import math
import time

import numba
import numpy as np
from numpy.typing import NDArray

import taskgraph as tg
from benchmarks.harness import Contender, WrongResult, expect_equal, timed
from benchmarks.peers.native import Peer
from benchmarks.workloads.shapes import Edges

Integers = NDArray[np.int64]


@numba.njit
def nothing(task: int) -> None:
    pass


@numba.njit
def stamp(task: int, starts: Integers, before: Integers, stamps: Integers, iterations: int) -> None:
    """Adds to the task's stamp a number that its predecessors' stamps decide, after `iterations` of arithmetic."""
    total = task
    for edge in range(starts[task], starts[task + 1]):
        total += stamps[before[edge]]
    for _ in range(iterations):
        total = (total * 48_271 + 1) % 2_147_483_647  # each needs the last, so the compiler can't shorten the loop
    stamps[task] += total % 1_000_003 + 1


class Stamping:
    """A graph whose result changes if any task runs early, twice or never."""

    def __init__(self, edges: Edges, iterations: int = 0) -> None:
        starts = np.searchsorted(edges.after, np.arange(edges.tasks + 1))
        self.expected = np.zeros(edges.tasks, np.int64)
        for task in range(edges.tasks):
            stamp(task, starts, edges.before, self.expected, iterations)
        self._stamps = np.zeros_like(self.expected)
        self._graph = tg.Graph("stamps")
        arguments = (starts, edges.before, tg.update(self._stamps), iterations)
        self._graph.add_many(stamp, edges.tasks, *arguments, edges=(edges.before, edges.after))

    def on(self, runtime: tg.Runtime) -> Contender:
        return timed(
            lambda: runtime.run(self._graph),
            reset=lambda: self._stamps.fill(0),
            check=lambda _: expect_equal(self._stamps, self.expected),
        )


def iterations_lasting(seconds: float) -> int:
    """How many iterations make one `stamp` take this long on this machine."""
    trial, fastest = 200_000, math.inf
    starts, before, stamps = (np.zeros(length, np.int64) for length in (2, 0, 1))
    for _ in range(10):
        start = time.perf_counter()
        stamp(0, starts, before, stamps, trial)
        fastest = min(fastest, time.perf_counter() - start)
    return round(trial * seconds / fastest)


def empty_on_taskgraph(runtime: tg.Runtime, edges: Edges, stamping: Stamping, repeats: int) -> Contender:
    stamping.on(runtime)()
    graph = tg.Graph("empty")
    last = graph.add_many(nothing, edges.tasks, edges=(edges.before, edges.after))[-1]
    return timed(lambda: runtime.run(graph), check=lambda run: expect_equal(run.state(last), "done"), repeats=repeats)


def empty_on_peer(peer: Peer, edges: Edges, stamping: Stamping, repeats: int) -> Contender:
    """The peer holds one graph at a time, so this contender lasts until the next is made."""
    pairs = np.column_stack((edges.before, edges.after)).ravel().tolist()
    peer.ask("graph", edges.tasks, len(edges.before), " ".join(map(str, pairs)))
    if int(peer.ask("check")) != stamping.expected.sum():
        raise WrongResult(f"{peer.ask('version')} did not run each task once, in order")
    return lambda: float(peer.ask("time", repeats))
