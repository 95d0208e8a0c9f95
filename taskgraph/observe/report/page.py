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
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from taskgraph.formats.dot import draw
from taskgraph.formats.text import counted, duration
from taskgraph.observe.advice import advise
from taskgraph.observe.drawing import to_dot
from taskgraph.observe.pipes import pipe_table
from taskgraph.observe.record import Record
from taskgraph.observe.report import failures
from taskgraph.observe.report.markup import MOST_ROWS, section, table, task_link, text
from taskgraph.observe.report.timeline import timeline
from taskgraph.observe.stats import NEEDS_TRACE, Stats, device_table, headline

FORMAT_VERSION = 1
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
<title>{text(record.name)} · taskgraph report</title>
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
    yield f'<header><h1>{text(record.name)}</h1><p class="{record.outcome}">{text(headline(record), 600)}</p>'
    if any(device.simulated for device in record.devices):
        yield '<p class="note">Times on simulated devices come from a model.</p>'
    yield "</header>"
    if record.errors:
        yield section("errors", "Errors", failures.errors(record))
    if set(stats.states) - {"done"}:
        yield section("unfinished", "Tasks that didn't finish", failures.unfinished(record))
    if not record.traced:
        yield f'<p class="card" id="untraced">This run has no trace. {NEEDS_TRACE}</p>'
    elif record.spans:
        yield f'<div class="figures">{"".join(_figures(record, stats))}</div>'
        yield section("advice", "What held it back", _advice(record))
        yield section("timeline", "Timeline", [_TIMELINE])
    if record.traced or record.memory:
        yield section("devices", "Devices", _devices(record, stats))
    if pipes := pipe_table(record):
        rows = (list(map(text, row)) for row in pipes[1 : 1 + MOST_ROWS])
        yield section("pipes", "Pipes: the share of each kernel's time that they were busy", [table(pipes[0], rows)])
    if record.analysis.critical_path:
        yield '<div class="pair">'
        yield section("critical", "Critical path", _critical_path(record))
        yield section("functions", "Time by function", _functions(record))
        yield "</div>"
    if record.tasks.count:
        yield section("graph", "Graph", _graph(record))


_TIMELINE = """<div id="bar"><div class="controls">
<input id="find" type="search" placeholder="Find tasks and spans (/)" aria-label="Find tasks and spans by name">
<button id="previous" aria-label="Previous result" disabled>&uarr;</button>
<button id="next" aria-label="Next result" disabled>&darr;</button>
<span id="found" class="note" role="status"></span><span class="gap"></span><span id="window" class="note"></span>
<button id="out" aria-label="Zoom out">&minus;</button><button id="in" aria-label="Zoom in">+</button>
<button id="all">Whole run</button></div>
<p id="details" role="status"></p><canvas id="axis" aria-hidden="true"></canvas></div>
<canvas id="canvas" tabindex="0" role="img" aria-label="The run's spans over time"></canvas>
<div id="legend"></div><div id="tip" hidden></div><noscript>The timeline needs JavaScript.</noscript>"""


def _figures(record: Record, stats: Stats) -> Iterator[str]:
    figures = [("elapsed", duration(stats.seconds * 1e9)), ("critical path", duration(stats.critical_seconds * 1e9))]
    if stats.seconds:
        figures.append(("tasks at once, on average", f"{sum(stats.busy.values()) / stats.seconds:.2f}"))
    if stats.copy_seconds:
        figures.append(("of copy time hidden", f"{stats.overlap:.0%}"))
    return (f'<div class="card"><b>{value}</b> {name}</div>' for name, value in figures)


def _advice(record: Record) -> Iterator[str]:
    found = advise(record)
    for advice in found:
        start, end = (time - record.start_ns for time in advice.window)
        place = f'data-from="{start}" data-to="{end}" data-device="{text(advice.device)}"'
        show = f'<button class="link" {place} data-title="{text(advice.title)}">Show</button>'
        yield f'<p class="advice"><b>{text(advice.title)}.</b> {text(advice.text, 2000)} {show}</p>'
    if not found:
        yield (
            "<p>Nothing stands out: no large share of the run went on small tasks, the scheduler, copies, the GIL, a "
            "resource or a serial stretch. Look at the time by function.</p>"
        )


def _devices(record: Record, stats: Stats) -> Iterator[str]:
    headings, *rows = device_table(stats)
    yield table(headings, ([text(cell) for cell in row] for row in rows))
    if described := [f"{device.name}: {device.description}" for device in record.devices if device.description]:
        yield f'<p class="note">{" · ".join(map(text, described))}</p>'


def _critical_path(record: Record) -> Iterator[str]:
    analysis, path = record.analysis, record.analysis.critical_path
    longest = set(sorted(path, key=lambda task: -analysis.duration[task])[:MOST_ROWS])
    labels, rows = {device.name: device.label for device in record.devices}, []
    for task in filter(longest.__contains__, path):
        last = analysis.last[task]
        assert last is not None
        name = task_link(task, record.tasks.names[task])
        rows.append([name, text(labels[last.device]), duration(analysis.wait(task)), duration(analysis.duration[task])])
    yield table(["Task", "Device", "Waited", "Ran"], rows)
    shown = f" These are the longest {len(rows)}." if len(rows) < len(path) else ""
    yield f'<p class="note">The dependent chain with the most compute time: {counted(len(path), "task")}.{shown}</p>'


def _functions(record: Record) -> Iterator[str]:
    analysis, functions = record.analysis, record.tasks.functions
    times: Counter[tuple[str, str]] = Counter()
    calls: Counter[tuple[str, str]] = Counter()
    for device in record.devices:
        for task in analysis.devices[device.name].tasks:
            times[functions[task], device.label] += analysis.duration[task]
            calls[functions[task], device.label] += 1
    rows = (
        [text(key[0], 100), text(key[1]), f"{calls[key]:,}", duration(time / calls[key]), duration(time)]
        for key, time in times.most_common(MOST_ROWS)
    )
    yield table(["Function", "Device", "Tasks", "Mean", "Total"], rows)
    if len(times) > MOST_ROWS:
        yield f'<p class="note">And {len(times) - MOST_ROWS:,} more.</p>'


def _graph(record: Record) -> Iterator[str]:
    edges = sum(map(len, record.tasks.successors))
    dot = to_dot(record, group=record.tasks.count > _MOST_BOXES or edges > 4 * _MOST_BOXES)
    try:
        picture = base64.b64encode(draw(dot, "svg", _DRAWING_SECONDS)).decode()
    except (RuntimeError, subprocess.TimeoutExpired) as error:
        yield f'<p class="note">There is no picture: {text(str(error), 600)}</p>'
        yield f"<details><summary>The graph in DOT</summary><pre>{html.escape(dot)}</pre></details>"
    else:
        source = f"data:image/svg+xml;base64,{picture}"
        yield '<input type="checkbox" id="full"> <label for="full" class="note">Full size</label>'
        yield f'<div class="scroll"><img alt="The graph of the run" src="{source}"></div>'
