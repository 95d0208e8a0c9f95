"""What `repeat=` and `until=` ask of a run."""

import math
import operator
from typing import Any, NamedTuple

from taskgraph.errors import GraphError
from taskgraph.graph.task import Item, Task
from taskgraph.planning.plan import Plan


class Loop(NamedTuple):
    most: float  # passes
    until: int  # the task whose value ends it, or -1
    keys: tuple[Any, ...]  # into that value


def loop_of(plan: Plan, repeat: int | None, until: Task | Item | str | None) -> Loop | None:
    """None for a single pass."""
    if isinstance(repeat, bool) or not (repeat is None or hasattr(repeat, "__index__")):
        raise TypeError(f"repeat must be an integer, not {repeat!r}")
    if repeat is not None and repeat < 1:
        raise ValueError(f"repeat must be at least 1, not {repeat}")
    most = math.inf if repeat is None else operator.index(repeat)
    if until is None:
        return None if repeat is None or most == 1 else Loop(most, -1, ())
    task, keys = (until._task, until._keys) if isinstance(until, Item) else (until, ())
    if not isinstance(task, Task | str):
        raise TypeError(
            f"until must be a task of the graph, not {until!r}; add a function to the graph, and pass its Task"
        )
    try:
        return Loop(most, plan.index_of(task, "run"), keys)
    except KeyError:
        raise GraphError(f"until= is {task!r}, which is not a task of graph {plan.graph_name!r}") from None
