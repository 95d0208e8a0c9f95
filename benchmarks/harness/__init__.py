"""All that a benchmark file needs in order to time contenders and state its targets."""

from benchmarks.harness.bench import WORKERS, Bench
from benchmarks.harness.contender import Contender, Missing, WrongResult, expect_close, expect_equal, timed
from benchmarks.harness.discovery import section
from benchmarks.harness.figures import Comparison, Samples, geometric_mean

__all__ = [
    "WORKERS",
    "Bench",
    "Comparison",
    "Contender",
    "Missing",
    "Samples",
    "WrongResult",
    "expect_close",
    "expect_equal",
    "geometric_mean",
    "section",
    "timed",
]
