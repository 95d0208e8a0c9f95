"""The tasks that a balancer holds for one site, and those that it has given to it."""

from __future__ import annotations

import heapq
import time
from typing import Any

from taskgraph.placement.calibration import TrialHistory
from taskgraph.placement.prediction import Prediction
from taskgraph.placement.protocols import ReadyTask, Run
from taskgraph.placement.sites import Device, Site

ENOUGH_SECONDS = 0.002  # of short tasks in hand, so that a site doesn't wait for the coordinator
_MOST_IN_HAND = 64
SOONEST = "the graph was expected to end soonest that way"


class QueuedTask:
    """A task, with its quotes and the site that it is meant for. `work` is None once it has left."""

    __slots__ = ("home", "order", "predictions", "reason", "record", "trial", "usual", "work")

    def __init__(
        self, work: ReadyTask, predictions: dict[Site, Prediction], record: TrialHistory, home: Site, order: Any
    ) -> None:
        self.work: ReadyTask | None = work
        self.predictions, self.record, self.home, self.order = predictions, record, home, order
        self.trial = False
        self.usual = home  # where it would have gone but for a trial
        self.reason = SOONEST

    def __lt__(self, other: QueuedTask) -> bool:
        return self.order < other.order  # type: ignore[no-any-return]


class SiteQueue:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.given: dict[tuple[Run, int], QueuedTask] = {}  # and not known to have ended
        self.typical = 0.0  # seconds, for tasks that came without a choice
        self._given_seconds = 0.0
        self._since = 0.0  # when the oldest of those is thought to have started
        self.clear_held()

    def clear_held(self) -> None:
        self.own: list[QueuedTask] = []  # heaps, in which tickets that have left stay until they surface
        self.trials: list[QueuedTask] = []
        self.offers: list[tuple[float, int, QueuedTask]] = []  # other sites' tasks, the best suited to this one first
        self.held_seconds = 0.0

    def give(self, key: tuple[Run, int], entry: QueuedTask) -> None:
        if not self.given:
            self._given_seconds, self._since = 0.0, time.perf_counter()
        self.given[key] = entry
        self._given_seconds += entry.predictions[self.site].occupies

    def remove(self, key: tuple[Run, int]) -> QueuedTask | None:
        entry = self.given.pop(key, None)
        if entry is not None:
            self._given_seconds -= entry.predictions[self.site].occupies
            self._since = time.perf_counter()
        return entry

    def seconds(self) -> float:
        """Until it is through what it was given. Ready that is overdue is expected to take as long again."""
        seconds = abs(self._given_seconds - (time.perf_counter() - self._since)) if self.given else 0.0
        if isinstance(self.site, Device):
            seconds += max(self.site.load - len(self.given), 0) * self.typical
        return seconds

    def has_room(self) -> bool:
        count = self.site.load if isinstance(self.site, Device) else len(self.given)
        if count < self.site.slots:
            return True
        return count < _MOST_IN_HAND and self.seconds() < ENOUGH_SECONDS and not self.is_on_trial()

    def is_supplied(self) -> bool:
        return self.next_own() is not None or self.next_offer() is not None

    def is_on_trial(self) -> bool:
        return any(entry.trial for entry in self.given.values())

    def next_own(self) -> QueuedTask | None:
        """A device takes one trial at a time, before its other work."""
        for heap in (self.trials, self.own):
            while heap and heap[0].work is None:
                heapq.heappop(heap)
            if heap and (heap is self.own or not self.is_on_trial()):
                return heap[0]
        return None

    def next_offer(self) -> QueuedTask | None:
        while self.offers and self.offers[0][2].work is None:
            heapq.heappop(self.offers)
        return self.offers[0][2] if self.offers else None
