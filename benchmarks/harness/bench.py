"""Times contenders fairly, and collects what a section found.

Contenders take turns, one at a time, and a different one goes first in each round. A round before those warms up, and
is checked but not counted. The garbage collector stays on, as it is for users.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from benchmarks.harness.contender import Contender, Missing, WrongResult
from benchmarks.harness.figures import Comparison, Figure, Samples

T = TypeVar("T")

WORKERS = 2  # every target is stated for this many
_SETTLE_SECONDS = 0.005  # long enough for the last contender's workers to stop spinning


@dataclass(frozen=True)
class Ratio:
    label: str
    figure: Figure
    at_least: float | None
    at_most: float | None
    verdict: str | None  # "met", "missed" or "not judged"; None without a target
    unit: str = "x"  # or " B" or " calls", for the few figures that are amounts


@dataclass
class Bench:
    name: str
    title: str
    quick: bool = False
    comparisons: list[Comparison] = field(default_factory=list)
    ratios: list[Ratio] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    setup: str = ""  # only OpenCL setups with this in their label are measured

    def size(self, full: T, *, quick: T) -> T:
        return quick if self.quick else full

    def note(self, text: str) -> None:
        """A fact that a reader of the figures needs, such as a peer's version or a device's name."""
        self.notes.append(text)

    def compare(
        self,
        case: str,
        contenders: Mapping[str, Contender | Missing],
        *,
        count: int = 1,
        unit: str = "run",
        rounds: int = 7,
    ) -> Comparison:
        """Times contenders that each do the same `count` units of work. The report measures all against the first."""
        present = [(name, contender) for name, contender in contenders.items() if not isinstance(contender, Missing)]
        taken: dict[str, list[float]] = {name: [] for name, _ in present}
        for _ in range(1 + self.size(rounds, quick=2)):
            for name, contender in present:
                time.sleep(_SETTLE_SECONDS)
                try:
                    taken[name].append(contender() / count)
                except WrongResult as error:
                    raise WrongResult(f"{case}, {name}: {error}") from error
            present = present[1:] + present[:1]
        seconds: dict[str, Figure] = {
            name: contender if isinstance(contender, Missing) else Samples(tuple(taken[name][1:]))
            for name, contender in contenders.items()
        }
        self.comparisons.append(Comparison(case, unit, count, seconds))
        return self.comparisons[-1]

    def ratio(
        self,
        label: str,
        figure: Figure,
        *,
        at_least: float | None = None,
        at_most: float | None = None,
        unit: str = "x",
    ) -> None:
        """Reports a ratio. With a bound it is a target, judged on the median."""
        if at_least is None and at_most is None:
            verdict = None
        elif self.quick or isinstance(figure, Missing):
            verdict = "not judged"
        else:
            too_low = at_least is not None and figure.median < at_least
            too_high = at_most is not None and figure.median > at_most
            verdict = "missed" if too_low or too_high else "met"
        self.ratios.append(Ratio(label, figure, at_least, at_most, verdict, unit))

    def growth(
        self, case: str, small: Contender, large: Contender, *, unit: str, rounds: int = 5, at_most: float = 15
    ) -> None:
        """Judges how time grows with the work. Both give seconds a unit, and `large` does ten times the units."""
        names = f"N {unit}s", f"10 N {unit}s"
        result = self.compare(case, dict(zip(names, (small, large), strict=True)), unit=unit, rounds=rounds)
        each = result.speedup(names[0], over=names[1])
        assert isinstance(each, Samples)
        growth = Samples(tuple(10 * value for value in each.values))
        self.ratio(f"{case}: time for ten times the {unit}s", growth, at_most=at_most)
