"""Cuts a recording's commands into slices, each of which is one job of an executor.

Most executors take one command a job. One with a recorder takes a *tape* of consecutive commands. A tape is kept to
about `SLICE_SECONDS`, since a cancel has to wait for what is issued, and it ends after any task that others wait for.
"""

import math
from bisect import bisect_left
from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Any

from taskgraph.offload.lowering.draft import Node

SLICE_SECONDS = 0.01
UNKNOWN_SECONDS = SLICE_SECONDS / 4  # for a kernel that hasn't been measured
_MOST_COMMANDS = 1024


class Slice:
    __slots__ = ("after", "awaited", "continues", "device", "first", "last", "seconds", "tape", "tasks", "weight")

    def __init__(self, nodes: Sequence[Node], first: int, last: int, seconds: float) -> None:
        self.first, self.last, self.seconds = first, last, seconds
        self.device, self.continues = nodes[first].device, nodes[first].continues
        self.tape: Any = None
        self.after: list[int] = []  # earlier slices on its device, which the executor orders it behind
        self.awaited: list[int] = []  # earlier slices that must have ended before it is issued
        self.tasks = range(0)  # the places in the batch of those that it finishes
        launches = sum([node.kind == "compute" for node in nodes[first:last]])
        self.weight = min(launches, math.ceil(2 * seconds / SLICE_SECONDS) or 1)  # its share of the device's window


def boundaries(
    nodes: Sequence[Node], seconds: Sequence[float], taped: Sequence[bool], awaited: Container[int]
) -> list[int]:
    """Where each slice starts, and where the last ends. `awaited` are the tasks that others wait for."""
    starts, elapsed = list[int](), 0.0
    for number, node in enumerate(nodes):
        previous = nodes[number - 1]
        is_long = elapsed + seconds[number] > SLICE_SECONDS or (starts and number - starts[-1] >= _MOST_COMMANDS)
        joins = number and taped[number] and taped[number - 1] and node.device is previous.device
        if not joins or (node.task != previous.task and (is_long or previous.task in awaited)):
            starts += (number,)
            elapsed = 0.0
        elapsed += seconds[number]
    return [*starts, len(nodes)]


def make_slices(
    nodes: Sequence[Node], bounds: list[int], seconds: Sequence[float], taped: Sequence[bool], ends: Sequence[int]
) -> list[Slice]:
    """`ends` has the node that finishes each task."""
    slices: list[Slice] = []
    slice_of: list[int] = []
    for first, last in pairwise(bounds):
        piece = Slice(nodes, first, last, sum(seconds[first:last]))
        piece.tasks = range(bisect_left(ends, first), bisect_left(ends, last))
        on_host = {number for node in nodes[first:last] for number in _host_hazards(node, nodes)}
        deps = {
            (slice_of[number], number in on_host)
            for node in nodes[first:last]
            for number in node.after
            if number < first
        }
        for earlier, through_host in deps:
            is_ordered = slices[earlier].device is piece.device and not nodes[first].waits
            # An upload may read the host as it is issued, and a download may write it after its device is done.
            if through_host and not (taped[first] and slices[earlier].tape is not None):
                is_ordered &= nodes[first].kind == "d2h" and not taped[first]
            (piece.after if is_ordered else piece.awaited).append(earlier)
        if taped[first]:
            piece.tape = piece.device.executor._recorder.record([node.command for node in nodes[first:last]])
        slice_of += [len(slices)] * (last - first)
        slices.append(piece)
    return slices


def _host_hazards(node: Node, nodes: Sequence[Node]) -> Sequence[int]:
    """The downloads that a node follows because it uses the host's memory where they land."""
    if node.kind == "h2d" or node.kind == "d2h":
        return node.after_downloads
    if node.device.info.shares_memory:  # its buffers may be that memory
        return [number for number in node.after if nodes[number].kind == "d2h"]
    return ()
