"""Run a Python script, unchanged, with a live monitor, a trace or a report."""

from taskgraph.cli.script.command import configure, run

__all__ = ["configure", "run"]
