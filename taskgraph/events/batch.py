"""The sequence of events that `Reader.poll` returns."""

from collections.abc import Iterator, Sequence
from typing import overload

import numpy as np
from numpy.typing import NDArray

from taskgraph.events.chunk import SIZE, Chunk
from taskgraph.events.codes import Codebook
from taskgraph.events.event import Event


class Batch(Sequence[Event]):
    """What `poll` returns: a sequence of events. Its columns can be read without making an object for each."""

    __slots__ = ("_chunks", "_codebook", "_count", "_decoded")

    def __init__(self, chunks: list[Chunk], count: int, codebook: Codebook) -> None:
        self._chunks = chunks
        self._count = count
        self._codebook = codebook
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
        data = self._chunks[0].data if len(self._chunks) == 1 else b"".join(chunk.data for chunk in self._chunks)
        return np.frombuffer(data, np.int64).reshape(-1, SIZE // 8)

    def _events(self) -> list[Event]:
        if self._decoded is None:
            self._decoded = [event for chunk in self._chunks for event in chunk.decode(self._codebook)]
        return self._decoded
