"""A contender does the work once, checks what came out, and returns the seconds that the work alone took."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

Contender = Callable[[], float]


@dataclass(frozen=True)
class Missing:
    """Stands in for a contender that isn't installed, and for every figure that needed it."""

    reason: str


class WrongResult(Exception):
    """A contender's answer is wrong, so its time means nothing."""


def expect_equal(actual: Any, expected: Any) -> None:
    if not np.array_equal(actual, expected):
        raise WrongResult(f"got {np.asarray(actual)}, expected {np.asarray(expected)}")


def expect_close(actual: Any, expected: Any, tolerance: float = 1e-5) -> None:
    if np.shape(actual) != np.shape(expected):
        raise WrongResult(f"got the shape {np.shape(actual)}, expected {np.shape(expected)}")
    if not (error := np.abs(actual - expected).max()) < tolerance:
        raise WrongResult(f"an element is off by {error}")


def timed(
    work: Callable[[], T],
    *,
    check: Callable[[T], object],
    reset: Callable[[], object] | None = None,
    repeats: int = 1,
) -> Contender:
    """A contender for work in this process: the mean of `repeats` calls, with `reset` and `check` off the clock."""

    def once() -> float:
        if reset:
            reset()
        start = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - start
        check(result)
        return seconds

    return lambda: sum(once() for _ in range(repeats)) / repeats
