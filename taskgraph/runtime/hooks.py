"""What the compiled workers call back. Each hook takes an execution, a task and a value."""

from collections.abc import Callable
from ctypes import addressof
from typing import Any

import numpy as np

from taskgraph.core import state
from taskgraph.errors import RaceError
from taskgraph.graph.op import Op
from taskgraph.graph.task import Item, Task
from taskgraph.planning.fusion import composes
from taskgraph.runtime.continuation import continue_as
from taskgraph.runtime.cpu_fusion import LEAST_BUILT_IN_SIZE, Deferred, deferrable
from taskgraph.runtime.execution import Execution

_PARKED = object()


def call_managed(execution: Execution, task: int, _: None) -> Any:
    plan = execution.plan
    if not (plan.locks or execution.program.needs) or not plan.contends(task):
        return _PARKED if _goes_remote(execution, task) else _call_with_retries(execution, task)
    if not execution.acquire(task) or _goes_remote(execution, task):
        return _PARKED
    outcome = state.FAILED
    try:
        result = _call_with_retries(execution, task)
        outcome = state.RUNNING if type(result) in (Task, Item) else state.DONE
    finally:
        execution.release_resources(task, outcome)
    return result


def _goes_remote(execution: Execution, task: int) -> bool:
    if task in execution.program.awaited:
        from taskgraph.runtime.coroutines.awaiter import Awaiter

        execution.pool.awaiter = awaiter = execution.pool.service(Awaiter)
        awaiter.start(execution, task, _call)
        return True
    cluster, processes = execution.pool.cluster, execution.pool.processes
    if processes is not None and processes.takes(execution, task):
        return True
    return cluster is not None and cluster.takes(execution, task)


def _call_with_retries(execution: Execution, task: int) -> Any:
    if execution.pool.emitter is not None:
        execution.pool.emitter.started(execution, task, "cpu:0")
    while True:
        try:
            checker = execution.submission.checker
            if checker is None:
                return _call(execution, task)
            return checker.call(execution, task, execution.submission.callers, _call)
        except Exception as error:
            if isinstance(error, RaceError) or not execution.may_retry(task, error):
                raise


def _call(execution: Execution, task: int) -> Any:
    plan = execution.plan
    call = plan.call_of[task]
    function = (execution.program.callers or plan.table.functions)[call]
    if type(function) is Op:
        given = execution.arguments(task)
        if function.plain is not None:
            return _call_numpy(execution, task, function, function.plain, given)
        if composes(function):
            bound = Deferred(task, function, given)
            if _may_defer(execution, bound):
                if not function.builtin:  # or the group's last task would get the blame
                    function.step.check_numbers(bound.arguments)
                return bound
            if bound.earlier:
                if group := bound.compute(execution.pool.host):
                    execution.note_fused([group])
                return bound.value
            arguments, value = bound.arguments, bound.value
        else:
            arguments, value = function.bind(given)
        kernel = execution.pool.host.kernel(function, arguments)
        if execution.routing is None or not execution.is_timed:
            kernel(*arguments)
        else:
            execution.submission.devices.run_on_host(execution, task, kernel, arguments, value)
        return value
    first = plan.first_of_group[call]
    return function(*execution.operands(task)) if first < 0 else function(task - first, *execution.operands(task))


def _call_numpy(execution: Execution, task: int, op: Op, call: Callable[..., Any], given: list[Any]) -> Any:
    """On the CPU one of NumPy's functions is the plain call. Placement still needs its time, and word of its end."""
    if execution.routing is None or not execution.is_timed:
        return call(*given)
    try:
        arguments, outputs = op.bind(given)
    except Exception:  # no device takes these arguments, so there is no choice to learn about
        arguments = None
    if arguments is None:
        return call(*given)
    results: list[Any] = []
    execution.submission.devices.run_on_host(
        execution, task, lambda *_: results.append(call(*given)), arguments, outputs
    )
    return results[0]


def _may_defer(execution: Execution, bound: Deferred) -> bool:
    plan, task = execution.plan, bound.task
    if not plan.consumers[task] or (bound.op.builtin and bound.value.size < LEAST_BUILT_IN_SIZE):
        return False
    if execution.submission.checker is not None or execution.pool.cluster is not None:
        return False
    if execution.reservations is not None:  # a later run could overwrite what the step has yet to read
        return False
    tasks = plan.cache.get(execution.program)
    if tasks is None:
        offloaded = () if execution.routing is None else execution.routing.choices.candidates
        tasks = plan.cache[execution.program] = deferrable(plan, offloaded)
    return task in tasks and execution.uses[task] == plan.consumers[task] and bound.is_plain


def _on_failure(execution: Execution, task: int, error: BaseException) -> None:
    execution.note_failure(task, error, "cpu:0")


def _on_end(execution: Execution, task: int, _: None) -> None:
    execution.end()


def _on_watched(execution: Execution, task: int, _: None) -> None:
    execution.watcher.ended(task)


def _offer_gil(execution: None, task: int, _: None) -> None:
    pass


_HOOKS = state.Hooks.C(
    call_managed=id(call_managed),
    on_failure=id(_on_failure),
    on_continuation=id(continue_as),
    on_end=id(_on_end),
    on_watched=id(_on_watched),
    offer_gil=id(_offer_gil),
    parked=id(_PARKED),
    task_type=id(Task),
    item_type=id(Item),
    none=id(None),
    false=id(False),
    numpy_false=id(np.False_),
)
ADDRESS = addressof(_HOOKS)
