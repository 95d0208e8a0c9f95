"""Shared memory in which a worker shows how far it is with its batch. The parent resets it; the worker writes it."""

import os
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from taskgraph.device.processes import Segment

MOST_TASKS = 4096  # in a batch

# The words of `head`.
PID, PHASE, DONE, DEADLINE, HAS_KEPT_ARRAYS = range(5)

# Phases. A worker that is RUNNING is in task number DONE, and starts no other after DEADLINE.
SENT, LOADING, RUNNING, OVER, UNREADABLE = range(5)

# Kinds of result. The first three are on the board itself, and the others are pickles in the outbox.
INT, FLOAT, NONE, PLAIN, PICKLED, EFFECTS, PARCEL, PARCEL_WITH_ARRAYS, ERROR = range(9)

_COLUMN = 8 * (MOST_TASKS + 1)
_HEAD = 64
SIZE = _HEAD + 3 * _COLUMN + MOST_TASKS


class Order(NamedTuple):
    """What the parent sends on the socket. The descriptors of the `new` segments follow it."""

    forget: list[int]
    new: list[tuple[int, bool]]  # each segment's number, and whether it is the user's
    settings: Any  # None if they haven't changed
    used: list[int]  # the inbox, the outbox, and the others that the batch refers to; empty if there is no batch
    start: int  # of the batch's pickle, in the inbox
    end: int


class Board:
    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        memory = memoryview(segment.memory)
        words, ends, times = (memory[_HEAD + n * _COLUMN : _HEAD + (n + 1) * _COLUMN] for n in range(3))
        self.head = memory[:_HEAD].cast("q")
        self.words = words.cast("q")  # by task: an INT, or where its pickle starts
        self.floats = words.cast("d")
        self.ends = ends.cast("q")  # where its pickle ends
        self.times = times.cast("q")  # task i runs from times[i] to times[i + 1], by time.perf_counter_ns
        self.kinds = memory[SIZE - MOST_TASKS : SIZE]

    def reset(self, tasks: int) -> None:
        self.head[PHASE] = self.head[DONE] = self.head[HAS_KEPT_ARRAYS] = 0
        self.kinds[:tasks] = bytes(tasks)

    def last_words(self) -> str:
        """The traceback that `faulthandler` appended to the board's file as the worker died."""
        text = os.pread(self.segment.descriptor, 1 << 15, SIZE).decode(errors="replace")
        lines = text.partition("\nExtension modules:")[0].splitlines()
        ours = f'  File "{Path(__file__).parent}'
        return "\n".join(takewhile(lambda line: not line.startswith(ours), lines)).strip()
