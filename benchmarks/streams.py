"""Streams with state and with stragglers, against the same written by hand on a thread pool.

The stages sleep, as one that waits for a device or a network does, so the figures show the schedule and not the cores.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import numpy as np
from numba import njit
from numpy.typing import NDArray

import taskgraph as tg
from benchmarks.harness import Bench, Missing, expect_equal, section, timed
from benchmarks.harness.figures import Samples
from executors import CPUExecutor

THREADS = 4
DETECT_SECONDS, TRACK_SECONDS, DRAW_SECONDS = 0.008, 0.001, 0.003
USUAL_SECONDS, STRAGGLER_SECONDS = 0.002, 0.04
_STATUS = Path("/proc/self/status")


class Tracker:
    """Its value depends on the order of the items."""

    def __init__(self) -> None:
        self.position = 0

    def step(self, found: int, seconds: float = TRACK_SECONDS) -> int:
        if seconds:
            time.sleep(seconds)
        self.position = (3 * self.position + found) % 1009
        return self.position


def _after(seconds: float, x: int) -> int:
    time.sleep(seconds)
    return x


def _items(count: int) -> Iterator[dict[str, int]]:
    return ({"x": x} for x in range(count))


def _positions(count: int) -> Iterator[int]:
    return map(Tracker().step, range(count), itertools.repeat(0))


@section
def state(bench: Bench) -> None:
    """Three stages, of which the middle one has state."""
    count = bench.size(120, quick=6)
    tracker, g = Tracker(), tg.Graph()
    found = g.add(_after, DETECT_SECONDS, g.input("x"))
    drawn = g.add(_after, DRAW_SECONDS, g.add(Tracker.step, tg.update(tracker), found))

    def streamed(pipelined: bool) -> list[int]:
        return [run[drawn] for run in runtime.stream(g, _items(count), 2 * THREADS, pipelined=pipelined)]

    def on_the_pool() -> list[int]:
        """Each item is one call, which waits for the item before it to have been tracked."""
        tracked = [threading.Event() for _ in range(count)]

        def item(x: int) -> int:
            found = _after(DETECT_SECONDS, x)
            if x:
                tracked[x - 1].wait()
            position = tracker.step(found)
            tracked[x].set()
            return _after(DRAW_SECONDS, position)

        return list(pool.map(item, range(count)))

    def with_the_caller() -> list[int]:
        """The caller tracks, so it is one more thread at work."""
        detect = partial(pool.submit, _after, DETECT_SECONDS)
        waiting, detecting = iter(range(count)), deque[Future[int]]()
        detecting += map(detect, itertools.islice(waiting, 2 * THREADS))
        drawing = []
        while detecting:
            drawing.append(pool.submit(_after, DRAW_SECONDS, tracker.step(detecting.popleft().result())))
            detecting += map(detect, itertools.islice(waiting, 1))
        return [future.result() for future in drawing]

    def reset() -> None:
        tracker.position = 0

    contender = partial(timed, check=partial(expect_equal, expected=list(_positions(count))), reset=reset)
    with tg.Runtime(CPUExecutor(threads=THREADS)) as runtime, ThreadPoolExecutor(THREADS) as pool:
        contenders = {
            "pipelined=True": contender(partial(streamed, True)),
            "a thread pool": contender(on_the_pool),
            "the pool and its caller": contender(with_the_caller),
            "whole runs in turn": contender(partial(streamed, False)),
        }
        result = bench.compare("one stateful stage", contenders, count=count, unit="item", rounds=5)
    bench.ratio("time over the thread pool's", result.speedup("a thread pool", over="pipelined=True"), at_most=1.1)
    bench.ratio("time over the pool and its caller's", result.speedup("the pool and its caller", over="pipelined=True"))
    bench.ratio("speed-up over whole runs in turn", result.speedup("pipelined=True", over="whole runs in turn"))


def _straggle(x: int) -> int:
    return _after(STRAGGLER_SECONDS if x % 20 == 0 else USUAL_SECONDS, x)


@section
def stragglers(bench: Bench) -> None:
    """One item in twenty takes twenty times as long."""
    count, g = bench.size(400, quick=6), tg.Graph()
    task = g.add(_straggle, g.input("x"))

    def streamed(ordered: bool) -> list[int]:
        return [run[task] for run in runtime.stream(g, _items(count), 2 * THREADS, ordered=ordered)]

    def by_hand() -> list[int]:
        return [future.result() for future in as_completed([pool.submit(_straggle, x) for x in range(count)])]

    contender = partial(timed, check=lambda values: expect_equal(sorted(values), range(count)))
    with tg.Runtime(CPUExecutor(threads=THREADS)) as runtime, ThreadPoolExecutor(THREADS) as pool:
        contenders = {
            "ordered=False": contender(partial(streamed, False)),
            "as_completed": contender(by_hand),
            "in order": contender(partial(streamed, True)),
        }
        result = bench.compare("stragglers", contenders, count=count, unit="item", rounds=5)
    bench.ratio("time over as_completed's", result.speedup("as_completed", over="ordered=False"), at_most=1.1)
    bench.ratio("speed-up over yielding in order", result.speedup("ordered=False", over="in order"))


@njit(nogil=True)
def _count(values: NDArray[np.uint8], bins: NDArray[np.int64]) -> None:
    for value in values:
        bins[value] += 1


@section
def histogram(bench: Bench) -> None:
    """Many tasks count into one array, on two workers and on one. These tasks compute, and so need two cores."""
    tasks, size = bench.size((256, 1 << 20), quick=(4, 1 << 10))
    pieces = np.random.default_rng(0).integers(0, 256, (16, size), np.uint8)
    chosen = [pieces[i % len(pieces)] for i in range(tasks)]
    bins, expected = np.zeros(256, np.int64), sum(np.bincount(piece, minlength=256) for piece in chosen)
    private, in_turn = tg.Graph(), tg.Graph()
    for piece in chosen:
        private.add(_count, piece, tg.accumulate(bins, combine=np.add))
        in_turn.add(_count, piece, tg.accumulate(bins))
    bench.note(f"{tasks} tasks of {size:,} bytes each, into 256 bins")

    def count_alone(some: list[NDArray[np.uint8]]) -> NDArray[np.int64]:
        own = np.zeros_like(bins)
        for piece in some:
            _count(piece, own)
        return own

    def by_hand() -> None:
        """Shows what the machine gives two threads at the moment."""
        bins[:] = sum(pool.map(count_alone, (chosen[::2], chosen[1::2])))

    contender = partial(timed, check=lambda _: expect_equal(bins, expected), reset=partial(bins.fill, 0))
    with tg.Runtime(CPUExecutor(1)) as one, tg.Runtime(CPUExecutor(2)) as two, ThreadPoolExecutor(2) as pool:
        contenders = {
            "two workers": contender(partial(two.run, private)),
            "one worker": contender(partial(one.run, private)),
            "two workers, no combine=": contender(partial(two.run, in_turn)),
            "two threads by hand": contender(by_hand),
        }
        result = bench.compare("histogram", contenders, count=tasks, unit="task", rounds=11)
    bench.ratio("speed of two workers over one", result.speedup("two workers", over="one worker"), at_least=1.7)
    bench.ratio("time over the threads by hand", result.speedup("two threads by hand", over="two workers"))


@section
def memory(bench: Bench) -> None:
    """Resident memory at the end of a long stream with state, over that after the first tenth."""
    count, g = bench.size(1_000_000, quick=200), tg.Graph()
    position = g.add(Tracker.step, tg.update(Tracker()), g.input("x"), 0)
    sizes, total, start = [], 0, time.perf_counter()
    with tg.Runtime(CPUExecutor(threads=2)) as runtime:
        for number, run in enumerate(runtime.stream(g, _items(count), pipelined=True, live=True, ordered=False)):
            total += run[position]
            if number in (count // 10, count - 1) and _STATUS.exists():
                sizes.append(int(_STATUS.read_text().split("VmRSS:")[1].split()[0]))
    seconds = (time.perf_counter() - start) / count
    bench.note(f"{count:,} items, pipelined, live and unordered, at {seconds * 1e6:.0f} µs each")
    expect_equal(total, sum(_positions(count)))
    growth = Samples((sizes[1] / sizes[0],)) if sizes else Missing("it needs Linux's /proc")
    bench.ratio("growth over the stream", growth, at_most=1.02)
