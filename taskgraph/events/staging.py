"""The blocks of memory that events are copied into when they leave the rings.

Copying a large chunk out again would cost more than recording it did whenever the allocator needs fresh pages, as it
often does when one thread frees what another made. So a large chunk keeps its block, which is reused once nothing
refers to it.
"""

import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.events.chunk import SIZE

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
