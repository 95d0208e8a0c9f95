"""Reading all of a pool's rings as one stream, in which a cause comes before its effects. One thread at a time.

The reader notes the time, then looks at the rings, and takes only events stamped up to that time, oldest first. A cause
is published before its effect is stamped, so whenever an effect is taken its cause is in view, and is older.
"""

from taskgraph.core.atomics import ACQUIRE, RELAXED, RELEASE
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.pointers import address_of
from taskgraph.core.ring import Event, Ring, _copy, read_events
from taskgraph.core.state import Pool
from taskgraph.core.structs import Array, Inline, Struct
from taskgraph.core.system import now_ns


class Cursor(Struct):
    ring: Ring
    next: int
    end: int


class Merge(Struct):
    cursors: Inline[Cursor]  # room for one for each ring
    target: Inline[Event]
    runs: Array[int]  # a result: the events' runs, with few repeats
    run_count: int
    undelivered: int  # events at `target` that Python has yet to hand on; it clears this


@inlined
def _ring(pool: Pool, number: int) -> Ring:
    return pool.shared_ring if number == 0 else pool.workers[number - 1].ring


@compiled
def has_events(pool: Pool) -> bool:
    for number in range(pool.idlers.count.load(ACQUIRE) + 1):
        ring = _ring(pool, number)
        if ring.written.load(RELAXED) != ring.read.load(RELAXED):
            return True
    return False


@inlined
def _head(cursor: Cursor) -> Event:
    return cursor.ring.slots[cursor.next & (cursor.ring.capacity - 1)]


@inlined
def _is_before(first: Event, second: Event) -> bool:
    """A coarse clock may give both the same time. Types are numbered so that a finish then goes before a start."""
    return first.time_ns < second.time_ns or (first.time_ns == second.time_ns and first.type < second.type)


@compiled
def merge_events(pool: Pool, merge: Merge, most: int) -> int:
    """Moves events to `merge.target`, and returns how many."""
    cutoff = now_ns()
    while now_ns() == cutoff:  # so that nothing stamped from here on is taken
        pass
    cursors, active = merge.cursors, 0
    for number in range(pool.idlers.count.load(ACQUIRE) + 1):
        cursor = cursors[active]
        cursor.ring = _ring(pool, number)
        cursor.next, cursor.end = cursor.ring.read.load(RELAXED), cursor.ring.written.load(ACQUIRE)
        active += cursor.next != cursor.end

    count = 0
    while active > 1:
        oldest = cursors[0]
        for index in range(1, active):
            if _is_before(_head(cursors[index]), _head(oldest)):
                oldest = cursors[index]
        taken = count < most and _head(oldest).time_ns <= cutoff
        if taken:
            _copy(_head(oldest), merge.target[count])
            count += 1
            oldest.next += 1
        if not taken or oldest.next == oldest.end:
            oldest.ring.read.store(oldest.next, RELEASE)  # only now, since the writer looks at it for every event
            active -= 1
            oldest.ring, oldest.next, oldest.end = cursors[active].ring, cursors[active].next, cursors[active].end
    if active == 1:
        count += _read_rest(cursors[0], cutoff, address_of(merge.target[count]), most - count)  # type: ignore[arg-type]
    _list_runs(merge, count)
    return count


@inlined
def _read_rest(cursor: Cursor, cutoff: int, target: Inline[Event], most: int) -> int:
    ring, end = cursor.ring, cursor.end
    while end > cursor.next and ring.slots[(end - 1) & (ring.capacity - 1)].time_ns > cutoff:
        end -= 1
    ring.read.store(cursor.next, RELEASE)
    return read_events(ring, target, end - cursor.next if end - cursor.next < most else most)


@inlined
def _list_runs(merge: Merge, count: int) -> None:
    listed, last, before_last = 0, 0, 0
    for index in range(count):
        run = merge.target[index].run
        if run != 0 and run != last and run != before_last:
            merge.runs[listed] = run
            listed, last, before_last = listed + 1, run, last
    merge.run_count = listed
