"""Events between the rings and their readers. They stay 64-byte records until somebody looks at one."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from taskgraph.core.ring import COPY_DONE, ERROR
from taskgraph.events.event import Event
from taskgraph.events.timings import EVENT, Events
from taskgraph.events.vocabulary import Vocabulary

SIZE = EVENT.itemsize
DIRECTIONS = (b"h2d", b"d2h", b"d2d")
WORDS = struct.Struct("3q")
NO_BLOBS: Mapping[int, bytes] = {}
_RECORD = struct.Struct("iiqqqq24s")


class Label(NamedTuple):
    """What an event needs of its run, which may have ended long before."""

    run: int
    name: Callable[[int], str]


class Piece:
    """Consecutive events. `labels` are by a record's run, and `blobs`, the long payloads, by its `start_ns`."""

    __slots__ = ("blobs", "count", "data", "labels", "load", "occurrences")

    def __init__(
        self, data: Any, labels: Mapping[int, Label], blobs: Mapping[int, bytes] = NO_BLOBS, occurrences: int = 1
    ) -> None:
        self.data = data
        self.labels = labels
        self.blobs = blobs
        self.occurrences = occurrences  # of each event
        self.load = self.count = len(data) // SIZE  # the load is its memory, in slots
        if blobs:
            self.blobs = {token: blobs[token] for token in tokens_in(self.records)}
            self.load += sum(map(len, self.blobs.values())) // SIZE

    @property
    def records(self) -> Events:
        return np.frombuffer(self.data, EVENT)

    def split(self, count: int) -> tuple[Piece, Piece]:
        data = memoryview(self.data)
        return (
            Piece(data[: count * SIZE], self.labels, self.blobs, self.occurrences),
            Piece(data[count * SIZE :], self.labels, self.blobs, self.occurrences),
        )

    def pick(self, which: slice, occurrences: int = 1) -> Piece:
        """A copy, which keeps the rest from staying in memory."""
        rows = np.frombuffer(self.data, np.uint8).reshape(-1, SIZE)
        return Piece(rows[which].tobytes(), self.labels, self.blobs, occurrences)

    def detached(self) -> Piece:
        """The same events, with names in place of the graphs that they came from."""
        names: dict[int, dict[int, str]] = {key: {} for key in self.labels}
        records = self.records
        for key, task in zip(records["run"].tolist(), records["task"].tolist(), strict=True):
            if key in names and task >= 0 and task not in names[key]:
                names[key][task] = self.labels[key].name(task)
        labels = {key: Label(label.run, names[key].__getitem__) for key, label in self.labels.items()}
        return Piece(bytes(self.data), labels, self.blobs, self.occurrences)

    def decode(self, vocabulary: Vocabulary) -> list[Event]:
        types, devices, labels, occurrences = vocabulary.types, vocabulary.devices, self.labels, self.occurrences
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


def tokens_in(records: Events) -> list[int]:
    sizes = records["start_ns"]
    tokens: list[int] = sizes[(sizes < 0) & (records["type"] >= ERROR)].tolist()
    return tokens


class Batch(Sequence[Event]):
    """What `poll` returns: a sequence of events. Its columns can be read without making an object for each."""

    __slots__ = ("_count", "_decoded", "_pieces", "_vocabulary")

    def __init__(self, pieces: list[Piece], count: int, vocabulary: Vocabulary) -> None:
        self._pieces = pieces
        self._count = count
        self._vocabulary = vocabulary
        self._decoded: list[Event] | None = None

    @property
    def time_ns(self) -> NDArray[np.int64]:
        return self._table()[:, 3]

    @property
    def words(self) -> NDArray[np.int64]:
        """A row of three for each event: the numbers given to `record_event`. Other events' rows mean nothing."""
        return self._table()[:, 5:]

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> list[Event]: ...
    def __getitem__(self, index: int | slice) -> Event | list[Event]:
        return self._events()[index]

    def __iter__(self) -> Iterator[Event]:
        return iter(self._events())

    def __eq__(self, other: object) -> bool:
        return self._events() == list(other) if isinstance(other, Batch | list | tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"<Batch of {self._count} events>"

    def _table(self) -> NDArray[np.int64]:
        data = self._pieces[0].data if len(self._pieces) == 1 else b"".join(piece.data for piece in self._pieces)
        return np.frombuffer(data, np.int64).reshape(-1, SIZE // 8)

    def _events(self) -> list[Event]:
        if self._decoded is None:
            self._decoded = [event for piece in self._pieces for event in piece.decode(self._vocabulary)]
        return self._decoded
