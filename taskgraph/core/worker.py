"""A worker's life: find work, do it, and sleep when there is none.

Two threads that trade the GIL are slower than one. So the lane normally has one *server*, a worker that keeps the GIL
from task to task. But a task may release the GIL and block, and the tasks behind it must not wait for that. So one
sleeping worker is the lane's *monitor*, and wakes now and then to see whether the lane has stalled, much as Go's
`sysmon` looks for a thread that is stuck in a system call. If the lane has stalled, the monitor becomes a second
server. A server leaves after a streak of short tasks during which another server was also running some.

With the GIL off there is nothing to trade, and any worker that finds work in the lane joins it at once.
"""

from taskgraph.core import cpython
from taskgraph.core.atomics import ACQUIRE, RELAXED, SEQ_CST, pause
from taskgraph.core.callbacks import leave_python, notify
from taskgraph.core.compiled_tasks import SLICE, run_compiled_tasks
from taskgraph.core.deque import EMPTY, has_items, pop, steal
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.lane import is_parallel, lane_has_work, next_ready, publish_backlog
from taskgraph.core.parking import get_up, park, prepare_to_sleep, start_searching, stop_searching, wake_one
from taskgraph.core.python_tasks import run_lane_task
from taskgraph.core.queue import is_waiting, take
from taskgraph.core.state import Lane, Pool, Worker, run_of, task_of
from taskgraph.core.system import FOREVER, now_ns, yield_processor

# What a search finds, other than an item.
LANE = -2  # and the worker already counts as a server
RETIRE = -3

SPIN_NS = 50_000  # about the cost of sleeping and being woken
STALL_NS = 15_000  # a task this long pays for handing the GIL over
SHORT_NS = 10_000
SHORT_STREAK = 8
MONITOR_MICROSECONDS = 500
OFFER_PERIOD = 8  # tasks written in C never yield the GIL by themselves


@compiled
def work(pool: Pool, worker: Worker) -> None:
    """Called with the GIL, and returns with it once the worker is retired."""
    worker.thread_state = cpython.release_gil()
    found = EMPTY
    while found != RETIRE:
        found = _find_work(pool, worker, found != LANE)
        if found == LANE:
            cpython.take_gil(worker.thread_state)
            _serve_lane(pool, worker)
            leave_python(pool, worker)
        elif found != RETIRE:
            run_compiled_tasks(pool, worker, found)
    cpython.take_gil(worker.thread_state)


@inlined
def _find_work(pool: Pool, worker: Worker, lane_first: bool) -> int:
    if worker.retired.load(ACQUIRE) == 0:
        if lane_first and lane_has_work(pool.lane) and _joins(pool.lane):
            return LANE
        worker.looks += 1  # a loop can keep the inbox from ever being empty, so the deque goes first half of the time
        item = pop(worker.deque) if worker.looks % 2 == 0 else EMPTY
        if item == EMPTY:
            item = take(pool.inbox)
        if item == EMPTY:
            item = pop(worker.deque)
        if item != EMPTY:
            return item
    start_searching(pool.idlers)
    found = _spin(pool, worker)
    while found == EMPTY:
        _sleep(pool, worker)
        found = _spin(pool, worker)
    stop_searching(pool.idlers)
    if _compiled_work_is_waiting(pool) or (found != LANE and lane_has_work(pool.lane)):
        wake_one(pool.idlers)
    return found


@inlined
def _joins(lane: Lane) -> bool:
    """Becomes a server, unless the lane has one that this worker would only trade the GIL with."""
    if is_parallel(lane):
        lane.servers.fetch_add(1, SEQ_CST)
        return True
    return lane.servers.compare_exchange(0, 1, SEQ_CST)


@compiled
def _spin(pool: Pool, worker: Worker) -> int:
    lane = pool.lane
    began = now = last_moved = now_ns()
    last_started = lane.started.load(RELAXED)
    while now - began < SPIN_NS:
        if worker.retired.load(ACQUIRE) != 0:
            return RETIRE
        item = _take_or_steal(pool, worker)
        if item != EMPTY:
            return item
        if not lane_has_work(lane):
            last_moved = now
        elif (is_parallel(lane) or lane.servers.load(RELAXED) == 0) and _joins(lane):
            return LANE
        elif lane.started.load(RELAXED) != last_started:
            last_started, last_moved = lane.started.load(RELAXED), now
        elif now - last_moved > STALL_NS:
            lane.servers.fetch_add(1, SEQ_CST)
            return LANE
        for _ in range(8):
            pause()
        if now - began > 2_000:
            yield_processor()  # the thread that would give us work may be waiting for this core
        now = now_ns()
    return EMPTY


@inlined
def _take_or_steal(pool: Pool, worker: Worker) -> int:
    if is_waiting(pool.inbox):
        item = take(pool.inbox)
        if item != EMPTY:
            return item
    count = pool.idlers.count.load(ACQUIRE)
    for offset in range(1, count):
        victim = pool.workers[(worker.index + offset) % count].deque
        if has_items(victim):
            item = steal(victim)
            if item != EMPTY:
                return item
    return EMPTY


@compiled
def _sleep(pool: Pool, worker: Worker) -> None:
    lane = pool.lane
    prepare_to_sleep(pool.idlers, worker.parker)
    monitoring = False
    if not _compiled_work_is_waiting(pool):
        if not lane_has_work(lane):
            park(worker.parker, FOREVER)
        elif lane.servers.load(SEQ_CST) > 0 and not is_parallel(lane):
            monitoring = lane.is_monitored.compare_exchange(0, 1, SEQ_CST)
            park(worker.parker, MONITOR_MICROSECONDS if monitoring else FOREVER)
    get_up(pool.idlers, worker.parker)
    if monitoring:
        lane.is_monitored.store(0, SEQ_CST)


@compiled
def _compiled_work_is_waiting(pool: Pool) -> bool:
    for index in range(pool.idlers.count.load(ACQUIRE)):
        if has_items(pool.workers[index].deque):
            return True
    return is_waiting(pool.inbox)


@compiled
def _serve_lane(pool: Pool, worker: Worker) -> None:
    lane, hooks = pool.lane, pool.hooks
    short_streak, in_company = 0, False
    served = 0
    while worker.retired.load(RELAXED) == 0:
        started = lane.started.load(RELAXED) + 1
        item = next_ready(pool, started % SLICE == 0)
        if item == EMPTY:
            return
        lane.started.store(started, RELAXED)
        publish_backlog(lane)
        _keep_lane_monitored(pool)

        shared = lane.servers.load(RELAXED) > 1 and not is_parallel(lane)
        start_ns = now_ns() if shared else 0
        run_lane_task(pool, worker, run_of(pool, item), task_of(item))
        if shared and now_ns() - start_ns < SHORT_NS:
            short_streak += 1
        else:
            short_streak, in_company = 0, False

        served += 1
        if served % OFFER_PERIOD == 0:
            notify(hooks.offer_gil, hooks.none, 0, hooks.none)
        in_company |= lane.started.load(RELAXED) != started
        if short_streak >= SHORT_STREAK and in_company:
            return
        if served % SLICE == 0 and _nobody_is_idle(pool) and _compiled_work_is_waiting(pool):
            return


@inlined
def _keep_lane_monitored(pool: Pool) -> None:
    """The task about to start may block for ever, so what is left behind must not depend on this worker."""
    idlers = pool.idlers
    unmonitored = pool.lane.is_monitored.load(RELAXED) == 0 and idlers.searching.load(RELAXED) <= 0
    if unmonitored and idlers.sleeping.load(RELAXED) > 0 and lane_has_work(pool.lane):
        wake_one(idlers)


@inlined
def _nobody_is_idle(pool: Pool) -> bool:
    return pool.idlers.searching.load(RELAXED) <= 0 and pool.idlers.sleeping.load(RELAXED) <= 0
