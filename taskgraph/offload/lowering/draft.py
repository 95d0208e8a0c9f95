"""A list of commands being written, with the buffers that they use and the order that those buffers impose.

A *slot* is a replica, or a scratch buffer, as the commands so far leave it. A command that writes a slot follows every
earlier command that used it, and one that reads follows the last writer. A block that passes from one slot to another
takes those commands along. So the commands that have ended, at any moment, leave a state that makes sense by itself,
which is what `recovery` relies on.

When a device is full, the slot whose next use is furthest off gives up its block (Belady's rule).
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from taskgraph.device.commands import Command, Launch
from taskgraph.offload.memory.allocator import Block, release
from taskgraph.offload.memory.directory import LastWriter, Replica
from taskgraph.offload.memory.frames import Frame
from taskgraph.offload.memory.ranges import Ranges
from taskgraph.placement.sites import Device

# What a batch does to a replica that was there before it, which decides what it waits for in other batches.
OVERLAPS = 0  # uses the host's bytes under it: waits for its downloads
READS = 1  # or changes which of its bytes are modified: waits for its writers too
WRITES = 2  # waits for every user

PIPELINE_TASKS = 3  # one each in upload, compute and download. A block isn't reused sooner while there is room

# Not a list: a recording keeps several for each command, and the garbage collector skips tuples of integers.
Numbers = tuple[int, ...]


class NoRoom(MemoryError):
    pass


class Node:
    """A command, with what the issue loop and recovery need to know of it."""

    def __init__(self, command: Command, device: Device, kind: str, nbytes: int, after: list[int], task: int) -> None:
        self.command, self.device, self.task = command, device, task
        self.kind, self.nbytes = kind, nbytes  # as in `DeviceCounters`; or "compute", "publish" or "load"
        self.after = after  # the numbers of earlier nodes
        self.after_downloads: Sequence[int] = ()  # those of them that write the host's bytes that this uses
        self.needed = True  # its task fails with it. False for a download that only starts early
        self.waits = False  # it isn't issued until `after` have ended well
        self.continues = False  # it completes what the node before it began, so nothing may stop between them
        self.slot = -1  # the slot that it downloads
        self.undo: tuple[tuple[int, Ranges, LastWriter | None], ...] = ()  # slots, with what was modified in them

    def __str__(self) -> str:
        fields: Any = self.command.arguments if isinstance(self.command, Launch) else self.command
        buffers = " ".join(f"b{field.buffer}" for field in fields if hasattr(field, "buffer"))
        size, after = (
            f" ({self.nbytes} bytes)" * bool(self.nbytes),
            f" after {sorted({*self.after})}" * bool(self.after),
        )
        return f"{self.device.name} task {self.task}: {type(self.command).__name__.lower()} {buffers}{size}{after}"


class Slot:
    def __init__(self, number: int, device: Device, frame: Frame, anchor: int, root: NDArray[Any] | None) -> None:
        self.number, self.device, self.frame, self.anchor, self.root = number, device, frame, anchor, root
        self.replica: Replica | None = None  # if it was in the directory before
        self.block = -1
        self.owns_block = False  # the block is still this slot's
        self.borrowed = False  # the block is the host's own memory
        self.recycled = False  # an earlier slot had the block
        self.writable = True  # false if it borrows memory that isn't
        self.divisible = False  # parts of it may be valid, and may travel alone
        self.valid: Ranges = ()
        self.dirty: Ranges = ()
        self.author: LastWriter | None = None
        self.private = False  # nothing outside the batch can see its memory, so it never enters the directory
        self.whole = False  # some task uses all of it
        self.mode = OVERLAPS
        self.groups: Numbers = ()  # the groups of anchors that `Coherence` has filed the slot under
        self.used = -PIPELINE_TASKS  # the clock at its last use
        self.writers: Numbers = ()
        self.readers: Numbers = ()  # the nodes that have read it since `writers`
        self.change: Numbers = ()  # the last node since `writers` to change `dirty`, if there is one
        self.last_download: Numbers = ()  # the node, if there is one


class Draft:
    def __init__(self, allocators: Any) -> None:
        self.nodes: list[Node] = []
        self.slots: list[Slot] = []
        self.blocks: list[Block] = []  # each is held once
        self.first_owners: list[Slot] = []  # by block
        self.buffers: dict[tuple[int, int, int], int] = {}  # the commands' table: block, and a window's offset and size
        self.task = -1  # that commands are now made for
        self.clock = 0  # counts tasks
        self.evictable: defaultdict[Device, dict[Slot, None]] = defaultdict(dict)  # replicas that could be evicted
        self._allocators = allocators
        self._free: defaultdict[tuple[Device, int], deque[Slot]] = defaultdict(deque)  # blocks' last owners, by size

    def abandon(self) -> None:
        release(self.blocks)
        self.blocks = []

    def new_slot(self, device: Device, frame: Frame, anchor: int = 0, root: NDArray[Any] | None = None) -> Slot:
        slot = Slot(len(self.slots), device, frame, anchor, root)
        self.slots.append(slot)
        return slot

    def attach(self, slot: Slot, block: Block) -> None:
        slot.block, slot.owns_block, slot.borrowed = len(self.blocks), True, block.loan is not None
        slot.writable = block.writable
        self.blocks.append(block)
        self.first_owners.append(slot)

    def find_block(self, slot: Slot, for_kernel: bool) -> bool:
        """Gives a slot a block that is free or new, if there is room.

        Reusing a block makes its new writer wait for its old readers. That costs nothing between kernels in one queue,
        and keeps the cache warm, but would stop an upload from overlapping with the kernels before it."""
        size = slot.frame.nbytes or 1
        free = self._free[slot.device, size]
        if free and for_kernel and not slot.device.info.simulated and not free[-1].last_download:
            self.pass_block(free.pop(), slot)
            return True
        if not free or self.clock - free[0].used < PIPELINE_TASKS:
            try:
                self.attach(slot, self._allocators[slot.device].take(size))
            except MemoryError:
                if not free:
                    return False
            else:
                return True
        self.pass_block(free.popleft(), slot)
        return True

    def pass_block(self, old: Slot, new: Slot) -> None:
        old.mode = WRITES
        new.block, new.owns_block, new.recycled = old.block, True, True
        new.readers = old.writers + old.readers

    def free(self, slot: Slot) -> None:
        if slot.owns_block:
            slot.owns_block = False
            if not slot.borrowed:
                self.evictable[slot.device].pop(slot, None)
                self._free[slot.device, slot.frame.nbytes or 1].append(slot)

    def eviction_candidates(self, device: Device, most: int) -> Iterable[Slot]:
        """Samples both ends: old replicas are often dead, and in a cyclic sweep the newest are needed last."""
        evictable = self.evictable[device]
        ends = itertools.chain(itertools.islice(evictable, most), itertools.islice(reversed(evictable), most))
        return [slot for slot in dict.fromkeys(ends) if slot.used < self.clock]

    def buffer(self, slot: Slot, offset: int = 0, nbytes: int = 0) -> int:
        """The number in the commands' table of a slot's buffer, or of a window in it."""
        key = slot.block, offset, nbytes
        if key not in self.buffers:
            self.buffers[key] = len(self.buffers)
        return self.buffers[key]

    def emit(
        self,
        command: Command,
        device: Device,
        kind: str,
        nbytes: int,
        reads: Iterable[Slot] = (),
        writes: Iterable[Slot] = (),
        after: Sequence[int] = (),
    ) -> Node:
        number = len(self.nodes)
        node = Node(command, device, kind, nbytes, [*after], self.task)
        node.after_downloads = after if nbytes else ()
        for slot in reads:
            node.after += slot.writers
        for slot in writes:
            node.after += slot.writers + slot.readers
            # Unless the executor promises otherwise, a job that follows a failure may still write.
            node.waits |= (
                bool(slot.dirty or slot.borrowed or slot.recycled) and not device.executor._skips_after_failure
            )
            if slot.root is not None:
                node.undo += ((slot.number, slot.dirty, slot.author),)
        for slot in reads:
            slot.readers += (number,)
            slot.mode, slot.used = slot.mode or READS, self.clock
        for slot in writes:
            slot.writers, slot.readers, slot.change = (number,), (), ()
            slot.mode, slot.used = WRITES, self.clock
        self.nodes.append(node)
        return node

    def note_change(self, slot: Slot, node: Node) -> None:
        """The newest node changes what is modified in a slot that it doesn't write. Such changes keep their order."""
        number = len(self.nodes) - 1
        node.after += [earlier for earlier in slot.writers + slot.change if earlier != number]
        node.undo += ((slot.number, slot.dirty, slot.author),)
        slot.readers += (number,)
        slot.change, slot.mode = (number,), slot.mode or READS
