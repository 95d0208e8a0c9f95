"""Builds the page. All but the timeline is plain HTML, so it reads without scripts.

Users' text reaches the page in three ways, and stays text in each: escaped in HTML, as JSON that the script only ever
draws or assigns to `textContent`, and inside a picture. The page's policy allows no other script, and no request.
"""

import base64
import hashlib
import html
import json
import os
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path

from taskgraph.formats.dot import draw
from taskgraph.formats.text import counted, duration, shortened
from taskgraph.observe.advice import advise
from taskgraph.observe.drawing import to_dot
from taskgraph.observe.pipes import pipe_table
from taskgraph.observe.record import Record
from taskgraph.observe.report.timeline import timeline
from taskgraph.observe.stats import NEEDS_TRACE, Stats, device_table, headline

FORMAT_VERSION = 1
_MOST_ROWS = 12
_MOST_BOXES = 40
_DRAWING_SECONDS = 20


def write_report(record: Record, path: str | os.PathLike[str]) -> Path:
    """The file is written only once the page is complete."""
    script, style = (files(__package__).joinpath(name).read_text("utf-8") for name in ("timeline.js", "page.css"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    scripts = ""
    if record.spans:
        data = json.dumps(timeline(record), separators=(",", ":")).replace("<", "\\u003c")
        scripts = f'<script type="application/json" id="data">{data}</script>\n<script>{script}</script>'
    body = "\n".join(_body(record))
    page = f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="taskgraph-report" content="{FORMAT_VERSION}">
<title>{_text(record.name)} · taskgraph report</title>
<style>{style}</style>
</head>
<body>
{body}
{scripts}
</body>
</html>
"""
    Path(path).write_bytes(page.encode())
    return Path(path)


def _body(record: Record) -> Iterator[str]:
    stats = Stats(record)
    yield f'<header><h1>{_text(record.name)}</h1><p class="{record.outcome}">{_text(headline(record), 600)}</p>'
    if any(device.simulated for device in record.devices):
        yield '<p class="note">Times on simulated devices come from a model.</p>'
    yield "</header>"
    if record.errors:
        yield _section("errors", "Errors", _errors(record.errors))
    if not record.traced:
        yield f'<p class="card" id="untraced">This run has no trace. {NEEDS_TRACE}</p>'
    elif record.spans:
        yield f'<div class="figures">{"".join(_figures(record, stats))}</div>'
        yield _section("advice", "What held it back", _advice(record))
        yield _section("timeline", "Timeline", [_TIMELINE])
    if record.traced or record.memory:
        yield _section("devices", "Devices", _devices(record, stats))
    if pipes := pipe_table(record):
        rows = (list(map(_text, row)) for row in pipes[1 : 1 + _MOST_ROWS])
        yield _section("pipes", "Pipes: the share of each kernel's time that they were busy", [_table(pipes[0], rows)])
    if record.schedule.critical_path:
        yield '<div class="pair">'
        yield _section("critical", "Critical path", _critical_path(record))
        yield _section("functions", "Time by function", _functions(record))
        yield "</div>"
    if record.tasks.count:
        yield _section("graph", "Graph", _graph(record))


_TIMELINE = """<div class="controls">
<input id="find" type="search" placeholder="Find tasks by name" aria-label="Find tasks by name">
<span id="found" class="note" role="status"></span><span class="gap"></span><span id="window" class="note"></span>
<button id="out" aria-label="Zoom out">&minus;</button><button id="in" aria-label="Zoom in">+</button>
<button id="all">Whole run</button></div>
<canvas id="canvas" tabindex="0" role="img" aria-label="The run's spans over time"></canvas>
<div id="legend"></div><div id="tip" hidden></div>
<p id="details" class="note" role="status">Click a task for its details. Drag to pan. To zoom, scroll with
Ctrl held, or double-click.</p><noscript>The timeline needs JavaScript.</noscript>"""


def _figures(record: Record, stats: Stats) -> Iterator[str]:
    figures = [("elapsed", duration(stats.seconds * 1e9)), ("critical path", duration(stats.critical_seconds * 1e9))]
    if stats.seconds:
        figures.append(("tasks at once, on average", f"{sum(stats.busy.values()) / stats.seconds:.2f}"))
    if stats.copy_seconds:
        figures.append(("of copy time hidden", f"{stats.overlap:.0%}"))
    return (f'<div class="card"><b>{value}</b> {name}</div>' for name, value in figures)


def _errors(errors: Sequence[str]) -> Iterator[str]:
    for error in errors[:_MOST_ROWS]:
        yield "<pre>" + "\n".join(_text(line, 1000) for line in error.split("\n")[:20]) + "</pre>"
    if len(errors) > _MOST_ROWS:
        yield f'<p class="note">And {len(errors) - _MOST_ROWS:,} more.</p>'


def _advice(record: Record) -> Iterator[str]:
    found = advise(record)
    for advice in found:
        show = _show(record, "Show", *advice.window)
        yield f'<p class="advice"><b>{_text(advice.title)}.</b> {_text(advice.text, 2000)} {show}</p>'
    if not found:
        yield (
            "<p>Nothing stands out: no large share of the run went on small tasks, copies, the GIL, a resource or a "
            "serial stretch. Look at the time by function.</p>"
        )


def _devices(record: Record, stats: Stats) -> Iterator[str]:
    headings, *rows = device_table(stats)
    yield _table(headings, ([_text(cell) for cell in row] for row in rows))
    if described := [f"{device.name}: {device.description}" for device in record.devices if device.description]:
        yield f'<p class="note">{" · ".join(map(_text, described))}</p>'


def _critical_path(record: Record) -> Iterator[str]:
    schedule, path = record.schedule, record.schedule.critical_path
    longest = set(sorted(path, key=lambda task: -schedule.duration[task])[:_MOST_ROWS])
    labels, rows = {device.name: device.label for device in record.devices}, []
    for task in filter(longest.__contains__, path):
        first, last = schedule.first[task], schedule.last[task]
        assert first is not None
        assert last is not None
        name = _show(record, _text(record.tasks.names[task], 60), first.start_ns, last.end_ns)
        rows.append(
            [name, _text(labels[last.device]), duration(schedule.wait(task)), duration(schedule.duration[task])]
        )
    yield _table(["Task", "Device", "Waited", "Ran"], rows)
    shown = f" These are the longest {len(rows)}." if len(rows) < len(path) else ""
    yield f'<p class="note">The dependent chain with the most compute time: {counted(len(path), "task")}.{shown}</p>'


def _functions(record: Record) -> Iterator[str]:
    schedule, functions = record.schedule, record.tasks.functions
    times: Counter[tuple[str, str]] = Counter()
    calls: Counter[tuple[str, str]] = Counter()
    for device in record.devices:
        for task in schedule.devices[device.name].tasks:
            times[functions[task], device.label] += schedule.duration[task]
            calls[functions[task], device.label] += 1
    rows = (
        [_text(key[0], 60), _text(key[1]), f"{calls[key]:,}", duration(time / calls[key]), duration(time)]
        for key, time in times.most_common(_MOST_ROWS)
    )
    yield _table(["Function", "Device", "Tasks", "Mean", "Total"], rows)
    if len(times) > _MOST_ROWS:
        yield f'<p class="note">And {len(times) - _MOST_ROWS:,} more.</p>'


def _graph(record: Record) -> Iterator[str]:
    edges = sum(map(len, record.tasks.successors))
    text = to_dot(record, group=record.tasks.count > _MOST_BOXES or edges > 4 * _MOST_BOXES)
    try:
        picture = base64.b64encode(draw(text, "svg", _DRAWING_SECONDS)).decode()
    except (RuntimeError, subprocess.TimeoutExpired) as error:
        yield f'<p class="note">There is no picture: {_text(str(error), 600)}</p>'
        yield f"<details><summary>The graph in DOT</summary><pre>{html.escape(text)}</pre></details>"
    else:
        source = f"data:image/svg+xml;base64,{picture}"
        yield f'<div class="scroll"><img alt="The graph of the run" src="{source}"></div>'


def _show(record: Record, content: str, start_ns: int, end_ns: int) -> str:
    window = f'data-from="{start_ns - record.start_ns}" data-to="{end_ns - record.start_ns}"'
    return f'<button class="link" {window}>{content}</button>'


def _section(name: str, title: str, parts: Iterable[str]) -> str:
    return f'<section class="card" id="{name}"><h2>{title}</h2>\n' + "\n".join(parts) + "</section>"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML."""
    head = "".join(f"<th>{_text(heading)}</th>" for heading in headings)
    body = "\n".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _text(text: str, longest: int = 240) -> str:
    return html.escape(shortened(text, longest))
