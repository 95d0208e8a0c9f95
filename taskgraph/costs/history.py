"""What is known of one graph's tasks before they run: the shapes of their values, and their times in earlier runs.

Shapes start from the arrays that the graph captured and from the values that earlier runs saw, and pass through the
operators' `out=` rules. A value is stood in for by an array of its shape that takes no memory.
"""

from __future__ import annotations

from typing import Any

from taskgraph.costs.keys import Size
from taskgraph.planning.plan import Plan


class History:
    def __init__(self) -> None:
        self.values: dict[int, Any] = {}  # stand-ins
        self.sizes: dict[int, Size] = {}  # of the operators' calls
        self.seconds: dict[tuple[int, str], float] = {}  # by task and kind of device, the last time
        self.revision = 0  # counts the calls whose size has changed much

    def measured(self, plan: Plan) -> dict[tuple[int, str], float]:
        """With the workers' own times, which cover plain functions too."""
        ran = (row for events in plan.timings for row in events[["task", "start_ns", "time_ns"]].tolist())
        return {(task, "cpu"): (end - start) / 1e9 for task, start, end in ran} | self.seconds


def history_of(plan: Plan) -> History:
    history: History = plan.cache.get(History) or plan.cache.setdefault(History, History())
    return history
