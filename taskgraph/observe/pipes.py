"""How busy the pipes of a device were (an NPU's copy, vector and cube units), as shares of its kernels' time."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeVar

from taskgraph.device.span import Span
from taskgraph.formats.text import shortened
from taskgraph.observe.record import Record

Key = TypeVar("Key", bound=Hashable)


def pipe_shares(record: Record, group: Callable[[Span], Key]) -> dict[Key, dict[str, float]]:
    """By group of kernels, and then by pipe, the busiest first."""
    busy: dict[Key, Counter[str]] = {}
    piped = set()
    for span in record.spans:
        if span.kind == "pipe":
            busy.setdefault(group(span), Counter())[span.lane] += span.end_ns - span.start_ns
            piped.add((span.device, span.task))
    totals: Counter[Key] = Counter()
    for span in record.spans if piped else ():
        if span.kind == "compute" and (span.device, span.task) in piped:
            totals[group(span)] += span.end_ns - span.start_ns
    return {
        key: {pipe: ns / totals[key] for pipe, ns in busy[key].most_common()}
        for key, total in totals.most_common()
        if total
    }


def pipe_table(record: Record) -> list[list[str]]:
    """Headings, then a row for each function on each device, the longest first. Empty if there are no pipes."""
    labels = {device.name: device.label for device in record.devices}
    shares = pipe_shares(record, lambda span: (record.tasks.functions[span.task], span.device))
    pipes = sorted({pipe for row in shares.values() for pipe in row})
    rows = [
        [
            shortened(function, 40),
            labels[device],
            *(f"{row[p]:.0%}" if p in row else "-" for p in pipes),
            next(iter(row)),
        ]
        for (function, device), row in shares.items()
    ]
    return [["Kernel", "Device", *pipes, "Limiting pipe"], *rows] if rows else []
