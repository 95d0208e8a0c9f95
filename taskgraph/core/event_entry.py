"""The entry points that only `rt.events` needs, so that other programs don't load them."""

from taskgraph.core import cpython, parking
from taskgraph.core.atomics import ACQUIRE, RELAXED, SEQ_CST
from taskgraph.core.event_writing import (
    announce,
    claim_shared_ring,
    make_room,
    must_wait,
    release_shared_ring,
    wait_for_shared_ring,
    wake_readers,
    will_run,
    write_ready,
)
from taskgraph.core.foreign import c_function
from taskgraph.core.jit import c_callback, compiled, entry, inlined
from taskgraph.core.merge import Merge, has_events, merge_events
from taskgraph.core.pointers import address_of, view
from taskgraph.core.ring import (
    COPY_DONE,
    NO_DEVICE,
    THE_CPU,
    USER_EVENTS,
    Event,
    Ring,
    _copy,
    new_ring,
    next_slot,
)
from taskgraph.core.state import READER_SEATS, Pool, Run, Worker
from taskgraph.core.structs import Array, Byte, Inline, Int32, Struct
from taskgraph.core.system import allocate, now_ns, ticks, yield_processor

INLINE_BYTES = 24  # the three words of an event's payload
YIELD_NS = 30_000
SAME_STAMP_TICKS = 1024  # under half a microsecond
LAST_LOOK_NS = 2_000  # far longer than a store takes to reach another core


class Filter(Struct):
    types: Array[Byte]  # by type: whether it passes
    type_count: int
    other_types: int  # whether those beyond the table pass
    devices: Array[Byte]  # by ~source


@c_function("PyThread_tss_get")
def _thread_value(key: int) -> int: ...


@c_function("PyGILState_Ensure")
def _ensure_gil() -> Int32: ...


@c_function("PyGILState_Release")
def _restore_gil(state: Int32) -> None: ...


@entry
def open_events(pool: Pool, ring_capacity: int) -> None:
    pool.shared_ring = new_ring(ring_capacity)
    pool.reader_parkers = allocate(8 * READER_SEATS)  # type: ignore[assignment]
    for seat in range(READER_SEATS):
        pool.reader_parkers[seat] = parking.new_parker()


@entry
def want(pool: Pool, types: int) -> None:
    pool.wanted.store(types, SEQ_CST)


@inlined
def _this_worker(pool: Pool) -> int:
    """The address of the pool's worker that this thread is, or 0."""
    address = _thread_value(pool.thread_key)
    if address == 0:
        return 0
    index = view(Worker, address).index
    return address if index < pool.idlers.count.load(ACQUIRE) and address_of(pool.workers[index]) == address else 0


@inlined
def _stamp(worker: Worker) -> int:
    """Reading the clock is most of the cost of an event, so those that one task records in a burst share a reading."""
    now = ticks()
    if not 0 < now - worker.stamp_ticks < SAME_STAMP_TICKS:
        worker.stamp_ticks, worker.stamp_ns = now, now_ns()
    return worker.stamp_ns


@inlined
def _write_user_event(
    pool: Pool, ring: Ring, worker: int, time_ns: int, type: int, size: int, a: int, b: int, c: int
) -> None:
    event = next_slot(ring)
    event.type, event.source, event.run, event.task = type, NO_DEVICE, 0, -1
    if worker != 0:
        author = view(Worker, worker)
        event.source, event.run, event.task = author.index, author.observed_run, author.observed_task
    event.time_ns, event.start_ns = time_ns, size
    event.payload_0, event.payload_1, event.payload_2 = a, b, c
    announce(pool, ring)


@entry
def record_user(pool: Pool, type: int, size: int, a: int, b: int, c: int) -> bool:
    """False if the ring is full."""
    if not claim_shared_ring(pool):
        return False
    _write_user_event(pool, pool.shared_ring, _this_worker(pool), now_ns(), type, size, a, b, c)
    release_shared_ring(pool)
    return True


@compiled
def _record_slowly(pool: Pool, worker: int, type: int, a: int, b: int, c: int) -> None:
    """The caller may have the GIL already, or be a thread that Python has never seen."""
    gil = _ensure_gil()
    if worker == 0:
        wait_for_shared_ring(pool)
        _write_user_event(pool, pool.shared_ring, 0, now_ns(), type, INLINE_BYTES, a, b, c)
        release_shared_ring(pool)
    else:
        me = view(Worker, worker)
        me.stamp_ticks = 0
        if must_wait(pool, me.ring):
            make_room(pool, me.ring)
        _write_user_event(pool, me.ring, worker, now_ns(), type, INLINE_BYTES, a, b, c)
    _restore_gil(gil)


@c_callback
def record_natively(address: int, type: int, a: int, b: int, c: int) -> None:
    pool = view(Pool, address)
    if pool.wanted.load(ACQUIRE) & USER_EVENTS == 0:
        return
    worker = _this_worker(pool)
    if worker == 0 or must_wait(pool, view(Worker, worker).ring):
        _record_slowly(pool, worker, type, a, b, c)
    else:
        me = view(Worker, worker)
        _write_user_event(pool, me.ring, worker, _stamp(me), type, INLINE_BYTES, a, b, c)


@entry
def record(pool: Pool, type: int, source: int, run: int, task: int, size: int, a: int, b: int, c: int) -> bool:
    """False if the ring is full. `size` is a duration, for the types that have one."""
    if not claim_shared_ring(pool):
        return False
    event = next_slot(pool.shared_ring)
    event.type, event.source, event.run, event.task = type, source, run, task
    event.time_ns = now_ns()
    event.start_ns = event.time_ns - size if type <= COPY_DONE else size
    event.payload_0, event.payload_1, event.payload_2 = a, b, c
    announce(pool, pool.shared_ring)
    release_shared_ring(pool)
    return True


@entry
def record_roots(pool: Pool, run: Run, position: int) -> int:
    """Announces the roots from `position` on. Returns where to go on once the ring has room again, or -1."""
    while position < run.program.roots_end:
        if not claim_shared_ring(pool):
            return position
        if will_run(run, run.program.roots[position]):
            write_ready(pool, pool.shared_ring, run, run.program.roots[position])
        release_shared_ring(pool)
        position += 1
    return -1


@inlined
def _passes(wanted: Filter, event: Event) -> bool:
    by_type = wanted.types[event.type] if event.type < wanted.type_count else wanted.other_types
    return by_type != 0 and wanted.devices[~(THE_CPU if event.source >= 0 else event.source)] != 0


@compiled
def _select(wanted: Filter, events: Inline[Event], count: int, target: Inline[Event]) -> int:
    passed = 0
    while passed < count and _passes(wanted, events[passed]):
        passed += 1
    if passed == count:
        return count
    passed = 0
    for index in range(count):
        if _passes(wanted, events[index]):
            _copy(events[index], target[passed])
            passed += 1
    return passed


@entry
def select(wanted: Filter, events: Inline[Event], count: int, target: Inline[Event]) -> int:
    """Returns how many events pass. Unless all do, they are copied to `target`."""
    return _select(wanted, events, count, target)


@compiled
def _stir(pool: Pool) -> None:
    pool.stirs.fetch_add(1, SEQ_CST)
    if pool.sleeping_readers.load(SEQ_CST) != 0:
        wake_readers(pool)


@entry
def stir(pool: Pool) -> None:
    """Ends every `wait`, including those about to begin."""
    _stir(pool)


@entry
def collect(pool: Pool, merge: Merge, most: int, wanted: Filter) -> int:
    """Moves events to `merge.target`. With a filter it keeps only those that pass; without, it stirs."""
    count = merge_events(pool, merge, most) if has_events(pool) else 0
    if address_of(wanted) != 0:
        return _select(wanted, merge.target, count, merge.target)
    merge.undelivered = count
    if count > 0:
        _stir(pool)
    return count


@compiled
def _spin(pool: Pool, stirs: int, nanoseconds: int) -> bool:
    """With no `pause`, and few yields: a hypervisor may take over at either, and leave the caches cold."""
    began = now = now_ns()
    yield_at = began + YIELD_NS
    while pool.stirs.load(SEQ_CST) == stirs and not has_events(pool):
        if now - began >= nanoseconds:
            return False
        if now > yield_at:
            yield_at = now + YIELD_NS
            yield_processor()  # the writer may be waiting for this core
        now = now_ns()
    return True


@entry
def wait(pool: Pool, seat: int, stirs: int, spin_ns: int, sleep_ns: int) -> None:
    """Waits, without the GIL, for an event or for a `stir` after the one counted. May return early."""
    thread_state = cpython.release_gil()
    if not _spin(pool, stirs, spin_ns) and sleep_ns > 0:
        pool.sleeping_readers.fetch_or(1 << seat, SEQ_CST)
        if not _spin(pool, stirs, LAST_LOOK_NS):
            parking.park(pool.reader_parkers[seat], sleep_ns // 1000 + 1)
        pool.sleeping_readers.fetch_and(~(1 << seat), RELAXED)
    cpython.take_gil(thread_state)
