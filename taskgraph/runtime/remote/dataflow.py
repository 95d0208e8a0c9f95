"""Where each remote task's data comes from, and which results must come home.

A task is *chained* if all its data can be named in advance. It takes an array from the last chained task that wrote
exactly that view, and may be submitted before that one has finished. Any other overlap goes through the host: the
writer's version is downloaded before the writer counts as finished. So a task that runs here never waits for the
cluster, and neither does a remote task that isn't chained, which is simply sent its arguments when it is ready.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from taskgraph.access import Access
from taskgraph.device import RemoteCall
from taskgraph.device.cluster import prefers_cluster
from taskgraph.graph.arguments import data_in_keys
from taskgraph.graph.op import Op
from taskgraph.graph.operands import arrays_in, follow
from taskgraph.graph.overlap import RegionIndex
from taskgraph.graph.parts import Part
from taskgraph.graph.regions import Region
from taskgraph.planning.plan import Plan
from taskgraph.runtime.remote.packing import can_copy_back, view_key


@dataclass(eq=False, slots=True)
class Version:
    """One state of an array, or a task's value."""

    maker: int | None  # the chained task that makes it; None if it is uploaded
    index: int = 0  # in its call's results
    array: Any = None  # its place on the host. None for a value
    value_of: int = -1
    readers: int = 0  # chained tasks that haven't been submitted yet
    call: RemoteCall | None = None
    current: bool = True  # nothing has overwritten a part of it
    download: bool = False


class Operand(NamedTuple):
    source: Any  # a Version, or a constant
    keys: tuple[Any, ...] = ()
    access: Access = Access.READ


@dataclass(slots=True)
class TaskData:
    operands: list[Operand] = field(default_factory=list)
    results: list[Version] = field(default_factory=list)  # the value, then each array written
    awaits: set[int] = field(default_factory=set)  # tasks whose downloads it reads


def _order(array: Any) -> str:
    return "F" if array.flags.fnc else "C"


class Dataflow:
    """`gated` says, by task, whether its data may be on a local device. The value of `result` is wanted here."""

    def __init__(self, plan: Plan, inputs: Mapping[int, Any], gated: Sequence[int], result: int | None) -> None:
        self.chained: dict[int, TaskData] = {}
        self.known = dict(inputs)  # values that are known now: inputs, and operators' destinations
        self._plan = plan
        self._values: dict[int, Version] = {}
        self._regions = RegionIndex()
        self._versions: dict[Region, dict[Hashable, Version]] = {}
        uses = (use for call in range(plan.call_count) for use in plan.uses.of_call(call)) if plan.has_writes else ()
        self._written = {target.task for target, access in uses if access.writes and type(target) is Part}
        for task in plan.table.sequence or range(plan.task_count):
            if task in inputs:
                continue
            operands = list(self._operands(task))
            self._note_destination(task, operands)
            if not (len(gated) and gated[task]) and self._can_chain(task, operands):
                self._chain(task, operands)
            else:
                self._use_on_host(task)
        for task, chained in self.chained.items():
            chained.results[0].download |= plan.is_kept(task) or task == result
        for versions in self._versions.values():
            for version in versions.values():
                version.download = True

    def _operands(self, task: int) -> Iterator[Operand]:
        """Each source is a constant, or a `Part` for a value that doesn't exist yet."""
        table = self._plan.table
        for position in table.positions(self._plan.call_of[task]):
            operand, keys = table.operands[position], table.keys.get(position, ())
            access = table.marks.get(position, Access.READ)
            if operand >= 0 and operand not in self.known:
                yield Operand(Part(operand, keys), (), access)
                continue
            source = table.constants[~operand] if operand < 0 else self.known[operand]
            view, exact = follow(source, keys)
            is_element = keys and isinstance(view, np.ndarray) and view.ndim == 0  # which the task gets as a scalar
            yield Operand(view, (), access) if exact and not is_element else Operand(source, keys, access)

    def _note_destination(self, task: int, operands: Sequence[Operand]) -> None:
        table = self._plan.table
        positions = table.aliases.get(task, ())
        if len(positions) == 1 and positions[0] is not None and type(table.function(task)) is Op:
            destination = operands[positions[0] - table.operand_bounds[self._plan.call_of[task]]]
            if type(destination.source) is np.ndarray and not destination.keys:
                self.known[task] = destination.source

    def _can_chain(self, task: int, operands: Sequence[Operand]) -> bool:
        plan = self._plan
        aliases = plan.table.aliases
        if not prefers_cluster(plan.options(task).on) or plan.contends(task) or plan.stays_in_process(task):
            return False
        if task in aliases and task not in self.known:  # its value is made of its arguments
            return False
        for source, keys, access in operands:
            if access.writes and (plan.first_of_group[plan.call_of[task]] >= 0 or not can_copy_back(source)):
                return False
            if type(source) is Part:
                if (
                    source.task in self._written
                    or source.task in aliases
                    or (plan.has_writes and data_in_keys(source.keys))
                ):
                    return False
            elif keys or (type(source) is not np.ndarray and next(arrays_in(source), None) is not None):
                return False
        arrays = [(Region.of(source), access) for source, _, access in operands if type(source) is np.ndarray]
        written = any(access.writes for _, access in arrays)
        pairs = combinations(arrays, 2) if written else ()
        return not any((ours.writes or theirs.writes) and a.overlaps(b) for (a, ours), (b, theirs) in pairs)

    def _chain(self, task: int, operands: Sequence[Operand]) -> None:
        chained = self.chained[task] = TaskData(results=[Version(task, value_of=task)])
        self._values[task] = chained.results[0]
        for source, _, access in operands:
            keys: tuple[Any, ...] = ()
            if type(source) is Part:
                keys = source.keys
                source = self._values.setdefault(source.task, Version(None, value_of=source.task))
            elif type(source) is np.ndarray and not source.nbytes:
                access = Access.READ  # it orders nothing, so it can't have versions
            elif type(source) is np.ndarray:
                array = source
                source = self._read(chained, array) if access.reads else (array.shape, array.dtype, _order(array))
                if access.writes:
                    chained.results.append(Version(task, len(chained.results), array))
                    self._write(chained.results[-1])
            if type(source) is Version:
                source.readers += 1
            chained.operands.append(Operand(source, keys, access))

    def _read(self, chained: TaskData, array: Any) -> Version:
        region, key = Region.of(array), view_key(array)
        same = self._versions.get(region, {}).get(key)
        if same is not None and same.current and same.maker is not None:
            return same
        chained.awaits.update(self._bring_home(region, overwriting=False))
        if same is not None and same.current:
            return same
        return self._file(Version(None, array=array))

    def _write(self, version: Version) -> None:
        region = Region.of(version.array)
        self._versions.get(region, {}).pop(view_key(version.array), None)  # replaced whole, so never needed at home
        self._bring_home(region, overwriting=True)
        self._file(version)

    def _file(self, version: Version) -> Version:
        region, key = Region.of(version.array), view_key(version.array)
        self._regions.add(region)
        versions = self._versions.setdefault(region, {})
        if key in versions:  # an upload in the place of a version that others may still have to wait for
            versions[id(versions[key])] = versions[key]
        versions[key] = version
        return version

    def _bring_home(self, region: Region, overwriting: bool) -> list[int]:
        """Returns the tasks that wrote to the region."""
        makers = []
        for other in self._regions.overlapping(region):
            for version in self._versions[other].values():
                version.download = True
                version.current &= not overwriting
                if version.maker is not None:
                    makers.append(version.maker)
        return makers

    def _use_on_host(self, task: int) -> None:
        for source in self._plan.sources(task):
            if source in self._values:
                self._values[source].download = True
        for target, access in self._plan.accesses(task):
            if type(target) is Part:
                if target.task in self._values:
                    self._values[target.task].download = True
                target = follow(self.known[target.task], target.keys)[0] if target.task in self.known else None
            for array in arrays_in(target):
                self._bring_home(Region.of(array), access.writes)
