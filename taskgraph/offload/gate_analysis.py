"""Which CPU tasks the coordinator must see: those that need a gate, and those that load data for devices.

A gate holds a CPU task until its arrays are valid on the host. The list of gated tasks must never leave one out.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from taskgraph.access import Access
from taskgraph.graph.arguments import CONTAINERS
from taskgraph.graph.operands import bytes_of
from taskgraph.graph.overlap import RegionIndex
from taskgraph.graph.parts import Part
from taskgraph.graph.regions import Region
from taskgraph.offload.memory.holds import Hold
from taskgraph.planning.plan import Plan

Accesses: TypeAlias = Mapping[int, Sequence[tuple[Any, Access]]]  # by task, in order

_FEW_LOADERS = 16


class _Footprint:
    """Some data. An input may turn out to be any captured array, or any other input."""

    def __init__(self, inputs: frozenset[int], holds: Sequence[Hold]) -> None:
        self._holds = holds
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

    def meets(self, target: Any) -> bool:
        if isinstance(target, np.ndarray):
            region = Region.of(target)
            is_resident = any(hold.overlapping(region) for hold in self._holds)
            return self._has_input or is_resident or bool(self._regions.overlapping(region))
        if isinstance(target, Part):
            if target.task not in self._inputs:
                return self.any_value or target.task in self._values
        elif not isinstance(target, CONTAINERS) and bytes_of(target) is None:
            return False
        # What it holds is known only when the task is ready.
        return self._has_input or len(self._regions) > 0 or bool(self._holds)


def gated_tasks(plan: Plan, accesses: Accesses, offloaded: Collection[int], holds: Sequence[Hold]) -> list[int]:
    """The CPU tasks, of those in `accesses`, that touch what a device may write, or write what a device may hold."""
    inputs = frozenset(plan.inputs.values())
    on_devices, written = _Footprint(inputs, holds), _Footprint(inputs, holds)
    on_devices.any_value = (
        True  # a value may be a view of an array that is resident, or that a loop's last pass uploaded
    )
    for task in offloaded if accesses else ():
        for target, access in [*plan.accesses(task), (Part(task, ()), Access.WRITE)]:
            on_devices.add(target)
            if access.writes:
                written.add(target)
    return [
        task
        for task, uses in accesses.items()
        if any((on_devices if access.writes else written).meets(target) for target, access in uses)
    ]


def loaders(plan: Plan, offloaded: Collection[int]) -> frozenset[int]:
    """The CPU tasks that take no task's value, and whose own reaches a device; none if they are too few to pile up."""
    if plan.task_count - len(offloaded) <= _FEW_LOADERS:
        return frozenset()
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
