"""One device's memory, under its limit.

A block is counted: its replica holds it, and so does each job in flight that uses it. A block that nobody holds is
kept for the next request of the same size, because drivers allocate slowly, and given back when the room is needed.
A borrowed block is the host's own memory, and takes no room.
"""

from typing import Any

from numpy.typing import NDArray

from taskgraph.device import Executor

MAX_SPARE_BYTES = 256 << 20


class Block:
    __slots__ = ("borrowed", "buffer", "holders", "nbytes", "pool")

    def __init__(self, pool: "Pool", buffer: Any, nbytes: int, borrowed: bool = False) -> None:
        self.borrowed = borrowed
        self.pool = pool
        self.buffer = buffer
        self.nbytes = nbytes
        self.holders = 0

    def hold(self) -> None:
        self.holders += 1

    def let_go(self) -> None:
        self.holders -= 1
        if not self.holders:
            self.pool.recycle(self)


class Pool:
    def __init__(self, executor: Executor, limit: int, site: Any = None) -> None:
        self.site = site  # the device, as the runtime knows it
        self.limit = limit
        self.used = 0  # by blocks that are held
        self.peak = 0
        self._executor = executor
        self._spare: dict[int, list[Block]] = {}  # by size, the size least lately recycled first
        self._spare_bytes = 0

    @property
    def available(self) -> int:
        return self.limit - self.used

    def take(self, sizes: list[int]) -> list[Block]:
        """A block of each size, held once; or `MemoryError`, and none of them."""
        blocks: list[Block] = []
        try:
            for nbytes in sizes:
                block = self._reuse(nbytes) if nbytes in self._spare else self._allocate(nbytes)
                block.holders = 1
                self.used += nbytes
                blocks.append(block)
        except BaseException:
            for block in blocks:
                block.let_go()
            raise
        self.peak = max(self.peak, self.used)
        return blocks

    def borrow(self, array: NDArray[Any], writable: bool) -> Block | None:
        """A block that is `array` itself, held once; or None if the device can't use it in place."""
        buffer = self._executor.borrow(array, writable)
        if buffer is None:
            return None
        block = Block(self, buffer, array.nbytes, borrowed=True)
        block.holders = 1
        return block

    def recycle(self, block: Block) -> None:
        if block.borrowed:
            self._executor.free(block.buffer)
            return
        self.used -= block.nbytes
        same_size = self._spare.pop(block.nbytes, [])
        same_size.append(block)
        self._spare[block.nbytes] = same_size
        self._spare_bytes += block.nbytes
        if self._spare_bytes > MAX_SPARE_BYTES:
            self.trim(MAX_SPARE_BYTES)

    def trim(self, spare_bytes: int) -> None:
        """Frees spare blocks until at most `spare_bytes` of them are left."""
        while self._spare_bytes > spare_bytes:
            self._executor.free(self._reuse(next(iter(self._spare))).buffer)

    def _reuse(self, nbytes: int) -> Block:
        same_size = self._spare[nbytes]
        if len(same_size) == 1:
            del self._spare[nbytes]
        self._spare_bytes -= nbytes
        return same_size.pop()

    def _allocate(self, nbytes: int) -> Block:
        if nbytes > self.available:
            raise MemoryError(f"{nbytes:,} bytes were asked for, and {self.available:,} are free")
        self.trim(self.available - nbytes)
        try:
            return Block(self, self._executor.allocate(nbytes), nbytes)
        except MemoryError:  # other programs use the device too
            if not self._spare:
                raise
        self.trim(0)
        return Block(self, self._executor.allocate(nbytes), nbytes)
