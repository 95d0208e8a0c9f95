"""Graphs from files: DOT and WfFormat. A file is only ever data: nothing in it is imported, evaluated or opened."""

from taskgraph.formats.reading.loader import load

__all__ = ["load"]
