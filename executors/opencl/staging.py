"""Host memory that copies pass through.

A card can overlap a copy with a kernel only if the host's side is pinned. Pinned memory is scarce and slow to get, so
blocks are reused, in powers of two, under a limit; a copy that finds none waits for one. A device that shares the
host's memory gets ordinary blocks, which serve to gather and scatter strided arrays.
"""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

LIMIT = 256 << 20
LARGEST_BLOCK = 64 << 20  # a larger copy would starve the rest, and is long enough for the driver to stage it well
_SMALLEST_BLOCK = 4096

Block = NDArray[np.uint8]


class Staging:
    def __init__(self, pinning_queue: Any | None) -> None:
        self._queue = pinning_queue
        self._spare: defaultdict[int, list[Block]] = defaultdict(list)
        self._held = 0

    def take(self, nbytes: int) -> Block | None:
        """A block of at least `nbytes`, or None until more have been given back."""
        size = max(1 << (nbytes - 1).bit_length(), _SMALLEST_BLOCK)
        if spare := self._spare[size]:
            return spare.pop()
        if self._held + size > LIMIT:
            if self._held + size - sum(other * len(blocks) for other, blocks in self._spare.items()) > LIMIT:
                return None
            for blocks in self._spare.values():
                while blocks and self._held + size > LIMIT:
                    self._release(blocks.pop())
        block = self._allocate(size)
        self._held += size
        return block

    def give_back(self, block: Block) -> None:
        self._spare[block.size].append(block)

    def write_off(self, block: Block) -> None:
        """Forgets a block that the device may yet write to."""
        self._held -= block.size

    def close(self) -> None:
        for blocks in self._spare.values():
            while blocks:
                self._release(blocks.pop())
        if self._queue is not None:
            with suppress(cl.Error):
                self._queue.finish()

    def _allocate(self, size: int) -> Block:
        if self._queue is not None:
            with suppress(cl.Error):  # ordinary memory is slower, but as right
                buffer = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
                access = cl.map_flags.READ | cl.map_flags.WRITE
                block: Block = cl.enqueue_map_buffer(self._queue, buffer, access, 0, (size,), np.uint8)[0]
                return block
        return np.empty(size, np.uint8)

    def _release(self, block: Block) -> None:
        self._held -= block.size
        mapping: Any = block.base
        if mapping is not None:
            with suppress(cl.Error):
                mapping.release(self._queue)
