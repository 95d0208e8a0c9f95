"""Emptying the workers' event rings. A worker whose ring is full does that itself, so no event is ever lost."""

import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from taskgraph.core import entry
from taskgraph.core.ring import Event

RING_CAPACITY = 8192
EVENT = np.dtype(Event.C)

Events = NDArray[np.void]


class EventLog:
    def __init__(self, workers: Sequence[int]) -> None:
        self._workers = workers  # their addresses; the pool adds to it
        self._by_run: dict[int, list[Events]] = {}
        self._buffer = np.empty(RING_CAPACITY, EVENT)
        self._address = self._buffer.ctypes.data
        self._reading = threading.Lock()

    def drain(self) -> None:
        with self._reading:
            for worker in self._workers:
                if count := entry.read_events(worker, self._address, RING_CAPACITY):
                    self._file(self._buffer[:count])

    def take(self, serial: int) -> list[Events]:
        """All the events of a run that has ended."""
        self.drain()
        return self._by_run.pop(serial, [])

    def _file(self, events: Events) -> None:
        runs = events["run"]
        start = 0
        for end in (*(np.flatnonzero(runs[1:] != runs[:-1]) + 1).tolist(), len(events)):
            # Copied as bytes: NumPy copies records field by field.
            self._by_run.setdefault(int(runs[start]), []).append(events[start:end].view(np.uint8).copy().view(EVENT))
            start = end
