"""A history-based performance model, as in StarPU: measured times by operator (or direction of copy), device and size.

Sizes fall in classes half an octave wide. A class keeps its last few times, and its estimate is their lower median, so
the very next time outvotes a spike or a first call that compiled: times of 90, 2 and 3 ms give 90, then 2, then 3.

An unmeasured size is interpolated between its neighbours, or scaled from the nearest. The result counts as measured
within about a factor of two of a measured size, and as a guess beyond that.
"""

import math
import threading
from typing import NamedTuple

KEPT = 5  # times for each class of sizes
MAX_ENTRIES = 4096  # of (what, device); the least recently measured go
_NEAR = 2.1  # the ratio of sizes within which a time is scaled and trusted
_NOTABLE = 1.25  # the change in an estimate that is worth planning again for
_BULK = 64 << 10  # smaller copies tell the latency, but not the bandwidth


class Estimate(NamedTuple):
    seconds: float
    samples: int  # 0 if it is a guess from a distant size
    at_least: float  # a bigger call is taken to be no quicker, and no slower per byte, than a smaller one


class Times:
    """The last times in one class of sizes. `announced` is their estimate when `revision` last counted it."""

    __slots__ = ("announced", "seconds", "size", "times")

    def __init__(self, size: int, times: list[float]) -> None:
        self.size = size  # that of the first call; later times are scaled to it
        self.times = times
        self.seconds = self.announced = sorted(times)[(len(times) - 1) // 2]


class CostModel:
    """Any thread may call anything."""

    def __init__(self) -> None:
        self.entries: dict[tuple[str, str], dict[int, Times]] = {}
        self.unsaved: set[tuple[str, str]] = set()
        self.revision = 0  # grows when an estimate appears or moves notably, so that readers know to look again
        self.lock = threading.Lock()

    def record(self, what: str, device: str, size: int, seconds: float) -> float:
        """Returns the new estimate."""
        key, size_class = (what, device), class_of(size)
        with self.lock:
            classes = self.entries[key] = self.entries.pop(key, {})
            self.unsaved.add(key)
            known = classes.get(size_class)
            if known is None:
                self.entries[key] = {**classes, size_class: Times(size, [seconds])}  # a copy: readers take no lock
                self.revision += 1
                if len(self.entries) > MAX_ENTRIES:
                    oldest = next(iter(self.entries))
                    del self.entries[oldest]
                    self.unsaved.discard(oldest)
                return seconds
            times = known.times = [*known.times[1 - KEPT :], seconds * known.size / size]
            known.seconds = sorted(times)[(len(times) - 1) // 2]
            if not known.announced / _NOTABLE <= known.seconds <= known.announced * _NOTABLE:
                known.announced = known.seconds
                self.revision += 1
            return known.seconds * size / known.size

    def estimate(self, what: str, device: str, size: int) -> Estimate | None:
        classes = self._classes(what, device)
        if not classes:
            return None
        known = classes.get(class_of(size))
        if known is not None:
            seconds = known.seconds * size / known.size
            return Estimate(seconds, len(known.times), seconds)
        below = max((times for times in classes.values() if times.size < size), key=_size, default=None)
        above = min((times for times in classes.values() if times.size > size), key=_size, default=None)
        nearest = min(filter(None, (below, above)), key=lambda times: abs(math.log(times.size / size)))
        seconds = nearest.seconds * size / nearest.size
        if below and above:
            seconds = below.seconds + (above.seconds - below.seconds) * (size - below.size) / (above.size - below.size)
        if 1 / _NEAR < nearest.size / size < _NEAR:
            return Estimate(seconds, len(nearest.times), seconds)
        at_least = max(below.seconds if below else 0, above.seconds * size / above.size if above else 0)
        return Estimate(seconds, 0, min(at_least, seconds))

    def link(self, direction: str, device: str, latency: float, bandwidth: float) -> tuple[float, float]:
        """The latency and bandwidth that fit the copies so far, given those that the device claims."""
        classes = self._classes(direction, device)
        if not classes:
            return latency, bandwidth
        small, large = classes[min(classes)], classes[max(classes)]
        if large.size < _BULK:
            return max(large.seconds - large.size / bandwidth, 0), bandwidth
        if large.size > 4 * small.size and large.seconds > 1.5 * small.seconds:
            bandwidth = (large.size - small.size) / (large.seconds - small.seconds)
            return max(small.seconds - small.size / bandwidth, 0), bandwidth
        latency = min(latency, 0.9 * large.seconds)
        return latency, large.size / max(large.seconds - latency, 1e-9)

    def device_of_kind(self, kind: str) -> str | None:
        """The device of this kind that was measured last."""
        with self.lock:
            return next((device for _, device in reversed(self.entries) if device.partition(" ")[0] == kind), None)

    def _classes(self, what: str, device: str) -> dict[int, Times] | None:
        with self.lock:
            return self.entries.get((what, device))


def class_of(size: int) -> int:
    return round(2 * math.log2(size))


def _size(times: Times) -> int:
    return times.size
