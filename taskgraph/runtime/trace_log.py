"""What a traced run notes as it goes, besides its spans: a few words for each graph, and nothing for each task."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from taskgraph.dispatch.program import Program
from taskgraph.planning.plan import Plan


class TracedGraph(NamedTuple):
    """What a trace keeps of an execution: not its values. The containers are the execution's, and fill as it runs."""

    plan: Plan
    program: Program
    routing: Any
    first_task: int
    spawner: int
    progress: Sequence[int]
    attempts: dict[int, int]
    failures: dict[int, BaseException]


class TraceLog:
    def __init__(self) -> None:
        self.entries: list[TracedGraph] = []
        self.start_ns = self.end_ns = self.cpu_ns = 0
        self._tasks = 0
        self._lock = threading.Lock()

    def begin(self, entry: TracedGraph) -> int:
        """Numbers the tasks of a graph, or of a pass, on from those that began before it. Returns the first number."""
        with self._lock:
            if not self.entries:
                self.cpu_ns = -time.process_time_ns()
                self.start_ns = time.perf_counter_ns()
            first_task, self._tasks = self._tasks, self._tasks + entry.plan.task_count
            self.entries.append(entry._replace(first_task=first_task))
            return first_task

    def keep(self, progress: Sequence[int]) -> None:
        """Copies the counters of a pass that has ended, since the next pass will reuse them."""
        with self._lock:
            at = next(at for at in reversed(range(len(self.entries))) if self.entries[at].progress is progress)
            self.entries[at] = self.entries[at]._replace(progress=progress[:])

    def end(self) -> None:
        if self.entries:  # an empty graph never begins
            self.end_ns = time.perf_counter_ns()
            self.cpu_ns += time.process_time_ns()
