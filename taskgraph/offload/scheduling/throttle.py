"""Holds back the CPU tasks that load data for devices while their run has a backlog there, so that it doesn't pile up.

Only tasks that make progress by themselves count as backlog: those that the scheduler owns, and loaders that have
been let go. So holding the rest can't deadlock. The allowance is more than the workers and a device's window together,
so neither goes hungry.
"""

import heapq
from collections.abc import Callable

from taskgraph.offload.run import RunState
from taskgraph.placement.sites import Host

BACKLOG = 8  # beside the host's own slots


class Throttle:
    def __init__(self, host: Host, admit: Callable[[RunState, int], None]) -> None:
        self.deferred: dict[RunState, list[tuple[float, int, int]]] = {}  # a heap for each run
        self.needs_polling = False  # whether a loader's end, which nobody announces, would let another go
        self._allowance = BACKLOG + host.slots
        self._admit = admit
        self._loading: dict[RunState, list[int]] = {}  # loaders that were let go, and may not have ended

    def defer(self, run: RunState, task: int) -> None:
        if task in self._loading.get(run, ()):
            # The loader has come back holding a resource, which the rest of the backlog may be waiting for.
            self._admit(run, task)
        else:
            places = run.execution.program.places
            place = task if places is None else places[task]
            heapq.heappush(self.deferred.setdefault(run, []), (-run.execution.plan.options(task).priority, place, task))

    def advance(self) -> None:
        self.needs_polling = False
        for run, line in list(self.deferred.items()):
            execution = run.execution
            loading = self._loading[run] = [
                task for task in self._loading.get(run, ()) if not execution.has_ended(task)
            ]
            backlog = len(run.owned) - len(line) + len(loading) + run.batches  # a batch holds its inputs to its end
            while line and (backlog < self._allowance or execution.should_skip(line[0][-1])):
                *_, task = heapq.heappop(line)
                loading.append(task)
                backlog += 1
                self._admit(run, task)
            if line:
                self.needs_polling |= bool(loading)
            else:
                del self.deferred[run]

    def forget(self, run: RunState) -> None:
        self._loading.pop(run, None)
