"""A subscription's unread events, and what becomes of new ones when there are too many. All under the hub's lock.

Every event that is offered is counted once: as queued, dropped or merged.
"""

from collections import deque

import numpy as np

from taskgraph.core.ring import THE_CPU
from taskgraph.events.batch import Piece
from taskgraph.events.spill import Spill


class Backlog:
    """Drops the newest events."""

    def __init__(self, capacity: int, slack: int) -> None:
        self.capacity = capacity
        self.queued = self.dropped = self.merged = 0  # ever
        self.count = 0  # now
        self.batch = 0  # the hub's number for the last that was offered
        self.behind = False  # whether writers should wait
        self._slack = slack  # what the rings may hold when writers are told to wait
        self._pieces: deque[Piece] = deque()
        self._load = 0  # of `_pieces`

    def offer(self, piece: Piece, batch: int) -> None:
        self.batch = batch
        room = max(self.capacity - self._load, 0)
        self.dropped += piece.count - self._keep(piece, slice(room))

    def take(self, most: int) -> tuple[list[Piece], int]:
        """The oldest events, and how many they are."""
        taken, left, pieces = [], most, self._pieces
        while left and (pieces or self._refill()):
            piece = whole = pieces[0]
            if whole.count > left:
                piece, pieces[0] = whole.split(left)
                self._load += pieces[0].load
            else:
                del pieces[0]
            self._load -= whole.load
            self.count -= piece.count
            taken.append(piece)
            left -= piece.count
        if self.behind and max(self.count, self._load) <= self.capacity // 2:
            self.behind = False
        return taken, most - left

    def _refill(self) -> bool:
        return False

    def _append(self, piece: Piece) -> None:
        self._pieces += (piece,)
        self._load += piece.load

    def _keep(self, piece: Piece, which: slice) -> int:
        kept = len(range(piece.count)[which])
        if kept:
            self._append(piece if kept == piece.count else piece.pick(which))
        self.queued += kept
        self.count += kept
        return kept


class Lossless(Backlog):
    """Asks writers to wait. What arrives all the same goes to disk."""

    _spill: Spill | None = None

    def offer(self, piece: Piece, batch: int) -> None:
        spill = None
        if self._spill or self._load > self.capacity + self._slack:
            spill = self._spill = Spill() if self._spill is None else self._spill
        self.batch = batch  # there is no call until the piece is in, so Ctrl-C finds all of this done or none
        self.queued += piece.count
        self.count += piece.count
        if spill is None:
            self._pieces += (piece,)
            self._load += piece.load
        else:
            spill.unwritten += (piece,)
            spill.unwritten_load += piece.load
            spill.write_if_due()
        if self.count >= self.capacity or self._load >= self.capacity:
            self.behind = True

    def _refill(self) -> bool:
        while self._spill and self._load < self.capacity:
            for piece in self._spill.take():
                self._append(piece)
        return bool(self._pieces)


class Sampling(Backlog):
    """Keeps every event until it is half full, and then one in 2, 4, 8 and so on: half as many each time that the
    room left has halved. So a burst is thinned along its whole length, where dropping would keep only its start."""

    _skip = 0  # before the next one that is kept

    def offer(self, piece: Piece, batch: int) -> None:
        self.batch = batch
        position, kept = self._skip if self._load > self.capacity // 2 else 0, 0
        while position < piece.count and self._load < self.capacity:
            room = self.capacity - self._load
            stride = 1 << (self.capacity // room).bit_length() - 1
            before_halving = room - self.capacity // (2 * stride)
            which = range(position, piece.count, stride)[:before_halving]
            kept += self._keep(piece, slice(position, which[-1] + 1, stride))
            position = which[-1] + stride
        self.dropped += piece.count - kept
        self._skip = max(position - piece.count, 0)


class Merging(Backlog):
    """Once it is full, and until it has been read, it keeps only the latest event of each type and device."""

    def __init__(self, capacity: int, slack: int) -> None:
        super().__init__(capacity, slack)
        self._latest: dict[int, Piece] = {}  # in order of time

    def offer(self, piece: Piece, batch: int) -> None:
        self.batch = batch
        room = 0 if self._latest else max(self.capacity - self._load, 0)
        if self._keep(piece, slice(room)) == piece.count:
            return
        records = piece.records[room:][::-1]
        keys = records["type"].astype(np.int64) << 16 | ~np.where(records["source"] >= 0, THE_CPU, records["source"])
        kinds, from_end, counts = np.unique(keys, return_index=True, return_counts=True)
        lasts = (piece.count - 1 - from_end).tolist()
        for last, kind, count in sorted(zip(lasts, kinds.tolist(), counts.tolist(), strict=True)):
            earlier = self._latest.pop(kind, None)
            self._latest[kind] = piece.pick(slice(last, last + 1), count + (earlier.occurrences if earlier else 0))
            is_new = earlier is None
            self.queued += is_new
            self.count += is_new
            self.merged += count - is_new

    def _refill(self) -> bool:
        for piece in self._latest.values():
            self._append(piece)
        self._latest.clear()
        return bool(self._pieces)


BACKLOGS: dict[str, type[Backlog]] = {"block": Lossless, "drop": Backlog, "sample": Sampling, "merge": Merging}
