"""Running `@njit` tasks with no GIL. A worker keeps one readied successor for itself and lets the rest be stolen.

A run whose `python_is_stolen` sends its Python tasks the same way.
"""

from taskgraph.core.atomics import RELAXED, RELEASE
from taskgraph.core.callbacks import enter_python, leave_python, notify, report_failure
from taskgraph.core.compiled_call import call_compiled
from taskgraph.core.cpython import FREE_THREADED
from taskgraph.core.dependencies import begin_task, ends_run, is_last_predecessor, is_watched, send, worker_roots_end
from taskgraph.core.deque import EMPTY, has_items, pop, push
from taskgraph.core.event_writing import is_observed, is_wanted, record_finish, record_ready, record_start
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.lane import lane_has_work
from taskgraph.core.parking import wake_one
from taskgraph.core.pointers import address_of
from taskgraph.core.python_tasks import run_stolen_task
from taskgraph.core.queue import is_waiting
from taskgraph.core.ring import TASK_READY
from taskgraph.core.runs import end_pass, hands_over, repeats, rewind
from taskgraph.core.state import (
    DONE,
    FAILED,
    JOIN,
    LANE_JOIN,
    PYTHON,
    ROOTS,
    RUNNING,
    TO_LANE,
    TO_WORKERS,
    Pool,
    Run,
    Worker,
    item_of,
    run_of,
    task_of,
)

ROOT_BATCH = 256
SLICE = 64  # tasks between looks at what else is waiting


@inlined
def _execute(pool: Pool, worker: Worker, run: Run, task: int) -> int:
    """Returns the state that the task ends in; or RUNNING, if someone else will finish it."""
    if FREE_THREADED and run.program.kinds[task] >= PYTHON:
        return run_stolen_task(pool, worker, run, task)
    state = begin_task(run, task)
    if state != RUNNING:
        return state
    if run.program.kinds[task] == JOIN or (FREE_THREADED and run.program.kinds[task] == LANE_JOIN):
        return DONE
    start_ns = record_start(pool, worker, run, task, False) if is_observed(pool, run) else 0
    state = DONE
    if not call_compiled(run, task):
        state = FAILED
        enter_python(pool, worker)
        report_failure(pool, run, task)
        leave_python(pool, worker)
    if start_ns != 0 or is_observed(pool, run):
        record_finish(pool, worker, run, task, start_ns, state == FAILED, False)
    return state


@inlined
def _ready_successors(pool: Pool, worker: Worker, run: Run, task: int, outcome: int) -> int:
    """Returns the item that this worker keeps, or EMPTY."""
    program = run.program
    kept, shared = EMPTY, False
    first, position = program.successor_bounds[task], program.successor_bounds[task + 1]
    while position > first:  # backwards, so that they start in the order they were added
        position -= 1
        successor = program.successors[position]
        if not is_last_predecessor(run, successor, outcome):
            continue
        if is_wanted(pool, TASK_READY):
            record_ready(pool, worker, run, successor)
        route = program.routes[successor]
        if route != TO_WORKERS and not (FREE_THREADED and route == TO_LANE and run.python_is_stolen != 0):
            send(pool, route, item_of(run, successor))
            continue
        if kept != EMPTY:
            push(worker.deque, kept)
            shared = True
        kept = item_of(run, successor)
    if shared:
        wake_one(pool.idlers)
    return kept


@compiled
def _claim_roots(pool: Pool, worker: Worker, run: Run) -> int:
    """Takes a batch and returns its first. The ROOTS item goes in under the batch, where a thief finds it first."""
    program = run.program
    first = run.next_worker_root
    end = first + ROOT_BATCH
    if end < worker_roots_end(run):
        run.next_worker_root = end
        push(worker.deque, item_of(run, ROOTS))
    else:
        end = worker_roots_end(run)
    for position in range(end - 1, first, -1):
        push(worker.deque, item_of(run, program.roots[position]))
    if end - first > 1:
        wake_one(pool.idlers)
    return item_of(run, program.roots[first])


@inlined
def _others_are_waiting(pool: Pool, worker: Worker) -> bool:
    unattended = pool.lane.servers.load(RELAXED) == 0 and lane_has_work(pool.lane)
    return unattended or is_waiting(pool.inbox) or worker.retired.load(RELAXED) != 0


@inlined
def _is_outranked(pool: Pool, worker: Worker, run: Run) -> bool:
    """The lane's tasks go before stolen Python tasks, which are slow enough that a look after each costs nothing."""
    if not FREE_THREADED or run.python_is_stolen == 0:
        return False
    return lane_has_work(pool.lane) or worker.retired.load(RELAXED) != 0


@inlined
def _run_own_tasks(pool: Pool, worker: Worker, run: Run, item: int) -> bool:
    """Runs `item`, and goes on with this worker's own tasks of the same run. Returns whether that ended the pass."""
    finished = 0  # subtracted at the end, so that workers don't fight over the run's counter
    while True:
        if task_of(item) == ROOTS:
            item = _claim_roots(pool, worker, run)
        task = task_of(item)
        outcome = _execute(pool, worker, run, task)
        if FREE_THREADED and outcome == RUNNING:
            if finished == 0:  # so nothing keeps the run from being gone
                return False
            break
        run.progress[task].store(outcome, RELEASE)
        if is_watched(run, task):
            enter_python(pool, worker)
            notify(pool.hooks.on_watched, run.owner, task, pool.hooks.none)
            leave_python(pool, worker)
        item = _ready_successors(pool, worker, run, task, outcome)
        finished += 1
        if item == EMPTY:
            item = pop(worker.deque)
            if item == EMPTY:
                break
        is_over = item >> 32 != run.slot or _is_outranked(pool, worker, run)
        if is_over or (finished % SLICE == 0 and _others_are_waiting(pool, worker)):
            push(worker.deque, item)
            wake_one(pool.idlers)
            break
    return ends_run(run, finished)


@compiled
def run_compiled_tasks(pool: Pool, worker: Worker, item: int) -> None:
    """A loop of compiled tasks stays on this worker from pass to pass, with no GIL, until other work is waiting."""
    run = run_of(pool, item)
    while _run_own_tasks(pool, worker, run, item):
        if address_of(run.passes) == 0 or run.passes.value_count != 0 or not repeats(pool, run):
            if not hands_over(run):
                enter_python(pool, worker)
                end_pass(pool, run, False)
                leave_python(pool, worker)
            return
        rewind(run)
        item = item_of(run, ROOTS)
        if has_items(worker.deque) or _others_are_waiting(pool, worker):
            send(pool, TO_WORKERS, item)
            return
