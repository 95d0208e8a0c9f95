"""What a reader found in a file, and the Graph made from it."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from taskgraph.errors import CycleError, GraphError
from taskgraph.formats.placeholder import Placeholder
from taskgraph.formats.reading import limits
from taskgraph.graph import insertion
from taskgraph.graph.graph import Graph
from taskgraph.graph.options import Options
from taskgraph.graph.traversal import cycle_behind, topological_order

_CYCLE_SHOWN = 12  # tasks
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 100
_brief.maxlevel = 2


def quoted(value: Any) -> str:
    """Something from a file, short enough for a message."""
    return _brief.repr(str(value) if isinstance(value, str) else value)


@dataclass
class ParsedGraph:
    """Tasks are numbered in the file's order, which need not be one that they can run in. Join `j` is `~j`."""

    name: str
    names: list[str] = field(default_factory=list)
    titles: list[str] = field(default_factory=list)
    options: list[Options] = field(default_factory=list)
    inputs: set[int] = field(default_factory=set)
    joins: int = 0
    edges: dict[tuple[int, int], int] = field(default_factory=dict)  # the bytes on each edge
    place: Callable[[int, int], str] = lambda before, after: ""  # an edge's line, to start a message

    def graph(self) -> Graph:
        self._refuse_cycle()
        graph, site = Graph(self.name), (Placeholder.__call__.__code__, 0)
        functions = {title: Placeholder(title) for title in set(self.titles)}
        for task, (name, title, options) in enumerate(zip(self.names, self.titles, self.options, strict=True)):
            if task in self.inputs:
                graph.input(name)
            else:
                insertion.record_task(graph, insertion.Call(functions[title], (), None, options), site, name)
        for (before, after), nbytes in self.edges.items():
            if nbytes > limits.EDGE_BYTES:
                ends = f"{quoted(self.names[before])} -> {quoted(self.names[after])}"
                edge = f"{self.place(before, after)}the edge {ends}"
                raise GraphError(f"{edge} carries more than {limits.EDGE_BYTES:,} bytes, which is the limit")
            if before >= 0 and after >= 0:
                insertion.record_edge(graph, before, after, nbytes)
        if self.joins:
            graph._table.join_edges = tuple(edge for edge in self.edges if min(edge) < 0)
        return graph

    def _refuse_cycle(self) -> None:
        count = len(self.names) + self.joins
        successors: list[list[int]] = [[] for _ in range(count)]  # a join's negative number counts from the end
        for before, after in self.edges:
            successors[before].append(after)
        order = topological_order(successors)
        if len(order) < count:
            done = {node % count for node in order}
            raise self._cycle_error({after: before for before, after in self.edges if before % count not in done})

    def _cycle_error(self, blockers: dict[int, int]) -> CycleError:
        ring = cycle_behind(min(blockers), blockers.__getitem__)
        start = ring.index(min(ring))
        ring = ring[start:] + ring[:start]
        shown = [quoted(self.names[node]) if node >= 0 else "a join" for node in ring[:_CYCLE_SHOWN]]
        if len(ring) > _CYCLE_SHOWN:
            shown.append(f"({len(ring) - _CYCLE_SHOWN:,} more)")
        cycle = " -> ".join([*shown, shown[0]])
        return CycleError(f"{self.place(ring[-1], ring[0])}these tasks wait for each other: {cycle}")
