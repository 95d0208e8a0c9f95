"""A ring of events in 64-byte slots, with one writer and one reader. Both are wait-free.

Lamport's queue, "Specifying Concurrent Program Modules" (1983). Each worker has a ring of its own, so recording an
event takes no atomic read-modify-write, and a suspended worker holds up nobody else's events. A full ring refuses the
event: an unread slot is never overwritten.
"""

from taskgraph.core.atomics import ACQUIRE, RELAXED, RELEASE
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.pointers import address_of, size_of, view
from taskgraph.core.structs import CACHE_LINE, Inline, Int32, Isolated, Struct
from taskgraph.core.system import allocate

# Types of event. Users' own come after these.
COMPUTE_FINISHED = 0
COPY_DONE = 1  # its payload is the bytes copied, and the direction
TASK_READY = 2
TASK_STARTED = 3
ERROR = 4  # from here on the payload is bytes, and `start_ns` holds their number
RUN_STARTED = 5
RUN_FINISHED = 6
FIRST_USER_TYPE = 7
USER_EVENTS = 1 << FIRST_USER_TYPE  # one bit of `Pool.wanted` stands for them all

# Sources other than a worker. Devices count down from here.
NO_DEVICE = -1
THE_CPU = -2

SLOT_BITS = 20


class Event(Struct):
    type: Int32
    source: Int32  # the worker, if not negative
    run: int  # its serial number, above SLOT_BITS of its slot; 0 for none
    task: int
    time_ns: int
    start_ns: int
    payload_0: int
    payload_1: int
    payload_2: int


class Ring(Struct):
    capacity: int  # a power of two
    slots: Inline[Event]
    written: Isolated
    read: Isolated


@compiled
def new_ring(capacity: int) -> Ring:
    """One allocation."""
    ring = view(Ring, allocate(size_of(Ring) + CACHE_LINE + size_of(Event) * capacity))
    ring.capacity = capacity
    ring.slots = (address_of(ring) + size_of(Ring) + CACHE_LINE) & -CACHE_LINE  # type: ignore[assignment]
    return ring


@inlined
def is_full(ring: Ring) -> bool:
    """For the writer."""
    return ring.written.load(RELAXED) - ring.read.load(ACQUIRE) == ring.capacity


@inlined
def next_slot(ring: Ring) -> Event:
    """For the writer, when the ring isn't full: fill this in, then `publish`."""
    return ring.slots[ring.written.load(RELAXED) & (ring.capacity - 1)]


@inlined
def publish(ring: Ring) -> None:
    ring.written.store(ring.written.load(RELAXED) + 1, RELEASE)


@compiled
def read_events(ring: Ring, target: Inline[Event], most: int) -> int:
    """For the reader: moves the oldest events to `target`, and returns how many."""
    first = ring.read.load(RELAXED)
    count = ring.written.load(ACQUIRE) - first
    if count > most:
        count = most
    for index in range(count):
        _copy(ring.slots[(first + index) & (ring.capacity - 1)], target[index])
    ring.read.store(first + count, RELEASE)
    return count


@inlined
def _copy(source: Event, target: Event) -> None:
    target.type, target.source, target.run, target.task = source.type, source.source, source.run, source.task
    target.time_ns, target.start_ns = source.time_ns, source.start_ns
    target.payload_0, target.payload_1, target.payload_2 = source.payload_0, source.payload_1, source.payload_2
