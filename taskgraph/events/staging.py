"""Where events land when they leave the rings.

A large batch keeps the block that it landed in, and the block is used again once nothing refers to it. Copying it out
would cost more than recording it did whenever the allocator had to get fresh pages, as it often does when the thread
that frees a batch isn't the one that made it.
"""

import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.events.batch import SIZE

STAGED = 8192  # events moved at once
_MOST_SPARES = 16  # enough for a backlog of the usual capacity


class Staging:
    """Room for `STAGED` events. For one thread at a time."""

    view: memoryview

    def __init__(self) -> None:
        self._spares: deque[NDArray[np.uint8]] = deque(maxlen=_MOST_SPARES)  # any thread may add one
        self.given_away = True
        self._address = 0

    def clear(self) -> int:
        """The address to put the next events at."""
        if self.given_away:
            block = self._spares.pop() if self._spares else np.empty(STAGED * SIZE, np.uint8)
            lease = block[:]
            weakref.finalize(lease, self._spares.append, block).atexit = False
            self.view, self._address, self.given_away = lease.data.toreadonly(), block.ctypes.data, False
        return self._address

    def take(self, count: int) -> Any:
        """The first events, as bytes that won't change."""
        if count < STAGED // 2:
            return self.view[: count * SIZE].tobytes()
        self.given_away = True
        return self.view[: count * SIZE]

    def trim(self) -> None:
        self._spares.clear()
