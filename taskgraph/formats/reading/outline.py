"""What a reader found in a file, and the Graph made from it.

A file says how long its tasks take, but not what they do. So a loaded task does nothing, at once, and gives None.
"""

import reprlib
from dataclasses import dataclass, field
from typing import Any

from taskgraph.errors import CycleError, GraphError
from taskgraph.formats.reading import limits
from taskgraph.graph import recording
from taskgraph.graph.graph import Graph
from taskgraph.graph.options import Options

_CYCLE_SHOWN = 12  # tasks
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 100


def placeholder() -> None:
    """The function of every loaded task."""


def quoted(value: Any) -> str:
    """Something from a file, short enough for a message."""
    return _brief.repr(value)


@dataclass
class Outline:
    """Tasks are numbered in the file's order, which need not be one that they can run in."""

    name: str
    names: list[str] = field(default_factory=list)
    options: list[Options] = field(default_factory=list)
    inputs: set[int] = field(default_factory=set)
    edges: dict[tuple[int, int], int] = field(default_factory=dict)  # bytes

    def graph(self) -> Graph:
        if len(self.names) > limits.TASKS:
            raise limits.too_many("tasks", limits.TASKS)
        refuse_cycle(self.names, self.edges)
        graph, site = Graph(self.name), (placeholder.__code__, 0)
        for task, (name, options) in enumerate(zip(self.names, self.options, strict=True)):
            if task in self.inputs:
                graph.input(name)
            else:
                recording.record_task(graph, recording.Call(placeholder, (), None, options), site, name)
        for (before, after), nbytes in self.edges.items():
            if nbytes > limits.EDGE_BYTES:
                ends = f"{quoted(self.names[before])} -> {quoted(self.names[after])}"
                raise GraphError(f"the edge {ends} carries more than {limits.EDGE_BYTES:,} bytes, which is the limit")
            recording.record_edge(graph, before, after, nbytes)
        return graph


def refuse_cycle(names: list[str], edges: dict[tuple[int, int], int]) -> None:
    waiting = [0] * len(names)
    successors: list[list[int]] = [[] for _ in names]
    for before, after in edges:
        waiting[after] += 1
        successors[before].append(after)
    done = [task for task, count in enumerate(waiting) if not count]
    for task in done:
        for after in successors[task]:
            waiting[after] -= 1
            if not waiting[after]:
                done.append(after)
    if len(done) == len(names):
        return

    # Every task that is left waits for another that is left, so a walk backwards must come round.
    blocker = {after: before for before, after in edges if waiting[before]}
    task, steps = min(blocker), dict[int, int]()
    while task not in steps:
        steps[task] = len(steps)
        task = blocker[task]
    ring = list(steps)[steps[task] :][::-1]
    start = ring.index(min(ring))
    shown = [quoted(names[task]) for task in (ring[start:] + ring[:start])[:_CYCLE_SHOWN]]
    if len(ring) > _CYCLE_SHOWN:
        shown.append(f"({len(ring) - _CYCLE_SHOWN:,} more)")
    raise CycleError(f"these tasks wait for each other: {' -> '.join([*shown, shown[0]])}")
