"""Checks that an executor keeps the contract of `taskgraph.device`. It needs no test framework."""

from taskgraph.testing.suite import CHECKS, ConformanceError, check_executor

__all__ = ["CHECKS", "ConformanceError", "check_executor"]
