"""Moves events from the workers' rings to the subscribers, and holds writers back when a subscriber falls behind.

No thread is dedicated to this. Whoever needs the rings emptied does it: a reader, an idle handler thread, a writer
whose ring is full, or the end of a run. Emptying never waits, so no subscriber can hold up another's events.

While a lossless subscriber is behind, the hub is *congested* and writers wait. But a subscriber that makes no progress
may itself be waiting for those writers, which would be a deadlock. So writers then go on, and its events go to disk.

The emptying thread may be the main one, where Ctrl-C can interrupt a delivery after its events have left the rings. The
delivery is then repeated, and a sink that has already had it recognises its serial number.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable, Mapping, Sized
from contextvars import ContextVar
from ctypes import addressof
from typing import Any, Protocol

import numpy as np

from taskgraph.core import entry, event_entry, state
from taskgraph.core.merge import Cursor, Merge
from taskgraph.events.chunk import NO_BLOBS, WORDS, Chunk, RunLabel, tokens_in
from taskgraph.events.codes import Codebook
from taskgraph.events.filters import Filter
from taskgraph.events.options import EventOptions
from taskgraph.events.staging import STAGED, Staging
from taskgraph.events.timings import EVENT

NAP_SECONDS = 0.05  # the longest sleep: Ctrl-C must get through, and `core.event_writing` may miss a sleeper

# The subscription whose handler is running. The tasks of a graph that a handler submits inherit it.
handling: ContextVar[Any] = ContextVar("handling", default=None)


class Sink(Protocol):
    """What the hub delivers to: a subscriber, or the monitor's tally."""

    _filter: Filter

    def _offer(self, chunk: Chunk, serial: int) -> None:
        """Under the hub's lock, on any thread, so it must be quick. The last `serial` may come again."""

    def _holds_up_writers(self) -> bool: ...


class Hub:
    """`pool` is the address of the native pool, and `owner` keeps that alive."""

    def __init__(
        self,
        pool: int,
        owner: object,
        workers: Sized,
        options: EventOptions,
        describe: Callable[[int], RunLabel | None],
    ) -> None:
        self.pool, self.owner, self.options = pool, owner, options
        self.process = os.getpid()
        self.native = state.Pool.C.from_address(pool)
        self.lock = threading.Lock()  # for the rings' reader, and for every backlog
        self.progress = threading.Condition(self.lock)  # some subscriber has got further
        self.codebook = Codebook()
        self.sinks: tuple[Sink, ...] = ()
        self.wanted = 0  # a bit for each type that some sink wants; writers skip the rest
        self.congested = False
        self.labels: dict[int, RunLabel] = {}  # of the runs in flight that have had an event
        self._describe = describe
        self._workers = workers
        self._recent: Mapping[int, RunLabel] = {}  # the labels of the last events
        self._blobs: dict[int, bytes] = {}  # of the events in the rings
        self._tokens = itertools.count(-1, -1)
        self._seats = list(range(state.READER_SEATS))  # the core's unused locks for `wait` to sleep on

        self._staged, self._selected, runs = Staging(), Staging(), _words(STAGED)
        self._runs = runs.data
        self._serial = 0
        self._cursors = _words(Cursor.SIZE // 8 * (entry.MAX_WORKERS + 1))
        self._merge = Merge.C(self._cursors.ctypes.data, self._staged.clear(), runs.ctypes.data)
        self._merge_address = addressof(self._merge)
        event_entry.open_events(pool, options.ring_size)
        self._relieve = self.relieve
        self.native.relieve = id(self._relieve)

    def check_process(self) -> None:
        if self.process != os.getpid():
            raise RuntimeError("these events belong to the process that forked this one")

    # Writing.

    def write(self, code: int, source: int, key: int, task: int, *fields: int) -> None:
        """Adds a record, and never waits. A caller that can wait should first call `relieve` if `congested`."""
        while not event_entry.record(self.pool, code, source, key, task, *fields):
            self.drain()

    def fields_of(self, payload: bytes) -> tuple[int, ...]:
        """A payload as a size and three words. A longer payload stays in `_blobs`, and its token replaces the size."""
        if len(payload) <= event_entry.INLINE_BYTES:
            return len(payload), *WORDS.unpack(payload.ljust(event_entry.INLINE_BYTES, b"\0"))
        token = next(self._tokens)
        self._blobs[token] = payload
        return token, 0, 0, 0

    def source_of(self, device: str) -> int:
        devices = self.codebook.devices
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
            while self.update_congestion() and handling.get() is None:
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

    def collect_for(self, sink: Sink, most: int) -> Chunk | None:
        """Events straight from the rings, bypassing the backlog; or None unless `sink` is the only sink.

        An empty chunk doesn't mean that the rings are empty: the filter may have rejected all that were read.
        """
        most = most if most < STAGED else STAGED
        if self.sinks != (sink,) or self._blobs:  # a long payload must be let go even if its event doesn't pass
            return None
        if self._staged.given_away:
            self._merge.target = self._staged.clear()
        count, blobs = event_entry.collect(self.pool, self._merge_address, most, sink._filter.address), NO_BLOBS
        if self._blobs:  # another thread has just added one
            for token in (blobs := self._blobs_of(count)):
                del self._blobs[token]
        return Chunk(self._staged.take(count), self._labels(), blobs)

    def forget(self, key: int) -> None:
        """Delivers the last events of a run that has ended, and drops its label."""
        self.collect()
        self.labels.pop(key, None)
        self._recent = {}

    @property
    def ring_slots(self) -> int:
        return self.options.ring_size * (len(self._workers) + 1)

    def _labels(self) -> Mapping[int, RunLabel]:
        """The labels of the runs whose events have just been staged."""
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
        self._serial += 1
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
                everything = everything or Chunk(self._staged.take(count), labels, blobs)
                sink._offer(everything, self._serial)
            elif passed:
                sink._offer(Chunk(self._selected.take(passed), labels, blobs), self._serial)
        self._merge.undelivered = 0
        for token in blobs:
            del self._blobs[token]

    def update_congestion(self) -> bool:
        """Returns whether writers should wait."""
        congested = any([sink._holds_up_writers() for sink in self.sinks])  # noqa: C419  (each must be asked)
        if congested != self.congested:
            self.native.congested = self.congested = congested
            self.progress.notify_all()
        return congested

    def add(self, sink: Sink) -> None:
        self.collect()  # the new sink mustn't get earlier events
        sink._filter.learn(self.codebook.devices)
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
        self.update_congestion()
        self.stir()

    def stir(self) -> None:
        """Wakes the threads in `wait`."""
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
