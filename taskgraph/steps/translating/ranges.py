"""What is known of an integer before a kernel runs: its bounds, and how it follows the loops' counters.

A kernel is translated for each set of shapes, so all of this is in plain numbers. Bounds let an index go unchecked.
A linear form shows that iterations keep to their own elements. If either rests on a number argument, relying on it
guards that argument.

Where nothing can be proved, *samples* may still find a mistake. They are the integer's values in the first iterations
along the grid's diagonal, with each inner loop at its start. So `i % 7` is seen to repeat, and data has no samples.
"""

import itertools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from taskgraph.steps.numbers import concrete

DIAGONAL = np.arange(1024)
_ON_SAMPLES: dict[Any, Any] = {min: np.minimum, max: np.maximum}


@dataclass(frozen=True, eq=False)
class Counter:
    """Runs from 0 to `count - 1`."""

    count: int
    parallel: bool


@dataclass(frozen=True)
class Range:
    bounds: tuple[int, int] | None = None
    terms: Mapping[Counter, int] | None = None  # None unless the integer is `constant` plus these multiples
    constant: int = 0
    depends_on: tuple[Any, ...] = ()  # `Number`s
    in_segment: bool = False  # it follows a loop whose start differs by iteration, as over a row of a sparse matrix
    samples: Any = field(default=None, compare=False)

    @staticmethod
    def of(value: int, *numbers: Any) -> "Range":
        return Range((value, value), {}, value, numbers, samples=np.int64(value) if abs(value) < 1 << 62 else None)

    def guard(self) -> None:
        """Call when the code depends on this range: other values of its numbers then need another program."""
        concrete(self.depends_on)

    def within(self, low: int, high: int) -> bool:
        inside = self.bounds is not None and low <= self.bounds[0] and self.bounds[1] <= high
        if inside:
            self.guard()
        return inside


UNKNOWN = Range()


def combine(function: Callable[[int, int], int], a: Range, b: Range) -> Range:
    result = Range(_bounds(function, a, b), None, 0, a.depends_on + b.depends_on, a.in_segment or b.in_segment)
    if a.samples is not None and b.samples is not None and result.bounds is not None:
        with np.errstate(all="ignore"):
            result = replace(result, samples=_ON_SAMPLES.get(function, function)(a.samples, b.samples))
    if a.terms is None or b.terms is None:
        return result
    if function in (operator.add, operator.sub):
        terms = {k: function(a.terms.get(k, 0), b.terms.get(k, 0)) for k in {**a.terms, **b.terms}}
    elif function is operator.mul and not (a.terms and b.terms):
        terms = {k: step * (b.constant if a.terms else a.constant) for k, step in (a.terms or b.terms).items()}
    else:
        return result
    terms, constant = {k: step for k, step in terms.items() if step}, function(a.constant, b.constant)
    low, high = span(terms, constant)
    if result.bounds is not None:
        low, high = max(low, result.bounds[0]), min(high, result.bounds[1])
    return replace(result, bounds=(low, high), terms=terms, constant=constant)


def span(terms: Mapping[Counter, int], constant: int) -> tuple[int, int]:
    reaches = [step * max(counter.count - 1, 0) for counter, step in terms.items()]
    return constant + sum(min(reach, 0) for reach in reaches), constant + sum(max(reach, 0) for reach in reaches)


def _bounds(function: Callable[[int, int], int], a: Range, b: Range) -> tuple[int, int] | None:
    if function is operator.mod:
        return (0, b.bounds[1] - 1) if b.bounds and b.bounds[0] > 0 else None
    if function is operator.and_:
        return next(((0, x.bounds[1]) for x in (a, b) if x.bounds and x.bounds[0] >= 0), None)
    if a.bounds is None or b.bounds is None:
        if function not in (min, max):
            return None
        a, b = (x if x.bounds else Range((-(1 << 63), (1 << 63) - 1)) for x in (a, b))
    assert a.bounds and b.bounds
    if function in (operator.add, operator.sub, operator.mul, min, max) or (
        function is operator.floordiv and b.bounds[0] > 0
    ):
        corners = list(itertools.starmap(function, itertools.product(a.bounds, b.bounds)))
        return min(corners), max(corners)
    return None


def counting(start: Range, stop: Range, step: int, parallel: bool = False) -> tuple[Range, int]:
    """The variable of a loop over `range(start, stop, step)`, and the fewest iterations that the loop may have."""
    length = combine(operator.sub, stop, start)
    fewest = min(len(range(0, bound, step)) for bound in length.bounds) if length.bounds else 0
    if length.terms == {}:
        counter = Counter(fewest, parallel)
        samples = np.minimum(DIAGONAL, max(fewest - 1, 0)) * step if parallel else np.int64(0)
        steps = Range(span({counter: step}, 0), {counter: step}, 0, length.depends_on, samples=samples)
        return combine(operator.add, start, steps), fewest
    bounds = None
    if start.bounds and stop.bounds:
        bounds = (start.bounds[0], stop.bounds[1] - 1) if step > 0 else (stop.bounds[0] + 1, start.bounds[1])
    in_segment = start.terms != {} and not _neighbours_overlap(start, stop, step)
    return Range(bounds, None, 0, length.depends_on, in_segment), fewest


def _neighbours_overlap(start: Range, stop: Range, step: int) -> bool:
    """As `range(i + 1, n)` does for neighbouring `i`, and `range(i * size, min(i * size + size, n))` doesn't."""
    if start.samples is None or stop.samples is None:
        return False
    low, high, _ = np.broadcast_arrays(start.samples * np.sign(step), stop.samples * np.sign(step), DIAGONAL)
    moved, in_step = (np.diff(low) != 0) | (np.diff(high) != 0), np.diff(low) % step == 0
    return bool((moved & in_step & (np.maximum(low[1:], low[:-1]) < np.minimum(high[1:], high[:-1]))).any())
