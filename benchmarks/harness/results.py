"""A run of the suite, and its JSON form, which holds every sample and so can be shown again in any way."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness.bench import Bench, Ratio
from benchmarks.harness.contender import Missing
from benchmarks.harness.figures import Comparison, Figure, Samples

VERSION = 1


class Unreadable(Exception):
    """A file doesn't hold results, or not ones that belong with the others."""


@dataclass
class Results:
    machine: dict[str, str]
    quick: bool
    benches: list[Bench]


def _figure_json(figure: Figure) -> dict[str, Any]:
    if isinstance(figure, Missing):
        return {"missing": figure.reason}
    return {"median": figure.median, "quartiles": figure.quartiles, "samples": figure.values}


def _bench_json(bench: Bench) -> dict[str, Any]:
    comparisons = [
        {**vars(each), "seconds": {name: _figure_json(figure) for name, figure in each.seconds.items()}}
        for each in bench.comparisons
    ]
    return {
        "name": bench.name,
        "title": bench.title,
        "notes": bench.notes,
        "comparisons": comparisons,
        "ratios": [{**vars(each), "figure": _figure_json(each.figure)} for each in bench.ratios],
        "error": bench.error,
    }


def save(results: Results, path: Path) -> None:
    sections = [_bench_json(bench) for bench in results.benches]
    document = {"version": VERSION, "quick": results.quick, "machine": results.machine, "sections": sections}
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def _figure(saved: dict[str, Any]) -> Figure:
    if "missing" in saved:
        return Missing(saved["missing"])
    if not saved["samples"]:
        raise ValueError("a figure has no samples")
    return Samples(tuple(map(float, saved["samples"])))


def _bench(saved: dict[str, Any], quick: bool) -> Bench:
    comparisons = [
        Comparison(**{**each, "seconds": {name: _figure(figure) for name, figure in each["seconds"].items()}})
        for each in saved["comparisons"]
    ]
    ratios = [Ratio(**{**each, "figure": _figure(each["figure"])}) for each in saved["ratios"]]
    return Bench(saved["name"], saved["title"], quick, comparisons, ratios, saved["notes"], saved["error"])


def _load_one(path: Path) -> Results:
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        if document["version"] != VERSION:
            raise Unreadable(f"{path} is of version {document['version']!r}, and only {VERSION} can be read")
        benches = [_bench(each, document["quick"]) for each in document["sections"]]
        return Results(dict(document["machine"]), document["quick"], benches)
    except OSError as error:
        raise Unreadable(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Unreadable(f"{path} was not written by --json ({type(error).__name__}: {error})") from error


def load(paths: Sequence[Path]) -> Results:
    """Where several files hold the same section, the last one's stands."""
    parts = [_load_one(path) for path in paths]
    for path, part in zip(paths, parts, strict=True):
        if (part.machine, part.quick) != (parts[0].machine, parts[0].quick):
            raise Unreadable(f"{path} and {paths[0]} differ in their machine, their software or --quick")
    benches = {bench.name: bench for part in parts for bench in part.benches}
    return Results(parts[0].machine, parts[0].quick, list(benches.values()))
