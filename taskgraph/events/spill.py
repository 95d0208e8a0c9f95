"""Events that wait on disk for a subscriber that has stopped. The file has no name, and ends with the process."""

import io
import logging
import pickle
import weakref
from collections import deque
from tempfile import TemporaryFile
from typing import IO

from taskgraph.events.chunk import Chunk

SEGMENT_BYTES = 64 << 20  # a file's space comes back only once all of it has been read
_CHUNKS_AT_ONCE = 256


class Spill:
    """First in, first out. If the disk refuses, the events stay in memory: it is better to grow than to lose them."""

    def __init__(self) -> None:
        self._written: deque[tuple[IO[bytes], int, int]] = deque()  # a file, a position and a size for each group
        self.unwritten: list[Chunk] = []  # the newest. `Lossless.offer` appends here without a call, for Ctrl-C
        self.unwritten_load = 0
        self._files: deque[IO[bytes]] = deque()
        self._refused = False
        weakref.finalize(self, _close_all, self._files)

    def __bool__(self) -> bool:
        return bool(self._written or self.unwritten)

    def write_if_due(self) -> None:
        if not self._refused and (len(self.unwritten) >= _CHUNKS_AT_ONCE or self.unwritten_load >= 4096):
            try:
                place = self._write(pickle.dumps([chunk.detached() for chunk in self.unwritten]))
            except OSError as error:
                self._refused = True
                logging.getLogger("taskgraph.events").warning("unread events are piling up in memory: %s", error)
            else:
                self.unwritten, self.unwritten_load = [], 0
                self._written.append(place)

    def take(self) -> list[Chunk]:
        """Removes and returns the oldest group of chunks."""
        if not self._written:
            chunks, self.unwritten, self.unwritten_load, self._refused = self.unwritten, [], 0, False
            return chunks
        file, position, size = self._written[0]
        file.seek(position)
        loaded: list[Chunk] = pickle.loads(file.read(size))
        self._written.popleft()
        while self._files and not (self._written and self._written[0][0] is self._files[0]):
            self._files.popleft().close()
        return loaded

    def _write(self, data: bytes) -> tuple[IO[bytes], int, int]:
        if not self._files or self._files[-1].seek(0, io.SEEK_END) >= SEGMENT_BYTES:
            self._files.append(TemporaryFile(buffering=0, prefix="taskgraph-events-"))  # noqa: SIM115
        file = self._files[-1]
        position = file.seek(0, io.SEEK_END)
        if file.write(data) != len(data):
            raise OSError("the disk is full")
        return file, position, len(data)


def _close_all(files: deque[IO[bytes]]) -> None:
    while files:
        files.pop().close()
