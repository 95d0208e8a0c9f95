"""A graph on a machine, as arrays: what a policy is given, and the schedule that it gives back.

Rows of tasks keep the graph's numbers. After them come a few that take no time and no lane: the plan's joins, and the
source and sink of `communication`. A *lane* runs one task at a time, and a device has one or more.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from taskgraph.device.machine import Machine, Node
from taskgraph.scheduling.loops import paths
from taskgraph.scheduling.loops.list_scheduler import schedule
from taskgraph.scheduling.loops.records import COPY, DEVICE, SLOT, TASK
from taskgraph.scheduling.loops.timeline import GAP

if TYPE_CHECKING:
    from taskgraph.planning.plan import Plan
    from taskgraph.scheduling.communication import Communication

Floats: TypeAlias = NDArray[np.float64]
NO_PENALTIES = np.empty((0, 0))


class Schedule(NamedTuple):
    makespan: float
    slots: NDArray[Any]  # by task: SLOT
    copies: NDArray[Any]  # COPY


class Problem:
    """`costs[task, device]` is in seconds, and infinite where the task can't run. `devices` names the columns."""

    def __init__(self, plan: Plan, machine: Machine, flow: Communication, costs: Floats, compiled: bool = True) -> None:
        self._costs, self.costs = costs, costs.view()
        self.costs.flags.writeable = False  # a policy's arithmetic mustn't change what it is judged by
        self.devices = [node.name for node in machine._nodes]
        self._plan, self._machine, self._flow, self._compiled = plan, machine, flow, compiled
        self._edges = flow.edges
        self._links, self._lanes, self._resources = _links(machine)

    def name(self, task: int) -> str | None:
        """None for a row that is no task of the graph."""
        return self._plan.name(task) if task < self._plan.task_count else None

    def upward_ranks(self) -> Floats:
        """The longest path from each task's start to the end of the graph, by mean costs and mean copy times."""
        return self._longest(self.mean_costs(), self._mean_delays, backwards=True)

    def downward_ranks(self) -> Floats:
        """The same from the start of the graph to each task's start."""
        costs = self.mean_costs()
        return self._longest(costs, self._mean_delays, backwards=False) - costs

    def mean_costs(self) -> Floats:
        return self.mean_over_devices(self.costs)

    def mean_over_devices(self, table: Floats) -> Floats:
        """For each task, over the devices that can run it."""
        able, ones = np.isfinite(self.costs), np.ones(len(self.devices))
        return np.where(able, table, 0) @ ones / (able @ ones)

    def look_ahead(self, costs: Floats | None = None) -> Floats:
        """By task and device: the least time from its end there to the end of the graph, if no lane were ever busy."""
        costs = self._costs if costs is None else np.array(costs, np.float64)
        if costs.shape != self.costs.shape:
            raise ValueError(f"look_ahead takes a table of the shape of costs, {self.costs.shape}, not {costs.shape}")
        edges, links = self._edges, self._links
        table = np.zeros((len(links), 4))
        if self._machine._live:
            latency = links["latency"] + links["overhead"]
            table[:] = np.stack([latency, links["per_byte_out"], latency, links["per_byte_in"]], axis=1)
        else:
            table[:, 2:] = self._mean_link
        columns = self._flow.forwards[::-1], edges["before"], edges["after"], edges["nbytes"], table
        arguments = (*columns, costs, np.zeros(costs.shape))
        return self._run(paths.look_ahead, paths.compiled_look_ahead, arguments)

    def lower_bound(self) -> float:
        """No schedule is shorter than the longest path at the least costs, or the least work spread over all lanes.

        The work is also counted between the earliest that a set of tasks can start and the least that must follow it.
        """
        least, free = self.costs.min(axis=1), np.zeros(len(self._edges))
        heads = self._longest(least, free, backwards=False) - least
        tails = self._longest(least, free, backwards=True) - least
        bound = (heads + least + tails).max(initial=0)
        for first, second in ((heads, tails), (tails, heads)):
            for threshold in np.unique(np.quantile(second, np.linspace(0, 1, 33), method="lower")):
                chosen = np.flatnonzero(second >= threshold)
                chosen = chosen[np.argsort(-first[chosen])]
                bound = max(bound, threshold + (first[chosen] + np.cumsum(least[chosen]) / self._lanes).max())
        return float(bound)

    def schedule(self, ranks: ArrayLike, penalties: ArrayLike | None = None) -> Schedule:
        """Takes the tasks by rank, highest first, as their predecessors allow. Each goes where its end plus its penalty
        on that device is least, in the earliest gap that fits. An infinite penalty rules a device out."""
        ranks = np.array(ranks, np.float64)
        if ranks.shape != self.costs.shape[:1] or np.isnan(ranks).any():
            raise ValueError(f"ranks must be {len(self.costs)} numbers, one for each row of costs, with no NaN")
        if penalties is None:
            return self._schedule(ranks)
        table = np.array(penalties, np.float64, order="C")
        if table.shape != self.costs.shape or not (table > -np.inf).all():
            raise ValueError(f"penalties must have the shape of costs, {self.costs.shape}, with no NaN or -inf")
        stranded = np.isinf(table + self.costs).all(axis=1)
        if (tasks := np.flatnonzero(stranded & (self._tasks["real"] > 0))).size:
            raise ValueError(f"the penalties leave task {self.name(int(tasks[0]))!r} no device that can run it")
        table[stranded] = 0
        return self._schedule(ranks, table)

    def _schedule(
        self, ranks: Floats, penalties: Floats = NO_PENALTIES, given: Any = None, eager: bool = False
    ) -> Schedule:
        """`schedule` without its checks. `given` fixes each task's device, or is -1."""
        state = self._state()
        given = np.full(len(ranks), -1, np.int64) if given is None else np.array(given, np.int64)
        makespan = schedule(self._model, state, ranks, penalties, given, eager)
        slots, copies = state[:2]
        return Schedule(makespan, slots, copies[1 : copies[0]["earlier"] + 1])

    @property
    def _model(self) -> tuple[Any, ...]:
        """The arrays that the list scheduler only reads."""
        return self._tasks, self._edges, self._flow.successors, self._links, self._costs, self._resources

    def _state(self) -> tuple[Any, ...]:
        """The arrays that it writes: slots, copies, each item's latest copy, gaps, the ready heap, and lanes' ends."""
        count, hops = len(self.costs), 2 if self._machine._live else 1
        most_copies = hops * int(np.count_nonzero(self._edges["nbytes"]))
        gaps = 1 + self._resources + count + 2 * most_copies * self._machine.contention
        return (
            np.empty(count, SLOT),
            np.empty(most_copies + 1, COPY),
            np.empty(self._flow.items, np.int64),
            np.empty(gaps, GAP),
            np.empty(count + 1, np.int64),
            np.empty(self._lanes),
        )

    @cached_property
    def _tasks(self) -> NDArray[Any]:
        plan, count = self._plan, len(self.costs)
        tasks = np.zeros(count, TASK)
        for side, ends in (("in", self._edges["after"]), ("out", self._edges["before"])):
            degrees = np.bincount(ends, minlength=count)
            tasks[f"end_{side}"] = np.cumsum(degrees)
            tasks[f"first_{side}"] = tasks[f"end_{side}"] - degrees
        tasks["real"][: plan.task_count] = 1
        tasks["real"][list(plan.inputs.values())] = 0
        if any(map(attrgetter("priority"), list(plan.table.options.values()))):
            for call, options in plan.call_options().items():
                tasks["priority"][plan.table.tasks_of(call)[0]] = options.priority
        return tasks

    @cached_property
    def _mean_link(self) -> tuple[float, float]:
        """The latency and the time per byte, over all pairs of different devices."""
        links, count = self._links, len(self._links)
        if count == 1:
            return 0, 0
        join = np.add if self._machine._live else np.maximum
        latency = join.outer(links["latency"], links["latency"])
        per_byte = join.outer(links["per_byte_out"], links["per_byte_in"])
        pairs = count * (count - 1)
        return (latency.sum() - latency.trace()) / pairs, (per_byte.sum() - per_byte.trace()) / pairs

    @cached_property
    def _mean_delays(self) -> Floats:
        latency, per_byte = self._mean_link
        nbytes = self._edges["nbytes"]
        return np.where(nbytes > 0, latency + nbytes * per_byte, 0)

    def _longest(self, weights: Floats, delays: Floats, backwards: bool) -> Floats:
        before, after, order = self._edges["before"], self._edges["after"], self._flow.forwards
        columns = (order[::-1].copy(), after, before) if backwards else (order, before, after)
        return self._run(paths.longest, paths.compiled_longest, (*columns, delays, weights, weights.copy()))

    def _run(self, plain: Any, compiled: Any, arrays: Sequence[NDArray[Any]]) -> Floats:
        """Runs a loop of `paths`, compiled or on lists, and returns its last argument, which holds the result."""
        arguments = [np.ascontiguousarray(array) if self._compiled else array.tolist() for array in arrays]
        (compiled if self._compiled else plain)(*arguments)
        return np.asarray(arguments[-1], np.float64)


def _links(machine: Machine) -> tuple[NDArray[Any], int, int]:
    """A row for each device, the number of lanes, and the number of resources."""
    nodes = machine._nodes
    lanes = resources = sum(node.lanes for node in nodes)
    rows, first = [], 0
    for node in nodes:
        is_hub = machine._live and node.kind == "cpu"
        if is_hub or not machine.contention:
            ports = -1, -1
        elif node.serial:
            ports = first, first
        else:
            ports = resources, resources + 1
            resources += 2
        speeds = 1 / node.bandwidth_in, 1 / node.bandwidth_out, node.latency, node.overhead
        rows.append(
            (first, first + node.lanes, *ports, *speeds, host_of(nodes) if machine._live and not is_hub else -1)
        )
        first += node.lanes
    return np.array(rows, DEVICE), lanes, resources


def host_of(nodes: Sequence[Node]) -> int:
    """The device where arrays start and results end: the first CPU, or -1."""
    return next((position for position, node in enumerate(nodes) if node.kind == "cpu"), -1)
