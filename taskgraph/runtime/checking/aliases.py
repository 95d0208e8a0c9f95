"""Results that share memory with arguments, and continuations that write what their task may only read.

Edges are inferred as if each plain function's result were new data. If it is really a view of an argument, a later
write to either isn't ordered against the users of the other. The same goes for an iterator over an argument, unless
the task's function is known to make one.
"""

from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from typing import Any

import numpy as np

from taskgraph.errors import RaceError
from taskgraph.graph.operands import bytes_of, follow
from taskgraph.graph.overlap import RegionIndex
from taskgraph.graph.parts import Part
from taskgraph.graph.regions import Region
from taskgraph.graph.task import Owner
from taskgraph.planning.plan import Plan, plan_of
from taskgraph.runtime.checking.uses import Running, Use, data_in, overlap, reachable


class _Writes:
    """The last task of a plan that writes each datum."""

    def __init__(self, plan: Plan) -> None:
        self._regions = RegionIndex()
        self._last: dict[Region | int, int] = {}  # by region, or by an object's id
        self.parts: dict[int, list[tuple[tuple[Any, ...], int]]] = {}  # by value: the keys, and their writer
        calls = dict.fromkeys(plan.call_of[task] for task in plan.table.sequence) or range(plan.call_count)
        for call in calls:
            for target, access in plan.uses.of_call(call):
                if access.writes:
                    self._add(target, plan.table.tasks_of(call)[0])

    def _add(self, target: Any, task: int) -> None:
        if type(target) is Part:
            self.parts.setdefault(target.task, []).append((target.keys, task))
        elif (array := target if isinstance(target, np.ndarray) else bytes_of(target)) is not None:
            self._regions.add(region := Region.of(array))
            self._last[region] = task
        else:
            self._last[id(target)] = task

    def writers(self, datum: Any) -> list[int]:
        if isinstance(datum, np.ndarray):
            return [self._last[region] for region in self._regions.overlapping(Region.of(datum))]
        return [self._last[id(datum)]] if id(datum) in self._last else []

    @staticmethod
    def of(plan: Plan) -> "_Writes":
        writes: _Writes | None = plan.cache.get(_Writes)
        if writes is None:
            writes = plan.cache[_Writes] = _Writes(plan)
        return writes


def is_written(plan: Plan, datum: Any) -> bool:
    return plan.has_writes and bool(_Writes.of(plan).writers(datum))


def check_result(execution: Running, task: int, uses: Sequence[Use], result: Any) -> None:
    plan = execution.plan
    if not (plan.has_writes and plan.consumers[task]) or task in plan.table.aliases:
        return
    for returned in data_in(result):
        if isinstance(returned, Iterator | Awaitable | AsyncIterator) and task not in plan.table.borrowed:
            _check_iterator(execution, task, uses, result, returned)
        shared = next((use for use in uses if overlap(returned, use.datum)), None)
        if shared is None or (shared.access.writes and task in plan.table.borrowed):  # what a wrapped operator wrote
            continue
        for writer in _writers(execution, task, result, returned):
            if _is_later(plan, writer, task) or (plan.is_pipelined and is_written(plan, returned)):
                when = "later" if _is_later(plan, writer, task) else "again in the next pipelined run"
                raise RaceError(
                    f"task {plan.name(task)!r} returned its {shared.argument}, or a view of it, which task "
                    f"{plan.name(writer)!r} writes {when}; return a copy, or pass the data itself to the tasks that "
                    "use this result"
                )


def _check_iterator(execution: Running, task: int, uses: Sequence[Use], result: Any, iterator: Any) -> None:
    plan = execution.plan
    for held in reachable(iterator):
        use = None if held is iterator else next((use for use in uses if overlap(held, use.datum)), None)
        for writer in _writers(execution, task, result, held) if use else ():
            consumers = (other for other in range(task + 1, plan.task_count) if task in plan.sources(other))
            if (
                use
                and _is_later(plan, writer, task)
                and not all(_are_ordered(plan, writer, other) for other in consumers)
            ):
                raise RaceError(
                    f"task {plan.name(task)!r} returned a {type(iterator).__name__} that goes on reading its "
                    f"{use.argument}, which task {plan.name(writer)!r} writes later; return a list, or make the "
                    "task's function a generator function"
                )


def _is_later(plan: Plan, one: int, other: int) -> bool:
    sequence = plan.table.sequence
    return sequence.index(one) > sequence.index(other) if sequence else one > other


def _are_ordered(plan: Plan, one: int, other: int) -> bool:
    for start, end in (one, other), (other, one):
        seen, pending = {start}, [start]
        while pending and end not in seen:
            fresh = set(plan.successors(pending.pop())) - seen
            seen |= fresh
            pending += fresh
        if end in seen:
            return True
    return False


def _writers(execution: Running, task: int, result: Any, datum: Any) -> Iterator[int]:
    plan = execution.plan
    writes = _Writes.of(plan)
    yield from writes.writers(datum)
    sources = {target.task for target, _ in plan.accesses(task) if type(target) is Part}
    for source in (task, *sources):
        value = result if source == task else execution.value(source)
        for keys, writer in writes.parts.get(source, ()):
            if any(overlap(datum, written) for written in data_in(follow(value, keys)[0])):
                yield writer


def check_continuation(name: str, uses: Sequence[Use], graph: Owner) -> None:
    plan = plan_of(graph)
    if not plan.has_writes:
        return
    for use in uses:
        if any(other.access.writes and overlap(use.datum, other.datum) for other in uses):
            continue
        for writer in _Writes.of(plan).writers(use.datum):
            raise RaceError(
                f"task {name!r} continues as a graph whose task {plan.name(writer)!r} writes to its {use.argument}, "
                "which isn't marked for that; pass it as tg.update(...)"
            )
