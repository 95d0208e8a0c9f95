"""Writing events. A worker writes to its own ring; any other thread, holding the GIL, to the pool's shared one.

An event is published before anything that follows from it can happen, and is stamped no earlier than its cause. That is
all that `merge` needs in order to read the rings in an order of cause and effect.

A writer wakes sleeping readers with no fence, which would cost as much as the rest. A reader that is just lying down
may miss that, so it goes on looking for a moment, and never sleeps for long.
"""

from taskgraph.core.atomics import ACQUIRE, RELAXED, SEQ_CST, prefetch_for_write
from taskgraph.core.callbacks import enter_python, leave_python, notify
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.locks import lock, unlock
from taskgraph.core.parking import unpark
from taskgraph.core.pointers import address_of
from taskgraph.core.ring import (
    COMPUTE_FINISHED,
    NO_DEVICE,
    SLOT_BITS,
    TASK_READY,
    TASK_STARTED,
    THE_CPU,
    Ring,
    is_full,
    next_slot,
    publish,
)
from taskgraph.core.state import JOIN, LANE_JOIN, MANAGED, POISONED, TO_QUEUE, Pool, Run, Worker
from taskgraph.core.system import now_ns

PREFETCH_SLOTS = 16


@inlined
def is_observed(pool: Pool, run: Run) -> bool:
    return address_of(run.timings) | pool.wanted.load(RELAXED) != 0


@inlined
def is_wanted(pool: Pool, type: int) -> bool:
    return pool.wanted.load(ACQUIRE) >> type & 1 != 0


@inlined
def key_of(run: Run) -> int:
    return run.serial << SLOT_BITS | run.slot


@inlined
def must_wait(pool: Pool, ring: Ring) -> bool:
    return is_full(ring) or pool.congested.load(RELAXED) != 0


@compiled
def make_room(pool: Pool, ring: Ring) -> None:
    """Needs the GIL. Empties the rings, and waits for subscribers that have fallen behind."""
    while True:
        notify(pool.relieve, pool.hooks.none, 0, pool.hooks.none)
        if not is_full(ring):
            return


@inlined
def claim_shared_ring(pool: Pool) -> bool:
    """Needs the GIL. False if the ring is full. Otherwise stamp and write one event, then `release_shared_ring`."""
    lock(pool.shared_ring_lock)
    if not is_full(pool.shared_ring):
        return True
    unlock(pool.shared_ring_lock)
    return False


@compiled
def wait_for_shared_ring(pool: Pool) -> None:
    """Claims it, however long that takes."""
    if pool.congested.load(RELAXED) != 0:
        make_room(pool, pool.shared_ring)
    while not claim_shared_ring(pool):
        make_room(pool, pool.shared_ring)


@inlined
def release_shared_ring(pool: Pool) -> None:
    unlock(pool.shared_ring_lock)


@compiled
def _make_own_room(pool: Pool, worker: Worker, has_gil: bool) -> None:
    if not has_gil:
        enter_python(pool, worker)
    make_room(pool, worker.ring)
    if not has_gil:
        leave_python(pool, worker)


@compiled
def wake_readers(pool: Pool) -> None:
    sleepers = pool.sleeping_readers.exchange(0, SEQ_CST)
    seat = 0
    while sleepers != 0:
        if sleepers & 1 != 0:
            unpark(pool.reader_parkers[seat])
        sleepers >>= 1
        seat += 1


@inlined
def announce(pool: Pool, ring: Ring) -> None:
    publish(ring)
    # The reader's core has the slots ahead, and each would otherwise cost a trip there and back.
    prefetch_for_write(ring.slots[(ring.written.load(RELAXED) + PREFETCH_SLOTS) & (ring.capacity - 1)])
    if pool.sleeping_readers.load(RELAXED) != 0:
        wake_readers(pool)


@inlined
def _write_mark(pool: Pool, ring: Ring, type: int, source: int, run: Run, task: int) -> None:
    event = next_slot(ring)
    event.type, event.source, event.run, event.task = type, source, key_of(run), task
    event.time_ns, event.start_ns = now_ns(), 0
    event.payload_0, event.payload_1, event.payload_2 = 0, 0, 0
    announce(pool, ring)


@inlined
def record_start(pool: Pool, worker: Worker, run: Run, task: int, has_gil: bool) -> int:
    """Returns the time. A managed task may yet have to wait for a resource, so the runtime announces its start."""
    if address_of(run.timings) != 0:
        prefetch_for_write(run.timings[task])
    if is_wanted(pool, TASK_STARTED) and run.program.kinds[task] != MANAGED:
        if must_wait(pool, worker.ring):
            _make_own_room(pool, worker, has_gil)
        _write_mark(pool, worker.ring, TASK_STARTED, worker.index, run, task)
    worker.observed_run, worker.observed_task, worker.stamp_ticks = key_of(run), task, 0
    worker.observed_since = start_ns = now_ns()
    return start_ns


@inlined
def record_finish(pool: Pool, worker: Worker, run: Run, task: int, start_ns: int, failed: bool, has_gil: bool) -> None:
    """`start_ns` is 0 if nobody was observing when the task started. A failure has had an event of its own."""
    worker.observed_run = 0
    announced = is_wanted(pool, COMPUTE_FINISHED) and not failed
    if address_of(run.timings) == 0 and not announced:
        return
    end_ns = now_ns()
    if address_of(run.timings) != 0:
        timing = run.timings[task]
        timing.start_ns, timing.end_ns, timing.worker = start_ns, end_ns, worker.index
    if not announced:
        return
    if must_wait(pool, worker.ring):
        _make_own_room(pool, worker, has_gil)
    event = next_slot(worker.ring)
    event.type, event.source, event.run, event.task = COMPUTE_FINISHED, worker.index, key_of(run), task
    event.start_ns, event.time_ns = start_ns if start_ns != 0 else end_ns, end_ns
    event.payload_0, event.payload_1, event.payload_2 = 0, 0, 0
    announce(pool, worker.ring)


@inlined
def will_run(run: Run, task: int) -> bool:
    """Of a task that has just become ready."""
    kind = run.program.kinds[task]
    has_function = kind != JOIN and kind != LANE_JOIN
    return has_function and run.progress[task].load(RELAXED) != POISONED and run.stop.raised.load(RELAXED) == 0


@inlined
def write_ready(pool: Pool, ring: Ring, run: Run, task: int) -> None:
    _write_mark(pool, ring, TASK_READY, THE_CPU if run.program.routes[task] < TO_QUEUE else NO_DEVICE, run, task)


@inlined
def record_ready(pool: Pool, worker: Worker, run: Run, task: int) -> None:
    """For a worker without the GIL."""
    if will_run(run, task):
        if must_wait(pool, worker.ring):
            _make_own_room(pool, worker, False)
        write_ready(pool, worker.ring, run, task)


@compiled
def record_ready_with_gil(pool: Pool, run: Run, task: int) -> None:
    if will_run(run, task):
        wait_for_shared_ring(pool)
        write_ready(pool, pool.shared_ring, run, task)
        release_shared_ring(pool)
