"""Draws results: a picture for each section, one of all the targets, and the README's headline.

Bars stand only on linear axes that start at zero. Figures that span orders of magnitude are dots on a log axis.
"""

import statistics
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import EngFormatter, FuncFormatter, NullFormatter

from benchmarks.harness import wording
from benchmarks.harness.bench import WORKERS, Bench, Ratio
from benchmarks.harness.figures import Samples
from benchmarks.harness.results import Results

_OURS, _PEER, _MISSED, _FAINT = "#1f6feb", "#9aa4af", "#cf4a1b", "#57606a"
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 10}
_HEADLINES = {
    "overhead:compiled": ("Empty compiled tasks, run again", ["taskgraph", "Taskflow", "oneTBB", "StarPU"]),
    "overhead:python": ("Python tasks, built and run", ["taskgraph", "ThreadPoolExecutor", "Dask"]),
}


def _canvas(results: Results, width: float, height: float, *footnotes: str) -> Canvas:
    canvas = Canvas(figsize=(width, height), dpi=150, layout="constrained")
    canvas.get_layout_engine().set(w_pad=0.1, h_pad=0.08)
    lines = [*footnotes, results.machine.get("hardware", ""), *([wording.QUICK_WARNING] if results.quick else [])]
    canvas.supxlabel("\n".join(lines), fontsize=8.5, color=_FAINT)
    return canvas


def _label(axes: Any, text: str, x: float, row: float) -> None:
    axes.annotate(text, (x, row), xytext=(7, 0), textcoords="offset points", va="center")


def _dots(axes: Any, rows: list[tuple[float, str, Samples, str, str]]) -> None:
    """Each row is a position, a name, samples, a label and a colour. A line spans the quartiles."""
    for row, _, samples, text, colour in rows:
        axes.plot(samples.quartiles, (row, row), color=colour)
        axes.plot(samples.median, row, "o", color=colour)
        _label(axes, text, samples.quartiles[1], row)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    low, high = min(low, high / 10) / 1.3, high * 1.3
    axes.set_xlim(low, high * (high / low) ** 0.3)  # room for the labels
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks([row[0] for row in rows], [row[1] for row in rows])
    axes.set_ylim(rows[-1][0] + 0.7, rows[0][0] - 0.7)
    axes.grid(color="#eaeef2")


def _section(results: Results, bench: Bench) -> Canvas | None:
    rows = []
    for gap, comparison in enumerate(bench.comparisons):
        for place, (name, samples) in enumerate(comparison.seconds.items()):
            if isinstance(samples, Samples) and min(samples.values) > 0:
                text = f"{wording.duration(samples.median)}/{comparison.unit}"
                colour = _OURS if place == 0 or name.startswith("taskgraph") else _PEER
                rows.append((len(rows) + 0.6 * gap, f"{comparison.case}: {name}", samples, text, colour))
    if not rows:
        return None
    canvas = _canvas(results, 10, 1.8 + 0.25 * rows[-1][0])
    canvas.suptitle(textwrap.fill(bench.title, 110))
    axes = canvas.subplots()
    _dots(axes, rows)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: wording.duration(seconds * 1.000001)))
    axes.set_xlabel("Median and quartiles; less is better")
    return canvas


def _margin(ratio: Ratio, value: float) -> float:
    """How many times better than its target a figure is."""
    margins = [value / ratio.at_least] if ratio.at_least else []
    if ratio.at_most is not None:
        margins.append(ratio.at_most / value if value else 100)
    return min(max(min(margins, default=100), 0.01), 100)


def _targets(results: Results) -> Canvas | None:
    rows = []
    for bench in results.benches:
        for ratio in bench.ratios:
            if ratio.verdict in ("met", "missed") and isinstance(ratio.figure, Samples):
                unit = wording.symbol(ratio)
                text = f"{wording.digits(ratio.figure.median)}{unit}; {wording.target(ratio, unit)}"
                margins = Samples(tuple(_margin(ratio, value) for value in ratio.figure.values))
                colour = _OURS if ratio.verdict == "met" else _MISSED
                rows.append((len(rows), f"{bench.name}, {ratio.label}", margins, text, colour))
    if not rows:
        return None
    canvas = _canvas(results, 15, 1.6 + 0.25 * len(rows))
    axes = canvas.subplots()
    axes.axvline(1, color=_FAINT, linewidth=0.8)
    _dots(axes, rows)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda margin, _: f"{margin:g}"))
    axes.set_xlabel("Times better than the target; missed to the left of the line")
    return canvas


def _mean_seconds(bench: Bench, name: str) -> float | None:
    figures = [comparison.seconds.get(name) for comparison in bench.comparisons]
    medians = [figure.median for figure in figures if isinstance(figure, Samples)]
    return statistics.geometric_mean(medians) if medians and len(medians) == len(figures) else None


def _headline(results: Results) -> Canvas | None:
    benches = [each for each in results.benches if each.name in _HEADLINES and each.comparisons and not each.error]
    if not benches:
        return None
    footnote = f"{WORKERS} workers; geometric means over five shapes of graph."
    if loop := next(filter(None, (_mean_seconds(bench, "a plain loop") for bench in benches)), None):
        footnote += f" A plain loop over the same Python calls takes {wording.duration(loop)} each."
    canvas = _canvas(results, 5 * len(benches), 3.1, textwrap.fill(footnote, 75 * len(benches)))
    for axes, bench in zip(canvas.subplots(1, len(benches), squeeze=False)[0], benches, strict=True):
        title, names = _HEADLINES[bench.name]
        seconds = {name: mean for name in names if (mean := _mean_seconds(bench, name))}
        names = sorted(seconds, key=seconds.__getitem__)
        rates = [1 / seconds[name] for name in names]
        axes.barh(names, rates, height=0.65, color=[_OURS if name == "taskgraph" else _PEER for name in names])
        for row, (name, rate) in enumerate(zip(names, rates, strict=True)):
            _label(axes, f"{wording.duration(seconds[name])} a task", rate, row)
        axes.set(xlim=(0, rates[0] * 1.42), ylim=(len(names) - 0.4, -0.6), xlabel="Tasks a second")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(axis="x", nbins=6)
        axes.set_title(title, fontweight="bold", fontsize=10.5)
        axes.tick_params(axis="y", length=0)
    return canvas


def draw(results: Results, folder: Path) -> list[Path]:
    """Returns the files written. What has no figures gets no picture."""
    written = []
    with matplotlib.rc_context(_STYLE):
        canvases = {"headline": _headline(results), "targets": _targets(results)}
        for bench in results.benches:
            name = "".join(letter if letter.isalnum() else "-" for letter in bench.name)
            canvases[name] = _section(results, bench)
        for name, canvas in canvases.items():
            if canvas is not None:
                written.append(folder / f"{name}.png")
                canvas.savefig(written[-1])
    return written
