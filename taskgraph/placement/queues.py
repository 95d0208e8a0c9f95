"""One site's share of a `CostPlacer`'s tasks: those held for the site, and those released to it."""

from __future__ import annotations

import heapq
import time
from typing import Any

from taskgraph.placement.calibration import TrialHistory
from taskgraph.placement.prediction import Prediction
from taskgraph.placement.protocols import ReadyTask, Run
from taskgraph.placement.sites import Device, Site

_ENOUGH_SECONDS = 0.002  # of short tasks are released ahead, so that a site doesn't wait for the coordinator
_MOST_RELEASED = 64
SOONEST = "the graph was expected to end soonest that way"


class QueuedTask:
    """A ready task with its predictions and its home. `ready` becomes None when the task is released."""

    __slots__ = ("history", "home", "home_without_trial", "order", "predictions", "ready", "reason", "trial")

    def __init__(
        self, ready: ReadyTask, predictions: dict[Site, Prediction], history: TrialHistory, home: Site, order: Any
    ) -> None:
        self.ready: ReadyTask | None = ready
        self.predictions, self.history, self.home, self.order = predictions, history, home, order
        self.trial = False
        self.home_without_trial = home
        self.reason = SOONEST

    def __lt__(self, other: QueuedTask) -> bool:
        return self.order < other.order  # type: ignore[no-any-return]


class SiteQueue:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.released: dict[tuple[Run, int], QueuedTask] = {}  # by (run, task), until the task is known to have ended
        self.typical_seconds = 0.0  # a moving average, to price the device's tasks that never came here
        self._released_seconds = 0.0
        self._since = 0.0  # when the oldest released task is thought to have started
        self.clear_held()

    def clear_held(self) -> None:
        # Three heaps. A task may be in several sites' heaps, so a released one stays until it reaches the top.
        self.own: list[QueuedTask] = []
        self.trials: list[QueuedTask] = []
        self.stealable: list[tuple[float, int, QueuedTask]] = []  # other sites' tasks, the best speedup here first
        self.held_seconds = 0.0

    def release(self, key: tuple[Run, int], entry: QueuedTask) -> None:
        if not self.released:
            self._released_seconds, self._since = 0.0, time.perf_counter()
        self.released[key] = entry
        self._released_seconds += entry.predictions[self.site].occupies

    def remove(self, key: tuple[Run, int]) -> QueuedTask | None:
        entry = self.released.pop(key, None)
        if entry is not None:
            self._released_seconds -= entry.predictions[self.site].occupies
            self._since = time.perf_counter()
        return entry

    def busy_seconds(self) -> float:
        """How long until the site has finished its released tasks. Work that is t late is expected to need t more."""
        seconds = abs(self._released_seconds - (time.perf_counter() - self._since)) if self.released else 0.0
        if isinstance(self.site, Device):
            seconds += max(self.site.load - len(self.released), 0) * self.typical_seconds
        return seconds

    def has_room(self) -> bool:
        count = self.site.load if isinstance(self.site, Device) else len(self.released)
        if count < self.site.slots:
            return True
        return count < _MOST_RELEASED and self.busy_seconds() < _ENOUGH_SECONDS and not self.is_on_trial()

    def has_held_work(self) -> bool:
        return self.next_own() is not None or self.next_stealable() is not None

    def is_on_trial(self) -> bool:
        return any(entry.trial for entry in self.released.values())

    def next_own(self) -> QueuedTask | None:
        """A device takes one trial at a time, before its other work."""
        for heap in (self.trials, self.own):
            while heap and heap[0].ready is None:
                heapq.heappop(heap)
            if heap and (heap is self.own or not self.is_on_trial()):
                return heap[0]
        return None

    def next_stealable(self) -> QueuedTask | None:
        while self.stealable and self.stealable[0][2].ready is None:
            heapq.heappop(self.stealable)
        return self.stealable[0][2] if self.stealable else None
