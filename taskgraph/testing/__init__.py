"""Checks that an executor keeps the contract of `taskgraph.device`. It needs no test framework.

    suite               `check_executor`, which runs each check on a new executor, with a time limit
    required, optional  the checks: of what every executor must do, and of what one may offer
    harness             plays the runtime's part for a check, and owns the executors and jobs that it makes
    measurements        times a link and its launches through that harness, for the command line

A new check is a function that takes a `Subject`, listed in its module's `CHECKS`.
"""

from taskgraph.testing.suite import CHECKS, ConformanceError, check_executor

__all__ = ["CHECKS", "ConformanceError", "check_executor"]
