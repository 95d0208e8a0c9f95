"""Shows what sections found: as plain text, which survives a pipe or a paste, and as JSON with every sample."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.harness.bench import Bench, Ratio
from benchmarks.harness.contender import Missing
from benchmarks.harness.figures import Comparison, Figure, Samples


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _with_spread(samples: Samples, scale: float, suffix: str) -> list[str]:
    lower, upper = samples.quartiles
    return [f"{_digits(samples.median / scale)}{suffix}", f"({_digits(lower / scale)} to {_digits(upper / scale)})"]


def _time_cells(samples: Samples, unit: str) -> list[str]:
    scales = ((1.0, "s"), (1e-3, "ms"), (1e-6, "us"))
    scale, symbol = next((each for each in scales if samples.median >= each[0]), (1e-9, "ns"))
    return _with_spread(samples, scale, f" {symbol}/{unit}")


def _comparison_rows(comparison: Comparison) -> list[list[str]]:
    first = next(iter(comparison.seconds))
    rows = []
    for name, figure in comparison.seconds.items():
        row = [comparison.case if name == first else "", name]
        row += ["missing"] if isinstance(figure, Missing) else _time_cells(figure, comparison.unit)
        relative = comparison.speedup(first, over=name)
        if name != first and isinstance(relative, Samples):
            row.append(f"{_digits(relative.median)}x the time")
        rows.append(row)
    return rows


def _ratio_row(ratio: Ratio) -> list[str]:
    row = [ratio.label]
    row += ["missing", ""] if isinstance(ratio.figure, Missing) else _with_spread(ratio.figure, 1, ratio.unit)
    if ratio.verdict:
        bounds = {"at least": ratio.at_least, "at most": ratio.at_most}
        target = " and ".join(f"{words} {bound:g}{ratio.unit}" for words, bound in bounds.items() if bound is not None)
        row.append(f"target {target}: {ratio.verdict}")
    return row


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    for row in rows:
        widths = [max(len(other[column]) for other in rows if column < len(other)) for column in range(len(row))]
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_machine(description: Mapping[str, str]) -> None:
    print(*description.values(), "Each figure is a median, with its quartiles in brackets.", sep="\n")


def print_heading(name: str, title: str) -> None:
    print(f"\n{name}  {title}", flush=True)


def print_section(bench: Bench) -> None:
    absent = {
        name: figure.reason
        for comparison in bench.comparisons
        for name, figure in comparison.seconds.items()
        if isinstance(figure, Missing)
    }
    _print_table([[note] for note in bench.notes])
    _print_table([[f"{name} is missing: {reason}"] for name, reason in absent.items()])
    _print_table([row for comparison in bench.comparisons for row in _comparison_rows(comparison)])
    _print_table([_ratio_row(ratio) for ratio in bench.ratios])
    if bench.error:
        print(f"  FAILED: {bench.error}")


def print_summary(benches: Sequence[Bench]) -> None:
    verdicts = Counter(ratio.verdict for bench in benches for ratio in bench.ratios)
    print("\nTargets: " + ", ".join(f"{verdicts[each]} {each}" for each in ("met", "missed", "not judged")))
    if failed := [bench.name for bench in benches if bench.error]:
        print("Failed: " + ", ".join(failed))


def _figure_json(figure: Figure) -> dict[str, Any]:
    if isinstance(figure, Missing):
        return {"missing": figure.reason}
    return {"median": figure.median, "quartiles": figure.quartiles, "samples": figure.values}


def as_json(bench: Bench) -> dict[str, Any]:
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
