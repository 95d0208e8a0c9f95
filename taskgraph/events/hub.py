"""From the rings to the subscriptions, and back-pressure the other way.

There is no thread for this. Whoever needs it empties the rings: a reader, an idle handler thread, a writer whose ring
is full, or the end of a run. That never waits, so no subscription can hold up another's events.

While a lossless subscription is behind, writers wait for it; but only as long as it moves. One that stands still may be
waiting for those very writers, so they go on without it, and its events go to disk.

The thread may be the main one, where Ctrl-C can land on entering a function, after a call, or in a loop. Events that
have left the rings are then handed on again, and a sink that has had them knows them by their batch's number.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sized
from contextvars import ContextVar
from ctypes import addressof
from typing import Any, Protocol

import numpy as np

from taskgraph.core import entry, event_entry, state
from taskgraph.core.merge import Cursor, Merge
from taskgraph.events.batch import NO_BLOBS, WORDS, Label, Piece, tokens_in
from taskgraph.events.options import EventOptions
from taskgraph.events.staging import STAGED, Staging
from taskgraph.events.timings import EVENT
from taskgraph.events.vocabulary import Filter, Vocabulary

NAP_SECONDS = 0.05  # the longest sleep: Ctrl-C must get through, and `core.event_writing` may miss a sleeper

# The subscription whose handler is running. The tasks of a graph that a handler submits inherit it.
handling: ContextVar[Any] = ContextVar("handling", default=None)


class Sink(Protocol):
    _filter: Filter

    def _offer(self, piece: Piece, batch: int) -> None:
        """Under the hub's lock, on any thread, so it must be quick. The last batch may come again."""

    def _holds_up_writers(self) -> bool: ...


class Hub:
    """`pool` is the address of the native pool, and `owner` keeps that alive."""

    def __init__(
        self, pool: int, owner: object, workers: Sized, options: EventOptions, describe: Callable[[int], Label | None]
    ) -> None:
        self.pool, self.owner, self.options = pool, owner, options
        self.native = state.Pool.C.from_address(pool)
        self.lock = threading.Lock()  # for the rings' reader, and for every backlog
        self.progress = threading.Condition(self.lock)  # some subscriber has got further
        self.vocabulary = Vocabulary()
        self.sinks: tuple[Sink, ...] = ()
        self.wanted = 0
        self.congested = False
        self.labels: dict[int, Label] = {}  # of the runs in flight that have had an event
        self._describe = describe
        self._workers = workers
        self._recent: Mapping[int, Label] = {}  # the labels of the last events
        self._blobs: dict[int, bytes] = {}  # of the events in the rings
        self._tokens = itertools.count(-1, -1)
        self._seats = list(range(state.READER_SEATS))

        self._staged, self._selected, runs = Staging(), Staging(), _words(STAGED)
        self._runs = runs.data
        self._batch = 0
        self._cursors = _words(Cursor.SIZE // 8 * (entry.MAX_WORKERS + 1))
        self._merge = Merge.C(self._cursors.ctypes.data, self._staged.clear(), runs.ctypes.data)
        self._merge_address = addressof(self._merge)
        event_entry.open_events(pool, options.ring_size)
        self._relieve = self.relieve
        self.native.relieve = id(self._relieve)

    # Writing.

    def write(self, code: int, source: int, key: int, task: int, *fields: int) -> None:
        """Never waits, so a caller that may do so should call `relieve` first if the hub is `congested`."""
        while not event_entry.record(self.pool, code, source, key, task, *fields):
            self.drain()

    def fields_of(self, payload: bytes) -> tuple[int, ...]:
        """A record's size and three words. A payload that doesn't fit waits here, and the size is its token."""
        if len(payload) <= event_entry.INLINE_BYTES:
            return len(payload), *WORDS.unpack(payload.ljust(event_entry.INLINE_BYTES, b"\0"))
        token = next(self._tokens)
        self._blobs[token] = payload
        return token, 0, 0, 0

    def source_of(self, device: str) -> int:
        devices = self.vocabulary.devices
        if device not in devices:
            with self.lock:
                if device not in devices:
                    for sink in self.sinks:
                        sink._filter.learn([*devices, device])
                    devices.append(device)
        return ~devices.index(device)

    def relieve(self, *_: object) -> None:
        """For a writer: empties the rings, and waits for the subscriptions that are behind."""
        with self.lock:
            self.collect()
            while self.reconsider() and handling.get() is None:
                self.progress.wait(NAP_SECONDS)

    # Reading. From here on the caller holds the lock, except for `drain` and `wait`.

    def drain(self) -> None:
        with self.lock:
            self.collect()

    def collect(self) -> None:
        """Hands on every event recorded before the call."""
        moved = 0
        try:
            while count := self._stage():
                self._distribute(count)
                moved += count
                if count < STAGED or moved > self.ring_slots:
                    return
        except BaseException:
            if count := self._merge.undelivered:
                self._distribute(count)
            raise

    def collect_for(self, sink: Sink, most: int) -> Piece | None:
        """A short cut past the backlog, if `sink` is the only one. Even if the piece is empty, there may be more."""
        most = most if most < STAGED else STAGED
        if self.sinks != (sink,) or self._blobs:  # a long payload must be let go even if its event doesn't pass
            return None
        if self._staged.given_away:
            self._merge.target = self._staged.clear()
        count, blobs = event_entry.collect(self.pool, self._merge_address, most, sink._filter.address), NO_BLOBS
        if self._blobs:  # another thread has just added one
            for token in (blobs := self._blobs_of(count)):
                del self._blobs[token]
        return Piece(self._staged.take(count), self._labels(), blobs)

    def forget(self, key: int) -> None:
        """A run has had its last event."""
        self.collect()
        self.labels.pop(key, None)
        self._recent = {}

    @property
    def ring_slots(self) -> int:
        return self.options.ring_size * (len(self._workers) + 1)

    def _labels(self) -> Mapping[int, Label]:
        """For the events just staged."""
        count = self._merge.run_count
        if count > 1 or (count and self._runs[0] not in self._recent):
            self._recent = labels = {}
            for key in self._runs[:count]:
                if key not in labels and (label := self.labels.get(key) or self._describe(key)) is not None:
                    labels[key] = self.labels[key] = label
        return self._recent

    def _stage(self) -> int:
        if self._staged.given_away:
            self._merge.target = self._staged.clear()
        self._batch += 1
        count: int = event_entry.collect(self.pool, self._merge_address, STAGED, 0)
        return count

    def _blobs_of(self, count: int) -> Mapping[int, bytes]:
        if not self._blobs:
            return NO_BLOBS
        return {token: self._blobs[token] for token in tokens_in(np.frombuffer(self._staged.view, EVENT, count))}

    def _distribute(self, count: int) -> None:
        labels, blobs = self._labels(), self._blobs_of(count)
        everything = None
        for sink in self.sinks:
            passed = event_entry.select(sink._filter.address, self._merge.target, count, self._selected.clear())
            if passed == count:
                everything = everything or Piece(self._staged.take(count), labels, blobs)
                sink._offer(everything, self._batch)
            elif passed:
                sink._offer(Piece(self._selected.take(passed), labels, blobs), self._batch)
        self._merge.undelivered = 0
        for token in blobs:
            del self._blobs[token]

    def reconsider(self) -> bool:
        """Returns whether writers should wait."""
        congested = any([sink._holds_up_writers() for sink in self.sinks])  # noqa: C419  (each keeps a clock)
        if congested != self.congested:
            self.native.congested = self.congested = congested
            self.progress.notify_all()
        return congested

    def add(self, sink: Sink) -> None:
        self.collect()  # earlier events aren't for it
        sink._filter.learn(self.vocabulary.devices)
        self._set_sinks((*self.sinks, sink))

    def remove(self, sink: Sink) -> None:
        self.collect()
        self._set_sinks(tuple(other for other in self.sinks if other is not sink))
        self._staged.trim()
        self._selected.trim()

    def _set_sinks(self, sinks: tuple[Sink, ...]) -> None:
        self.sinks, wanted = sinks, 0
        for sink in sinks:
            wanted |= sink._filter.bits
        self.wanted = wanted
        event_entry.want(self.pool, wanted)
        self.reconsider()
        self.stir()

    def stir(self) -> None:
        event_entry.stir(self.pool)

    def wait(self, stirs: int, spin: float, timeout: float) -> None:
        """Until there are events in the rings, or `native.stirs` is no longer `stirs`. May return early."""
        timeout = min(timeout, NAP_SECONDS)
        spin = min(spin, timeout)
        try:
            seat = self._seats.pop()
        except IndexError:
            time.sleep(min(timeout, 0.001))
            return
        try:
            event_entry.wait(self.pool, seat, stirs, int(spin * 1e9), int((timeout - spin) * 1e9))
        finally:
            self._seats.append(seat)


def _words(count: int) -> np.ndarray[Any, Any]:
    return np.empty(count, np.int64)
