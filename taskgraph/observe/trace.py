"""A run's spans, and their Chrome trace file, which Perfetto and chrome://tracing open.

Each device is a process and each of its workers, queues and DMA engines is a thread. Viewers need the spans of one
thread to nest, so a span that only partly overlaps another on its lane goes on an extra row of that lane.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from taskgraph.device.span import Span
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
        """Writes Chrome trace JSON, with times in microseconds from the first span. Returns the path."""
        spans = self.spans
        lanes = [(device.name, lane) for device in self._record.devices for lane in device.lanes]
        origin = int(spans[0].start_ns) if spans else 0
        about = json.dumps({"format": "taskgraph-trace", "version": FORMAT_VERSION, "origin_ns": origin})
        events = ",\n".join(map(json.dumps, _events(spans, lanes, origin)))
        text = f'{{"displayTimeUnit": "ns", "otherData": {about}, "traceEvents": [\n{events}\n]}}\n'
        Path(path).write_text(text, encoding="ascii")
        return Path(path)

    def __repr__(self) -> str:
        return f"<Trace of {len(self.spans)} spans>"


def _events(spans: list[Span], idle: Iterable[tuple[str, str]], origin: int) -> Iterator[dict[str, Any]]:
    rows = _rows(spans)
    tracks = {(device, lane, 0) for device, lane in idle}
    tracks.update((span.device, span.lane, row) for span, row in zip(spans, rows, strict=True))
    simulated = {span.device for span in spans if span.simulated}
    pids: dict[str, int] = {}
    tids: dict[tuple[str, str, int], int] = {}
    for device, lane, row in sorted(tracks, key=lambda track: (_natural(track[0]), _natural(track[1]), track)):
        if device not in pids:
            pids[device] = len(pids) + 1
            yield from _heading("process", f"{device} (simulated)" if device in simulated else device, pids[device], 0)
        tid = tids[device, lane, row] = len(tids) + 1
        yield from _heading("thread", f"{lane} ({row + 1})" if row else lane, pids[device], tid)
    for span, row in zip(spans, rows, strict=True):
        yield {
            "ph": "X",
            "name": span.name,
            "cat": span.kind,
            "pid": pids[span.device],
            "tid": tids[span.device, span.lane, row],
            "ts": int(span.start_ns - origin) / 1000,
            "dur": max(int(span.end_ns - span.start_ns), 0) / 1000,
            "args": {"device": span.device, "nbytes": int(span.nbytes), "simulated": bool(span.simulated)},
        }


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


def _natural(name: str) -> list[str]:
    """Sorts "worker 2" before "worker 10"."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"([0-9]+)", name)]
