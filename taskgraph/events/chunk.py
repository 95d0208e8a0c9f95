"""Events between the rings and their readers. They stay 64-byte records until `decode`, since objects cost more."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from taskgraph.core.ring import COPY_DONE, ERROR
from taskgraph.events.codes import Codebook
from taskgraph.events.event import Event
from taskgraph.events.timings import EVENT, Records

SIZE = EVENT.itemsize
DIRECTIONS = (b"h2d", b"d2h", b"d2d")
WORDS = struct.Struct("3q")
NO_BLOBS: Mapping[int, bytes] = {}
_RECORD = struct.Struct("iiqqqq24s")


class RunLabel(NamedTuple):
    """A run's id and its tasks' names. An event may be decoded long after its run has ended."""

    run: int
    name: Callable[[int], str]


class Chunk:
    """Consecutive events, as the bytes of their records.

    `labels` is keyed by a record's `run`. `blobs` holds the payloads that don't fit in a record, keyed by a negative
    token that the record carries in its `start_ns`.
    """

    __slots__ = ("blobs", "count", "data", "labels", "load", "occurrences")

    def __init__(
        self, data: Any, labels: Mapping[int, RunLabel], blobs: Mapping[int, bytes] = NO_BLOBS, occurrences: int = 1
    ) -> None:
        self.data = data
        self.labels = labels
        self.blobs = blobs
        self.occurrences = occurrences  # of each event
        self.load = self.count = len(data) // SIZE  # `load` is its memory, in records, with the blobs
        if blobs:
            self.blobs = {token: blobs[token] for token in tokens_in(self.records)}
            self.load += sum(map(len, self.blobs.values())) // SIZE

    @property
    def records(self) -> Records:
        return np.frombuffer(self.data, EVENT)

    def split(self, count: int) -> tuple[Chunk, Chunk]:
        data = memoryview(self.data)
        return (
            Chunk(data[: count * SIZE], self.labels, self.blobs, self.occurrences),
            Chunk(data[count * SIZE :], self.labels, self.blobs, self.occurrences),
        )

    def pick(self, which: slice, occurrences: int = 1) -> Chunk:
        """Some of the events, copied so that the others can be freed."""
        rows = np.frombuffer(self.data, np.uint8).reshape(-1, SIZE)
        return Chunk(rows[which].tobytes(), self.labels, self.blobs, occurrences)

    def detached(self) -> Chunk:
        """The same events with their task names looked up, so that they refer to no graph and can be pickled."""
        names: dict[int, dict[int, str]] = {key: {} for key in self.labels}
        records = self.records
        for key, task in zip(records["run"].tolist(), records["task"].tolist(), strict=True):
            if key in names and task >= 0 and task not in names[key]:
                names[key][task] = self.labels[key].name(task)
        labels = {key: RunLabel(label.run, names[key].__getitem__) for key, label in self.labels.items()}
        return Chunk(bytes(self.data), labels, self.blobs, self.occurrences)

    def decode(self, codebook: Codebook) -> list[Event]:
        types, devices, labels, occurrences = codebook.types, codebook.devices, self.labels, self.occurrences
        events: list[Event] = []
        for code, source, key, task, time_ns, start, payload in _RECORD.iter_unpack(self.data):
            duration = nbytes = 0
            if code >= ERROR:
                payload = payload[:start] if start >= 0 else self.blobs[start]
            elif code == COPY_DONE:
                nbytes, direction, _ = WORDS.unpack(payload)
                payload, duration = DIRECTIONS[direction], time_ns - start
            else:
                payload, duration = b"", time_ns - start if code < COPY_DONE else 0
            run = name = None
            if (label := labels.get(key)) is not None:
                run, name = label.run, label.name(task) if task >= 0 else None
            device = "cpu:0" if source >= 0 else devices[~source]
            fields = types[code], device, name, time_ns, payload, run, duration, nbytes, occurrences
            events.append(tuple.__new__(Event, fields))
        return events


def tokens_in(records: Records) -> list[int]:
    sizes = records["start_ns"]
    tokens: list[int] = sizes[(sizes < 0) & (records["type"] >= ERROR)].tolist()
    return tokens
