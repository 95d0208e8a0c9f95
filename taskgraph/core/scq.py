"""A bounded, strictly lock-free ring of small indices: a thread suspended anywhere never stops the others.

Nikolaev, "A Scalable, Portable, and Memory-Efficient Lock-Free FIFO Queue" (DISC 2019), the SCQ algorithm.

Any thread may call anything, but at most `capacity` threads at once, and the ring may hold at most `capacity` indices.
It has twice that many entries. A thread takes a ticket, which names an entry and a cycle (a lap). A consumer
that finds its entry unfilled doesn't wait: it spoils the entry, and the late producer takes another ticket.

An entry is one word: the cycle, an "unsafe" bit, and the index plus one. So zeroed memory is an empty ring.
"""

from taskgraph.core.atomics import RELAXED, SEQ_CST, pause
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.pointers import address_of, size_of, view
from taskgraph.core.structs import Array, Atomic, Isolated, Struct
from taskgraph.core.system import allocate

EMPTY = -1
BACKOFF_PAUSES = 64  # about a microsecond


class IndexRing(Struct):
    size: int  # entries: a power of two
    entries: Array[Atomic]
    head: Isolated
    tail: Isolated
    # How many more entries consumers may try before the ring is surely empty. It keeps them from spoiling for ever.
    threshold: Isolated


@compiled
def new_index_ring(capacity: int) -> IndexRing:
    """One allocation."""
    ring = view(IndexRing, allocate(size_of(IndexRing) + 16 * capacity))
    ring.size = 2 * capacity
    ring.entries = address_of(ring) + size_of(IndexRing)  # type: ignore[assignment]
    ring.head.store(ring.size, RELAXED)  # tickets start in cycle 1, and entries in cycle 0
    ring.tail.store(ring.size, RELAXED)
    ring.threshold.store(-1, RELAXED)
    return ring


@inlined
def _cycle_of_ticket(ring: IndexRing, ticket: int) -> int:
    """In the position that it has in an entry."""
    return (ticket & -ring.size) * 2


@inlined
def _cycle_of_entry(ring: IndexRing, entry: int) -> int:
    return entry & (-2 * ring.size)


@inlined
def enqueue(ring: IndexRing, index: int) -> None:
    index_bits, unsafe_bit = ring.size - 1, ring.size
    while True:
        ticket = ring.tail.fetch_add(1, SEQ_CST)
        slot = ring.entries[ticket & index_bits]
        cycle = _cycle_of_ticket(ring, ticket)
        while True:
            entry = slot.load(SEQ_CST)
            if _cycle_of_entry(ring, entry) >= cycle or entry & index_bits != 0:
                break  # spoiled, or still full from an earlier lap
            if entry & unsafe_bit != 0 and ring.head.load(SEQ_CST) > ticket:
                break  # this ticket's consumer may have been and gone
            if slot.compare_exchange(entry, cycle | (index + 1), SEQ_CST):
                limit = 3 * (ring.size >> 1) - 1
                if ring.threshold.load(SEQ_CST) != limit:
                    ring.threshold.store(limit, SEQ_CST)
                return


@inlined
def has_indices(ring: IndexRing) -> bool:
    """May say yes wrongly, but never no. It writes nothing, so idle threads can poll it."""
    return ring.threshold.load(SEQ_CST) >= 0 and ring.head.load(SEQ_CST) < ring.tail.load(SEQ_CST)


@inlined
def _is_filled(ring: IndexRing, ticket: int) -> bool:
    entry = ring.entries[ticket & (ring.size - 1)].load(SEQ_CST)
    return _cycle_of_entry(ring, entry) == _cycle_of_ticket(ring, ticket) and entry & (ring.size - 1) != 0


@inlined
def dequeue(ring: IndexRing) -> int:
    """The oldest index, or EMPTY."""
    head = ring.head.load(SEQ_CST)
    # The entry is asked first: reading the tail would take its cache line from the producers at every call.
    if not (_is_filled(ring, head) or has_indices(ring)):
        return EMPTY
    while True:
        ticket = ring.head.fetch_add(1, SEQ_CST)
        index = _take_or_spoil(ring, ticket)
        if index != EMPTY:
            if ticket != head:
                _stand_back()
            return index
        tail = ring.tail.load(SEQ_CST)
        if tail <= ticket + 1:
            _catch_up(ring, tail, ticket + 1)
            ring.threshold.fetch_add(-1, SEQ_CST)
            return EMPTY
        if ring.threshold.fetch_add(-1, SEQ_CST) <= 0:
            return EMPTY


@compiled
def _stand_back() -> None:
    """Another consumer came in between two of our steps. Two that fight over the same cache lines are several times
    slower than one, so it gets them to itself for a moment."""
    for _ in range(BACKOFF_PAUSES):
        pause()


@inlined
def _take_or_spoil(ring: IndexRing, ticket: int) -> int:
    index_bits, unsafe_bit = ring.size - 1, ring.size
    slot = ring.entries[ticket & index_bits]
    cycle = _cycle_of_ticket(ring, ticket)
    while True:
        entry = slot.load(SEQ_CST)
        if _cycle_of_entry(ring, entry) == cycle:
            slot.fetch_and(~index_bits, SEQ_CST)
            return (entry & index_bits) - 1
        if _cycle_of_entry(ring, entry) > cycle:
            return EMPTY
        # An index from an earlier lap is left for its slow consumer, with a warning for this lap's producer.
        spoiled = entry | unsafe_bit if entry & index_bits != 0 else cycle | (entry & unsafe_bit)
        if slot.compare_exchange(entry, spoiled, SEQ_CST):
            return EMPTY


@compiled
def _catch_up(ring: IndexRing, tail: int, head: int) -> None:
    """Moves the tail past the spoiled entries, so that producers needn't try each one."""
    while tail < head and not ring.tail.compare_exchange(tail, head, SEQ_CST):
        head = ring.head.load(SEQ_CST)
        tail = ring.tail.load(SEQ_CST)
