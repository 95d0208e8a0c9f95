"""A graph compiled into arrays. A plan is immutable and cached, and knows nothing of any runtime."""

from array import array
from collections.abc import Container, Iterable, Sequence
from ctypes import addressof
from functools import cached_property
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.core import linking
from taskgraph.core.state import POISONED
from taskgraph.device.processes import NAMES, prefers_process
from taskgraph.errors import CycleError, GraphError
from taskgraph.graph.bulk import int32_array
from taskgraph.graph.marks import At, Reducer
from taskgraph.graph.op import Op
from taskgraph.graph.options import AWAITED, Options
from taskgraph.graph.regions import address_of
from taskgraph.graph.table import Table
from taskgraph.graph.task import Owner, Task
from taskgraph.graph.traversal import cycle_behind
from taskgraph.inference.ordering import UNORDERED, ordering_of
from taskgraph.inference.uses import Uses

MAX_EDGES = POISONED - 1  # a task's count of predecessors shares a word with that bit
_ZERO, _NULL = array("i", [0]), array("q", [0])
_LONGEST_CYCLE_SHOWN = 40
_ORDINARY = frozenset({FunctionType, BuiltinFunctionType, MethodType})
_ON_HOST = (None, ("cpu",), AWAITED)
_LARGEST_TEMPLATE = 64  # calls and operands
_MOST_TEMPLATES = 256
_templates: dict[tuple[int | None, ...], dict[str, Any]] = {}


def plan_of(graph: Owner) -> "Plan":
    """The graph's cached plan, or a new one. A cyclic graph has a plan too, so that it can be drawn."""
    plan: Plan | None = graph._plan
    if plan is not None:
        for dispatcher, version in plan.compiled_code:
            if code_version(dispatcher) is not version:
                break
        else:
            return plan
    plan = graph._plan = _from_template(graph) or Plan(graph)
    return plan


def _from_template(graph: Owner) -> "Plan | None":
    """Loops and recursions make the same few small graphs over and over, which differ only in functions and constants.

    So graphs with nothing but plain calls share their arrays and programs with the first graph of their shape.
    """
    table = graph._table
    if (
        len(table.operands) + len(table.functions) > _LARGEST_TEMPLATE
        or (table.marks or table.options or table.layouts or table.keys or table.details or table.has_coroutines)
        or (table.edge_before or table.groups or table.join_edges or table.inputs)
        or not _ORDINARY.issuperset(map(type, table.functions))
    ):
        return None
    shape = (*table.operands, None, *table.operand_bounds)
    template = _templates.get(shape)
    if template is None:
        if len(_templates) >= _MOST_TEMPLATES:
            _templates.clear()
        template = _templates[shape] = vars(Plan(graph)) | {"table": None}
    plan = Plan.__new__(Plan)
    plan.__dict__ = template.copy()
    plan.table, plan.graph_name = table, graph.name
    return plan


def code_version(dispatcher: Any) -> object:
    """The same object until a step's globals change, or until an `@njit` function's `recompile()`."""
    if type(dispatcher) is Op:
        return dispatcher.refresh()
    return next(iter(dispatcher.overloads.values()), None)


class Plan:
    """Tasks keep their numbers. Joins, which only collect edges, are numbered from `task_count` up to `size`."""

    timings: Iterable[Any] = ()  # the workers' events from the last run that timed its tasks
    is_pipelined = False  # a copy in which the calls that use data from outside take turns with other runs
    lockless: Container[int] = ()  # in such a copy: the calls that are in `locks` only for that
    compiled_code: Sequence[tuple[Any, object]] = ()  # its steps and the `@njit` functions that it calls, with versions
    has_reducers = False  # whether a mark has a `combine=`, for which a runtime rewrites the plan
    reductions: Sequence[Any] = ()  # of a plan that has been rewritten so

    def __init__(self, graph: Owner) -> None:
        self.table = table = graph._table  # it only grows, so the counts below make it a snapshot
        self.graph_name = graph.name
        self.call_count = calls = len(table.functions)
        self.task_count = tasks = calls + table.extra_tasks
        self.inputs = table.inputs.copy()
        self.has_writes = bool(table.marks)
        if table.details:
            self.has_reducers = Reducer in map(type, table.details.values())
        function_types = set(map(type, table.functions))
        self.has_ordinary_functions = function_types <= _ORDINARY
        self.may_leave_cpu = Op in function_types or (
            bool(table.options) and any(options.on not in _ON_HOST for options in table.options.values())
        )
        if Op in function_types:
            operators = {id(function): function for function in table.functions if type(function) is Op}.values()
            self.compiled_code = [(op, version) for op in operators if not op.plain and (version := op.refresh())]
        self.operands = int32_array(table.operands)
        self.operand_bounds = int32_array(table.operand_bounds)
        self.programs: dict[Any, Any] = {}  # for the CPU alone; those with devices belong to their routing

        ordered = table.marks or table.edge_before or table.groups
        before, after, joins, self.group_entries, self.locks = (
            ordering_of(table, tasks, calls) if ordered else UNORDERED
        )
        self.size = size = tasks + joins
        most_edges = len(before) + len(self.operands)
        groups, group_addresses = [], _NULL * calls
        for group in table.groups:
            most_edges += len(group.before)
            edges = len(group.before), address_of(group.before), address_of(group.after)
            groups.append(linking.Group.C(group.size, self.group_entries.get(group.call, 0), *edges))
            group_addresses[group.call] = addressof(groups[-1])
        if most_edges > MAX_EDGES:
            raise GraphError(f"a graph holds at most {MAX_EDGES:,} edges and arguments, and this has {most_edges:,}")

        self.call_of = _ZERO * size
        self.first_of_group = _ZERO * calls
        self.consumers = _ZERO * tasks
        self.in_degrees = _ZERO * size
        self.successor_bounds = _ZERO * (size + 1)
        self.successor_list = _ZERO * most_edges
        self.links = linking.Links.C(
            size,
            calls,
            self.operand_bounds.buffer_info()[0],
            self.operands.buffer_info()[0],
            group_addresses.buffer_info()[0],
            len(before),
            before.buffer_info()[0],
            after.buffer_info()[0],
            self.call_of.buffer_info()[0],
            self.first_of_group.buffer_info()[0],
            self.consumers.buffer_info()[0],
            self.in_degrees.buffer_info()[0],
            self.successor_bounds.buffer_info()[0],
            self.successor_list.buffer_info()[0],
        )
        self.cyclic = linking.link(addressof(self.links)) and len(self.topological_order()) < size

    def successors(self, task: int) -> Sequence[int]:
        """A successor appears once for each edge to it."""
        return self.successor_list[self.successor_bounds[task] : self.successor_bounds[task + 1]]

    def predecessors(self, task: int) -> Sequence[int]:
        bounds, sources = self._reversed
        return sources[bounds[task] : bounds[task + 1]].tolist()  # type: ignore[no-any-return]

    def edges(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Every edge, as (from, to), joins included."""
        counts = np.ediff1d(np.array(self.successor_bounds, np.int32))
        after = np.array(self.successor_list[: self.successor_bounds[-1]], np.int32)
        return np.repeat(np.arange(self.size, dtype=np.int32), counts), after

    def topological_order(self) -> Sequence[int]:
        """Leaves out the tasks on or behind a cycle."""
        waiting, order = self.in_degrees[:], _ZERO * self.size
        links = addressof(self.links)
        return order[: linking.sort_topologically(links, waiting.buffer_info()[0], order.buffer_info()[0])]

    def sources(self, task: int) -> list[int]:
        """The tasks whose values this task takes."""
        call = self.call_of[task]
        return [task for task in self.operands[self.operand_bounds[call] : self.operand_bounds[call + 1]] if task >= 0]

    def name(self, task: int) -> str:
        return self.table.name(task)

    def index_of(self, task: object, asker: str) -> int:
        """The number of a Task, or of a task's name. `asker` is "run" or "simulation", for the error message."""
        table = self.given_table
        if isinstance(task, Task):
            index = task._index if task._graph._table is table else None
        elif isinstance(task, str):
            index = table.find(task)
        else:
            raise TypeError(f"expected a Task or a task's name, not a {type(task).__name__}")
        if index is None or index >= (self.table.source_size or self.task_count):
            raise KeyError(f"{task!r} is not a task of this {asker} of {self.graph_name!r}")
        return index

    def options(self, task: int) -> Options:
        return self.table.options_of(task)

    @property
    def given_table(self) -> Table:
        """The table of the user's graph, even if this plan was rewritten for reductions."""
        return self.table if self.table.source is None else self.table.source

    def is_kept(self, task: int) -> bool:
        return self.consumers[task] == 0 or self.options(task).keep

    def contends(self, task: int) -> bool:
        """Whether the task must acquire something first: resources, or a lock on an accumulator or a store's chunks."""
        return self.options(task).needs is not None or self.call_of[task] in self.locks

    def stays_in_process(self, task: int) -> bool:
        """Whether a task that may run on the CPU must do so, because copying its data to another process is wrong.

        A copy of a value that borrows data would no longer share that data. And for a task with an `at=`, a copy of
        the whole would come back over what other tasks had written.
        """
        borrowed, details = self.table.borrowed, self.table.details
        if not ((borrowed or details) and self.has_writes and "cpu" in (self.options(task).on or ("cpu",))):
            return False
        if any(type(details.get(position)) is At for position in self.table.positions(self.call_of[task])):
            return True
        return (task in borrowed and self.consumers[task] > 0) or not borrowed.keys().isdisjoint(self.sources(task))

    def accesses(self, task: int) -> list[tuple[Any, Access]]:
        """Each target is an array, a `Part` of a task's value, an `Extent` of a store, or another object."""
        return self.uses.of_call(self.call_of[task])

    @cached_property
    def uses(self) -> Uses:
        return Uses(self.table, self.call_count)

    @cached_property
    def op_tasks(self) -> dict[int, Op]:
        functions = self.table.functions[: self.call_count]
        return {self._first_tasks[call]: fn for call, fn in enumerate(functions) if type(fn) is Op}

    @cached_property
    def scalar_tasks(self) -> frozenset[int]:
        """NumPy's functions that may run on a device, where a result with no axes is made as a 0-d array."""
        return frozenset(task for task, op in self.op_tasks.items() if op.gives_scalars)

    @cached_property
    def pinned_tasks(self) -> dict[int, tuple[str, ...]]:
        """The `on=` of each task whose `on=` names a device."""
        firsts, options = self._first_tasks, self.call_options()
        return {firsts[call]: each.on for call, each in options.items() if each.on is not None and each.on != AWAITED}

    @cached_property
    def _first_tasks(self) -> Sequence[int]:
        """The first task of each call."""
        calls = range(self.call_count)
        return [self.table.tasks_of(call).start for call in calls] if self.table.groups else calls

    @cached_property
    def process_tasks(self) -> dict[int, Options]:
        """The options of each task whose `on=` names the worker processes."""
        by_call, tasks_of = self.call_options(), self.table.tasks_of
        wanted = {on for on in {options.on for options in by_call.values()} if prefers_process(on)}
        return {tasks_of(call)[0]: options for call, options in by_call.items() if options.on in wanted}

    def direct_process_tasks(self) -> set[int]:
        """The `process_tasks` that can skip the worker threads: they have no other device, and nothing to acquire."""
        return {
            task
            for task, options in self.process_tasks.items()
            if options.needs is None and NAMES.issuperset(options.on or ()) and self.call_of[task] not in self.locks
        }

    def hold_code(self, dispatcher: Any) -> None:
        """Notes that a program has the address of a function's machine code, so `recompile()` must end this plan."""
        vars(self).setdefault("compiled_code", []).append((dispatcher, code_version(dispatcher)))

    def call_options(self) -> dict[int, Options]:
        """The options of each call that was given any."""
        return {call: options for call, options in self.table.options.copy().items() if call < self.call_count}

    @cached_property
    def cache(self) -> WeakKeyDictionary[Any, Any]:
        """What other packages derive from the plan, each under a key that it owns."""
        return vars(self).setdefault("cache", WeakKeyDictionary())  # type: ignore[no-any-return]  # two threads may be here

    @cached_property
    def _reversed(self) -> tuple[NDArray[Any], NDArray[np.int32]]:
        before, after = self.edges()
        return np.concatenate(([0], np.cumsum(self.in_degrees))), before[np.argsort(after, kind="stable")]

    def cycle_error(self) -> CycleError:
        stuck = set(range(self.size)).difference(self.topological_order())
        nodes = cycle_behind(min(stuck), lambda node: next(filter(stuck.__contains__, self.predecessors(node))))
        cycle = [node for node in nodes if node < self.task_count]
        first = cycle.index(min(cycle))
        names = [repr(self.name(member)) for member in (cycle[first:] + cycle[:first])[:_LONGEST_CYCLE_SHOWN]]
        if len(cycle) > len(names):
            names.append(f"({len(cycle) - len(names):,} more)")
        hint = " (tasks that share written data also wait for each other, in the order they were added)"
        return CycleError(
            f"graph {self.graph_name!r} has a cycle: {' -> '.join([*names, names[0]])}{hint if self.has_writes else ''}"
        )
