"""The timeline's data, as columns of numbers: times are nanoseconds from the start of the run.

The spans of a row never overlap, so the script finds those in view by bisection.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from taskgraph.device.span import Span
from taskgraph.formats.text import shortened, visible
from taskgraph.observe.analysis import WORK
from taskgraph.observe.record import Record
from taskgraph.observe.report.failures import reasons
from taskgraph.observe.trace import natural

_FUNCTION_COLOURS = ("#5b8fd9", "#5fb37c", "#a583d6", "#4db6c2", "#d98bb6", "#a9b34f", "#b08968")
_OTHER = "other tasks", "#9aa5b1"
_FAILED = "failed", "#dc3c3c"
_KINDS = {
    "h2d": ("upload", "#f2c14e"),
    "d2h": ("download", "#f29559"),
    "d2d": ("device to device", "#d9a441"),
    "load": ("bitstream load", "#c98a7d"),
    "range": ("tg.span", "#c3ccd6"),
}
_DETAIL = "#b7c9c4"  # any other kind of span


def timeline(record: Record) -> dict[str, Any]:
    tasks, analysis, origin = record.tasks, record.analysis, int(record.start_ns)
    by_function: Counter[str] = Counter()
    for function, time in zip(tasks.functions, analysis.duration, strict=True):
        by_function[function] += time
    colours = dict(zip((name for name, _ in by_function.most_common()), _FUNCTION_COLOURS, strict=False))
    names: dict[str, int] = {}
    legend: dict[tuple[str, str], int] = {}

    def entry(span: Span) -> tuple[str, str]:
        if span.kind != "compute":
            return _KINDS.get(span.kind, (span.kind, _DETAIL))
        if span.task < 0:
            return _OTHER
        function = tasks.functions[span.task]
        if tasks.states[span.task] == "failed":
            return _FAILED
        return (function, colours[function]) if function in colours else _OTHER

    def row(label: str, spans: Sequence[Span]) -> dict[str, Any]:
        return {
            "label": shortened(label, 24),
            "start": [int(span.start_ns) - origin for span in spans],
            "length": [max(int(span.end_ns - span.start_ns), 0) for span in spans],
            "name": [names.setdefault(span.name, len(names)) for span in spans],
            "colour": [legend.setdefault(entry(span), len(legend)) for span in spans],
            "task": [int(span.task) if span.kind == "compute" else -1 for span in spans],
            "bytes": [int(span.nbytes) for span in spans] if any(span.nbytes for span in spans) else None,
        }

    def counter(label: str, unit: str, steps: Sequence[tuple[int, int]]) -> dict[str, Any]:
        times, levels = [int(time) - origin for time, _ in steps], [int(level) for _, level in steps]
        return {"label": label, "unit": unit, "start": times, "level": levels}

    rows: list[dict[str, Any]] = []
    lanes = _lanes(record)
    for device in record.devices:
        rows.append({"heading": shortened(device.label), "device": shortened(device.name)})
        for lane, stack in sorted(lanes[device.name].items(), key=_lane_order):
            rows += (row("" if depth else lane, spans) for depth, spans in enumerate(stack))
        if steps := analysis.devices[device.name].waits.steps():
            rows.append(counter("ready", "tasks", steps))
        if (counters := record.memory.get(device.name)) and counters.samples:
            rows.append(counter("memory", "bytes", counters.samples))
    critical = sorted(
        (span for task in analysis.critical_path if (span := analysis.last[task])), key=lambda s: s.start_ns
    )
    rows.insert(0, row("critical path", critical) | {"critical": True})

    notes = {task: f"Retries: {count}." for task, count in tasks.retries.items()}
    for task, reason in reasons(tasks).items():
        notes[task] = f"{notes.get(task, '')} {shortened(reason)}".strip()
    # Tasks with no span: skipped, cancelled, or failed before their kernel ran. A search must find them too.
    absent = [
        (task, names.setdefault(tasks.names[task], len(names)), "an input" if task in tasks.inputs else state)
        for task, state in enumerate(tasks.states)
        if analysis.last[task] is None
    ]
    return {
        "length": int(record.end_ns) - origin,
        "rows": rows,
        "absent": absent,
        "names": [visible(name) for name in names],  # whole, for the search
        "legend": [(shortened(name, 40), colour) for name, colour in legend],
        "failedColour": legend.get(_FAILED),
        "rangeColour": legend.get(_KINDS["range"]),
        "waited": [analysis.wait(task) for task in range(tasks.count)],
        "releasedBy": analysis.released_by[: tasks.count],
        "notes": notes,
    }


def _lane_order(item: tuple[str, list[list[Span]]]) -> tuple[bool, list[str]]:
    """Pipes, which only detail a kernel, go last."""
    lane, stack = item
    return any(span.kind not in WORK for span in stack[0][:1]), natural(lane)


def _lanes(record: Record) -> dict[str, dict[str, list[list[Span]]]]:
    """By device and lane, the rows that its spans need."""
    lanes: dict[str, dict[str, list[list[Span]]]] = {d.name: {lane: [[]] for lane in d.lanes} for d in record.devices}
    for span in record.spans:
        stack = lanes[span.device].setdefault(span.lane, [])
        for spans in stack:
            if not spans or spans[-1].end_ns <= span.start_ns:
                spans.append(span)
                break
        else:
            stack.append([span])
    return lanes
