"""What follows from a run's spans and its graph: when each task was ready, how long it waited, and the critical path.

Nothing here is measured while the run goes, which keeps tracing cheap. A task is *ready* once its last predecessor has
ended, so its wait covers the queue, its copies, its resources and the build of its kernel.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.device.span import Span

if TYPE_CHECKING:
    from taskgraph.observe.record import Record

COPIES = ("h2d", "d2h", "d2d")
WORK = ("compute", *COPIES, "load")  # a span of any other kind lies within one of these, so it adds no time

Times = NDArray[np.int64]


class Intervals(NamedTuple):
    starts: Times
    ends: Times

    @classmethod
    def of(cls, spans: Iterable[Span]) -> Intervals:
        spans = list(spans)
        starts = np.array([span.start_ns for span in spans], np.int64)
        return cls(starts, np.maximum(starts, np.array([span.end_ns for span in spans], np.int64)))

    @property
    def lengths(self) -> Times:
        return self.ends - self.starts

    def where(self, chosen: NDArray[np.bool_]) -> Intervals:
        return Intervals(self.starts[chosen], self.ends[chosen])

    def open_at(self, times: Times) -> Times:
        """How many have started, and not yet ended, at each time."""
        started = np.searchsorted(np.sort(self.starts), times, "right")
        return (started - np.searchsorted(np.sort(self.ends), times, "right")).astype(np.int64)

    def steps(self) -> list[tuple[int, int]]:
        """Each time at which the number of open intervals changes, and the new number."""
        times = np.unique(np.concatenate(self))
        levels = self.open_at(times)
        changes = np.diff(levels, prepend=0) != 0
        return list(zip(times[changes].tolist(), levels[changes].tolist(), strict=True))


class Activity:
    """One device's share of a run. `running`, `copying`, `loading` and `queued` count what is under way, by moment."""

    def __init__(self, analysis: Analysis, work: list[Span]) -> None:
        self.computes = [span for span in work if span.kind == "compute"]
        self.copies = [span for span in work if span.kind in COPIES]
        self.loads = Intervals.of(span for span in work if span.kind == "load")  # of bitstreams
        self.computing, self.moving = Intervals.of(self.computes), Intervals.of(self.copies)
        firsts = [span for span in self.computes if span.task >= 0 and analysis.first[span.task] is span]
        self.tasks = [span.task for span in firsts]
        starts = Intervals.of(firsts).starts
        self.waits = Intervals(
            np.minimum([analysis.ready[task] for task in self.tasks], starts).astype(np.int64), starts
        )
        self._analysis = analysis

    @cached_property
    def running(self) -> Times:
        return self.computing.open_at(self._analysis.moments)

    @cached_property
    def copying(self) -> Times:
        return self.moving.open_at(self._analysis.moments)

    @cached_property
    def loading(self) -> Times:
        return self.loads.open_at(self._analysis.moments)

    @cached_property
    def queued(self) -> Times:
        return self.waits.open_at(self._analysis.moments)


class Analysis:
    """Times are in nanoseconds, and lists are by task.

    The run is cut into *moments*: the intervals in which nothing starts or ends. `moments` has their starts, and
    `widths` their lengths. So a question about time is an array expression by moment, summed by `total`.
    """

    def __init__(self, record: Record) -> None:
        tasks = self._tasks = record.tasks
        self.first: list[Span | None] = [None] * tasks.count  # a task's first and last compute spans, if it has any
        self.last: list[Span | None] = [None] * tasks.count
        self.duration = [0] * tasks.count
        work: dict[str, list[Span]] = {device.name: [] for device in record.devices}
        for span in record.spans:
            if span.kind in WORK:
                work[span.device].append(span)
            if span.kind == "compute" and span.task >= 0:
                self.first[span.task], self.last[span.task] = self.first[span.task] or span, span
                self.duration[span.task] += max(int(span.end_ns - span.start_ns), 0)

        self.ready: list[int] = [record.start_ns] * len(tasks.successors)  # joins too
        self.released_by = [-1] * len(tasks.successors)  # the last task that it waited for, through any joins
        for node in tasks.order:
            last = self.last[node] if node < tasks.count else None
            end, cause = (self.ready[node], self.released_by[node]) if last is None else (int(last.end_ns), node)
            for after in tasks.successors[node]:
                if end >= self.ready[after]:
                    self.ready[after], self.released_by[after] = end, cause

        self.devices = {name: Activity(self, spans) for name, spans in work.items()}
        edges = [np.array([record.start_ns, record.end_ns], np.int64)]
        for device in self.devices.values():
            edges += (*device.computing, *device.moving, *device.loads, *device.waits)
        times = np.unique(np.concatenate(edges))
        self.moments, self.widths = times[:-1], np.diff(times)

    def total(self, by_moment: NDArray[np.bool_] | Times) -> int:
        """The time for which something holds, or a count's integral over time."""
        return int(self.widths @ by_moment.astype(np.int64))

    def wait(self, task: int) -> int:
        first = self.first[task]
        return 0 if first is None else max(int(first.start_ns) - self.ready[task], 0)

    @cached_property
    def critical_nodes(self) -> list[int]:
        """The chain of dependent nodes with the most compute time: no number of devices could beat it."""
        tasks = self._tasks
        length, previous = [0] * len(tasks.successors), [-1] * len(tasks.successors)
        node = -1
        for each in tasks.order:
            if each < tasks.count and self.first[each] is not None:
                length[each] += self.duration[each]
                if node < 0 or length[each] >= length[node]:
                    node = each
            for after in tasks.successors[each]:
                if length[each] >= length[after]:
                    length[after], previous[after] = length[each], each
        path = []
        while node >= 0:
            path.append(node)
            node = previous[node]
        return path[::-1]

    @cached_property
    def critical_path(self) -> list[int]:
        """`critical_nodes`, without joins, inputs and whatever else never ran."""
        return [node for node in self.critical_nodes if node < self._tasks.count and self.first[node] is not None]
