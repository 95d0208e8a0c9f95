"""Which of the lane's ready tasks goes next. All but `lane_has_work` need the GIL.

The newest ready task goes first and roots go last, so values are consumed before more are loaded. A run is *ranked* if
it has priorities, or an order from `frugal`. Ranked tasks go before the others, unless their priority is negative. The
work of a task that has started (a continuation, a nested run) outranks other tasks. Now and then the lane serves
whoever is behind, so that one long run can't starve the others.
"""

from taskgraph.core.atomics import RELAXED, SEQ_CST, fence
from taskgraph.core.cpython import FREE_THREADED
from taskgraph.core.heap import pop_ranked, push_ranked
from taskgraph.core.jit import inlined
from taskgraph.core.locks import lock, unlock
from taskgraph.core.pointers import address_of
from taskgraph.core.queue import is_waiting, put, take
from taskgraph.core.scq import EMPTY
from taskgraph.core.state import ROOTS, Lane, Pool, Run, item_of, run_of, task_of
from taskgraph.core.system import reallocate


@inlined
def lane_has_work(lane: Lane) -> bool:
    return lane.backlog.load(RELAXED) != 0 or is_waiting(lane.inbox) or is_waiting(lane.arrivals)


@inlined
def is_parallel(lane: Lane) -> bool:
    return FREE_THREADED and lane.is_parallel.load(RELAXED) != 0


@inlined
def publish_backlog(lane: Lane) -> None:
    """Call before giving up the GIL. If FREE_THREADED, each change has been published under the lock instead."""
    if not FREE_THREADED:
        _publish_backlog(lane)


@inlined
def _unlock(lane: Lane) -> None:
    if FREE_THREADED:
        _publish_backlog(lane)
    unlock(lane.lock)


@inlined
def _publish_backlog(lane: Lane) -> None:
    backlog = int(lane.stack_size > 0 or lane.heap_size > 0 or lane.current_roots != EMPTY)
    if backlog != lane.backlog.load(RELAXED):  # rare, so most tasks pay for no fence
        lane.backlog.store(backlog, RELAXED)
        fence(SEQ_CST)


@inlined
def push_ready(lane: Lane, run: Run, task: int) -> None:
    """`task` may be ROOTS."""
    lock(lane.lock)
    _push_ready(lane, run, task)
    _unlock(lane)


@inlined
def _push_ready(lane: Lane, run: Run, task: int) -> None:
    if run.program.ranked != 0:
        _push_by_rank(lane, run, task)
        return
    if lane.stack_size == lane.stack_capacity:
        lane.stack_capacity = 2 * lane.stack_capacity + 64
        lane.stack = reallocate(address_of(lane.stack), 8 * lane.stack_capacity)  # type: ignore[assignment]
    lane.stack[lane.stack_size] = item_of(run, task)
    lane.stack_size += 1


@inlined
def _push_by_rank(lane: Lane, run: Run, task: int) -> None:
    program = run.program
    if task != ROOTS:
        lane.pushes += 1
        push_ranked(lane, run.depth, program.priorities[task], _tiebreak(run, task, lane.pushes), item_of(run, task))
        return
    run.arrival = lane.pushes
    for position in range(program.worker_roots_end, program.lane_roots_end):
        root = program.roots[position]
        lane.pushes += 1
        push_ranked(lane, run.depth, program.priorities[root], _tiebreak(run, root, -lane.pushes), item_of(run, root))


@inlined
def _tiebreak(run: Run, task: int, usual: int) -> int:
    if run.shuffle_seed == 0:
        return usual if address_of(run.program.places) == 0 else -run.arrival - run.program.places[task]
    mixed = (run.shuffle_seed + task) * 0x5851F42D4C957F2D  # overflow wraps
    mixed = (mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D
    return mixed ^ (mixed >> 32)


@inlined
def next_ready(pool: Pool, fair_turn: bool) -> int:
    """An item for one task, or EMPTY."""
    lock(pool.lane.lock)
    item = _next_ready(pool, fair_turn)
    _unlock(pool.lane)
    return item


@inlined
def _next_ready(pool: Pool, fair_turn: bool) -> int:
    lane = pool.lane
    if lane.stack_size > 0 and lane.heap_size == 0 and not fair_turn:
        item = lane.stack[lane.stack_size - 1]
        if task_of(item) != ROOTS:
            lane.stack_size -= 1
            return item
    return _choose(pool, fair_turn)


@inlined
def _choose(pool: Pool, fair_turn: bool) -> int:
    lane = pool.lane
    while True:
        item = take(lane.inbox) if is_waiting(lane.inbox) else EMPTY
        if item == EMPTY:
            break
        run = run_of(pool, item)
        _push_ready(lane, run, task_of(item))
        if run.program.ranked == 0:
            break  # one at a time keeps them in order
    if fair_turn and item == EMPTY:
        item = _root_of_waiting_run(pool)
        if item != EMPTY:
            return item
    if lane.heap_size > 0 and _heap_goes_first(pool) != fair_turn:  # a fair turn goes to whichever is behind
        return pop_ranked(lane)
    if lane.stack_size > 0:
        return _pop_stack(pool)
    if lane.current_roots == EMPTY:
        lane.current_roots = take(lane.arrivals)
    if lane.current_roots != EMPTY:
        run = run_of(pool, lane.current_roots)
        if _is_last_root(run):
            lane.current_roots = EMPTY
        return _claim_root(run)
    return pop_ranked(lane) if lane.heap_size > 0 else EMPTY


@inlined
def _heap_goes_first(pool: Pool) -> bool:
    lane = pool.lane
    stack_depth = run_of(pool, lane.stack[lane.stack_size - 1]).depth if lane.stack_size > 0 else 0
    if lane.heap[0].depth != stack_depth:
        return lane.heap[0].depth > stack_depth
    return lane.heap[0].priority >= 0


@inlined
def _pop_stack(pool: Pool) -> int:
    lane = pool.lane
    item = lane.stack[lane.stack_size - 1]
    run = run_of(pool, item)
    if task_of(item) != ROOTS or _is_last_root(run):
        lane.stack_size -= 1
    return _claim_root(run) if task_of(item) == ROOTS else item


@inlined
def _root_of_waiting_run(pool: Pool) -> int:
    lane = pool.lane
    busy_with_another = lane.stack_size > 0 and lane.stack[lane.stack_size - 1] >> 32 != lane.current_roots >> 32
    if lane.current_roots != EMPTY and busy_with_another:
        put(lane.arrivals, lane.current_roots)
        lane.current_roots = EMPTY
    roots = take(lane.arrivals)
    if roots == EMPTY:
        return EMPTY
    run = run_of(pool, roots)
    if not _is_last_root(run):
        put(lane.arrivals, roots)
    return _claim_root(run)


@inlined
def _is_last_root(run: Run) -> bool:
    return run.next_lane_root == run.program.lane_roots_end - 1


@inlined
def _claim_root(run: Run) -> int:
    run.next_lane_root += 1
    return item_of(run, run.program.roots[run.next_lane_root - 1])
