"""Calling one task of the lane, and finishing it. Everything here needs the GIL."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from taskgraph.core import cpython
from taskgraph.core.atomics import RELEASE
from taskgraph.core.callbacks import call_hook, notify, report_end, report_failure
from taskgraph.core.compiled_tasks import call_compiled
from taskgraph.core.cpython import NULL, Object
from taskgraph.core.dependencies import begin_task, ends_run, is_last_predecessor, is_watched, send
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.lane import push_ready
from taskgraph.core.pointers import address_of
from taskgraph.core.recording import is_observed, is_wanted, record_finish, record_ready_with_gil, record_start
from taskgraph.core.ring import TASK_READY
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
        report_end(pool, run)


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
    """The arguments are borrowed: a value isn't dropped until its consumers have finished."""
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
        else:
            if COMPILED_INT <= program.kinds[operand] <= COMPILED_BOOL:
                _box(pool, run, operand)
            arguments[count] = cpython.list_item(run.values, operand)
        count += 1
        position += 1
    result = cpython.call(cpython.list_item(run.functions, call), arguments, count, NULL)
    if index != NULL:
        cpython.decref(index)
    return result


@compiled
def _box(pool: Pool, run: Run, task: int) -> None:
    """Makes a Python object of a compiled task's result, once: another worker may be borrowing it."""
    if cpython.list_item(run.values, task) != pool.hooks.none:
        return
    kind, word = run.program.kinds[task], run.scalars[task]
    if kind == COMPILED_INT:
        value = cpython.new_int(word)
    elif kind == COMPILED_FLOAT:
        value = cpython.new_float(as_float(word))
    else:
        value = cpython.new_bool(word)
    cpython.set_list_item(run.values, task, value)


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
        if operand >= 0:
            run.uses[operand] -= 1
            if run.uses[operand] == 0:
                cpython.incref(pool.hooks.none)
                cpython.set_list_item(run.values, operand, pool.hooks.none)
