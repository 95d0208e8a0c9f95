"""A simulated run, which has the same views as a live one. Its spans are made when they are first asked for."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from taskgraph.device.span import Span
from taskgraph.graph.task import Task
from taskgraph.scheduling.problem import Problem, Schedule, host_of

if TYPE_CHECKING:
    import os
    from pathlib import Path

    from taskgraph.observe.record import Record
    from taskgraph.observe.stats import Stats
    from taskgraph.observe.trace import Trace


class Simulation:
    """What `simulate` returns. `makespan` is in seconds, and `policy` is a name."""

    def __init__(self, problem: Problem, schedule: Schedule, policy: str, unknown: list[int]) -> None:
        self.makespan = float(schedule.makespan)
        self.policy = policy
        self._problem, self._schedule, self._unknown = problem, schedule, unknown

    @cached_property
    def lower_bound(self) -> float:
        """Seconds that no schedule of this graph on this machine can beat."""
        return min(self._problem.lower_bound(), self.makespan)  # they may differ by rounding

    @property
    def unknown(self) -> list[str]:
        """The names of the tasks that had neither a hint nor a measured time."""
        return [self._problem._plan.name(task) for task in self._unknown]

    @cached_property
    def trace(self) -> Trace:
        from taskgraph.observe.trace import Trace

        return Trace(self._record)

    @property
    def stats(self) -> Stats:
        from taskgraph.observe.stats import Stats

        return Stats(self._record)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Writes one offline HTML page about the simulated run."""
        from taskgraph.observe.report import write_report

        return write_report(self._record, path)

    def explain(self, task: Task | str) -> str:
        """Where and when the task ran, what it would take elsewhere, and what it waited for."""
        problem, slots, index = self._problem, self._schedule.slots, self._problem._plan.index_of(task, "simulation")
        slot, row = slots[index], problem._tasks[index]
        lines = [
            f"{problem.name(index)!r} ran on {problem.devices[slot['device']]} from {slot['start']:.6g} s "
            f"to {slot['end']:.6g} s (simulated, policy {self.policy!r})"
        ]
        for device, seconds in zip(problem.devices, problem.costs[index].tolist(), strict=True):
            lines.append(f"  {device}: " + ("can't run it" if seconds == float("inf") else f"{seconds:.6g} s"))
        edges = problem._edges[row["first_in"] : row["end_in"]]
        if (last := self._last_predecessor(index)) is not None:
            lines.append(f"It was ready at {slot['ready']:.6g} s, when {last!r} ended.")
        copies = self._schedule.copies
        items = problem._edges["item"][copies["edge"]].tolist()
        wanted = set(edges["item"].tolist())
        mine = copies[[item in wanted for item in items] & (copies["target"] == slot["device"])] if items else copies
        arrived = max(slot["ready"], mine["end"].max(initial=0))
        if arrived > slot["ready"]:
            lines.append(f"It waited {arrived - slot['ready']:.6g} s for its data to be copied.")
        if slot["start"] > arrived:
            lines.append(f"It waited {slot['start'] - arrived:.6g} s for {problem.devices[slot['device']]}.")
        return "\n".join(lines)

    def __repr__(self) -> str:
        guessed = f", with no cost for {len(self._unknown):,} tasks" if self._unknown else ""
        return f"<Simulation of {self._problem._plan.graph_name!r} by {self.policy}: {self.makespan:.6g} s{guessed}>"

    def _last_predecessor(self, task: int) -> str | None:
        plan, ends = self._problem._plan, self._schedule.slots["end"]
        while predecessors := plan.predecessors(task):
            task = max(predecessors, key=ends.__getitem__)
            if task < plan.task_count:
                return plan.name(task)
        return None

    @cached_property
    def _record(self) -> Record:
        from taskgraph.observe.record import DeviceRecord, Record

        devices = [
            DeviceRecord(node.name, [_lane(node.lanes, lane) for lane in range(node.lanes)], node.lanes, simulated=True)
            for node in self._problem._machine._nodes
        ]
        return Record.of_plan(self._problem._plan, [*self._task_spans(), *self._copy_spans()], devices)

    def _task_spans(self) -> Iterator[Span]:
        problem, plan = self._problem, self._problem._plan
        first_lanes, inputs = problem._links["first_lane"].tolist(), set(plan.inputs.values())
        nodes = problem._machine._nodes
        slots = self._schedule.slots[: plan.task_count][["start", "end", "device", "lane"]]
        for task, (start, end, device, lane) in enumerate(slots.tolist()):
            if task not in inputs:
                place = problem.devices[device], _lane(nodes[device].lanes, lane - first_lanes[device])
                yield Span(plan.name(task), "compute", *place, _ns(start), _ns(end), 0, True, task)

    def _copy_spans(self) -> Iterator[Span]:
        """A copy is named after the task that it is for; a download, as in a live run, after the one that wrote it."""
        problem, plan, copies = self._problem, self._problem._plan, self._schedule.copies
        host = host_of(problem._machine._nodes)
        edges = problem._edges[copies["edge"]][["before", "after", "nbytes"]].tolist()
        ends = copies[["start", "end", "source", "target"]].tolist()
        for (before, after, nbytes), (start, end, source, target) in zip(edges, ends, strict=True):
            if target == host:
                task, kind, device, lane = before, "d2h", source, "download"
            else:
                task, kind, device, lane = after, "h2d" if source == host else "d2d", target, "upload"
            place = problem.devices[device], lane
            yield Span(plan.name(task), kind, *place, _ns(start), _ns(end), round(nbytes), True, task)


def _lane(lanes: int, index: int) -> str:
    return "compute" if lanes == 1 else f"compute {index}"


def _ns(seconds: float) -> int:
    return round(seconds * 1e9)
