"""Compiled tasks, for taskgraph and the C++ peers.

An empty task leaves nothing to check, so each contender first runs the same shape with tasks that stamp their order.
"""

import time
from functools import partial

import numba
import numpy as np
from numpy.typing import NDArray

import taskgraph as tg
from benchmarks.harness import Contender, Missing, WrongResult, expect_equal, timed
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


@numba.njit
def _stamp_in_order(starts: Integers, before: Integers, stamps: Integers, iterations: int) -> None:
    for task in range(len(stamps)):
        stamp(task, starts, before, stamps, iterations)


class Stamping:
    """A graph whose result changes if any task runs early, twice or never."""

    def __init__(self, edges: Edges, iterations: int = 0) -> None:
        starts = np.searchsorted(edges.after, np.arange(edges.tasks + 1))
        self._in_order = partial(_stamp_in_order, starts, edges.before, iterations=iterations)
        self.expected = np.zeros(edges.tasks, np.int64)
        self._in_order(self.expected)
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

    def check_passes(self, runtime: tg.Runtime, passes: int) -> None:
        """Each pass adds to the stamps, so the result also changes if two passes overlap."""
        expected = np.zeros_like(self.expected)
        for _ in range(passes):
            self._in_order(expected)
        self._stamps.fill(0)
        runtime.run(self._graph, repeat=passes)
        expect_equal(self._stamps, expected)


def stamp_alone(iterations: int) -> float:
    """The seconds that one `stamp` takes when it is simply called."""
    starts, before, stamps = (np.zeros(length, np.int64) for length in (2, 0, 1))
    start = time.perf_counter()
    stamp(0, starts, before, stamps, iterations)
    return time.perf_counter() - start


def iterations_lasting(seconds: float) -> int:
    """How many iterations make one `stamp` take this long on this machine."""
    trial = 200_000
    return round(trial * seconds / min(stamp_alone(trial) for _ in range(10)))


def empty_on_taskgraph(runtime: tg.Runtime, edges: Edges, stamping: Stamping, repeats: int) -> Contender:
    stamping.on(runtime)()
    graph = tg.Graph("empty")
    last = graph.add_many(nothing, edges.tasks, edges=(edges.before, edges.after))[-1]
    return timed(lambda: runtime.run(graph), check=lambda run: expect_equal(run.state(last), "done"), repeats=repeats)


def send_graph(peer: Peer, edges: Edges) -> None:
    pairs = np.column_stack((edges.before, edges.after)).ravel().tolist()
    peer.ask("graph", edges.tasks, len(edges.before), " ".join(map(str, pairs)))


def stamp_on_peer(peer: Peer, iterations: int, expected: Integers) -> float:
    seconds, checksum = peer.ask("work", iterations).split()
    if int(checksum) != expected.sum():
        raise WrongResult(f"{peer.ask('version')} did not run each task once, in order")
    return float(seconds)


def empty_on_peer(peer: Peer | Missing, edges: Edges, stamping: Stamping, repeats: int) -> Contender | Missing:
    """The peer holds one graph at a time, so this contender lasts until the next is made."""
    if isinstance(peer, Missing):
        return peer
    send_graph(peer, edges)
    stamp_on_peer(peer, 0, stamping.expected)
    return lambda: float(peer.ask("time", repeats))
