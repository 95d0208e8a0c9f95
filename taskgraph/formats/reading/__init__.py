"""Graphs from files: DOT and WfFormat. A file is only ever data: nothing in it is imported, evaluated or opened.

    loader ─▶ encoding ─┬─▶ dot_tokens ─▶ dot_syntax ─▶ dot ─┬─▶ parsed ─▶ a Graph
                        └─▶ json_syntax ─▶ wfformat ─────────┘

A new format is a function from text to a `ParsedGraph`, which `loader._parse` picks by the file's content. It checks
`limits` before it does the work that they guard.
"""

from taskgraph.formats.reading.loader import load

__all__ = ["load"]
