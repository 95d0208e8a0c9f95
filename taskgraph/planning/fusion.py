"""Finds the groups of tasks that may become one kernel.

A group is a step, and the steps before it whose values nothing outside the group takes:

    a ─▶ b ─▶ d        a, b, c and d are one group if they run in one place and only d's value is kept
    └──▶ c ──┘

The plan keeps all its tasks and edges, so each has its own state and events. Whoever runs a group binds every call,
which checks its arguments, and then runs `steps.composing`'s one operator for them all.
"""

from collections.abc import Hashable, Mapping

from taskgraph.access import Access
from taskgraph.graph.op import Op
from taskgraph.planning.plan import Plan

LARGEST_GROUP = 16  # tasks; a larger kernel would gain little, and take longer to build

Group = tuple[int, ...]  # in the order that they were added


def composes(op: Op) -> bool:
    return op.step is not None and bool(op.step.composes)


def fusion_groups(plan: Plan, places: Mapping[int, Hashable]) -> dict[int, Group]:
    """Maps each fused task to its group. `places` says where each step that may be fused will run."""
    consumers: dict[int, list[int]] = {}
    for task in places:
        for source in _whole_values(plan, task):
            consumers.setdefault(source, []).append(task)
    members: dict[int, list[int]] = {}
    for task in sorted(places, reverse=True):
        takers = consumers.get(task, ())
        group = members[takers[0]] if takers and len(takers) == plan.consumers[task] else []
        is_inside = all(members[taker] is group and places[taker] == places[task] for taker in takers)
        if not (0 < len(group) < LARGEST_GROUP and is_inside and _only_makes_its_value(plan, task)):
            group = []
        group.append(task)
        members[task] = group
    groups = {group[0]: tuple(reversed(group)) for group in members.values() if len(group) > 1}
    return {task: group for group in groups.values() for task in group}


def _whole_values(plan: Plan, task: int) -> list[int]:
    """The tasks whose values it reads as they are, with no key and in no container."""
    table, call = plan.table, plan.call_of[task]
    if call in table.layouts:
        return []
    pairs = zip(table.positions(call), plan.op_tasks[task].accesses, strict=False)
    return [
        x for at, access in pairs if (x := plan.operands[at]) >= 0 and access is Access.READ and at not in table.keys
    ]


def _only_makes_its_value(plan: Plan, task: int) -> bool:
    op, options = plan.op_tasks[task], plan.options(task)
    makes_one_array = [access for access in op.accesses if access] == [Access.WRITE] and task not in plan.table.aliases
    return makes_one_array and not (options.keep or options.retries or plan.contends(task))
