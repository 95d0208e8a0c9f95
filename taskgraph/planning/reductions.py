"""Rewrites a graph so that accumulations with `combine=` run side by side, each into a private array.

A *reduction* is an unbroken series of such accumulations into one array. It gains tasks of its own, which are ordinary
ones, so devices, other processes and pipelined runs need to know nothing of it:

    start_reduction(update(x)) ─┬─▶ count(privates[OWN]) ──────────────────────────┬─▶ combine(update(x))
                                ├─▶ count(privates[OWN]) ──────────────────────────┤
                                └─▶ private_array ─▶ bump(accumulate(it), on="gpu") ┘

A task that stays on the CPU workers takes its thread's array as it starts. Any other must name its data in advance, so
such tasks are dealt out among as many arrays as they have places to run, and take turns at each.

The user's tasks keep their numbers. The new ones come after them, and `sequence` says where they belong.
"""

import copy
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, SimpleNamespace
from typing import Any, cast

import numpy as np

from taskgraph.access import Access
from taskgraph.graph import insertion
from taskgraph.graph.arguments import Operand
from taskgraph.graph.marks import Reducer
from taskgraph.graph.options import DEFAULTS
from taskgraph.graph.parts import Part, identity
from taskgraph.graph.regions import address_of
from taskgraph.graph.table import Columns, Table
from taskgraph.graph.task import Owner, Task
from taskgraph.inference.conflicts import infer
from taskgraph.planning import private_arrays
from taskgraph.planning.plan import Plan

# For a task: the places that it may run in, and how many of them there are. None if it stays on the CPU workers.
Places = Callable[[int], tuple[Hashable, int] | None]

_READ, _UPDATE = Access.READ, Access.UPDATE
_ON_CPU = DEFAULTS._replace(on=("cpu",))


@dataclass
class Reduction:
    reducer: Reducer
    form: Hashable  # of the view that it accumulates into
    members: list[tuple[int, int]] = field(default_factory=list)  # a call, and the position of its operand
    values: list[tuple[int, int | None]] = field(default_factory=list)  # operators that return it, and as which item
    start: int = -1  # the task whose value is its `Privates`


class Rewritten(Table):
    __slots__ = ("sequence", "source", "source_size")


def with_private_arrays(plan: Plan, places: Places) -> Plan:
    source = plan.table
    table = Rewritten()
    for name in Columns.__slots__ + Table.__slots__:
        setattr(table, name, copy.copy(value) if isinstance(value := getattr(source, name), list | dict) else value)
    graph = cast(Owner, SimpleNamespace(name=plan.graph_name, _table=table, _plan=None))
    reductions = list(_reductions(plan))
    before: dict[int, list[int]] = {}  # the new tasks, by the call that they come before or after
    after: dict[int, list[int]] = {}
    for reduction in reductions:
        *opening, closing = _add_tasks(graph, reduction, places)
        before.setdefault(reduction.members[0][0], []).extend(opening)
        after.setdefault(reduction.members[-1][0], []).append(closing)
    # Each constant must have one operand, in the same order.
    constants, table.constants = table.constants, []
    for position, operand in enumerate(table.operands):
        if operand < 0:
            table.constants.append(constants[~operand])
            table.operands[position] = -len(table.constants)
    table.source, table.source_size = source, plan.task_count
    table.sequence = [
        task
        for call in range(plan.call_count)
        for task in (*before.get(call, ()), *source.tasks_of(call), *after.get(call, ()))
    ]
    rewritten = Plan(graph)
    rewritten.has_reducers, rewritten.reductions = False, reductions
    rewritten.compiled_code = vars(plan).setdefault("compiled_code", [])  # so that `recompile()` ends both
    return rewritten


def _reductions(plan: Plan) -> Iterator[Reduction]:
    table = plan.table
    rows = [
        (call, position, target)
        for call in range(plan.call_count)
        for position in table.positions(call)
        for target in plan.uses.targets(position)
    ]
    tasks = [table.tasks_of(call)[0] for call, _, _ in rows]
    accesses = [table.marks.get(position, _READ) for _, position, _ in rows]
    series = infer(tasks, [target for _, _, target in rows], accesses, plan.task_count).series
    last_rows = {position: row for row, (_, position, _) in enumerate(rows) if accesses[row] is Access.ACCUMULATE}
    unfinished: dict[int, Reduction] = {}  # by series
    for position, row in last_rows.items():  # a tensor has a row for itself, and then one for its memory
        call, _, target = rows[row]
        reducer, current = table.details.get(position), unfinished.pop(series[row], None)
        if type(reducer) is not Reducer or not _may_be_private(plan, call, position):
            continue
        operand = table.operands[position]
        form: Any = (
            identity(Part(operand, table.keys.get(position, ())))
            if operand >= 0
            else (type(table.constants[~operand]), address_of(target), target.shape, target.strides, target.dtype)
        )
        if current is None or current.form != form or not _are_alike(current.reducer, reducer):
            current = Reduction(reducer, form)
            yield current
        current.members.append((call, position))
        if series[row] >= 0:
            unfinished[series[row]] = current


def _may_be_private(plan: Plan, call: int, position: int) -> bool:
    """False if the task returns the array or a view of it to another task, which must then get the real array."""
    table = plan.table
    task = table.tasks_of(call)[0]
    return task not in table.borrowed and not (plan.consumers[task] and position in table.aliases.get(task, ()))


def _are_alike(a: Reducer, b: Reducer) -> bool:
    is_same = a.identity is b.identity or (
        np.isscalar(a.identity) and np.isscalar(b.identity) and a.identity == b.identity
    )
    return bool(is_same and _is_same_function(a.combine, b.combine))


def _is_same_function(a: Any, b: Any) -> bool:
    """Compares code as well as identity, since a lambda that is written in a loop is a new object each time."""
    if type(a) is FunctionType is type(b) and a.__code__ is b.__code__:
        return not (a.__closure__ or a.__defaults__ or a.__kwdefaults__) or a is b
    return bool(a == b)


def _add_tasks(graph: Owner, reduction: Reduction, places: Places) -> list[int]:
    """Adds the tasks that start and combine a reduction, and returns them. Points its members at private arrays."""
    table = graph._table
    first_call, first_position = reduction.members[0]
    site = table.caller_code[first_call], table.caller_offset[first_call]
    priority = max(table.options.get(call, DEFAULTS).priority for call, _ in reduction.members)
    added: list[int] = []

    def add(function: Callable[..., Any], *operands: Operand, keep: bool = False) -> Task:
        call = insertion.Call(function, operands, None, _ON_CPU._replace(keep=keep, priority=priority))
        task = insertion.record_task(graph, call, site)
        added.append(task._index)
        return task

    for call, position in reduction.members:
        del table.details[position]
        if position in (outputs := table.aliases.get(task := table.tasks_of(call)[0], ())):
            reduction.values.append((task, outputs.index(position) if len(outputs) > 1 else None))
    value, _, keys = insertion.operand_at(table, first_position, graph)
    # As an update, so that nothing else uses the array until it is combined, and no device keeps a copy of it.
    target = value, _UPDATE, keys
    settings = (reduction.reducer, _READ, ()), (bool(reduction.values), _READ, ())
    start = add(private_arrays.start_reduction, target, *settings, keep=True)
    reduction.start = start._index

    pools: dict[Hashable, deque[Task]] = {}
    for call, position in reduction.members:
        table.keys.pop(position, None)
        if (where := places(table.tasks_of(call)[0])) is None:
            table.operands[position], table.keys[position] = start._index, (private_arrays.OWN,)
            table.options[call] = table.options.get(call, DEFAULTS)._replace(on=("cpu",))
            del table.marks[position]
            continue
        pool = pools.setdefault(where[0], deque())
        pool.append(add(private_arrays.private_array, (start, _READ, ())) if len(pool) < where[1] else pool.popleft())
        table.operands[position] = pool[-1]._index
    arrays = [(array, _READ, ()) for pool in pools.values() for array in pool]
    add(private_arrays.combine, target, (start, _UPDATE, ()), *arrays)
    return added
