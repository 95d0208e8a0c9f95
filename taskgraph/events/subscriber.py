"""What readers and handlers' subscriptions share: a backlog, exact counts, and a say in back-pressure."""

import math
import time
from abc import ABC, abstractmethod
from typing import Self

from taskgraph.events.backlog import Backlog
from taskgraph.events.chunk import Chunk
from taskgraph.events.filters import Filter
from taskgraph.events.hub import Hub

PATIENCE_SECONDS = 0.25  # how long writers wait for a subscriber that isn't moving
GRACE_SECONDS = 1.0  # how long they still ignore it once it moves, in case it needs them again


class Subscriber(ABC):
    def __init__(self, hub: Hub, wanted: Filter, backlog: Backlog) -> None:
        self._hub = hub
        self._filter = wanted
        self._backlog = backlog
        self._closed = False
        self._delivered = 0
        self._discarded = 0  # queued, and then given up at a close
        self._last_seen = -1  # `_delivered`, when a writer last looked
        self._last_moved = 0.0
        self._ignored_until = 0.0

    @property
    def delivered(self) -> int:
        """Events that the handler has finished with, or that `poll` has returned."""
        return self._delivered

    @property
    def dropped(self) -> int:
        """Events that it will never get. Those that sampling left out are among them."""
        self._catch_up()
        return self._backlog.dropped + self._discarded

    @property
    def merged(self) -> int:
        """Events that a later one stands for."""
        self._catch_up()
        return self._backlog.merged

    @property
    def pending(self) -> int:
        """Events that it has yet to get."""
        self._catch_up()
        return self._backlog.queued - self._delivered - self._discarded

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _catch_up(self) -> None:
        self._hub.check_process()
        self._hub.drain()

    def _offer(self, chunk: Chunk, serial: int) -> None:
        backlog = self._backlog
        if not backlog.behind:
            self._last_seen = -1
        if backlog.serial != serial:
            backlog.offer(chunk, serial)
        if backlog.behind:
            self._hub.update_congestion()

    def _holds_up_writers(self) -> bool:
        """Whether it is behind and still making progress. Each call also samples that progress."""
        if not self._backlog.behind:
            return False
        now = time.monotonic()
        if self._delivered != self._last_seen:
            self._last_seen, self._last_moved = self._delivered, now
            if self._ignored_until == math.inf:
                self._ignored_until = now + GRACE_SECONDS
        elif now - self._last_moved > PATIENCE_SECONDS:
            self._ignored_until = math.inf
        return now >= self._ignored_until
