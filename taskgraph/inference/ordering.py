"""The edges that carry no value: those given by the user, and those inferred from marks.

A task group (from `add_many`) is ordered as a whole, so that its edges don't multiply by its size: its predecessors
lead to one join before all its tasks, and its successors follow one join after them.
"""

from array import array
from bisect import bisect_right
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from taskgraph.graph.marks import At
from taskgraph.graph.parts import Part
from taskgraph.graph.table import Group, Table
from taskgraph.inference.uses import Uses


class Ordering(NamedTuple):
    before: "array[int]"
    after: "array[int]"
    joins: int
    entries: dict[int, int]  # by call: the join before a group
    # By call: the locks that it takes to accumulate. The list is empty for a call that only locks a store's chunks.
    locks: dict[int, list[int]]


UNORDERED = Ordering(array("i"), array("i"), 0, {}, {})


def ordering_of(table: Table, task_count: int, call_count: int) -> Ordering:
    before, after = array("i", table.edge_before), array("i", table.edge_after)
    size, locks = task_count, {}
    sources, sinks = array("i"), array("i")
    if table.marks:
        from taskgraph.inference.conflicts import infer  # a program without marks starts sooner

        uses = Uses(table, call_count)
        sources, sinks, joins, task_locks, _ = infer(*uses.columns(), task_count)
        size += joins
        locks = {table.call_of(task): held for task, held in task_locks.items()}
        if table.details:
            locks = {call: [] for call in _may_share_chunks(table, uses)} | locks

    if table.join_edges:
        ends = np.array(table.join_edges)
        ends = np.where(ends < 0, size + ~ends, ends)
        _extend(before, ends[:, 0])
        _extend(after, ends[:, 1])
        size += table.join_count()

    entries: dict[int, int] = {}
    if table.groups:
        waited_for, waiting = set(sources), set(sinks)
        entry_of, exit_of = {}, {}  # by a group's first task, which stands for it in the inferred edges
        for group in table.groups:
            if group.first in waiting or any(table.operands[at] >= 0 for at in table.positions(group.call)):
                entry_of[group.first] = entries[group.call] = size
                _connect(size, group, before, after)
                size += 1
            if group.first in waited_for:
                exit_of[group.first] = size
                _connect(size, group, after, before)
                size += 1
        sources = array("i", [exit_of.get(task, task) for task in sources])
        sinks = array("i", [entry_of.get(task, task) for task in sinks])
    before += sources
    after += sinks
    return Ordering(before, after, size - task_count, entries, locks)


def _may_share_chunks(table: Table, uses: Uses) -> list[int]:
    """The calls with an `at=` in a value that is written, and may turn out to be a store."""
    written = uses.written_values() - table.aliases.keys()
    regions = (position for position, detail in table.details.items() if type(detail) is At)
    return [
        bisect_right(table.operand_bounds, position) - 1
        for position in regions
        if any(type(target) is Part and target.task in written for target in uses.targets(position))
    ]


def _connect(join: int, group: Group, join_ends: "array[int]", task_ends: "array[int]") -> None:
    _extend(join_ends, np.full(group.size, join, np.int32))
    _extend(task_ends, np.arange(group.first, group.first + group.size, dtype=np.int32))


def _extend(ends: "array[int]", more: ArrayLike) -> None:
    ends.frombytes(np.ascontiguousarray(more, np.int32).view(np.uint8).data)
