"""Finds the chains of short tasks that a device can be given as one launch, once a graph has run and been measured.

In a chain each task feeds the next and nothing else, through an array that it makes, and only the first waits for
anything more. So the arrays in between need no books, and can take turns in two scratch buffers. Only the last task
writes anything that can be seen, and it overwrites. If a chain fails in any way it can therefore simply be forgotten:
its tasks run one by one, and an error belongs to one of them.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.device import DeviceArray, Executor
from taskgraph.graph.arguments import ATOMS
from taskgraph.graph.op import Op
from taskgraph.planning.costs.history import History, history_of, stand_in
from taskgraph.planning.flow import narrowed
from taskgraph.runtime.coordination.chain import Chain, Script, Step
from taskgraph.runtime.coordination.routing import Route, Routing
from taskgraph.runtime.coordination.sites import Device

if TYPE_CHECKING:
    from taskgraph.planning.plan import Plan

# A chain can't be cancelled or overtaken part-way, and the coordinator does nothing else while it enqueues one.
MOST_SECONDS = 0.02
MOST_TASKS = 512


class _Call(NamedTuple):
    """A task that could be in a chain, bound to stand-ins for the values of other tasks."""

    task: int
    op: Op
    arguments: list[Any]
    from_tasks: list[int]  # the positions of those stand-ins
    numbers: list[int]  # and of the 0-d arrays that stand for constant numbers
    target: NDArray[Any] | None  # the output, if the graph gave one


def chains_of(plan: Plan, routing: Routing) -> dict[int, Route]:
    """By its first task, the route to take in place of that task's own."""
    found: dict[int, Route] | None = routing.programs.get(Chain)
    if found is None:
        if not plan.has_run:
            return {}
        scripts: dict[Any, Script] = {}  # chains that are alike share a kernel
        found = {}
        for calls in _series(plan, routing.routes, history_of(plan)):
            first, last, chain = routing.routes[calls[0].task], routing.routes[calls[-1].task], _chain(calls, scripts)
            found[calls[0].task] = replace(first, followers=last.followers, readers=last.readers, chain=chain)
        routing.programs[Chain] = found
    return found


def _series(plan: Plan, routes: dict[int, Route], history: History) -> Iterator[list[_Call]]:
    taken: set[int] = set()
    for head, route in routes.items():
        device = route.candidates[0]
        if head in taken or len(route.candidates) > 1 or not isinstance(device, Device):
            continue
        if type(device.executor)._chain is Executor._chain or _next(plan, routes, head) is None:
            continue
        calls: list[_Call] = []
        task: int | None = head
        values, seconds = history.values, 0.0
        while task is not None and len(calls) < MOST_TASKS:
            seconds += history.seconds.get((task, device.info.kind), MOST_SECONDS)
            if seconds >= MOST_SECONDS or (call := _call(plan, routes[task], task, values)) is None:
                break
            calls.append(call)
            values = {task: call.arguments[call.op.value_positions[0]]}  # the history may mix several runs' shapes
            task = _next(plan, routes, task) if call.target is None else None
        if len(calls) > 1:
            taken.update(call.task for call in calls)
            yield calls


def _next(plan: Plan, routes: dict[int, Route], task: int) -> int | None:
    """The task that alone takes this one's value, whole, and waits for nothing else."""
    successors, route = plan.successors(task), routes[task]
    if len(set(successors)) != 1 or plan.is_kept(task):
        return None
    after = successors[0]
    if after not in route.followers or plan.in_degrees[after] != len(successors):
        return None
    if (routes[after].candidates, routes[after].priority) != (route.candidates, route.priority):
        return None
    return None if any(position in plan.table.keys for position in plan.table.positions(plan.call_of[after])) else after


def _call(plan: Plan, route: Route, task: int, values: dict[int, Any]) -> _Call | None:
    op, table, call = route.op, plan.table, plan.call_of[task]
    if [access for access in op.accesses if access and access.writes] != [Access.WRITE] or call in table.layouts:
        return None
    given: list[Any] = []
    from_tasks: list[int] = []
    for access, position in zip(op.accesses, table.positions(call), strict=True):
        operand = table.operands[position]
        if operand >= 0:
            if access is not Access.READ:
                return None
            from_tasks.append(len(given))
            value = narrowed(values.get(operand), table.keys.get(position, ()))
        else:
            value = table.constants[~operand]
            if not (_is_fixed(value) or (access is not None and type(value) is np.ndarray)):
                return None
        given.append(value)
    try:
        arguments, _ = op.bind(given)
    except Exception:  # the run will say why
        return None
    (output,) = op.value_positions
    arguments[output] = stand_in(arguments[output])
    numbers = [position for position, value in enumerate(given) if not isinstance(value, np.ndarray)]
    return None if arguments[output] is None else _Call(task, op, arguments, from_tasks, numbers, given[output])


def _is_fixed(value: Any) -> bool:
    return type(value) in ATOMS or isinstance(value, np.dtype | type)


def _chain(calls: Sequence[_Call], scripts: dict[Any, Script]) -> Chain:
    """The launch takes the output, the scratch arrays, the values that the first task takes, then constant arrays."""
    scratch = [0] * min(2, len(calls) - 1)
    head = calls[0]
    inputs = [head.arguments[position] for position in head.from_tasks]
    places: dict[Any, int] = {}
    steps = []
    made: DeviceArray | None = None
    for count, call in enumerate(calls):
        arguments = list(call.arguments)
        for position, (access, value) in enumerate(zip(call.op.accesses, call.arguments, strict=True)):
            if position in call.from_tasks:
                place = 1 + len(scratch) + call.from_tasks.index(position)
                arguments[position] = made or DeviceArray(place, value.shape, value.dtype)
            elif access is Access.READ:
                key = (value.dtype, value.tobytes()) if position in call.numbers else id(value)
                if key not in places:
                    places[key] = 1 + len(scratch) + len(inputs)
                    inputs.append(value)
                arguments[position] = DeviceArray(places[key], value.shape, value.dtype)
        (output,) = call.op.value_positions
        value, place = call.arguments[output], 0 if call is calls[-1] else 1 + count % 2
        arguments[output] = made = DeviceArray(place, value.shape, value.dtype)
        if place:
            scratch[place - 1] = max(scratch[place - 1], value.nbytes)
        steps.append(Step(call.op, tuple(arguments)))
    assert made is not None
    script = Script(steps, made, scratch, inputs)
    script = scripts.setdefault(script.identity, script)
    tasks = array("i", [call.task for call in calls])
    return Chain(script, tasks, head.from_tasks, inputs[len(head.from_tasks) :], calls[-1].target)
