"""Renders the screen of `taskgraph top` and `taskgraph run --top` from the monitor's snapshots."""

from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from taskgraph.cli.terminal import printable, size

Snapshot = dict[str, Any]

_METER_WIDTH = 10
_MAX_WORKERS = 8


def dashboard(now: Snapshot, before: Snapshot | None, note: str = "") -> RenderableType:
    """Rates cover the interval between the two snapshots, or the whole time monitored if `before` is None."""
    seconds = max(now["seconds"] - (before["seconds"] if before else 0), 1e-9)
    earlier = {runtime["number"]: runtime for runtime in before["runtimes"]} if before else {}
    title = _text(f"process {now['pid']}, watched for {now['seconds']:.1f} s  ", "bold")
    title.append(printable(now["command"]), "not bold cyan")
    parts: list[RenderableType] = [title]
    for runtime in now["runtimes"]:
        parts += [Text(), *_runtime(runtime, earlier.get(runtime["number"]), seconds)]
    if not now["runtimes"]:
        parts += [Text(), _text("There is no runtime yet.", "dim")]
    return Group(*parts, *([Text(), _text(note, "yellow")] if note else []))


def _runtime(now: Snapshot, before: Snapshot | None, seconds: float) -> Iterator[RenderableType]:
    finished = now["finished_runs"] - (before["finished_runs"] if before else 0)
    heading = _text(f"Runtime {now['number']}{'' if now['open'] else ' (closed)'}", "bold")
    runs = f"{now['in_flight']:,} in flight, {now['finished_runs']:,} ended, {_count(finished / seconds)}/s"
    heading.append(f"  runs: {runs}", "not bold")
    if now["errors"]:
        heading.append(f"  errors: {now['errors']:,}", "red")
    yield heading
    yield _devices(now["devices"], {row["name"]: row for row in before["devices"]} if before else {}, seconds)
    for run in now["runs"]:
        progress = _meter(run["ended"] / max(run["tasks"], 1), "blue")
        yield _text("run       ", "dim") + progress + _text(f" {run['ended']:,}/{run['tasks']:,}  {run['name']}")
    for worker in now["workers"][:_MAX_WORKERS]:
        line = _text(f"worker {worker['worker']:<3}", "dim")
        yield line.append(printable(f"{worker['for_ns'] / 1e6:>10,.1f} ms in {worker['task']}"), "not dim")
    for error in now["last_errors"]:
        yield _text(f"error     {error}", "red")


def _devices(rows: list[Snapshot], before: dict[str, Snapshot], seconds: float) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="black on green")
    table.add_column("Device", no_wrap=True)
    table.add_column("Busy", no_wrap=True)
    for heading in ("Tasks/s", "Done", "Run", "Queue", "Copy/s", "Memory"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        old = before.get(row["name"], {})
        tasks, busy_ns, copied = (
            max(row[key] - old.get(key, 0), 0) / seconds for key in ("tasks", "busy_ns", "copied")
        )
        memory = "" if row["memory"] is None else size(row["memory"])
        table.add_row(
            _text(row["name"]).append(printable(f" {row['description']}".rstrip()), "dim"),
            _meter(busy_ns / 1e9 / row["slots"], "green"),
            _count(tasks),
            _count(row["tasks"]),
            _count(row["running"]),
            _count(row["queued"]),
            "" if row["name"] == "cpu:0" else size(copied),
            f"{memory} {row['memory'] / row['capacity']:3.0%}" if row["capacity"] else memory,
        )
    return table


def _meter(share: float, colour: str) -> Text:
    share = min(share, 1)
    bars = "|" * round(share * _METER_WIDTH)
    return _text("[").append(bars.ljust(_METER_WIDTH), colour).append(f"{share:4.0%}]")


def _count(value: float) -> str:
    for limit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= 10 * limit or (value >= limit and suffix != "k"):
            return f"{value / limit:.1f}{suffix}"
    return f"{value:.0f}" if value >= 10 or value == int(value) else f"{value:.1f}"


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style, no_wrap=True, overflow="ellipsis")
