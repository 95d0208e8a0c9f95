"""Calling one Python task, and finishing a task of the lane. All but `run_stolen_task` need the GIL."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from taskgraph.core import cpython
from taskgraph.core.atomics import ACQ_REL, RELAXED, RELEASE
from taskgraph.core.callbacks import call_hook, notify, report_failure
from taskgraph.core.compiled_call import call_compiled
from taskgraph.core.cpython import FREE_THREADED, NULL, Object
from taskgraph.core.dependencies import begin_task, ends_run, is_last_predecessor, is_watched, send, wake_for_lane
from taskgraph.core.event_writing import is_observed, is_wanted, record_finish, record_ready_with_gil, record_start
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.lane import lane_has_work, push_ready
from taskgraph.core.pointers import address_of
from taskgraph.core.ring import TASK_READY
from taskgraph.core.runs import end_pass
from taskgraph.core.state import (
    COMPILED_BOOL,
    COMPILED_FLOAT,
    COMPILED_INT,
    DONE,
    FAILED,
    JOIN,
    LANE_JOIN,
    MANAGED,
    PYTHON,
    RUNNING,
    TO_LANE,
    Pool,
    Run,
    Worker,
    item_of,
)
from taskgraph.core.system import reallocate


@intrinsic
def _as_float(typingctx: Any, word: Any) -> Any:
    return types.float64(word), lambda context, builder, signature, args: builder.bitcast(args[0], ir.DoubleType())


as_float: Callable[[int], float] = _as_float


@inlined
def run_lane_task(pool: Pool, worker: Worker, run: Run, task: int) -> None:
    outcome = begin_task(run, task)
    if outcome == RUNNING:
        kind = run.program.kinds[task]
        if kind >= PYTHON:
            outcome = _run_python(pool, worker, run, task, kind)
        elif kind == JOIN or kind == LANE_JOIN:  # noqa: SIM109
            outcome = DONE
        else:
            outcome = _run_compiled(pool, worker, run, task)
    if outcome != RUNNING and finish_task(pool, run, task, outcome):
        end_pass(pool, run, True)


@compiled
def run_stolen_task(pool: Pool, worker: Worker, run: Run, task: int) -> int:
    """A Python task from a deque. Returns its state, as `_run_python` does. The caller readies its successors."""
    cpython.take_gil(worker.thread_state)
    outcome = begin_task(run, task)
    if outcome == RUNNING:
        outcome = _run_python(pool, worker, run, task, run.program.kinds[task])
    if outcome != RUNNING:
        release_operands(pool, run, run.program.call_of[task])
    # An object that another thread has dropped is freed only when the thread that made it next enters Python code.
    notify(pool.hooks.offer_gil, pool.hooks.none, 0, pool.hooks.none)
    worker.thread_state = cpython.release_gil()
    if lane_has_work(pool.lane):  # the task may have put it there
        wake_for_lane(pool)
    return outcome


@inlined
def _run_python(pool: Pool, worker: Worker, run: Run, task: int, kind: int) -> int:
    """Returns the task's state. If that is RUNNING, someone else will finish it, and the run may already be gone."""
    hooks = pool.hooks
    worker.current_owner, worker.current_task = run.owner, task
    start_ns = record_start(pool, worker, run, task, True) if is_observed(pool, run) else 0
    context = cpython.copy_context(run.context)
    result = NULL
    if context != NULL:
        cpython.enter_context(context)
        if kind == MANAGED:
            result = call_hook(hooks.call_managed, run.owner, task, hooks.none)
        else:
            result = _call_function(pool, worker, run, task)
        cpython.exit_context(context)
        cpython.decref(context)
    worker.current_owner = NULL
    if result == hooks.parked:
        worker.observed_run = 0
        cpython.decref(result)
        return RUNNING
    if result == NULL:
        report_failure(pool, run, task)
    if start_ns != 0 or is_observed(pool, run):
        record_finish(pool, worker, run, task, start_ns, result == NULL, True)
    if result == NULL:
        return FAILED
    if cpython.type_of(result) == hooks.task_type or cpython.type_of(result) == hooks.item_type:
        notify(hooks.on_continuation, run.owner, task, result)
        cpython.decref(result)
        return RUNNING
    cpython.set_list_item(run.values, task, result)
    return DONE


@inlined
def _call_function(pool: Pool, worker: Worker, run: Run, task: int) -> Object:
    """The arguments are borrowed, unless FREE_THREADED: a value isn't dropped until its consumers have finished."""
    program = run.program
    call = program.call_of[task]
    position, end = program.operand_bounds[call], program.operand_bounds[call + 1]
    if end - position >= worker.argument_capacity:
        worker.argument_capacity = 2 * (end - position) + 16
        worker.arguments = reallocate(address_of(worker.arguments), 8 * worker.argument_capacity)  # type: ignore[assignment]
    arguments, count, index = worker.arguments, 0, NULL
    if program.first_of_group[call] >= 0:
        arguments[0] = index = cpython.new_int(task - program.first_of_group[call])
        count = 1
    while position < end:
        operand = program.operands[position]
        if operand < 0:
            arguments[count] = cpython.list_item(run.constants, ~operand)
        elif COMPILED_INT <= program.kinds[operand] <= COMPILED_BOOL:
            arguments[count] = _boxed(pool, run, operand)
        else:
            arguments[count] = cpython.list_item(run.values, operand)
        count += 1
        position += 1
    function = cpython.list_item(run.functions, call)
    result = cpython.call(function, arguments, count, NULL)
    if FREE_THREADED:
        cpython.decref(function)
        for argument in range(count):
            cpython.decref(arguments[argument])
    elif index != NULL:
        cpython.decref(index)
    return result


@inlined
def _boxed(pool: Pool, run: Run, task: int) -> Object:
    """A compiled task's result as a Python object, with a reference like that of `list_item`."""
    if FREE_THREADED:
        return _new_number(run, task)
    if cpython.list_item(run.values, task) == pool.hooks.none:  # only once: another worker may be borrowing it
        cpython.set_list_item(run.values, task, _new_number(run, task))
    return cpython.list_item(run.values, task)


@inlined
def _new_number(run: Run, task: int) -> Object:
    kind, word = run.program.kinds[task], run.scalars[task]
    if kind == COMPILED_INT:
        return cpython.new_int(word)
    return cpython.new_float(as_float(word)) if kind == COMPILED_FLOAT else cpython.new_bool(word)


@compiled
def _run_compiled(pool: Pool, worker: Worker, run: Run, task: int) -> int:
    """A compiled task of a ranked run."""
    start_ns = record_start(pool, worker, run, task, True) if is_observed(pool, run) else 0
    thread_state = cpython.release_gil()
    succeeded = call_compiled(run, task)
    cpython.take_gil(thread_state)
    if not succeeded:
        report_failure(pool, run, task)
    if start_ns != 0 or is_observed(pool, run):
        record_finish(pool, worker, run, task, start_ns, not succeeded, True)
    return DONE if succeeded else FAILED


@inlined
def finish_task(pool: Pool, run: Run, task: int, outcome: int) -> bool:
    """Drops the values that the task was the last to use, and readies its successors. Returns whether the run ended."""
    program = run.program
    if program.kinds[task] >= PYTHON:
        release_operands(pool, run, program.call_of[task])
    run.progress[task].store(outcome, RELEASE)
    if is_watched(run, task):
        notify(pool.hooks.on_watched, run.owner, task, pool.hooks.none)
    first, position = program.successor_bounds[task], program.successor_bounds[task + 1]
    while position > first:  # backwards, so that they start in the order they were added
        position -= 1
        successor = program.successors[position]
        if not is_last_predecessor(run, successor, outcome):
            continue
        if is_wanted(pool, TASK_READY):
            record_ready_with_gil(pool, run, successor)
        if program.routes[successor] == TO_LANE:
            push_ready(pool.lane, run, successor)
        else:
            send(pool, program.routes[successor], item_of(run, successor))
    return ends_run(run, 1)


@inlined
def release_operands(pool: Pool, run: Run, call: int) -> None:
    program = run.program
    position, end = program.operand_bounds[call], program.operand_bounds[call + 1]
    while position < end:
        operand = program.operands[position]
        position += 1
        if operand >= 0 and _is_last_use(run, operand):
            cpython.incref(pool.hooks.none)
            cpython.set_list_item(run.values, operand, pool.hooks.none)


@inlined
def _is_last_use(run: Run, task: int) -> bool:
    uses = run.uses[task]
    if FREE_THREADED:
        return uses.fetch_add(-1, ACQ_REL) == 1
    left = uses.load(RELAXED) - 1
    uses.store(left, RELAXED)
    return left == 0
