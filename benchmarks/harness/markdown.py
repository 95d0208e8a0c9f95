"""Shows results as Markdown, to be pasted into docs/performance.md: for each section, its times and its ratios."""

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence

from benchmarks.harness import wording
from benchmarks.harness.bench import Bench, Ratio
from benchmarks.harness.contender import Missing
from benchmarks.harness.figures import Figure
from benchmarks.harness.results import Results


def _paragraph(*sentences: str) -> str:
    text = " ".join(sentence.rstrip(".") + "." for sentence in sentences)
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def _table(heading: Sequence[str], alignments: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[re.sub(r"[|<\\]", r"\\\g<0>", cell) for cell in row] for row in (heading, alignments, *rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _time(figure: Figure) -> str:
    return "missing" if isinstance(figure, Missing) else wording.duration(figure.median)


def _ratio_row(ratio: Ratio) -> list[str]:
    figure, unit = ratio.figure, wording.symbol(ratio)
    shown = (
        "missing" if isinstance(figure, Missing) else f"{wording.digits(figure.median)}{unit} {wording.spread(figure)}"
    )
    verdict = "**missed**" if ratio.verdict == "missed" else ratio.verdict
    return [ratio.label, shown.strip(), f"{wording.target(ratio, unit)}: {verdict}" if verdict else ""]


def _section(bench: Bench) -> Iterator[str]:
    yield f"### {bench.title.rstrip('.') or bench.name}"
    yield _paragraph(f"`python -m benchmarks {bench.name}`", *bench.notes, *wording.absences(bench))
    for (unit, names), group in itertools.groupby(bench.comparisons, lambda each: (each.unit, list(each.seconds))):
        rows = [[each.case, *map(_time, each.seconds.values())] for each in group]
        yield _table([f"Time per {unit}", *names], ["---", *["---:"] * len(names)], rows)
    if bench.ratios:
        yield _table(["Figure", "Measured", "Target"], ["---"] * 3, [_ratio_row(ratio) for ratio in bench.ratios])
    if bench.error:
        yield f"**Failed:** {bench.error}"


def render(results: Results) -> str:
    caveats = [wording.QUICK_WARNING] if results.quick else []
    opening = _paragraph(f"Measured on {'; '.join(results.machine.values())}", *caveats)
    return "\n\n".join([opening, *itertools.chain.from_iterable(map(_section, results.benches))])
