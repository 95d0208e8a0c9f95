"""What is known in advance of a plan's process tasks."""

import sys
from collections import Counter
from types import BuiltinFunctionType, FunctionType
from typing import Any

import cloudpickle

from taskgraph.device.processes import NAMES
from taskgraph.graph.op import Op
from taskgraph.planning.plan import Plan

_SMALL = frozenset({int, float, bool, type(None)})


class Calls:
    """It lives in a program of the plan, so it holds no reference to the plan."""

    def __init__(self, plan: Plan) -> None:
        table, tasks = plan.table, plan.process_tasks
        self.task_ns = float("inf")  # what a task has lately taken, with its share of its batch's costs
        self.functions: list[Any] = [None] * plan.task_count
        self.arguments: list[Any] = [None] * plan.task_count  # None unless all are constants, passed as they are
        self.jobs: set[int] = set()  # the tasks with marks, keys, keywords or containers
        self.plain: set[int] = set()  # those that the standard pickler, which is much the quickest, can send
        self.timeouts = {task: options.timeout for task, options in tasks.items() if options.timeout is not None}
        self.priorities = {task: options.priority for task, options in tasks.items() if options.priority}
        is_intricate, importable = table.marks or table.keys or table.layouts, {}
        for task in tasks:
            call = plan.call_of[task]
            self.functions[task] = function = table.functions[call]
            operands = table.operands[table.operand_bounds[call] : table.operand_bounds[call + 1]]
            if is_intricate and (call in table.layouts or _has_marks_or_keys(plan, table.positions(call))):
                self.jobs.add(task)
            elif not operands or max(operands) < 0:
                self.arguments[task] = arguments = tuple([table.constants[~operand] for operand in operands])
                if id(function) not in importable:
                    importable[id(function)] = _is_importable(function)
                if importable[id(function)] and _SMALL.issuperset(map(type, arguments)):
                    self.plain.add(task)
        self.staying = _staying(plan)
        self.followers = _followers(plan)


def _has_marks_or_keys(plan: Plan, positions: Any) -> bool:
    return any(at in plan.table.marks or at in plan.table.keys for at in positions)


def _is_importable(function: Any) -> bool:
    if type(function) not in (FunctionType, BuiltinFunctionType) or cloudpickle.list_registry_pickle_by_value():
        return False
    module = sys.modules.get(function.__module__) if function.__module__ != "__main__" else None
    return getattr(module, function.__qualname__, None) is function


def _staying(plan: Plan) -> set[int]:
    """The tasks whose values only process tasks take, whole and unmarked, so that the parent needn't unpickle them."""
    table, tasks = plan.table, plan.process_tasks
    staying = {task for task, options in tasks.items() if plan.consumers[task] and not options.keep}
    for call in range(plan.call_count) if staying else ():
        options = tasks.get(next(iter(table.tasks_of(call)), -1))
        is_remote = options and NAMES.issuperset(options.on or ()) and type(table.functions[call]) is not Op
        for at in table.positions(call):
            if not is_remote or _has_marks_or_keys(plan, [at]):
                staying.discard(table.operands[at])
    return staying


def _followers(plan: Plan) -> dict[int, list[tuple[int, int]]]:
    """By task: its successors that can go straight to a process, each with its number of edges from that task."""
    direct, bounds = plan.direct_process_tasks(), plan.successor_bounds
    followers = {
        task: [pair for pair in Counter(plan.successors(task)).items() if pair[0] in direct]
        for task in plan.process_tasks
        if bounds[task] < bounds[task + 1]
    }
    return {task: pairs for task, pairs in followers.items() if pairs}
