"""Shows what sections found as plain text, which survives a pipe or a paste."""

from collections import Counter
from collections.abc import Mapping, Sequence

from benchmarks.harness import wording
from benchmarks.harness.bench import Bench, Ratio
from benchmarks.harness.contender import Missing
from benchmarks.harness.figures import Comparison, Samples
from benchmarks.harness.results import Results


def _with_spread(samples: Samples, scale: float, suffix: str) -> list[str]:
    return [f"{wording.digits(samples.median / scale)}{suffix}", wording.spread(samples, scale)]


def _time_cells(samples: Samples, unit: str) -> list[str]:
    scale, symbol = wording.time_scale(samples.median)
    return _with_spread(samples, scale, f" {symbol}/{unit}")


def _comparison_rows(comparison: Comparison) -> list[list[str]]:
    first = next(iter(comparison.seconds))
    rows = []
    for name, figure in comparison.seconds.items():
        row = [comparison.case if name == first else "", name]
        row += ["missing"] if isinstance(figure, Missing) else _time_cells(figure, comparison.unit)
        relative = comparison.speedup(first, over=name)
        if name != first and isinstance(relative, Samples):
            row.append(f"{wording.digits(relative.median)}x the time")
        rows.append(row)
    return rows


def _ratio_row(ratio: Ratio) -> list[str]:
    row = [ratio.label]
    row += ["missing", ""] if isinstance(ratio.figure, Missing) else _with_spread(ratio.figure, 1, ratio.unit)
    if ratio.verdict:
        row.append(f"target {wording.target(ratio, ratio.unit)}: {ratio.verdict}")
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
    _print_table([[note] for note in bench.notes])
    _print_table([[line] for line in wording.absences(bench)])
    _print_table([row for comparison in bench.comparisons for row in _comparison_rows(comparison)])
    _print_table([_ratio_row(ratio) for ratio in bench.ratios])
    if bench.error:
        print(f"  FAILED: {bench.error}")


def print_summary(benches: Sequence[Bench]) -> None:
    verdicts = Counter(ratio.verdict for bench in benches for ratio in bench.ratios)
    print("\nTargets: " + ", ".join(f"{verdicts[each]} {each}" for each in ("met", "missed", "not judged")))
    if failed := [bench.name for bench in benches if bench.error]:
        print("Failed: " + ", ".join(failed))


def print_all(results: Results) -> None:
    print_machine(results.machine)
    for bench in results.benches:
        print_heading(bench.name, bench.title)
        print_section(bench)
    print_summary(results.benches)
