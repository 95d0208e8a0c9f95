"""What the runtime needs to run tasks in worker processes: their settings, and shared memory. Not a public contract.

A segment is a file with no name, which reaches another process as a descriptor. The system frees it when the last
process lets go, so not even `kill -9` can leave one behind. On Linux it is a memfd, which takes no room in /dev/shm.
"""

import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

NAMES = frozenset({"process", "process:0"})
DEVICE = "process:0"

_numbers = itertools.count()


def prefers_process(on: Sequence[str] | None) -> bool:
    return on is not None and not NAMES.isdisjoint(on)


@dataclass
class Processes:
    workers: int
    cores: int  # that the workers share


class Segment:
    """Shared memory that any of its holders may grow. `number` names it in messages."""

    is_users = False  # it holds an array from `shared_empty`, and is never reused

    def __init__(self, descriptor: int, number: int) -> None:
        self.descriptor, self.number = descriptor, number
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.memory = mmap.mmap(descriptor, 0)
        self._bytes: weakref.ref[NDArray[np.uint8]] | None = None

    @classmethod
    def new(cls, nbytes: int) -> "Segment":
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("taskgraph")
        else:
            descriptor, path = tempfile.mkstemp(prefix="taskgraph-")
            os.unlink(path)
        try:
            os.ftruncate(descriptor, max(nbytes, 1))
        except BaseException:
            os.close(descriptor)
            raise
        return cls(descriptor, next(_numbers))

    def reach(self, end: int) -> mmap.mmap:
        """The memory, at least `end` bytes of it. Arrays that were made before it grew stay valid."""
        if end > len(self.memory):
            if end > os.fstat(self.descriptor).st_size:
                os.ftruncate(self.descriptor, 2 * end)  # a page takes memory only once it is written
            self.memory = mmap.mmap(self.descriptor, 0)
        return self.memory

    def bytes(self, end: int) -> NDArray[np.uint8]:
        """`reach`, as the base for arrays that `segment_of` knows."""
        array = None if self._bytes is None else self._bytes()
        if array is None or end > len(array):
            array = np.asarray(_Base(self, np.frombuffer(self.reach(end), np.uint8)))
            self._bytes = weakref.ref(array)
        return array

    @property
    def has_arrays(self) -> bool:
        return self._bytes is not None and self._bytes() is not None


class _Base:
    """Keeps a segment open for as long as an array uses it."""

    def __init__(self, segment: Segment, memory: NDArray[np.uint8]) -> None:
        self.segment, self.memory = segment, memory
        self.__array_interface__ = memory.__array_interface__


def segment_of(array: NDArray[Any]) -> tuple[Segment, NDArray[np.uint8]] | None:
    """The segment that an array lies in, with the bytes that the array is a view of."""
    base: Any = array.base
    while base is not None:
        if type(base) is _Base:
            return base.segment, base.memory
        base = base.obj if type(base) is memoryview else getattr(base, "base", None)
    return None
