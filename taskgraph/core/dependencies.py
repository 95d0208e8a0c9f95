"""Counting dependencies. Nothing scans for ready tasks: whoever finishes a task finds the ones that it readied.

Every task of a run passes through here exactly once, even after a failure or a cancel; it just isn't called. So there
is one way for a run to end: its `remaining` count reaches 0.
"""

from taskgraph.core.atomics import ACQ_REL, ACQUIRE, RELAXED, SEQ_CST, fence
from taskgraph.core.cpython import FREE_THREADED
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.parking import unpark, wake_one
from taskgraph.core.queue import put
from taskgraph.core.state import (
    CANCELLED,
    FAILED,
    POISONED,
    RUNNING,
    SKIPPED,
    TO_LANE,
    TO_QUEUE,
    TO_WORKERS,
    Pool,
    Run,
)


@inlined
def worker_roots_end(run: Run) -> int:
    """The roots before this position are spread by work stealing."""
    return run.program.lane_roots_end if FREE_THREADED and run.python_is_stolen != 0 else run.program.worker_roots_end


@inlined
def begin_task(run: Run, task: int) -> int:
    """RUNNING if the task should be called, else the state that it ends in."""
    if run.progress[task].load(RELAXED) == POISONED:
        return SKIPPED
    if run.stop.raised.load(RELAXED) != 0:
        return CANCELLED
    run.progress[task].store(RUNNING, RELAXED)
    return RUNNING


@inlined
def is_last_predecessor(run: Run, successor: int, outcome: int) -> bool:
    """Tells `successor` how one of its predecessors ended."""
    progress = run.progress[successor]
    if outcome == FAILED or outcome == SKIPPED:  # noqa: SIM109  (a tuple would be built in compiled code)
        progress.fetch_or(POISONED, RELAXED)
    word = progress.load(ACQUIRE)
    if word & ~POISONED == 1:  # nobody else is left to race with
        progress.store(word - 1, RELAXED)
        return True
    return progress.fetch_add(-1, ACQ_REL) & ~POISONED == 1


@inlined
def is_watched(run: Run, task: int) -> bool:
    """Of a task whose state has just been stored. No fence lies between the two, so a new watcher looks twice."""
    return run.is_watched.load(ACQUIRE) != 0 and run.watched[task] != 0


@inlined
def ends_run(run: Run, finished: int) -> bool:
    """Unless this returns True, the run may be gone by the time it returns."""
    return run.remaining.fetch_add(-finished, ACQ_REL) == finished


@compiled
def wake_for_lane(pool: Pool) -> None:
    fence(SEQ_CST)
    if pool.lane.is_monitored.load(RELAXED) == 0 or pool.lane.servers.load(RELAXED) == 0:
        wake_one(pool.idlers)


@compiled
def send(pool: Pool, route: int, item: int) -> None:
    """Hands a ready task to another side. Any thread may call this, with or without the GIL."""
    if route == TO_WORKERS:
        put(pool.inbox, item)
        wake_one(pool.idlers)
    elif route == TO_LANE:
        put(pool.lane.inbox, item)
        wake_for_lane(pool)
    else:
        put(pool.device_queues[route - TO_QUEUE], item)
        unpark(pool.doorbell)
