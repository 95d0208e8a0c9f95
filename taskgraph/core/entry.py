"""The core's entry points: all that Python calls to run tasks. Importing this compiles them, or loads the cache."""

from taskgraph.core import cpython, deque, parking, queue, ring, worker
from taskgraph.core.atomics import ACQ_REL, ACQUIRE, RELAXED, RELEASE, SEQ_CST
from taskgraph.core.cpython import FREE_THREADED
from taskgraph.core.dependencies import send, wake_for_lane
from taskgraph.core.jit import entry
from taskgraph.core.lane import lane_has_work, publish_backlog
from taskgraph.core.pointers import address_of, size_of, view
from taskgraph.core.python_tasks import finish_task
from taskgraph.core.runs import publish_roots
from taskgraph.core.state import (
    CLAIMED,
    HANDED_OVER,
    LANE_JOIN,
    READER_SEATS,
    TO_LANE,
    TO_WORKERS,
    UNCLAIMED,
    Lane,
    Pool,
    Run,
    Worker,
    item_of,
)
from taskgraph.core.structs import Array, Int32
from taskgraph.core.system import allocate, free, free_lock, new_lock, now_ns, yield_processor

MAX_WORKERS = 4096
MAX_DEVICE_QUEUES = 250
QUEUE_CAPACITY = 8192  # of a first segment; no less than the threads that use it
DEQUE_CAPACITY = 1024
WAIT_SPIN_NS = 100_000


@entry
def open_pool(pool: Pool) -> None:
    pool.workers = allocate(8 * MAX_WORKERS)  # type: ignore[assignment]
    pool.idlers = view(parking.Idlers, allocate(size_of(parking.Idlers)))
    pool.idlers.parkers = allocate(8 * MAX_WORKERS)  # type: ignore[assignment]
    pool.inbox = queue.new_queue(QUEUE_CAPACITY)
    pool.device_queues = allocate(8 * MAX_DEVICE_QUEUES)  # type: ignore[assignment]
    pool.lane = view(Lane, allocate(size_of(Lane)))
    pool.lane.inbox = queue.new_queue(QUEUE_CAPACITY)
    pool.lane.arrivals = queue.new_queue(QUEUE_CAPACITY)
    pool.lane.current_roots = deque.EMPTY
    if FREE_THREADED:
        pool.lane.lock, pool.shared_ring_lock = new_lock(), new_lock()


@entry
def add_worker(pool: Pool, ring_capacity: int) -> int:
    """Returns its address, or 0 if there is no room. For one thread at a time."""
    if pool.idlers.count.load(RELAXED) == MAX_WORKERS:
        return 0
    new = view(Worker, allocate(size_of(Worker)))
    new.index = pool.idlers.count.load(RELAXED)
    new.deque = deque.new_deque(DEQUE_CAPACITY)
    new.parker = parking.new_parker()
    new.ring = ring.new_ring(ring_capacity)
    pool.workers[new.index] = new
    pool.idlers.parkers[new.index] = new.parker
    pool.idlers.count.store(new.index + 1, RELEASE)
    return address_of(new)


@entry
def work(pool: Pool, me: Worker) -> None:
    worker.work(pool, me)


@entry
def retire(leaver: Worker) -> None:
    leaver.retired.store(1, SEQ_CST)
    parking.unpark(leaver.parker)


@entry
def free_pool(pool: Pool) -> None:
    """Once its threads have ended."""
    for index in range(pool.idlers.count.load(RELAXED)):
        old = pool.workers[index]
        deque.free_deque(old.deque)
        parking.free_parker(old.parker)
        free(address_of(old.ring))
        free(address_of(old.arguments))
        free(address_of(old))
    for index in range(MAX_DEVICE_QUEUES):
        queue.free_queue(pool.device_queues[index])
    for seat in range(READER_SEATS if address_of(pool.reader_parkers) != 0 else 0):
        parking.free_parker(pool.reader_parkers[seat])
    free(address_of(pool.reader_parkers))
    free(address_of(pool.shared_ring))
    queue.free_queue(pool.inbox)
    queue.free_queue(pool.lane.inbox)
    queue.free_queue(pool.lane.arrivals)
    if FREE_THREADED:
        free_lock(pool.lane.lock)
        free_lock(pool.shared_ring_lock)
    free(address_of(pool.lane.stack))
    free(address_of(pool.lane.heap))
    free(address_of(pool.lane))
    free(address_of(pool.device_queues))
    free(address_of(pool.idlers.parkers))
    free(address_of(pool.idlers))
    free(address_of(pool.workers))


# How a run starts.
QUEUED = 0  # behind the runs that are already there
AWAITED = 1  # likewise, and the caller is about to wait for it
FIRST = 2  # ahead of them, as part of a task that is running. The caller must then `announce`, or serve the lane
DRIVEN = 3  # as QUEUED, but the caller will serve the devices' queues itself, so the coordinator sleeps on
CLAIMING = 4  # as AWAITED, and the caller will end the run itself if it finds the end HANDED_OVER


@entry
def start(pool: Pool, run: Run, manner: int) -> bool:
    """Returns whether the end was handed over. A second call does nothing, so an interrupted caller can just retry."""
    if run.started.exchange(1, SEQ_CST) != 0:
        return False
    pool.runs[run.slot] = run
    if manner != AWAITED and manner != CLAIMING:
        if publish_roots(pool, run, manner == FIRST, manner != DRIVEN):
            wake_for_lane(pool)
        return False
    if manner == CLAIMING:
        run.end.store(CLAIMED, RELAXED)
    # A short run ends before a sleeping caller could be woken. Neither side should find the GIL taken, either.
    thread_state = cpython.release_gil()
    if publish_roots(pool, run, False, True):
        wake_for_lane(pool)
    deadline = now_ns() + WAIT_SPIN_NS
    while (run.end.load(ACQUIRE) < HANDED_OVER or pool.lane.servers.load(RELAXED) != 0) and now_ns() < deadline:
        yield_processor()
    run.end.compare_exchange(CLAIMED, UNCLAIMED, ACQ_REL)
    cpython.take_gil(thread_state)
    return run.end.load(ACQUIRE) == HANDED_OVER


@entry
def finish(pool: Pool, run: Run, task: int, outcome: int) -> bool:
    """Ends a task that no worker is running. Returns whether the run ended. The caller must then `announce`."""
    return finish_task(pool, run, task, outcome)


@entry
def finish_many(pool: Pool, run: Run, tasks: Array[Int32], count: int, outcome: int) -> bool:
    """As `finish`, for each of the tasks."""
    has_ended = False
    for position in range(count):
        has_ended = finish_task(pool, run, tasks[position], outcome)
    return has_ended


@entry
def announce(pool: Pool) -> None:
    """Makes sure that a worker will come for what this thread left in the lane."""
    publish_backlog(pool.lane)
    if lane_has_work(pool.lane):
        wake_for_lane(pool)


@entry
def release(pool: Pool, run: Run, task: int, to_cpu: bool) -> None:
    """Queues a ready task again: for the CPU, or wherever it went the first time."""
    program = run.program
    route = program.routes[task]
    if to_cpu:
        route = TO_LANE if program.ranked != 0 or program.kinds[task] >= LANE_JOIN else TO_WORKERS
    send(pool, route, item_of(run, task))
