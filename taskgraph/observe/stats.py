"""The figures of a run, and their table.

Counts and bytes are kept for every run. Whatever involves time comes from the trace, and raises if there is none.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from taskgraph.formats.text import counted, duration, shortened, size, visible
from taskgraph.observe.advice import Advice, advise
from taskgraph.observe.analysis import COPIES, Analysis, Times
from taskgraph.observe.pipes import pipe_shares, pipe_table
from taskgraph.observe.record import DeviceRecord, Record

NEEDS_TRACE = "Times, utilisation, waits, overlap and the critical path need a Runtime(trace=True)."
_PATH_SHOWN = 6
_KERNELS_SHOWN = 12
_ABSENT = "-"


class Waits(NamedTuple):
    """Seconds from ready to started."""

    mean: float
    median: float
    p99: float
    longest: float


class Depth(NamedTuple):
    """Tasks that were ready and not yet started; the mean is over the whole run."""

    mean: float
    peak: int


class Stats:
    """Dicts are by device, unless they say otherwise. Times are in seconds, and shares run from 0 to 1."""

    def __init__(self, record: Record) -> None:
        self._record = record

    @property
    def states(self) -> dict[str, int]:
        """How many tasks ended in each state. With a trace, the tasks of continuations count too."""
        return dict(Counter(self._record.tasks.states))

    @property
    def retries(self) -> int:
        return sum(self._record.tasks.retries.values())

    @property
    def peak_memory(self) -> dict[str, int]:
        """Bytes, for each device with memory of its own."""
        return {name: counters.peak for name, counters in self._record.memory.items()}

    @cached_property
    def bytes_moved(self) -> dict[str, dict[str, int]]:
        """By device, and then by kind of copy."""
        record = self._record
        moved = {name: Counter(counters.copied_bytes) for name, counters in record.memory.items()}
        for span in record.spans:
            if span.kind in COPIES and span.device not in record.memory:
                moved.setdefault(span.device, Counter())[span.kind] += int(span.nbytes)
        return {name: {kind: counts[kind] for kind in COPIES} for name, counts in moved.items()}

    @property
    def bytes_copied_within(self) -> dict[str, int]:
        """By device: what was copied between its own buffers, as when a column is gathered or scattered."""
        return {name: counters.copied_bytes.get("local", 0) for name, counters in self._record.memory.items()}

    @property
    def seconds(self) -> float:
        self._require_trace()
        return (self._record.end_ns - self._record.start_ns) / 1e9

    @cached_property
    def busy(self) -> dict[str, float]:
        """Time spent computing. A CPU's workers each count; kernels that overlap on another device count once."""
        analysis = self._analysis
        return {
            device.name: analysis.total(np.minimum(analysis.devices[device.name].running, device.slots)) / 1e9
            for device in self._record.devices
        }

    @property
    def utilisation(self) -> dict[str, float]:
        return {d.name: _share(self.busy[d.name], d.slots * self.seconds) for d in self._record.devices}

    @cached_property
    def waits(self) -> dict[str, Waits]:
        """For each device that ran a task."""
        return {name: _waits(device.waits.lengths) for name, device in self._analysis.devices.items() if device.tasks}

    @cached_property
    def queue_depth(self) -> dict[str, Depth]:
        """A task counts towards the device that it ran on in the end."""
        analysis = self._analysis
        return {
            name: Depth(_share(analysis.total(device.queued) / 1e9, self.seconds), int(device.queued.max(initial=0)))
            for name, device in analysis.devices.items()
        }

    @cached_property
    def copy_seconds(self) -> dict[str, float]:
        """Time with at least one copy in flight, for each device that made any."""
        analysis = self._analysis
        return {name: analysis.total(d.copying > 0) / 1e9 for name, d in analysis.devices.items() if d.copies}

    @cached_property
    def hidden_seconds(self) -> dict[str, float]:
        """The part of `copy_seconds` in which the same device also computed."""
        analysis = self._analysis
        devices = {name: analysis.devices[name] for name in self.copy_seconds}
        return {name: analysis.total((d.copying > 0) & (d.running > 0)) / 1e9 for name, d in devices.items()}

    @property
    def overlap(self) -> float:
        """The share of all copy time that was hidden by compute; 0 if there was none."""
        return _share(sum(self.hidden_seconds.values()), sum(self.copy_seconds.values()))

    @cached_property
    def pipes(self) -> dict[str, dict[str, float]]:
        """For each device whose kernels report pipes, the share of those kernels' time that each pipe was busy."""
        self._require_trace()
        return pipe_shares(self._record, lambda span: span.device)

    @property
    def limiting_pipe(self) -> dict[str, str]:
        """The busiest of `pipes`."""
        return {device: max(shares, key=shares.__getitem__) for device, shares in self.pipes.items()}

    @property
    def critical_path(self) -> list[str]:
        """The names along the chain of dependent tasks with the most compute time."""
        return [self._record.tasks.names[task] for task in self._analysis.critical_path]

    @property
    def critical_seconds(self) -> float:
        analysis = self._analysis
        return sum(analysis.duration[task] for task in analysis.critical_path) / 1e9

    @property
    def advice(self) -> list[str]:
        """What slowed the run, in plain words, the costliest first."""
        return [f"{advice.title}. {advice.text}" for advice in self._advice]

    def __repr__(self) -> str:
        lines = [headline(self._record), ""]
        if self._record.traced or self._record.memory:
            lines += (*_aligned(device_table(self)), "")
        if pipes := pipe_table(self._record):
            lines += (*_aligned(pipes[: 1 + _KERNELS_SHOWN]), "")
        if not self._record.traced:
            lines.append(NEEDS_TRACE)
        elif path := self.critical_path:
            if len(path) > _PATH_SHOWN:
                path[_PATH_SHOWN - 2 : -1] = [f"({len(path) - _PATH_SHOWN + 1:,} more)"]
            share = _share(self.critical_seconds, self.seconds)
            time = duration(self.critical_seconds * 1e9)
            lines.append(
                f"Critical path: {time}, {share:.0%} of the run: {' -> '.join(shortened(name, 60) for name in path)}"
            )
        return "\n".join(map(visible, lines)).rstrip()

    @cached_property
    def _advice(self) -> list[Advice]:
        self._require_trace()
        return advise(self._record)

    @property
    def _analysis(self) -> Analysis:
        self._require_trace()
        return self._record.analysis

    def _require_trace(self) -> None:
        if not self._record.traced:
            raise RuntimeError(f"this run has no trace. {NEEDS_TRACE}")


def headline(record: Record) -> str:
    stats = Stats(record)
    ending = {"done": "finished", "failed": "failed", "cancelled": "was cancelled"}[record.outcome]
    time = f" after {duration(record.end_ns - record.start_ns)}" if record.traced else ""
    states = ", ".join(f"{count:,} {state}" for state, count in stats.states.items())
    states = "all done" if set(stats.states) == {"done"} else states
    retries = f"; {counted(stats.retries, 'retry', 'retries')}" if stats.retries else ""
    tasks = counted(record.tasks.count, "task")
    return f"The run of {record.name!r} {ending}{time}: {tasks}{f' ({states})' if states else ''}{retries}."


def device_table(stats: Stats) -> list[list[str]]:
    """Headings, then a row for each device. Columns with nothing in them are left out."""
    rows = [dict(_cells(stats, device)) for device in stats._record.devices]
    headings = [heading for heading in _HEADINGS if any(heading in row for row in rows)]
    return [headings, *([row.get(heading, _ABSENT) for heading in headings] for row in rows)]


_HEADINGS = (
    *("Device", "Tasks", "Busy", "Queue mean/peak", "Wait median/max"),
    *("Uploaded", "Downloaded", "From peers", "Within", "Copying", "Hidden", "Peak memory"),
)


def _cells(stats: Stats, device: DeviceRecord) -> Iterator[tuple[str, str]]:
    name = device.name
    yield "Device", device.label
    if moved := stats.bytes_moved.get(name):
        yield from (("Uploaded", size(moved["h2d"])), ("Downloaded", size(moved["d2h"])))
        if moved["d2d"]:
            yield "From peers", size(moved["d2d"])
    if stats.bytes_copied_within.get(name):
        yield "Within", size(stats.bytes_copied_within[name])
    if name in stats.peak_memory:
        yield "Peak memory", size(stats.peak_memory[name])
    if not stats._record.traced:
        return
    yield "Tasks", f"{len(stats._analysis.devices[name].tasks):,}"
    yield "Busy", f"{stats.utilisation[name]:.0%}"
    if waits := stats.waits.get(name):
        yield "Queue mean/peak", f"{stats.queue_depth[name].mean:,.1f} / {stats.queue_depth[name].peak:,}"
        yield "Wait median/max", f"{duration(waits.median * 1e9)} / {duration(waits.longest * 1e9)}"
    if name in stats.copy_seconds:
        yield "Copying", duration(stats.copy_seconds[name] * 1e9)
        yield "Hidden", f"{_share(stats.hidden_seconds[name], stats.copy_seconds[name]):.0%}"


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, strict=True)
        yield "  ".join(cell.rjust(width) if i else cell.ljust(width) for i, (cell, width) in enumerate(cells))


def _waits(lengths: Times) -> Waits:
    median, p99, longest = (np.percentile(lengths, [50, 99, 100]) / 1e9).tolist()
    return Waits(float(lengths.mean()) / 1e9, median, p99, longest)


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
