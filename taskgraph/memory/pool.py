"""One device's memory, under its limit.

A block is counted: its replica holds it, and so does each job in flight that uses it. A block that nobody holds is
kept for the next request of the same size, because drivers allocate slowly, and given back when the room is needed.
"""

from typing import Any

from taskgraph.device import Executor

MAX_SPARE_BYTES = 256 << 20


class Block:
    __slots__ = ("buffer", "holders", "nbytes", "pool")

    def __init__(self, pool: "Pool", buffer: Any, nbytes: int) -> None:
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
    def __init__(self, executor: Executor, limit: int) -> None:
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

    def recycle(self, block: Block) -> None:
        self.used -= block.nbytes
        same_size = self._spare.pop(block.nbytes, [])
        same_size.append(block)
        self._spare[block.nbytes] = same_size
        self._spare_bytes += block.nbytes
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
