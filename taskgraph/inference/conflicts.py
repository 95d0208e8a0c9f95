"""Turns the tasks' uses of data into edges.

Two uses conflict when their data overlap and at least one writes. The later task then waits for the earlier, directly
or through others, and no task waits without such a reason. The exception is an unbroken series of accumulations into
the same data: they share a lock instead.

`overlap_groups` says in advance which groups of data each datum overlaps. Each group keeps a log of its uses and one of
its writes, as row numbers. A use waits for the entries in the logs it watches that are newer than the last write of
its own datum, since that write already waited for the older ones. When a second task needs the same long stretch of
a log, a *join* node, which does nothing, stands for the stretch: n writers and m readers take n + m edges, not n * m.

For example, the tasks 0: write(a[:4]), 1: write(a[4:]), 2: read(a) and 3: write(a[4:]) get the edges 0 → 2 and 1 → 2
(read after write), and 2 → 3 (write after read). Task 3 needs no edge from 1, since it waits for 1 through 2.

The loop itself is `core.sweep`.
"""

from array import array
from collections.abc import Sequence
from ctypes import addressof
from types import SimpleNamespace
from typing import Any, NamedTuple

from taskgraph.core.sweep import ACCUMULATE, NEVER_ASKED, Sweep, compiled_sweep, sweep
from taskgraph.errors import GraphError
from taskgraph.inference.overlap_groups import OverlapGroups

COMPILED_FROM = 1000  # uses; for fewer, loading the machine code would take longer than it saves
_MAX_CAPACITY = 1 << 30  # with the tasks, it must fit 32 bits
_ZERO, _NONE = array("i", [0]), array("i", [-1])


class Inferred(NamedTuple):
    before: "array[int]"
    after: "array[int]"
    joins: int  # how many join nodes the edges mention, numbered from `first_join`
    locks: dict[int, list[int]]  # for each node, in ascending order; locks are numbered from 0
    series: Sequence[int]  # for each row: the first row of its series of two or more accumulations, or -1


def infer(nodes: Sequence[int], targets: Sequence[object], accesses: Sequence[int], first_join: int) -> Inferred:
    """The columns have a row for each use, in the order of the tasks. Every node is below `first_join`.

    A target is an array, a `Part`, an `Extent`, a byte buffer, or any other object, which counts by identity.
    """
    kinds = set(accesses)
    if not any(kinds):
        return Inferred(array("i"), array("i"), 0, {}, _NONE * len(nodes))
    overlaps = OverlapGroups(targets, accesses)
    accumulates = ACCUMULATE in kinds
    if accumulates:
        overlaps.watch_themselves(
            {datum for datum, access in zip(overlaps.data, accesses, strict=True) if access == ACCUMULATE}
        )
    state = _start(array("i", nodes), array("i", accesses), overlaps, first_join)
    advance = sweep if state.rows < COMPILED_FROM else _sweep_compiled
    while not advance(state):
        _grow(state)
    del state.before[state.edge_count :], state.after[state.edge_count :]
    locks = _locks(nodes, state.locks) if accumulates else {}
    return Inferred(state.before, state.after, state.node_count - first_join, locks, state.locks)


def _start(nodes: "array[int]", accesses: "array[int]", overlaps: OverlapGroups, first_join: int) -> Any:
    """The fields of a `Sweep`, as Python objects."""
    rows, data, logs = len(nodes), overlaps.count, 2 * overlaps.groups
    capacity = 2 * rows + logs + 16
    return SimpleNamespace(
        rows=rows,
        nodes=nodes,
        data=overlaps.data,
        accesses=accesses,
        locks=_NONE * rows,
        lists=overlaps.lists,
        watches=overlaps.watches,
        member_of=overlaps.member_of,
        replaces=overlaps.replaces,
        last_write=_NONE * data,
        series_last=_NONE * data,
        series_begin=_ZERO * data,
        series_end=_ZERO * data,
        groups=overlaps.groups,
        newest=_ZERO * logs,
        summary=array("i", [NEVER_ASKED]) * logs,
        summary_reach=_NONE * logs,
        capacity=capacity,
        entry_row=_NONE * capacity,
        entry_before=_NONE * capacity,
        found=_NONE * capacity,
        before=_NONE * capacity,
        after=_NONE * capacity,
        linked=_NONE * (first_join + capacity),
        joined=_NONE * (first_join + capacity),
        row=0,
        own_rows=0,
        last_entry=0,
        found_count=0,
        edge_count=0,
        node_count=first_join,
    )


def _grow(state: Any) -> None:
    if 2 * state.capacity > _MAX_CAPACITY:
        raise GraphError("the tasks' views overlap in too many ways for one graph; split it into several")
    more = _NONE * state.capacity
    for name in ("entry_row", "entry_before", "found", "before", "after", "linked", "joined"):
        getattr(state, name).extend(more)
    state.capacity *= 2


def _sweep_compiled(state: Any) -> bool:
    fields = vars(state)
    numbers = {name: value for name, value in fields.items() if not isinstance(value, array)}
    struct = Sweep.C(**numbers, **{name: fields[name].buffer_info()[0] for name in fields.keys() - numbers})
    finished = compiled_sweep()(addressof(struct))
    fields.update({name: getattr(struct, name) for name in numbers})
    return finished


def _locks(nodes: Sequence[int], locked: Sequence[int]) -> dict[int, list[int]]:
    numbers: dict[int, int] = {}
    locks: dict[int, set[int]] = {}
    for node, series in zip(nodes, locked, strict=True):
        if series >= 0:
            locks.setdefault(node, set()).add(numbers.setdefault(series, len(numbers)))
    return {node: sorted(held) for node, held in locks.items()}
