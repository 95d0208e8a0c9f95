"""What `repeat=` and `until=` ask of a run."""

import math
import operator
import sys
from array import array
from typing import Any

from taskgraph.core.state import Passes
from taskgraph.errors import GraphError
from taskgraph.graph.task import Item, Task
from taskgraph.planning.plan import Plan


class Loop:
    def __init__(self, most: float, until: int, keys: tuple[Any, ...]) -> None:
        self.most = most  # passes
        self.until = until  # the task whose value ends the loop, or -1
        self.keys = keys  # into that value
        self.passes = Passes.C(until=until)  # shared with the workers

    def leave_to_workers(self, plan: Plan, uses: "array[int] | None") -> None:
        """Lets the workers go from pass to pass by themselves. `uses` is None if no value is a Python object."""
        passes = self.passes
        if uses is not None:
            self._uses = uses[:]
            passes.value_count, passes.uses = plan.task_count, self._uses.buffer_info()[0]
        passes.size, passes.in_degrees = plan.size, plan.in_degrees.buffer_info()[0]
        passes.most = min(self.most, sys.maxsize)

    def take_back(self) -> None:
        """Has the workers report the end of the current pass."""
        self.passes.most = 0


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
