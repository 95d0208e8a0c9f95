"""A run as one HTML page that needs no network."""

from taskgraph.observe.report.page import write_report

__all__ = ["write_report"]
