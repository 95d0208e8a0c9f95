"""Running `@njit` tasks with no GIL. A worker keeps one readied successor for itself and lets the rest be stolen."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from taskgraph.core.atomics import RELAXED, RELEASE
from taskgraph.core.callbacks import enter_python, leave_python, notify, report_end, report_failure
from taskgraph.core.dependencies import begin_task, ends_run, is_last_predecessor, is_watched, send
from taskgraph.core.deque import EMPTY, pop, push
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.lane import lane_has_work
from taskgraph.core.layout import Array
from taskgraph.core.parking import wake_one
from taskgraph.core.pointers import BYTES, WORD
from taskgraph.core.queue import is_waiting
from taskgraph.core.recording import is_observed, is_wanted, record_finish, record_ready, record_start
from taskgraph.core.ring import TASK_READY
from taskgraph.core.state import (
    COMPILED,
    DONE,
    FAILED,
    JOIN,
    MAX_COMPILED_OPERANDS,
    ROOTS,
    RUNNING,
    TO_WORKERS,
    Pool,
    Run,
    Worker,
    item_of,
    run_of,
    task_of,
)
from taskgraph.core.system import stack_words

TRAMPOLINE = ir.FunctionType(WORD, [WORD, BYTES])  # (the function's address, its arguments) -> 0, or 1 if it raised
ROOT_BATCH = 256
SLICE = 64  # tasks between looks at what else is waiting


@intrinsic
def _jump(typingctx: Any, trampoline: Any, function: Any, words: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], TRAMPOLINE.as_pointer()), args[1:])

    return types.int64(trampoline, function, words), emit


jump: Callable[[int, int, Array[int]], int] = _jump


@inlined
def call_compiled(run: Run, task: int) -> bool:
    """Returns False if the function raised; the exception is then this thread's current one."""
    program = run.program
    call = program.call_of[task]
    words = stack_words(MAX_COMPILED_OPERANDS)
    count = 0
    if program.first_of_group[call] >= 0:
        words[0] = task - program.first_of_group[call]
        count = 1
    position, end = program.operand_bounds[call], program.operand_bounds[call + 1]
    while position < end:
        operand = program.operands[position]
        words[count] = run.scalars[operand] if operand >= 0 else program.constant_words[~operand]
        count += 1
        position += 1
    if jump(program.trampolines[call], program.machine_code[call], words) != 0:
        return False
    if program.kinds[task] != COMPILED:
        run.scalars[task] = words[0]
    return True


@inlined
def _execute(pool: Pool, worker: Worker, run: Run, task: int) -> int:
    """Returns the state that the task ends in."""
    state = begin_task(run, task)
    if state != RUNNING:
        return state
    if run.program.kinds[task] == JOIN:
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
        if program.routes[successor] != TO_WORKERS:
            send(pool, program.routes[successor], item_of(run, successor))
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
    if end < program.worker_roots_end:
        run.next_worker_root = end
        push(worker.deque, item_of(run, ROOTS))
    else:
        end = program.worker_roots_end
    for position in range(end - 1, first, -1):
        push(worker.deque, item_of(run, program.roots[position]))
    if end - first > 1:
        wake_one(pool.idlers)
    return item_of(run, program.roots[first])


@inlined
def _others_are_waiting(pool: Pool, worker: Worker) -> bool:
    unattended = pool.lane.holders.load(RELAXED) == 0 and lane_has_work(pool.lane)
    return unattended or is_waiting(pool.inbox) or worker.retired.load(RELAXED) != 0


@compiled
def run_compiled_tasks(pool: Pool, worker: Worker, item: int) -> None:
    """Runs `item`, and goes on with this worker's own tasks of the same run."""
    run = run_of(pool, item)
    finished = 0  # subtracted at the end, so that workers don't fight over the run's counter
    while True:
        if task_of(item) == ROOTS:
            item = _claim_roots(pool, worker, run)
        task = task_of(item)
        outcome = _execute(pool, worker, run, task)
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
        if item >> 32 != run.slot or (finished % SLICE == 0 and _others_are_waiting(pool, worker)):
            push(worker.deque, item)
            wake_one(pool.idlers)
            break
    if ends_run(run, finished):
        enter_python(pool, worker)
        report_end(pool, run)
        leave_python(pool, worker)
