"""A task that returns a Task of another graph continues as that graph, and blocks no thread meanwhile.

When the task that gives a continuation its value continues in turn, and nothing else waits for it, the new graph joins
the same `Continuation` and the old one is free to end. So a loop takes constant memory.
"""

from typing import Any

from taskgraph.core import entry
from taskgraph.core.state import DONE, FAILED
from taskgraph.errors import GraphError
from taskgraph.graph.arguments import pick
from taskgraph.graph.inclusion import check_input_names
from taskgraph.graph.task import Item, Task
from taskgraph.planning.plan import plan_of
from taskgraph.runtime import reductions
from taskgraph.runtime.execution import Execution

# A loop may run this far ahead of its earlier iterations' other tasks, which hold their graphs' memory.
_MOST_ITERATIONS_IN_FLIGHT = 16


class Continuation:
    __slots__ = ("children", "deferred", "execution", "outcome", "task", "value")

    def __init__(self, execution: Execution, task: int) -> None:
        self.execution = execution
        self.task = task
        self.children = 0  # executions that haven't ended
        self.deferred: Execution | None = None  # the next child, unstarted while too many others are running
        self.outcome = DONE
        self.value: Any = None

    def child_ended(self, child: Execution) -> Execution | None:
        """Returns the continued task's execution, if that has now ended too."""
        execution, outcome = self.execution, child.outcome
        if child.result is not None and outcome == DONE:
            task, keys = child.result
            try:
                self.value = pick(child.value(task), keys)
            except BaseException as error:
                execution.note_failure(self.task, error, "cpu:0")
                outcome = FAILED
        with execution.submission.lock:
            if outcome != DONE and self.outcome != FAILED:
                self.outcome = outcome
            self.children -= 1
            deferred, self.deferred = self.deferred, None
            if deferred is not None:
                deferred.start(entry.FIRST)
            if self.children:
                return None
        if self.outcome == DONE:
            execution.values[self.task] = self.value
        elif self.outcome == FAILED:
            execution.failed = True
        return execution if execution.complete(self.task, self.outcome) else None


def continue_as(execution: Execution, task: int, returned: Task | Item) -> None:
    """Called on the worker that ran `task`, which then goes on to serve the lane."""
    result, keys = (returned, ()) if isinstance(returned, Task) else (returned._task, returned._keys)
    plan, awaited = execution.plan, execution.result
    graph, submission = result._graph, execution.submission
    is_last = plan.successor_bounds[task] == plan.successor_bounds[task + 1] and plan.call_of[task] not in plan.locks
    continuation = execution.continuation if awaited is not None and awaited[0] == task and is_last else None
    is_tail = continuation is not None
    try:
        if plan.reductions:
            reductions.give_away(plan, execution.values, task)
        if graph._table is plan.table or graph._table is plan.table.source:
            raise GraphError(f"it returned {result!r}, of its own graph; to continue, return a Task of a new Graph")
        if graph._table.inputs:
            check_input_names(graph.name, graph._table.inputs, {})
        child_plan = plan_of(graph)
        if child_plan.has_reducers:
            child_plan = reductions.plan_for(child_plan, execution.pool, submission.runtime._devices_on_demand)
        holds = submission.runtime._active_runs.holds
        if submission.plan.is_pipelined:  # it may have a hold of its own
            holds += tuple(hold for hold in submission.holds if hold not in holds)
        prepared = submission.runtime._prepare(child_plan, submission.callers, holds, {})
        child = Execution(submission, child_plan, prepared, execution.depth + (not is_tail))
    except BaseException as error:
        execution.fail(task, error, "cpu:0")
        return

    child.want(result._index)
    if continuation is not None and awaited is not None:
        keys += awaited[1]
        execution.result = None
    else:
        continuation = Continuation(execution, task)
    child.continuation, child.result = continuation, (result._index, keys)
    child.spawner = execution.first_task + task
    if child.on_devices:
        submission.devices.inherit(child, execution.arrays(task))
    with submission.lock:
        continuation.children += 1
        if continuation.children > _MOST_ITERATIONS_IN_FLIGHT:
            continuation.deferred = child
        else:
            child.start(entry.FIRST)
    if is_tail and execution.complete(task, DONE):
        execution.end()
