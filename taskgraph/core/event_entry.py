"""The entry points that only `rt.events` needs, so that other programs don't load them."""

from taskgraph.core import cpython, parking
from taskgraph.core.atomics import ACQUIRE, RELAXED, SEQ_CST, pause
from taskgraph.core.foreign import c_function
from taskgraph.core.jit import c_callback, compiled, entry, inlined
from taskgraph.core.layout import Array, Byte, Inline, Int32, Struct
from taskgraph.core.merge import Merge, has_events, merge_events
from taskgraph.core.pointers import address_of, view
from taskgraph.core.recording import announce, make_room, must_wait, wake_readers, will_run, write_ready
from taskgraph.core.ring import (
    COMPUTE_FINISHED,
    COPY_DONE,
    NO_DEVICE,
    THE_CPU,
    USER_EVENTS,
    Event,
    Ring,
    _copy,
    is_full,
    new_ring,
    next_slot,
)
from taskgraph.core.state import READER_SEATS, Pool, Run, Worker
from taskgraph.core.system import allocate, now_ns, yield_processor

INLINE_BYTES = 24  # the three words of an event's payload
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
def _write_user_event(pool: Pool, ring: Ring, worker: int, type: int, size: int, a: int, b: int, c: int) -> None:
    event = next_slot(ring)
    event.type, event.source, event.run, event.task = type, NO_DEVICE, 0, -1
    if worker != 0:
        author = view(Worker, worker)
        event.source, event.run, event.task = author.index, author.observed_run, author.observed_task
    event.time_ns, event.start_ns = now_ns(), size
    event.payload_0, event.payload_1, event.payload_2 = a, b, c
    announce(pool, ring)


@entry
def record_user(pool: Pool, type: int, size: int, a: int, b: int, c: int) -> bool:
    """False if the ring is full."""
    if is_full(pool.shared_ring):
        return False
    _write_user_event(pool, pool.shared_ring, _this_worker(pool), type, size, a, b, c)
    return True


@compiled
def _record_slowly(pool: Pool, worker: int, type: int, a: int, b: int, c: int) -> None:
    """The caller may have the GIL already, or be a thread that Python has never seen."""
    gil = _ensure_gil()
    ring = pool.shared_ring if worker == 0 else view(Worker, worker).ring
    if must_wait(pool, ring):
        make_room(pool, ring)
    _write_user_event(pool, ring, worker, type, INLINE_BYTES, a, b, c)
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
        _write_user_event(pool, view(Worker, worker).ring, worker, type, INLINE_BYTES, a, b, c)


@entry
def record(pool: Pool, type: int, source: int, run: int, task: int, size: int, a: int, b: int, c: int) -> bool:
    """False if the ring is full. `size` is a duration, for the types that have one."""
    if is_full(pool.shared_ring):
        return False
    event = next_slot(pool.shared_ring)
    event.type, event.source, event.run, event.task = type, source, run, task
    event.time_ns = now_ns()
    event.start_ns = event.time_ns - size if type <= COPY_DONE else size
    event.payload_0, event.payload_1, event.payload_2 = a, b, c
    announce(pool, pool.shared_ring)
    return True


@entry
def record_roots(pool: Pool, run: Run, position: int) -> int:
    """Announces the roots from `position` on. Returns where to go on once the ring has room again, or -1."""
    while position < run.program.roots_end:
        if is_full(pool.shared_ring):
            return position
        if will_run(run, run.program.roots[position]):
            write_ready(pool, pool.shared_ring, run, run.program.roots[position])
        position += 1
    return -1


@entry
def collect(pool: Pool, merge: Merge) -> int:
    return merge_events(pool, merge) if has_events(pool) else 0


@inlined
def _passes(wanted: Filter, event: Event) -> bool:
    if event.type == COMPUTE_FINISHED and event.payload_1 != 0:  # it failed, and is here only for the trace
        return False
    by_type = wanted.types[event.type] if event.type < wanted.type_count else wanted.other_types
    return by_type != 0 and wanted.devices[~(THE_CPU if event.source >= 0 else event.source)] != 0


@entry
def select(wanted: Filter, events: Inline[Event], count: int, target: Inline[Event]) -> int:
    """Returns how many events pass. Unless all do, they are copied to `target`."""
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
def stir(pool: Pool) -> None:
    """Ends every `wait`, including those about to begin."""
    pool.stirs.fetch_add(1, SEQ_CST)
    if pool.sleeping_readers.load(SEQ_CST) != 0:
        wake_readers(pool)


@compiled
def _spin(pool: Pool, stirs: int, nanoseconds: int) -> bool:
    began = now = now_ns()
    while pool.stirs.load(SEQ_CST) == stirs and not has_events(pool):
        if now - began >= nanoseconds:
            return False
        pause()
        if now - began > LAST_LOOK_NS:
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
