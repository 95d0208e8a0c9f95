"""The cost of each task on each device of a machine, in seconds: infinite where the task can't run.

A task's time is the first of these that exists:

1. its own time in an earlier run;
2. its operator's measured time at about this size;
3. its `cost=`;
4. its operator's time, scaled from a distant size.

On a `Machine` that the user described, a task may run on the kinds that its `cost` dict names, or on any if `cost` is a
number. With no `cost`, it may run where it has been measured, or else on the CPU. On `rt.machine`, it may run on the
devices that implement it or that its `cost` dict names; if some of those have a time, only there. `on=` narrows all
of these.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from taskgraph.costs.keys import Size, op_key
from taskgraph.costs.model import CostModel
from taskgraph.device.machine import Machine, Node
from taskgraph.errors import GraphError
from taskgraph.graph.op import Op
from taskgraph.graph.options import AWAITED, DEFAULTS, Options
from taskgraph.planning.plan import Plan
from taskgraph.scheduling.problem import Floats, host_of


def blank_costs(plan: Plan, machine: Machine) -> Floats:
    """Zeros, with a row for each row of a `Communication`. Inputs, the source and the sink can run only on the host."""
    costs, host = np.zeros((plan.size + 2, len(machine._nodes))), host_of(machine._nodes)
    if host >= 0:
        rows = [*plan.inputs.values(), plan.size, plan.size + 1]
        costs[rows] = math.inf
        costs[rows, host] = 0
    return costs


def cost_matrix(
    plan: Plan, machine: Machine, model: CostModel, sizes: Mapping[int, Size], measured: Mapping[tuple[int, str], float]
) -> Floats:
    """NaN where a task may run, but nothing says for how long."""
    costs = blank_costs(plan, machine)
    if not (measured or sizes or machine._live) and _fill_from_hints(plan, machine, costs):
        return costs
    nodes, table, inputs = machine._nodes, plan.table, set(plan.inputs.values())
    kinds = {node.kind: node.identity or model.device_of_kind(node.kind) for node in nodes}
    measured_tasks = {task for task, _ in measured}
    rows: dict[Any, list[float]] = {}
    for task in range(plan.task_count):
        if task in inputs:
            continue
        call = plan.call_of[task]
        options, function = table.options.get(call, DEFAULTS), table.functions[call]
        op = function if type(function) is Op else None
        key = id(options), op, sizes.get(task), task if task in measured_tasks else -1
        if key not in rows:
            times = [
                _seconds(options, op, node, measured.get((task, node.kind)), model, kinds, sizes.get(task))
                for node in nodes
            ]
            rows[key] = _allowed(times, options, op, machine)
            if all(seconds == math.inf for seconds in rows[key]):
                raise GraphError(_nowhere(plan.name(task), options, machine))
        costs[task] = rows[key]
    return costs


def _fill_from_hints(plan: Plan, machine: Machine, costs: Floats) -> bool:
    """Fills `costs` with no Python loop, if every task has the same form of `cost=` and none has an `on=`."""
    options = plan.table.options
    if not len(options) == plan.call_count == plan.task_count or any(map(operator.attrgetter("on"), options.values())):
        return False
    hints = list(map(operator.attrgetter("cost"), options.values()))
    forms = set(map(type, hints))
    kinds = list(dict.fromkeys(node.kind for node in machine._nodes))
    if forms == {float}:
        costs[: len(hints)] = np.array(hints)[:, None]
    elif forms == {dict}:
        picked: Any = map(operator.itemgetter(*kinds), hints)
        try:
            flat = np.fromiter(itertools.chain.from_iterable(picked) if len(kinds) > 1 else picked, np.float64)
        except KeyError:
            return False
        costs[: len(hints)] = flat.reshape(len(hints), -1)[:, [kinds.index(node.kind) for node in machine._nodes]]
    return forms in ({float}, {dict})


def hint_for(options: Options, kind: str) -> float | None:
    return options.cost.get(kind) if isinstance(options.cost, Mapping) else options.cost


def _seconds(
    options: Options,
    op: Op | None,
    node: Node,
    own: float | None,
    model: CostModel,
    devices: Mapping[str, str | None],
    size: Size | None,
) -> float:
    if own is not None:
        return own
    hint, device = hint_for(options, node.kind), node.identity or devices[node.kind]
    learned = model.estimate(op_key(op, node.kind, size[1]), device, size[0]) if op and size and device else None
    if learned is not None and (learned.samples or hint is None):
        return learned.seconds
    return math.nan if hint is None else hint


def _allowed(times: list[float], options: Options, op: Op | None, machine: Machine) -> list[float]:
    nodes, on, cost = machine._nodes, ("cpu",) if options.on == AWAITED else options.on, options.cost
    able = [on is None or node.kind in on or node.name in on for node in nodes]
    if machine._live:
        for index, node in enumerate(nodes):
            runs = node.implements is None or (op is not None and node.implements(op))
            able[index] &= runs or (isinstance(cost, Mapping) and node.kind in cost)
    elif isinstance(cost, Mapping):
        able = [may and node.kind in cost for may, node in zip(able, nodes, strict=True)]

    if any(may and not math.isnan(seconds) for may, seconds in zip(able, times, strict=True)):
        able = [may and not math.isnan(seconds) for may, seconds in zip(able, times, strict=True)]
    elif on is None and cost is None and host_of(nodes) >= 0:
        able = [node.kind == "cpu" for node in nodes]
    return [seconds if may else math.inf for may, seconds in zip(able, times, strict=True)]


def _nowhere(name: str, options: Options, machine: Machine) -> str:
    wishes = []
    if options.on is not None:
        wishes.append(f"its on= names {', '.join(options.on)}")
    if isinstance(options.cost, Mapping):
        wishes.append(f"its cost= names {', '.join(map(str, options.cost)) or 'no kind'}")
    if machine._live:
        wishes.append("it needs an implementation for the device")
    has = ", ".join(f"{count} {kind}" for kind, count in machine.devices.items())
    return f"task {name!r} can run nowhere: {' and '.join(wishes)}, and the machine has {has}"
