"""What a traced run notes as it goes, besides its spans: a few words for each graph, and nothing for each task."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from taskgraph.planning.plan import Plan
    from taskgraph.planning.program import Program
    from taskgraph.runtime.coordination.routing import Routing
    from taskgraph.runtime.execution import Execution


class Entry(NamedTuple):
    """What outlives an execution: none of its values. The containers are its own, and fill as it runs."""

    plan: Plan
    program: Program
    routing: Routing | None
    serial: int
    first_task: int
    spawner: int
    progress: Sequence[int]
    attempts: dict[int, int]
    failures: dict[int, BaseException]

    @classmethod
    def of(cls, execution: Execution) -> Entry:
        return cls(
            execution.plan,
            execution.program,
            execution.routing,
            execution.struct.serial,
            execution.first_task,
            execution.spawner,
            execution.progress,
            vars(execution).setdefault("_attempts", {}),
            vars(execution).setdefault("_failures", {}),
        )


class History:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.start_ns = self.end_ns = self.cpu_ns = 0
        self._tasks = 0
        self._lock = threading.Lock()

    def begin(self, execution: Execution) -> None:
        """Numbers its tasks, on from those of the graphs that began before it."""
        with self._lock:
            if self.entries and execution.spawner < 0:  # a Ctrl-C interrupted its first start
                return
            execution.first_task = self._tasks
            self._tasks += execution.plan.task_count
            self.entries.append(Entry.of(execution))
        if execution.spawner < 0:
            self.cpu_ns = -time.process_time_ns()
            self.start_ns = time.perf_counter_ns()

    def end(self) -> None:
        if self.entries:  # an empty graph never begins
            self.end_ns = time.perf_counter_ns()
            self.cpu_ns += time.process_time_ns()
