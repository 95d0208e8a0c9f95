"""The start and the end of a run, and the passes of a loop in between.

Calling Python to end a run costs more than ten tasks do, and most of that is moving the interpreter's memory into the
worker's cache and back. So workers avoid it twice over:

- After a pass of a loop, the worker that finished the last task rewinds the counters and starts the next pass itself.
  It calls the runtime only for the last pass, and for a pass that needs something more: see `Passes.most`.
- A caller that is still spinning in `entry.start` may have *claimed* the end. The worker then just hands it over.

Only the thread that took `run.remaining` to 0 may call what is here, other than `publish_roots`. No task of the run is
running or queued by then, so that thread has the counters to itself.
"""

from taskgraph.core import cpython, parking, queue
from taskgraph.core.atomics import ACQ_REL, RELAXED, RELEASE
from taskgraph.core.callbacks import notify
from taskgraph.core.cpython import FREE_THREADED
from taskgraph.core.dependencies import send, wake_for_lane, worker_roots_end
from taskgraph.core.event_writing import is_wanted
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.lane import is_parallel, push_ready
from taskgraph.core.pointers import address_of
from taskgraph.core.ring import TASK_READY
from taskgraph.core.state import (
    CLAIMED,
    COMPILED_BOOL,
    COMPILED_INT,
    HANDED_OVER,
    LANE_JOIN,
    REPORTED,
    ROOTS,
    TO_QUEUE,
    TO_WORKERS,
    Pool,
    Run,
    item_of,
)


@compiled
def publish_roots(pool: Pool, run: Run, goes_first: bool, wakes_coordinator: bool) -> bool:
    """Returns whether the caller must now `wake_for_lane`, or serve it. The run may already be gone."""
    program = run.program
    if FREE_THREADED:
        is_ordered = goes_first or run.depth != 0 or program.ranked != 0
        run.python_is_stolen = int(is_parallel(pool.lane) and not is_ordered)
    run.next_lane_root = stolen_roots = worker_roots_end(run)
    lane_roots_end, roots_end = program.lane_roots_end, program.roots_end
    for position in range(lane_roots_end, roots_end):
        root = program.roots[position]
        queue.put(pool.device_queues[program.routes[root] - TO_QUEUE], item_of(run, root))
    if roots_end > lane_roots_end and wakes_coordinator:
        parking.unpark(pool.doorbell)
    if stolen_roots > 0:
        all_asleep = pool.idlers.searching.load(RELAXED) <= 0
        send(pool, TO_WORKERS, item_of(run, ROOTS))
        if all_asleep and stolen_roots > 1:  # waking is slow, so the second doesn't wait for the first
            parking.wake_first_sleeper(pool.idlers)
    if lane_roots_end == stolen_roots:
        return False
    if goes_first:
        push_ready(pool.lane, run, ROOTS)
    else:
        queue.put(pool.lane.inbox if program.ranked != 0 else pool.lane.arrivals, item_of(run, ROOTS))
    return not goes_first


@compiled
def end_pass(pool: Pool, run: Run, serves_lane: bool) -> None:
    """Needs the GIL. Starts the next pass, or sees to it that the runtime hears of the end."""
    if repeats(pool, run):
        _drop_values(pool, run)
        rewind(run)
        if publish_roots(pool, run, False, True) and not serves_lane:
            wake_for_lane(pool)
    elif not hands_over(run):
        run.end.store(REPORTED, RELEASE)
        notify(pool.hooks.on_end, run.owner, 0, pool.hooks.none)


@inlined
def hands_over(run: Run) -> bool:
    """Whether the run's caller had claimed the end, and now has it. If so, the run may already be gone."""
    return run.end.compare_exchange(CLAIMED, HANDED_OVER, ACQ_REL)


@inlined
def repeats(pool: Pool, run: Run) -> bool:
    """Whether another pass follows that needs nothing of the runtime, which writes the events of ready roots.

    Needs the GIL if the run has Python values.
    """
    if address_of(run.passes) == 0 or run.stop.raised.load(RELAXED) != 0 or is_wanted(pool, TASK_READY):
        return False
    passes = run.passes
    if passes.finished.load(RELAXED) + 1 >= passes.most.load(RELAXED):
        return False
    return passes.until < 0 or _is_plainly_false(pool, run, passes.until)


@compiled
def _is_plainly_false(pool: Pool, run: Run, task: int) -> bool:
    """Testing any other value may run the user's code, and raise, so that is left to the runtime."""
    if COMPILED_INT <= run.program.kinds[task] <= COMPILED_BOOL:
        return run.scalars[task] == 0
    if run.passes.value_count == 0:
        return False
    value = cpython.list_item(run.values, task)
    if FREE_THREADED:
        cpython.decref(value)  # only its address is needed
    return value == pool.hooks.false or value == pool.hooks.numpy_false


@compiled
def rewind(run: Run) -> None:
    """Counts the pass that has ended. Queueing the next one's roots publishes these stores."""
    passes = run.passes
    passes.finished.store(passes.finished.load(RELAXED) + 1, RELAXED)
    for task in range(passes.size):
        run.progress[task].store(passes.in_degrees[task], RELAXED)
    run.next_worker_root = 0
    run.remaining.store(passes.size, RELAXED)


@inlined
def _drop_values(pool: Pool, run: Run) -> None:
    """An input keeps its value: the runtime has counted one use more than it has consumers."""
    passes, none = run.passes, pool.hooks.none
    for task in range(passes.value_count):
        run.uses[task].store(passes.uses[task], RELAXED)
        if run.program.kinds[task] != LANE_JOIN:
            cpython.incref(none)
            cpython.set_list_item(run.values, task, none)
