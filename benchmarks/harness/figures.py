"""Samples, and the ratios between them.

A ratio is taken within each round, and the median over rounds afterwards, so a slow spell of the machine cancels out.
"""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.harness.contender import Missing


@dataclass(frozen=True)
class Samples:
    values: tuple[float, ...]  # one a round

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def quartiles(self) -> tuple[float, float]:
        if len(self.values) == 1:
            return self.median, self.median
        lower, _, upper = statistics.quantiles(self.values, n=4, method="inclusive")
        return lower, upper


Figure = Samples | Missing


@dataclass(frozen=True)
class Comparison:
    """Each contender's seconds for one unit of the same work."""

    case: str
    unit: str
    count: int  # units in the work
    seconds: dict[str, Figure]

    def speedup(self, contender: str, over: str) -> Figure:
        """How many times as fast `contender` is as `over`."""
        ours, theirs = self.seconds[contender], self.seconds[over]
        if isinstance(ours, Missing):
            return ours
        if isinstance(theirs, Missing):
            return theirs
        return Samples(tuple(slow / fast for fast, slow in zip(ours.values, theirs.values, strict=True)))


def geometric_mean(figures: Iterable[Figure]) -> Figure:
    """Round by round. Missing if any is: a mean of fewer cases would be a different figure."""
    columns = []
    for figure in figures:
        if isinstance(figure, Missing):
            return figure
        columns.append(figure.values)
    return Samples(tuple(statistics.geometric_mean(row) for row in zip(*columns, strict=True)))
