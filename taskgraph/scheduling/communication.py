"""A plan's edges, with the bytes that pass along each.

An edge from `Graph.edge` carries its `nbytes`. An array goes from the tasks that last wrote it to each task that reads
it. Two extra rows stand for the host: the *source* supplies the arrays that no task has written, and the *sink*
receives all that is written or kept. So a schedule pays for the first uploads and the last downloads like any other
copy.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.graph.overlap import RegionIndex
from taskgraph.graph.parts import Part, identity
from taskgraph.graph.regions import Region
from taskgraph.graph.stand_ins import narrowed
from taskgraph.planning.plan import Plan
from taskgraph.scheduling.loops.records import EDGE

_MOST_WRITERS = 64  # of one array that is read: beyond it, the latest stand for all


class Communication:
    """`values` has stand-ins for the tasks' values, where their shapes are known.

    With no `host`, arrays start on every device and may end on any.
    """

    def __init__(self, plan: Plan, values: Mapping[int, Any], host: bool) -> None:
        self.source, self.sink, self.size = plan.size, plan.size + 1, plan.size + 2
        order = np.array(plan.topological_order(), np.int64)
        before, after = plan.edges()
        weighted = _weighted(plan)
        if len(weighted) == len(before):  # `weighted` already has every edge
            before = after = before[:0]
        found = _ArrayEdges(plan, values, host, len(weighted))
        if values or plan.locks or np.ndarray in map(type, plan.table.constants) or plan.has_writes:
            found.follow(order[order < plan.task_count].tolist())

        plain = np.zeros(len(before), EDGE)
        plain["before"], plain["after"], plain["item"] = before, after, -1
        edges = weighted
        if len(plain) or found.edges:
            edges = np.concatenate([plain, weighted, np.array(found.edges, EDGE)])
        self.items = len(weighted) + len(found.items)
        self.edges = edges = edges.take(np.argsort(edges["after"], kind="stable"))
        self.successors = edges["after"][np.argsort(edges["before"])]
        self.position = np.empty(self.size, np.int64)  # in a topological order
        self.position[order] = np.arange(len(order))
        self.position[[self.source, self.sink]] = -1, len(order)
        self.forwards = np.argsort(self.position[edges["after"]], kind="stable")  # the edges, in that order


def _weighted(plan: Plan) -> NDArray[Any]:
    sizes = plan.table.edge_bytes
    edges = np.empty(len(sizes), EDGE)
    ends = np.fromiter(itertools.chain.from_iterable(sizes), np.int64, 2 * len(sizes))
    edges["before"], edges["after"], edges["item"] = ends[::2], ends[1::2], np.arange(len(sizes))
    edges["nbytes"] = np.fromiter(sizes.values(), np.float64, len(sizes))
    return edges


class _ArrayEdges:
    """Goes through the tasks in order, tracking each array's last writer, and adds an edge for each read."""

    def __init__(self, plan: Plan, values: Mapping[int, Any], host: bool, first_item: int) -> None:
        self.edges: list[tuple[int, int, int, float]] = []
        self.items: dict[Hashable, int] = {}
        self._plan, self._values, self._host, self._first_item = plan, values, host, first_item
        self._written = RegionIndex()
        self._writers: dict[Region, int] = {}
        self._parts: dict[int, dict[Hashable, tuple[int, int]]] = {}  # by value and part: its last writer, and bytes

    def follow(self, order: list[int]) -> None:
        plan, last_holder = self._plan, dict[int, int]()
        for task in order:
            call = plan.call_of[task]
            if plan.first_of_group[call] not in (-1, task):  # a group's first task stands for the group
                continue
            for lock in plan.locks.get(call, ()):  # accumulations go one at a time
                if lock in last_holder:
                    self.edges.append((last_holder[lock], task, -1, 0))
                last_holder[lock] = task
            uses = [(target, access) for target, access in plan.accesses(task) if isinstance(target, Part | np.ndarray)]
            for target, access in uses:
                if access.reads:
                    self._read(task, target)
            for target, access in uses:
                if access.writes:
                    self._write(task, target)
        if self._host:
            sink = plan.size + 1
            for region, writer in self._writers.items():
                self._add(writer, sink, region, region.nbytes)
            for task in self._values:
                if task not in plan.table.aliases and (plan.is_kept(task) or task in plan.inputs.values()):
                    self._read(sink, Part(task, ()))

    def _add(self, writer: int, reader: int, datum: Hashable, nbytes: float) -> None:
        if nbytes > 0 and writer != reader:
            item = self.items.setdefault((writer, datum), self._first_item + len(self.items))
            self.edges.append((writer, reader, item, nbytes))

    def _read(self, task: int, target: Any) -> None:
        if isinstance(target, Part):
            key, nbytes, written = identity(target), self._nbytes(target), self._parts.get(target.task, {})
            if key in written or not written:
                self._add(written.get(key, (target.task, 0))[0], task, key, nbytes)
            elif not target.keys:
                for part, (writer, size) in list(written.items())[-_MOST_WRITERS:]:
                    self._add(writer, task, part, size)
            else:
                self._add(written.get((target.task,), (target.task, 0))[0], task, key, nbytes)
            return
        region = Region.of(target)
        sources = sorted(self._written.overlapping(region), key=self._writers.__getitem__)[-_MOST_WRITERS:]
        sizes = [min(source.nbytes, region.nbytes) for source in sources]
        share = min(1, region.nbytes / max(sum(sizes), 1))
        for source, size in zip(sources, sizes, strict=True):
            self._add(self._writers[source], task, source if region.covers(source) else region, size * share)
        if self._host:
            self._add(self._plan.size, task, region, region.nbytes - sum(sizes))

    def _write(self, task: int, target: Any) -> None:
        if isinstance(target, Part):
            written = self._parts.setdefault(target.task, {})
            if not target.keys:
                written.clear()
            written[identity(target)] = task, self._nbytes(target)
            return
        region = Region.of(target)
        for old in self._written.overlapping(region):
            if region.covers(old):
                self._written.remove(old)
                del self._writers[old]
        self._written.add(region)
        self._writers[region] = task

    def _nbytes(self, part: Part) -> int:
        value = narrowed(self._values.get(part.task), part.keys)
        return sum(item.nbytes for item in (value if type(value) is tuple else (value,)) if item is not None)
