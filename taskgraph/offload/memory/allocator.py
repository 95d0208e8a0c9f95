"""One device's memory, under its limit.

A block is counted: its replica holds it, and so does each batch in flight that uses it. A block that nobody holds is
kept for the next request of the same size, because drivers allocate slowly, and is freed when the room is needed.

A borrowed block is the host's own memory, and takes no room. OpenCL leaves two things undefined for such buffers: that
two of them overlap, and that the memory goes first. So an overlapping request is refused, and a block keeps its array.
"""

from typing import Any

from numpy.typing import NDArray

from taskgraph.device import Executor
from taskgraph.graph.overlap import RegionIndex
from taskgraph.graph.regions import Region
from taskgraph.offload.memory.frames import Frame, array_at

MAX_SPARE_BYTES = 256 << 20


class Block:
    __slots__ = ("allocator", "buffer", "loan", "nbytes", "refcount", "writable")

    def __init__(self, allocator: "Allocator", buffer: Any, nbytes: int) -> None:
        self.allocator = allocator
        self.buffer = buffer
        self.nbytes = nbytes
        self.refcount = 1
        self.loan: tuple[Region, NDArray[Any]] | None = None  # the memory that it borrows, and the array that has it
        self.writable = True


def release(blocks: list[Block]) -> None:
    for block in blocks[::-1]:  # so that the next run takes the same blocks for the same uses
        block.refcount -= 1
        if not block.refcount:
            block.allocator.recycle(block)


class Allocator:
    def __init__(self, executor: Executor, limit: int, loans: RegionIndex) -> None:
        """`loans` is shared by a runtime's devices."""
        self.limit = limit
        self.used = 0  # by blocks that are held
        self._executor = executor
        self._loans = loans
        self._spare: dict[int, list[Block]] = {}  # by size, the size least lately recycled first
        self._spare_bytes = 0

    @property
    def available(self) -> int:
        return self.limit - self.used

    def take(self, nbytes: int) -> Block:
        """A block that is held once. Raises `MemoryError` if there is no room."""
        block = self._reuse(nbytes) if nbytes in self._spare else self._allocate(nbytes)
        block.refcount = 1
        self.used += nbytes
        return block

    def borrow(self, frame: Frame, root: NDArray[Any], writable: bool) -> Block | None:
        """A block that is the memory of a linear frame, held once; or None if the device can't use that in place."""
        if self._loans.overlapping(frame.region):
            return None
        buffer = self._executor.borrow(array_at(frame.layout, root, writable), writable)
        if buffer is None:
            return None
        block = Block(self, buffer, frame.nbytes)
        block.loan, block.writable = (frame.region, root), writable
        self._loans.add(frame.region)
        return block

    def recycle(self, block: Block) -> None:
        if block.loan is not None:
            self._loans.remove(block.loan[0])
            self._executor.free(block.buffer)
            block.loan = None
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
