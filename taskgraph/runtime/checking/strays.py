"""Warnings of Tasks that are taken for ordinary objects: in a result, where they never run, or deep in an argument."""

import warnings
from collections.abc import Sequence
from typing import Any

from taskgraph.graph.arguments import owner_of
from taskgraph.graph.graph import Graph
from taskgraph.graph.task import Item, Task, TaskGroup
from taskgraph.planning.plan import Plan
from taskgraph.runtime.checking.aliases import is_written
from taskgraph.runtime.checking.uses import Use, reachable


def _stray_tasks(value: Any) -> list[Any]:
    """Less those that come with their Graph, which is how a program hands one over on purpose."""
    found = list(reachable(value))
    graphs = [held for held in found if isinstance(held, Graph)]
    return [held for held in found if isinstance(held, Task | Item | TaskGroup) and owner_of(held) not in graphs]


def warn_of_placeholders(plan: Plan, task: int, uses: Sequence[Use]) -> None:
    for use in uses:
        if isinstance(use.datum, list | dict):  # what these hold is listed too
            continue
        for held in _stray_tasks(use.datum):
            graph = owner_of(held)
            if graph is not None and graph._table is plan.given_table and not is_written(plan, use.datum):
                warn(
                    plan,
                    task,
                    f"gets {held!r} itself, not its value: the {type(use.datum).__name__} in its {use.argument} isn't "
                    "searched for Tasks. Pass the Task as an argument, or in a list, a dict or a dataclass",
                )
                return


def warn_of_unrun_tasks(plan: Plan, task: int, result: Any) -> None:
    for held in _stray_tasks(result):
        graph = owner_of(held)
        if graph is not None and graph._plan is None and graph._table is not plan.table:
            warn(
                plan,
                task,
                f"returned {held!r} in a {type(result).__name__}, so graph {graph.name!r} never runs. To continue as "
                "that graph, return one Task that gathers the rest, as g.add(list, tasks)",
            )
            return


def warn(plan: Plan, task: int, problem: str) -> None:
    """At the line that added the task, since a worker's own stack says nothing."""
    file, _, line = plan.table.caller(task).rpartition(":")
    warnings.warn_explicit(f"task {plan.name(task)!r} {problem}", RuntimeWarning, file, int(line))
