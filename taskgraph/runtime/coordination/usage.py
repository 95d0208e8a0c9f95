"""What a plan's accesses say in advance about copies: which CPU tasks need a gate, and which results should set out for
the host as soon as they exist.

The first answer must never leave a task out. The second is only a head start, so it may be wrong either way.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from taskgraph.access import Access
from taskgraph.graph.arguments import CONTAINERS
from taskgraph.graph.overlap import RegionIndex
from taskgraph.graph.parts import Part
from taskgraph.graph.regions import Region
from taskgraph.runtime.coordination.sites import Host, Site
from taskgraph.runtime.operands import bytes_of

if TYPE_CHECKING:
    from taskgraph.planning.plan import Plan

Candidates: TypeAlias = tuple[Site, ...]
Accesses: TypeAlias = Mapping[int, Sequence[tuple[Any, Access]]]  # by task, in order

_FEW_LOADERS = 16


class _Footprint:
    """Some data. An input may turn out to be any captured array, or any other input."""

    def __init__(self, inputs: frozenset[int]) -> None:
        self._inputs = inputs
        self._values: set[int] = set()
        self._regions = RegionIndex()
        self._has_input = False
        self.any_value = False

    def add(self, target: Any) -> None:
        if isinstance(target, Part):
            self._values.add(target.task)
            self._has_input |= target.task in self._inputs
        elif isinstance(target, np.ndarray):
            self._regions.add(Region.of(target))

    def add_region(self, region: Region) -> None:
        self._regions.add(region)

    def meets(self, target: Any) -> bool:
        if isinstance(target, np.ndarray):
            return self._has_input or bool(self._regions.overlapping(Region.of(target)))
        if isinstance(target, Part):
            if target.task not in self._inputs:
                return self.any_value or target.task in self._values
        elif not isinstance(target, CONTAINERS) and bytes_of(target) is None:
            return False
        return self._has_input or len(self._regions) > 0  # what it holds is known only when the task is ready


def gated_tasks(
    plan: Plan, accesses: Accesses, offloaded: Mapping[int, Candidates], resident: Iterable[Region]
) -> list[int]:
    """The CPU tasks that touch what a device may write, or write what a device may hold."""
    inputs = frozenset(plan.inputs.values())
    held, written = _Footprint(inputs), _Footprint(inputs)
    for region in resident:
        held.add_region(region)
        written.add_region(region)
        held.any_value = True  # a task may return a resident array that it wasn't given
    for task in offloaded:
        for target, access in [*accesses.get(task, ()), (Part(task, ()), Access.WRITE)]:
            held.add(target)
            if access.writes:
                written.add(target)
    return [
        task
        for task, uses in accesses.items()
        if task not in offloaded and any((held if access.writes else written).meets(target) for target, access in uses)
    ]


def loaders(plan: Plan, offloaded: Mapping[int, Candidates]) -> frozenset[int]:
    """The CPU tasks that take no task's value, and whose own reaches a device; none if they are too few to pile up."""
    inputs = frozenset(plan.inputs.values())
    found, seen, unvisited = [], {*offloaded, *inputs}, list(offloaded)
    while unvisited:
        task = unvisited.pop()
        sources = set(plan.sources(task)) - inputs
        if not sources and task not in offloaded:
            found.append(task)
        unvisited += sources - seen
        seen |= sources
    return frozenset(found if len(found) > _FEW_LOADERS else ())


def later_readers(
    plan: Plan, accesses: Accesses, offloaded: Mapping[int, Candidates], host: Host
) -> dict[int, frozenset[Candidates]]:
    """For each offloaded task, the candidates of those that will want its results before they are overwritten."""
    inputs = frozenset(plan.inputs.values())
    wanted: dict[Hashable, frozenset[Candidates]] = {}
    nobody: frozenset[Candidates] = frozenset()
    user: frozenset[Candidates] = frozenset({(host,)})

    def wanting(datum: Hashable) -> frozenset[Candidates]:
        if datum not in wanted:
            wanted[datum] = (
                nobody if isinstance(datum, int) and datum not in inputs and not plan.is_kept(datum) else user
            )
        return wanted[datum]

    readers = {}
    for task in sorted({*accesses, *offloaded}, reverse=True):
        uses = [(target, access) for target, access in accesses.get(task, ()) if isinstance(target, Part | np.ndarray)]
        candidates = offloaded.get(task)
        if candidates is not None:
            outputs = [target for target, access in uses if access.writes] or [Part(task, ())]
            readers[task] = nobody.union(*(wanting(_datum(target)) for target in outputs))
            for target in outputs:
                if isinstance(target, np.ndarray) or not target.keys:
                    wanted[_datum(target)] = nobody
        for target, access in uses:
            if access.reads or candidates is None:
                datum = _datum(target)
                wanted[datum] = wanting(datum) | {candidates or (host,)}
    return readers


def _datum(target: Any) -> Hashable:
    return target.task if isinstance(target, Part) else Region.of(target)
