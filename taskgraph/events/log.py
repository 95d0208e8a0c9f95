"""Emptying the workers' event rings. A worker whose ring is full does that itself, so no event is ever lost.

Until `rt.events` is used, the rings hold only the finishes of traced tasks, whose order doesn't matter. From then on
the hub reads the rings, and files those here.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from taskgraph.core import entry
from taskgraph.core.ring import SLOT_BITS, Event

if TYPE_CHECKING:
    from taskgraph.events.hub import Hub

EVENT = np.dtype(Event.C)

Events = NDArray[np.void]


class EventLog:
    hub: Hub | None = None

    def __init__(self, workers: Sequence[int], ring_size: int) -> None:
        self.workers = workers  # their addresses; the pool adds to it
        self.lock = threading.Lock()  # for whoever reads the rings
        self._by_run: dict[int, list[Events]] = {}
        self._buffer = np.empty(ring_size, EVENT)
        self._address = self._buffer.ctypes.data

    def __call__(self, *_: object) -> None:
        """The workers' `relieve`."""
        if self.hub is None:
            self.drain()
        else:
            self.hub.relieve()

    def drain(self) -> None:
        with self.lock:
            for worker in self.workers:
                if self.hub is not None:
                    self.hub.collect()
                    return
                if count := entry.read_events(worker, self._address, len(self._buffer)):
                    # Copied as bytes: NumPy copies records field by field.
                    self.file(self._buffer[:count].view(np.uint8).copy().view(EVENT))

    def take(self, serial: int) -> list[Events]:
        """The finishes of a traced run that has ended."""
        self.drain()
        return self._by_run.pop(serial, [])

    def file(self, events: Events) -> None:
        runs = events["run"]
        runs >>= SLOT_BITS  # a trace knows a run by its serial number alone
        bounds = (np.flatnonzero(runs[1:] != runs[:-1]) + 1).tolist()
        start = 0
        for end in (*bounds, len(events)) if len(events) else ():
            part = events[start:end].view(np.uint8).copy().view(EVENT) if bounds else events
            self._by_run.setdefault(int(runs[start]), []).append(part)
            start = end
