"""What a device's link and launches cost, on the host's clock, through the executor contract.

Each time is the shortest of a few rounds, after one that warms the device up. Copies are of ordinary NumPy arrays, so
they include any staging that the executor does.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from taskgraph.device import DeviceArray, Job
from taskgraph.testing.harness import Harness

_ROUNDS = 5
_LARGE_BYTES = 16 << 20
_LAUNCHES = 200
_COPIES = 4
_MOST_KERNELS = 2000


class Link(NamedTuple):
    nbytes: int  # of the array that gave the two rates
    upload: float  # bytes a second
    download: float
    latency: float  # seconds to upload one number


class Launches(NamedTuple):
    alone: float  # seconds from launching a tiny kernel to seeing it end
    chained: float  # seconds for each of many, launched without waiting


def link(harness: Harness) -> Link:
    large, small = np.ones(_large_size(harness), np.float32), np.ones(1, np.float32)
    there, tiny = harness.like(large), harness.like(small)
    return Link(
        large.nbytes,
        large.nbytes / _seconds(harness, lambda: [harness.upload(large, there)]),
        large.nbytes / _seconds(harness, lambda: [harness.download(there, large)]),
        _seconds(harness, lambda: [harness.upload(small, tiny)]),
    )


def launches(harness: Harness) -> Launches:
    add = _adder(harness, 1)
    return Launches(_seconds(harness, lambda: add(1)), _seconds(harness, lambda: add(_LAUNCHES)) / _LAUNCHES)


def overlap(harness: Harness) -> float:
    """Of uploads and kernels that take about as long as each other, the share of the shorter that hides behind the
    longer when both are issued together: 1 if they run side by side, and 0 if they take turns."""
    array = np.ones(_large_size(harness), np.float32)
    target, add = harness.like(array), _adder(harness, array.size)

    def upload() -> list[Job]:
        return _in_sequence(_COPIES, lambda *after: harness.upload(array, target, *after))

    copying = _seconds(harness, upload)
    count = min(math.ceil(copying * _COPIES / _seconds(harness, lambda: add(_COPIES))), _MOST_KERNELS)
    computing = _seconds(harness, lambda: add(count))
    together = _seconds(harness, lambda: [*upload(), *add(count)])
    return min(max((copying + computing - together) / min(copying, computing), 0), 1)


def flushes_denormals(harness: Harness) -> bool:
    """Whether float32 values below about 1.2e-38 become zero."""
    tiny = np.full(1, 1e-40, np.float32)
    given, out = harness.put(tiny), harness.like(tiny)
    return not harness.get(out, harness.launch(harness.prepare(tiny), [given, given, out])).any()


def _adder(harness: Harness, size: int) -> Callable[[int], list[Job]]:
    """A function that launches a number of additions, one after another."""
    array = np.ones(size, np.float32)
    kernel, given = harness.prepare(array), harness.put(array)
    arguments: list[DeviceArray] = [given, given, harness.like(array)]
    return lambda count: _in_sequence(count, lambda *after: harness.launch(kernel, arguments, *after))


def _in_sequence(count: int, issue: Callable[..., Job]) -> list[Job]:
    jobs: list[Job] = []
    for _ in range(count):
        jobs.append(issue(*jobs[-1:]))
    return jobs


def _large_size(harness: Harness) -> int:
    info = harness.executor.describe()
    return min(_LARGE_BYTES, info.memory // 4, info.largest_buffer or info.memory) // 4


def _seconds(harness: Harness, issue: Callable[[], Sequence[Job]]) -> float:
    times = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        harness.finish(*issue())
        times.append(time.perf_counter() - start)
    return min(times[1:])
