"""An unbounded lock-free queue of non-negative integers, for any number of producers and consumers.

A segment keeps items in numbered cells, with one `scq` ring of the filled cells and one of the free ones. When the last
segment is full a producer links on one twice its size, so a push never fails or waits. Segments are freed only with the
queue, which makes reading one always safe; together they are at most four times the most that the queue ever held.
"""

from taskgraph.core.atomics import ACQUIRE, RELAXED, SEQ_CST
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.pointers import address_of, size_of, view
from taskgraph.core.scq import EMPTY, IndexRing, dequeue, enqueue, has_indices, new_index_ring
from taskgraph.core.structs import Array, Atomic, Isolated, Struct
from taskgraph.core.system import allocate, free


class Queue(Struct):
    """A segment. The first stands for the whole queue."""

    capacity: int
    cells: Array[int]
    filled: IndexRing
    vacated: IndexRing
    next: Atomic
    first_unused: Isolated  # cells from here on are free too, which saves filling `vacated` at the start


@compiled
def new_queue(capacity: int) -> Queue:
    """`capacity` is the first segment's: a power of two, and no less than the number of threads."""
    segment = view(Queue, allocate(size_of(Queue) + 8 * capacity))
    segment.capacity = capacity
    segment.cells = address_of(segment) + size_of(Queue)  # type: ignore[assignment]
    segment.filled = new_index_ring(capacity)
    segment.vacated = new_index_ring(capacity)
    return segment


@compiled
def free_queue(queue: Queue) -> None:
    address = address_of(queue)
    while address != 0:
        segment = view(Queue, address)
        address = segment.next.load(RELAXED)
        free(address_of(segment.filled))
        free(address_of(segment.vacated))
        free(address_of(segment))


@compiled
def put(queue: Queue, item: int) -> None:
    segment = queue
    while True:
        following = segment.next.load(ACQUIRE)
        if following != 0:
            segment = view(Queue, following)  # older segments only drain, so no item waits behind newer ones
            continue
        cell = dequeue(segment.vacated)
        if cell == EMPTY:
            cell = segment.first_unused.fetch_add(1, RELAXED)
        if cell < segment.capacity:
            segment.cells[cell] = item
            enqueue(segment.filled, cell)
            return
        larger = new_queue(2 * segment.capacity)
        if not segment.next.compare_exchange(0, address_of(larger), SEQ_CST):
            free_queue(larger)


@compiled
def take(queue: Queue) -> int:
    """An item, or EMPTY. It is the oldest of its segment; one put late into an earlier segment may be overtaken."""
    segment = queue
    while True:
        following = segment.next.load(SEQ_CST)
        cell = dequeue(segment.filled)
        if cell != EMPTY:
            item = segment.cells[cell]
            enqueue(segment.vacated, cell)
            return item
        if following == 0:
            return EMPTY
        segment = view(Queue, following)


@inlined
def is_waiting(queue: Queue) -> bool:
    """Whether there may be an item. It never misses one whose `put` has returned."""
    segment = queue
    while not has_indices(segment.filled):
        following = segment.next.load(SEQ_CST)
        if following == 0:
            return False
        segment = view(Queue, following)
    return True
