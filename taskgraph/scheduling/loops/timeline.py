"""When each lane and link is idle.

A resource's gaps form a treap in order of time, in which a node also knows the longest finite gap below it. So the
first gap that fits is found in O(log n), where scanning for it makes insertion-based scheduling quadratic. Row 0 is
"no node", and row 1 + r starts as the endless gap of resource r. That row also names r's `root` and its `last` gap.
"""

import math
from typing import Any

import numpy as np

from taskgraph.scheduling.loops.jit import callee, inlined

GAP = np.dtype(
    [(name, "f8") for name in ("start", "end", "longest")]
    + [(name, "i8") for name in ("left", "right", "parent", "root", "last")]
)


@callee
def clear(gaps: Any, resources: int) -> None:
    for row in range(resources + 1):
        gap = gaps[row]
        gap["start"], gap["end"], gap["longest"] = 0.0, math.inf, -1.0
        gap["left"], gap["right"], gap["parent"], gap["root"], gap["last"] = 0, 0, 0, row, row
    gaps[0]["root"] = resources + 1  # the next free row


@inlined
def first_fit(gaps: Any, resource: int, ready: float, duration: float) -> int:
    """The row of the earliest gap with room for `duration` at or after `ready`."""
    last = gaps[resource + 1]["last"]
    if gaps[last]["start"] <= ready:
        return last  # type: ignore[no-any-return]
    node, found = gaps[resource + 1]["root"], 0
    if gaps[node]["longest"] < duration:
        return last  # type: ignore[no-any-return]
    while node:
        if gaps[node]["end"] >= ready + duration:
            found, node = node, gaps[node]["left"]
        else:
            node = gaps[node]["right"]
    node = found  # later gaps start after `ready`, so only their length matters
    while gaps[node]["end"] - gaps[node]["start"] < duration:
        if gaps[gaps[node]["right"]]["longest"] >= duration:
            node = gaps[node]["right"]
            while gaps[gaps[node]["left"]]["longest"] >= duration:
                node = gaps[node]["left"]
        else:
            while gaps[gaps[node]["parent"]]["right"] == node:
                node = gaps[node]["parent"]
            node = gaps[node]["parent"]
    return node if node else last  # type: ignore[no-any-return]


@callee
def occupy(gaps: Any, resource: int, row: int, start: float, end: float) -> None:
    """Splits a gap. Empty gaps stay, since a task that takes no time fits in them."""
    new = gaps[0]["root"]
    gaps[0]["root"] = new + 1
    gap = gaps[new]
    gap["start"], gap["end"], gap["left"], gap["right"] = end, gaps[row]["end"], 0, 0
    gaps[row]["end"] = start
    if gaps[resource + 1]["last"] == row:
        gaps[resource + 1]["last"] = new
    parent = gaps[row]["right"]
    if parent:
        while gaps[parent]["left"]:
            parent = gaps[parent]["left"]
        gaps[parent]["left"] = new
    else:
        parent = row
        gaps[parent]["right"] = new
    gap["parent"] = parent

    while parent and _weight(parent) < _weight(new):
        above = gaps[parent]["parent"]
        if gaps[parent]["left"] == new:
            moved = gap["right"]
            gaps[parent]["left"], gap["right"] = moved, parent
        else:
            moved = gap["left"]
            gaps[parent]["right"], gap["left"] = moved, parent
        if moved:
            gaps[moved]["parent"] = parent
        gaps[parent]["parent"], gap["parent"] = new, above
        if not above:
            gaps[resource + 1]["root"] = new
        elif gaps[above]["left"] == parent:
            gaps[above]["left"] = new
        else:
            gaps[above]["right"] = new
        _measure(gaps, parent)
        parent = above
    _measure(gaps, new)
    for node in (parent, row):
        while node and _measure(gaps, node):
            node = gaps[node]["parent"]


@inlined
def _measure(gaps: Any, row: int) -> bool:
    """Returns whether the longest gap at or below a node has changed."""
    gap = gaps[row]
    before = gap["longest"]
    own = gap["end"] - gap["start"] if gap["end"] < math.inf else -1.0
    gap["longest"] = max(own, max(gaps[gap["left"]]["longest"], gaps[gap["right"]]["longest"]))
    return gap["longest"] != before  # type: ignore[no-any-return]


@inlined
def _weight(row: int) -> int:
    """A hash stands in for a random number, so that schedules repeat."""
    mixed = (np.int64(row) * 0x4F1BBCDD) & 0x7FFFFFFF
    return ((mixed ^ (mixed >> 15)) * 0x2C1B3C6D) & 0x7FFFFFFF  # type: ignore[return-value]
