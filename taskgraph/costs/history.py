"""What one plan's earlier runs showed: the shapes of its values, the sizes of its calls, and its tasks' times."""

from __future__ import annotations

from typing import Any

from taskgraph.costs.keys import Size
from taskgraph.planning.plan import Plan


class History:
    def __init__(self) -> None:
        self.values: dict[int, Any] = {}  # by task: a stand-in for its value
        self.sizes: dict[int, Size] = {}  # by task, for operators
        self.seconds: dict[tuple[int, str], float] = {}  # by task and kind of device, the last time
        self.revision = 0  # counts the calls whose size has changed much

    def measured(self, plan: Plan) -> dict[tuple[int, str], float]:
        """`seconds`, plus the times from the last traced run, which cover plain functions too."""
        ran = (row for events in plan.timings for row in events[["task", "start_ns", "time_ns"]].tolist())
        return {(task, "cpu"): (end - start) / 1e9 for task, start, end in ran} | self.seconds


def history_of(plan: Plan) -> History:
    history: History = plan.cache.get(History) or plan.cache.setdefault(History, History())
    return history
