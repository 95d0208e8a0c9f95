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
    """Room for `STAGED` events at `address`. For one thread at a time."""

    def __init__(self) -> None:
        self._spares: deque[NDArray[np.uint8]] = deque(maxlen=_MOST_SPARES)  # any thread may add one
        self._renew()

    def take(self, count: int) -> Any:
        """The first events, as bytes that won't change. `address` may move."""
        if count < STAGED // 2:
            return self.view[: count * SIZE].tobytes()
        block = self._block
        self._renew()
        lent = block[: count * SIZE]
        weakref.finalize(lent, self._spares.append, block).atexit = False
        return lent.data.toreadonly()

    def trim(self) -> None:
        self._spares.clear()

    def _renew(self) -> None:
        block = self._spares.pop() if self._spares else np.empty(STAGED * SIZE, np.uint8)
        self._block, self.view, self.address = block, block.data, block.ctypes.data
