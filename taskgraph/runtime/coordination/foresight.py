"""When a replica will next be read, for eviction. Nothing here is worked out until a device is full.

Tasks are taken to run in the order they were added, which is how a device's line is sorted. The answer only steers
eviction, so it may be wrong. Captured arrays are known from the plan; a task's value is learnt once it exists.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from taskgraph.graph.arguments import view_of
from taskgraph.graph.parts import Part
from taskgraph.graph.regions import Region
from taskgraph.memory.eviction import NEVER, SOME_DAY, Moment
from taskgraph.memory.replica import Replica
from taskgraph.runtime.coordination.work import RunState

if TYPE_CHECKING:
    from taskgraph.runtime.coordination.sites import Device


class Foresight:
    """One run's reads on one device."""

    def __init__(self, run: RunState, device: Device) -> None:
        self._execution, self._early = run.execution, run.early
        self._readers: dict[Region, list[int]] = {}  # the latest first
        self._unlearnt: dict[int, list[tuple[int, tuple[Any, ...]]]] = {}  # readers and keys, by the value's task
        self._launched: set[int] = set()
        for task, route in reversed(run.routing.routes.items()):
            if device in route.candidates:
                for target, access in run.execution.plan.accesses(task):
                    if access.reads and isinstance(target, Part):
                        self._unlearnt.setdefault(target.task, []).append((task, target.keys))
                    elif access.reads and isinstance(target, np.ndarray):
                        self._readers.setdefault(Region.of(target), []).append(task)
        for task in list(self._unlearnt):
            self._learn(task)

    def launched(self, task: int) -> None:
        self._launched.add(task)
        if self._unlearnt:
            for source in (task, *self._execution.plan.sources(task)):
                self._learn(source)

    def next_reader(self, region: Region) -> int | None:
        readers, execution = self._readers.get(region), self._execution
        while readers:
            task = readers[-1]
            early = self._early.get(task)
            if not (task in self._launched or execution.progress[task] < 0 or (early and early.job is not None)):
                return task
            readers.pop()
        return None

    def _learn(self, source: int) -> None:
        value = self._execution.value(source) if source in self._unlearnt else None
        if value is None:
            return
        found: dict[Region, list[int]] = {}
        for task, keys in self._unlearnt.pop(source):
            if (array := _pick(value, keys)) is not None:
                found.setdefault(Region.of(array), []).append(task)
        for region, tasks in found.items():
            self._readers[region] = sorted([*self._readers.get(region, ()), *tasks], reverse=True)


def next_use(device: Device, replica: Replica) -> Moment:
    soonest = NEVER
    for owner in replica.owners:
        if not isinstance(owner, RunState):
            soonest = min(soonest, SOME_DAY)
            continue
        foresight = owner.foresight.get(device)
        if foresight is None:
            foresight = owner.foresight[device] = Foresight(owner, device)
        if (task := foresight.next_reader(replica.region)) is not None:
            soonest = min(soonest, (owner.number, task))
    return soonest


def _pick(value: Any, keys: tuple[Any, ...]) -> np.ndarray[Any, Any] | None:
    """Reads no array, and runs no user code."""
    for key in keys:
        if isinstance(value, np.ndarray):
            value = view_of(value, key)
        elif type(value) in (list, tuple) and type(key) is int and -len(value) <= key < len(value):
            value = value[key]
        else:
            return None
    return value if isinstance(value, np.ndarray) else None
