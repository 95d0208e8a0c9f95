"""A growable work-stealing deque of non-negative integers.

Chase and Lev, "Dynamic Circular Work-Stealing Deque" (2005), with the orderings of Lê, Pop, Cohen and Zappa Nardelli,
"Correct and Efficient Work-Stealing for Weak Memory Models" (2013).

Only the owner may `push` and `pop`, at the bottom. Any thread may `steal`, from the top.
"""

from taskgraph.core.atomics import ACQUIRE, RELAXED, RELEASE, SEQ_CST, fence
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.pointers import address_of, size_of, view
from taskgraph.core.structs import Array, Atomic, Isolated, Struct
from taskgraph.core.system import allocate, free

EMPTY = -1


class Buffer(Struct):
    mask: int  # the capacity, a power of two, less one
    items: Array[Atomic]
    outgrown: int  # the Buffer that this replaced. A thief may still be reading it, so it lives as long as the deque


class Deque(Struct):
    top: Isolated
    bottom: Isolated
    buffer: Atomic


@compiled
def _new_buffer(capacity: int, outgrown: int) -> Buffer:
    buffer = view(Buffer, allocate(size_of(Buffer) + 8 * capacity))
    buffer.mask = capacity - 1
    buffer.items = address_of(buffer) + size_of(Buffer)  # type: ignore[assignment]
    buffer.outgrown = outgrown
    return buffer


@compiled
def new_deque(capacity: int) -> Deque:
    deque = view(Deque, allocate(size_of(Deque)))
    deque.buffer.store(address_of(_new_buffer(capacity, 0)), RELAXED)
    return deque


@compiled
def free_deque(deque: Deque) -> None:
    address = deque.buffer.load(RELAXED)
    while address != 0:
        outgrown = view(Buffer, address).outgrown
        free(address)
        address = outgrown
    free(address_of(deque))


@compiled
def _grow(deque: Deque, old: Buffer, top: int, bottom: int) -> Buffer:
    new = _new_buffer(2 * (old.mask + 1), address_of(old))
    for position in range(top, bottom):
        new.items[position & new.mask].store(old.items[position & old.mask].load(RELAXED), RELAXED)
    deque.buffer.store(address_of(new), RELEASE)
    return new


@inlined
def push(deque: Deque, item: int) -> None:
    bottom = deque.bottom.load(RELAXED)
    top = deque.top.load(ACQUIRE)
    buffer = view(Buffer, deque.buffer.load(RELAXED))
    if bottom - top > buffer.mask:
        buffer = _grow(deque, buffer, top, bottom)
    buffer.items[bottom & buffer.mask].store(item, RELAXED)
    fence(RELEASE)
    deque.bottom.store(bottom + 1, RELAXED)


@inlined
def pop(deque: Deque) -> int:
    """The newest item, or EMPTY."""
    bottom = deque.bottom.load(RELAXED) - 1
    if deque.top.load(RELAXED) > bottom:  # `top` only grows, so a stale value can't make this wrong
        return EMPTY
    deque.bottom.store(bottom, RELAXED)
    fence(SEQ_CST)  # either thieves see the claim above, or we see their steals below
    top = deque.top.load(RELAXED)
    item = EMPTY
    if top <= bottom:
        buffer = view(Buffer, deque.buffer.load(RELAXED))
        item = buffer.items[bottom & buffer.mask].load(RELAXED)
        if top < bottom:
            return item
        if not deque.top.compare_exchange(top, top + 1, SEQ_CST):  # the last item: race the thieves for it
            item = EMPTY
    deque.bottom.store(bottom + 1, RELAXED)
    return item


@compiled
def steal(deque: Deque) -> int:
    """The oldest item, or EMPTY."""
    while True:
        top = deque.top.load(ACQUIRE)
        fence(SEQ_CST)
        if top >= deque.bottom.load(ACQUIRE):
            return EMPTY
        buffer = view(Buffer, deque.buffer.load(ACQUIRE))
        item = buffer.items[top & buffer.mask].load(RELAXED)
        if deque.top.compare_exchange(top, top + 1, SEQ_CST):
            return item


@inlined
def has_items(deque: Deque) -> bool:
    return deque.top.load(RELAXED) < deque.bottom.load(RELAXED)
