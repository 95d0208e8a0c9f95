"""A run's spans, and their Chrome trace file, which Perfetto and chrome://tracing open.

Each device is a process and each of its workers, queues and DMA engines is a thread. Viewers need the spans of one
thread to nest, so a span that only partly overlaps another on its lane goes on an extra row of that lane.

Every direct edge is an arrow. Of the tasks behind a join only the last to end gets one, which keeps the file linear.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from taskgraph.device.span import Span
from taskgraph.observe.analysis import COPIES
from taskgraph.observe.record import Record

FORMAT_VERSION = 1


class Trace:
    def __init__(self, record: Record) -> None:
        self._record = record

    @property
    def spans(self) -> list[Span]:
        """One record for each piece of work, in order of start; of two that start together, the longer is first."""
        return self._record.spans

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes Chrome trace JSON, with times in microseconds from the start of the run. Returns the path."""
        record = self._record
        about = json.dumps({"format": "taskgraph-trace", "version": FORMAT_VERSION, "origin_ns": int(record.start_ns)})
        events = ",\n".join(map(json.dumps, _Writer(record).events()))
        text = f'{{"displayTimeUnit": "ns", "otherData": {about}, "traceEvents": [\n{events}\n]}}\n'
        Path(path).write_text(text, encoding="ascii")
        return Path(path)

    def __repr__(self) -> str:
        return f"<Trace of {len(self.spans)} spans>"


class _Writer:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._rows = _rows(record.spans)
        tracks = {(device.name, lane, 0) for device in record.devices for lane in device.lanes}
        tracks.update((span.device, span.lane, row) for span, row in zip(record.spans, self._rows, strict=True))
        ordered = sorted(tracks, key=lambda track: (natural(track[0]), natural(track[1]), track))
        self._pids = {device: pid for pid, device in enumerate(dict.fromkeys(track[0] for track in ordered), 1)}
        # Numbered on from the processes: a viewer takes a thread with a process's number for its main thread.
        self._tids = {track: tid for tid, track in enumerate(ordered, len(self._pids) + 1)}
        self._places: dict[int, dict[str, Any]] = {}  # by the id of a span

    def events(self) -> Iterator[dict[str, Any]]:
        labels = {device.name: device.label for device in self._record.devices}
        for device, pid in self._pids.items():
            yield from _heading("process", labels[device], pid, 0)
        for (device, lane, row), tid in self._tids.items():
            yield from _heading("thread", f"{lane} ({row + 1})" if row else lane, self._pids[device], tid)
        yield from self._slices()
        yield from self._counters()
        for number, (kind, tail, head) in enumerate(self._arrows(), 1):
            # Each end binds to the slice that is open at its time, and only at its start is that surely the right one.
            yield {"ph": "s", "name": kind, "cat": kind, "id": number, **self._places[id(tail)]}
            yield {"ph": "f", "bp": "e", "name": kind, "cat": kind, "id": number, **self._places[id(head)]}

    def _slices(self) -> Iterator[dict[str, Any]]:
        record = self._record
        tasks, analysis = record.tasks, record.analysis
        critical = set(analysis.critical_path)
        for span, row in zip(record.spans, self._rows, strict=True):
            pid, tid = self._pids[span.device], self._tids[span.device, span.lane, row]
            place = self._places[id(span)] = {"pid": pid, "tid": tid, "ts": self._time(span.start_ns)}
            args: dict[str, Any] = {
                "device": span.device,
                "nbytes": int(span.nbytes),
                "simulated": bool(span.simulated),
            }
            if span.kind == "compute" and span.task >= 0:
                args |= {"state": tasks.states[span.task], "wait_us": analysis.wait(span.task) / 1000}
                if span.fused:
                    args["fused"] = list(span.fused)
                if span.task in critical:
                    args["critical"] = True
                if span.task in tasks.retries:
                    args["retries"] = tasks.retries[span.task]
                if span.task in tasks.errors:
                    args["error"] = tasks.errors[span.task]
            length = max(int(span.end_ns - span.start_ns), 0) / 1000
            yield {"ph": "X", "name": span.name, "cat": span.kind, **place, "dur": length, "args": args}

    def _counters(self) -> Iterator[dict[str, Any]]:
        record = self._record
        for device, pid in self._pids.items():
            counters = record.memory.get(device)
            series = (
                ("ready", "tasks", record.analysis.devices[device].waits.steps()),
                ("memory", "bytes", counters.samples if counters else []),
            )
            for name, unit, steps in series:
                for time_ns, level in steps:
                    yield {"ph": "C", "name": name, "pid": pid, "ts": self._time(time_ns), "args": {unit: int(level)}}

    def _arrows(self) -> Iterator[tuple[str, Span, Span]]:
        record = self._record
        tasks, analysis = record.tasks, record.analysis
        edges = {(task, after): None for task in range(tasks.count) for after in tasks.successors[task]}
        edges.update(dict.fromkeys(zip(analysis.released_by, range(tasks.count), strict=False)))
        for before, after in edges:
            if before >= 0 and after < tasks.count:
                tail, head = analysis.last[before], analysis.first[after]
                if tail is not None and head is not None and tail.start_ns <= head.start_ns:
                    yield "dependency", tail, head
        for span in record.spans:
            if span.kind in COPIES and span.task >= 0 and (compute := analysis.last[span.task]) is not None:
                yield ("copy", span, compute) if span.start_ns <= compute.start_ns else ("copy", compute, span)

    def _time(self, time_ns: int) -> float:
        return max(int(time_ns - self._record.start_ns), 0) / 1000


def _heading(level: str, name: str, pid: int, tid: int) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": f"{level}_name", "pid": pid, "tid": tid, "args": {"name": name}}
    yield {"ph": "M", "name": f"{level}_sort_index", "pid": pid, "tid": tid, "args": {"sort_index": tid or pid}}


def _rows(spans: list[Span]) -> list[int]:
    """For each span, the first row of its lane where it nests."""
    lanes: dict[tuple[str, str], list[list[int]]] = {}  # for each row, the ends of the spans still open
    rows = []
    for span in spans:
        stacks = lanes.setdefault((span.device, span.lane), [])
        row = 0
        for ends in stacks:
            while ends and ends[-1] <= span.start_ns:
                ends.pop()
            if not ends or span.end_ns <= ends[-1]:
                break
            row += 1
        else:
            stacks.append([])
        stacks[row].append(span.end_ns)
        rows.append(row)
    return rows


def natural(name: str) -> list[str]:
    """Sorts "worker 2" before "worker 10"."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"([0-9]+)", name)]
