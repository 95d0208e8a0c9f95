"""What readers and handlers' subscriptions share: a backlog, exact counts, and a say in back-pressure."""

import math
import os
import time
from abc import ABC, abstractmethod
from typing import Self

from taskgraph.events.backlog import Backlog
from taskgraph.events.batch import Piece
from taskgraph.events.hub import Hub
from taskgraph.events.vocabulary import Filter

PATIENCE_SECONDS = 0.25  # how long writers wait for a subscriber that isn't moving
GRACE_SECONDS = 1.0  # and how long they then leave it alone, so that one that often needs them isn't slowed to a crawl


class Subscriber(ABC):
    def __init__(self, hub: Hub, wanted: Filter, backlog: Backlog) -> None:
        self._hub = hub
        self._filter = wanted
        self._backlog = backlog
        self._process = os.getpid()
        self._closed = False
        self._delivered = 0
        self._discarded = 0  # queued, and then given up at a close
        self._last_seen = -1  # `_delivered`, when a writer last looked
        self._last_moved = 0.0
        self._excused_until = 0.0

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

    def _check_process(self) -> None:
        if self._process != os.getpid():
            raise RuntimeError("these events belong to the process that forked this one")

    def _catch_up(self) -> None:
        self._check_process()
        self._hub.drain()

    def _offer(self, piece: Piece, batch: int) -> None:
        backlog = self._backlog
        if not backlog.behind:
            self._last_seen = -1
        if backlog.batch != batch:
            backlog.offer(piece, batch)
        if backlog.behind:
            self._hub.reconsider()

    def _holds_up_writers(self) -> bool:
        if not self._backlog.behind:
            return False
        now = time.monotonic()
        if self._delivered != self._last_seen:
            self._last_seen, self._last_moved = self._delivered, now
            if self._excused_until == math.inf:
                self._excused_until = now + GRACE_SECONDS
        elif now - self._last_moved > PATIENCE_SECONDS:
            self._excused_until = math.inf
        return now >= self._excused_until
