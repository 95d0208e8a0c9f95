"""The core's structs, arrays and atomics as Python objects that report to the scheduler.

Every atomic operation and every plain write is a step, and so is a plain read of data that threads hand to each other
(queue cells and events). Other plain reads are of fields that are constant once published, or guarded by the GIL.
Addresses are never reused, so any access to freed memory is seen, as is one outside its allocation.
"""

import functools
from typing import Annotated, get_args, get_origin

from taskgraph.core import structs
from taskgraph.core.atomics import SEQ_CST

BLOCK_BITS = 24


class BadAccess(AssertionError):
    pass


class Block:
    def __init__(self, heap, address, size):
        self.heap, self.step = heap, heap.execution.step
        self.address, self.end = address, address + size
        self.contents = {}  # by address
        self.structs = []
        self.freed = False

    def touch(self):
        self.step()
        if self.freed:
            raise BadAccess("use of freed memory")

    def check(self, address, size):
        if self.freed:
            raise BadAccess("use of freed memory")
        if not self.address <= address <= self.end - size:
            raise BadAccess("access out of bounds" if self.address else "null pointer: does the scenario set it?")


class Heap:
    def __init__(self, execution, buffered):
        self.execution = execution
        self.atomic = BufferedAtomic if buffered else Atomic
        self.blocks = [Block(self, 0, 0)]  # where null pointers lead

    def allocate(self, size):
        self.blocks.append(Block(self, len(self.blocks) << BLOCK_BITS, size))
        return self.blocks[-1].address

    def reallocate(self, address, size):
        moved = self.allocate(size)
        self.blocks[-1].contents = {at - address + moved: v for at, v in self.block_at(address).contents.items()}
        self.free(address)
        return moved

    def free(self, address):
        if address != 0:
            block = self.block_at(address)
            block.touch()
            if address != block.address:
                raise BadAccess("free of an address that wasn't allocated")
            block.freed = True
            for struct in block.structs:
                struct.__dict__.clear()

    def block_at(self, address):
        return self.blocks[address >> BLOCK_BITS]

    def view(self, struct, address):
        block = self.blocks[address >> BLOCK_BITS]
        if address not in block.contents:
            block.contents[address] = StructView(struct, block, address)
        return block.contents[address]

    def new(self, struct, **fields):
        made = self.view(struct, self.allocate(struct.SIZE))
        for name, value in fields.items():
            setattr(made, name, value)
        return made

    def assert_all_freed(self):
        assert all(block.freed for block in self.blocks[1:]), "leaked memory"

    def typed(self, annotation, value):
        """An address that is stored in a pointer becomes one."""
        kind = _kind(annotation)
        if kind == "number" or not isinstance(value, int):
            return value
        if kind == "struct":
            return self.view(annotation, value)
        return ArrayView(annotation, self.block_at(value), value)


@functools.cache
def _kind(annotation):
    base = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    if base is structs.Atomic:
        return "atomic"
    if isinstance(base, structs.StructClass):
        return "struct"
    return {structs.Array: "array", structs.Inline: "inline"}.get(get_origin(base), "number")


class Atomic:
    """Sequentially consistent, whatever the ordering."""

    __slots__ = ("touch", "value")

    def __init__(self, block):
        self.touch, self.value = block.touch, 0

    def load(self, order):
        self.touch()
        return self.value

    def store(self, value, order):
        self.touch()
        self.value = value

    def exchange(self, value, order):
        self.touch()
        old, self.value = self.value, value
        return old

    def compare_exchange(self, expected, value, order):
        self.touch()
        if self.value != expected:
            return False
        self.value = value
        return True

    def fetch_add(self, value, order):
        self.touch()
        old, self.value = self.value, self.value + value
        return old

    def fetch_and(self, value, order):
        self.touch()
        old, self.value = self.value, self.value & value
        return old

    def fetch_or(self, value, order):
        self.touch()
        old, self.value = self.value, self.value | value
        return old


class BufferedAtomic(Atomic):
    """As on x86, a store weaker than SEQ_CST may stay unseen by other threads. Here it stays so as long as it can:
    until its thread's next read-modify-write, SEQ_CST store or fence, or use of a lock."""

    __slots__ = ("_block", "_execution")

    def __init__(self, block):
        self._block, self._execution = block, block.heap.execution
        self.touch, self.value = self._touch_and_commit, 0

    def _touch_and_commit(self):
        self._block.touch()
        self._execution.running.commit_stores()

    def load(self, order):
        self._block.touch()
        return self._execution.running.stores.get(self, self.value)

    def store(self, value, order):
        if order == SEQ_CST or not self._execution.exploring:
            super().store(value, order)
        else:
            self._block.touch()
            self._execution.running.stores[self] = value


class StructView:
    """Fields lie in `__dict__`, where reading is quick and no step. Freeing empties it."""

    __slots__ = ("__dict__", "_address", "_block", "_handed_over", "_struct")

    def __init__(self, struct, block, address):
        initialise = super().__setattr__
        initialise("_struct", struct)
        initialise("_block", block)
        initialise("_address", address)
        initialise("_handed_over", {} if struct.__name__ == "Event" else None)
        block.structs.append(self)

    def __getattr__(self, name):
        block, annotation = self._block, self._struct.FIELDS[name]
        block.check(self._address, self._struct.SIZE)
        if self._handed_over is not None:
            block.touch()
            return self._handed_over.get(name, 0)
        value = block.heap.atomic(block) if _kind(annotation) == "atomic" else block.heap.typed(annotation, 0)
        self.__dict__[name] = value
        return value

    def __setattr__(self, name, value):
        block = self._block
        block.step()
        block.check(self._address, self._struct.SIZE)
        fields = self.__dict__ if self._handed_over is None else self._handed_over
        fields[name] = block.heap.typed(self._struct.FIELDS[name], value)


@functools.cache
def _elements(annotation):
    (element,) = get_args(annotation)
    if _kind(annotation) == "inline":
        return element, "inline", element.SIZE
    return element, _kind(element), structs.bits(element) // 8


class ArrayView:
    def __init__(self, annotation, block, address):
        self._block, self._address = block, address
        self._element, self._kind, self._stride = _elements(annotation)

    def __getitem__(self, index):
        block, address = self._block, self._address + index * self._stride
        if self._element is int:
            block.step()
        block.check(address, self._stride)
        if self._kind == "inline":
            return block.heap.view(self._element, address)
        if address not in block.contents:
            heap = block.heap
            block.contents[address] = heap.atomic(block) if self._kind == "atomic" else heap.typed(self._element, 0)
        return block.contents[address]

    def __setitem__(self, index, value):
        block, address = self._block, self._address + index * self._stride
        block.step()
        block.check(address, self._stride)
        block.contents[address] = block.heap.typed(self._element, value)
