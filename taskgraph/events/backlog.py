"""A subscriber's unread events, and what becomes of new ones when there are too many. The caller holds the hub's lock.

    overload=   class      beyond the capacity
    "block"     Lossless   writers wait, and whatever still arrives goes to disk
    "drop"      Backlog    new events are dropped
    "sample"    Sampling   a shrinking share of new events is kept
    "merge"     Merging    the latest event of each type and device stands for the others

Every event that is offered is counted once: as queued, dropped or merged.
"""

from collections import deque

import numpy as np

from taskgraph.core.ring import THE_CPU
from taskgraph.events.chunk import Chunk
from taskgraph.events.spill import Spill


class Backlog:
    """Drops the newest events."""

    def __init__(self, capacity: int, slack: int) -> None:
        self.capacity = capacity
        self.queued = self.dropped = self.merged = 0  # totals since it was made
        self.count = 0  # events in it now
        self.serial = 0  # of the last delivery, so that a repeat of it can be ignored
        self.behind = False  # whether writers should wait
        self._slack = slack  # events that may already be in the rings when writers are told to wait
        self._chunks: deque[Chunk] = deque()
        self._load = 0  # the memory of `_chunks`, in records

    def offer(self, chunk: Chunk, serial: int) -> None:
        self.serial = serial
        room = max(self.capacity - self._load, 0)
        self.dropped += chunk.count - self._keep(chunk, slice(room))

    def take(self, most: int) -> tuple[list[Chunk], int]:
        """The oldest events, and how many they are."""
        taken, left, chunks = [], most, self._chunks
        while left and (chunks or self._refill()):
            chunk = whole = chunks[0]
            if whole.count > left:
                chunk, chunks[0] = whole.split(left)
                self._load += chunks[0].load
            else:
                del chunks[0]
            self._load -= whole.load
            self.count -= chunk.count
            taken.append(chunk)
            left -= chunk.count
        if self.behind and max(self.count, self._load) <= self.capacity // 2:
            self.behind = False
        return taken, most - left

    def _refill(self) -> bool:
        return False

    def _append(self, chunk: Chunk) -> None:
        self._chunks += (chunk,)
        self._load += chunk.load

    def _keep(self, chunk: Chunk, which: slice) -> int:
        kept = len(range(chunk.count)[which])
        if kept:
            self._append(chunk if kept == chunk.count else chunk.pick(which))
        self.queued += kept
        self.count += kept
        return kept


class Lossless(Backlog):
    """Asks writers to wait. What arrives all the same goes to disk."""

    _spill: Spill | None = None

    def offer(self, chunk: Chunk, serial: int) -> None:
        spill = None
        if self._spill or self._load > self.capacity + self._slack:
            spill = self._spill = Spill() if self._spill is None else self._spill
        # Ctrl-C lands only at a call, and there is none until the chunk is stored, so the counts stay exact.
        self.serial = serial
        self.queued += chunk.count
        self.count += chunk.count
        if spill is None:
            self._chunks += (chunk,)
            self._load += chunk.load
        else:
            spill.unwritten += (chunk,)
            spill.unwritten_load += chunk.load
            spill.write_if_due()
        if self.count >= self.capacity or self._load >= self.capacity:
            self.behind = True

    def _refill(self) -> bool:
        while self._spill and self._load < self.capacity:
            for chunk in self._spill.take():
                self._append(chunk)
        return bool(self._chunks)


class Sampling(Backlog):
    """Keeps every event until it is half full, and then one in 2, 4, 8 and so on: half as many each time that the
    room left has halved. So a burst is thinned along its whole length, where dropping would keep only its start."""

    _skip = 0  # events to drop before the next is kept

    def offer(self, chunk: Chunk, serial: int) -> None:
        self.serial = serial
        position, kept = self._skip if self._load > self.capacity // 2 else 0, 0
        while position < chunk.count and self._load < self.capacity:
            room = self.capacity - self._load
            stride = 1 << (self.capacity // room).bit_length() - 1
            before_halving = room - self.capacity // (2 * stride)
            which = range(position, chunk.count, stride)[:before_halving]
            kept += self._keep(chunk, slice(position, which[-1] + 1, stride))
            position = which[-1] + stride
        self.dropped += chunk.count - kept
        self._skip = max(position - chunk.count, 0)


class Merging(Backlog):
    """Once it is full, and until it has been read, it keeps only the latest event of each type and device."""

    def __init__(self, capacity: int, slack: int) -> None:
        super().__init__(capacity, slack)
        self._latest: dict[int, Chunk] = {}  # in order of time

    def offer(self, chunk: Chunk, serial: int) -> None:
        self.serial = serial
        room = 0 if self._latest else max(self.capacity - self._load, 0)
        if self._keep(chunk, slice(room)) == chunk.count:
            return
        records = chunk.records[room:][::-1]
        keys = records["type"].astype(np.int64) << 16 | ~np.where(records["source"] >= 0, THE_CPU, records["source"])
        kinds, from_end, counts = np.unique(keys, return_index=True, return_counts=True)
        lasts = (chunk.count - 1 - from_end).tolist()
        for last, kind, count in sorted(zip(lasts, kinds.tolist(), counts.tolist(), strict=True)):
            earlier = self._latest.pop(kind, None)
            self._latest[kind] = chunk.pick(slice(last, last + 1), count + (earlier.occurrences if earlier else 0))
            is_new = earlier is None
            self.queued += is_new
            self.count += is_new
            self.merged += count - is_new

    def _refill(self) -> bool:
        for chunk in self._latest.values():
            self._append(chunk)
        self._latest.clear()
        return bool(self._chunks)


BACKLOGS: dict[str, type[Backlog]] = {"block": Lossless, "drop": Backlog, "sample": Sampling, "merge": Merging}
