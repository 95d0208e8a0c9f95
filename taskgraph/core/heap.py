"""The lane's binary heap, for runs whose tasks have priorities. Guarded by the GIL."""

from taskgraph.core.jit import compiled, inlined
from taskgraph.core.pointers import address_of, size_of
from taskgraph.core.state import Lane, RankedItem
from taskgraph.core.system import reallocate


@inlined
def _precedes(a: RankedItem, b: RankedItem) -> bool:
    if a.depth != b.depth:
        return a.depth > b.depth
    return a.priority > b.priority or (a.priority == b.priority and a.tiebreak > b.tiebreak)


@inlined
def _swap(a: RankedItem, b: RankedItem) -> None:
    a.depth, b.depth = b.depth, a.depth
    a.priority, b.priority = b.priority, a.priority
    a.tiebreak, b.tiebreak = b.tiebreak, a.tiebreak
    a.item, b.item = b.item, a.item


@compiled
def push_ranked(lane: Lane, depth: int, priority: float, tiebreak: int, item: int) -> None:
    if lane.heap_size == lane.heap_capacity:
        lane.heap_capacity = 2 * lane.heap_capacity + 64
        lane.heap = reallocate(address_of(lane.heap), lane.heap_capacity * size_of(RankedItem))  # type: ignore[assignment]
    heap, child = lane.heap, lane.heap_size
    lane.heap_size += 1
    new = heap[child]
    new.depth, new.priority, new.tiebreak, new.item = depth, priority, tiebreak, item
    while child > 0 and _precedes(heap[child], heap[(child - 1) >> 1]):
        _swap(heap[child], heap[(child - 1) >> 1])
        child = (child - 1) >> 1


@inlined
def pop_ranked(lane: Lane) -> int:
    heap, parent = lane.heap, 0
    item = heap[0].item
    lane.heap_size -= 1
    _swap(heap[0], heap[lane.heap_size])
    while True:
        child = 2 * parent + 1
        if child + 1 < lane.heap_size and _precedes(heap[child + 1], heap[child]):
            child += 1
        if child >= lane.heap_size or not _precedes(heap[child], heap[parent]):
            return item
        _swap(heap[child], heap[parent])
        parent = child
