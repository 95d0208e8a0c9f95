"""A plan made ready for the workers: how each task is called, and where it goes when it is ready."""

import math
from array import array
from collections.abc import Callable, Container, Iterable, Sequence
from ctypes import addressof
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.core import linking, state
from taskgraph.core.state import COMPILED, COMPILED_BOOL, COMPILED_INT, JOIN, LANE_JOIN, MANAGED, PYTHON
from taskgraph.dispatch.compiled_calls import CompiledCalls
from taskgraph.dispatch.wrappers import Assembler, assembling, is_compiled, without_gil
from taskgraph.graph.bulk import IN_BULK_FROM, distinct
from taskgraph.graph.op import Op
from taskgraph.graph.options import AWAITED
from taskgraph.planning.plan import Plan

_PYTHON, _LANE_JOIN = array("B", [PYTHON]), array("B", [LANE_JOIN])
_NO_BYTE, _NO_TASK = array("B", [0]), array("i", [0])
_ORDERED_FROM = 12  # tasks; fewer can't keep many values alive


class Program:
    """Owns the arrays behind the core's `Program` struct.

    `queue_of` sends tasks to device queues, numbered from 1. With `managed`, the runtime makes every call, in an order
    that it may shuffle. The struct also points into the plan, which must outlive it. A program holds no reference to
    its plan, since the plan caches the program and the two would make a cycle.
    """

    has_scalars = False  # whether a compiled task may store or load a result
    has_objects = True  # whether any value is a Python object
    needs: tuple[tuple[int, Any], ...] = ()  # one call for each different `needs=`
    awaited: Container[int] = ()  # the tasks with on="asyncio"
    callers: list[Callable[..., Any]] | None = None  # by call, if the graph's own functions don't all take the operands
    places: "array[int] | None" = None  # by task, if they start in an order that saves memory
    process_roots: Sequence[int] = ()  # roots that the workers never see: they go straight to worker processes
    process_calls: Any = None  # `runtime.remote.processes` caches its prepared calls here
    _compiled: CompiledCalls | None = None

    def __init__(self, plan: Plan, queue_of: NDArray[np.uint8] | None = None, managed: bool = False) -> None:
        if plan.cyclic:
            raise plan.cycle_error()
        table = plan.table
        self.uses = plan.consumers
        self.kinds = _LANE_JOIN * plan.size
        self._routes = _NO_BYTE * plan.size
        self._roots = _NO_TASK * plan.size
        self.struct = struct = state.Program.C(
            plan.successor_bounds.buffer_info()[0],
            plan.successor_list.buffer_info()[0],
            plan.call_of.buffer_info()[0],
            plan.first_of_group.buffer_info()[0],
            plan.operand_bounds.buffer_info()[0],
            plan.operands.buffer_info()[0],
            self.kinds.buffer_info()[0],
            self._routes.buffer_info()[0],
            self._roots.buffer_info()[0],
        )
        self.address = addressof(struct)

        kind_of_call = _PYTHON * plan.call_count
        for task in plan.inputs.values():
            kind_of_call[plan.call_of[task]] = LANE_JOIN
        if table.options or managed:
            self._apply_options(plan, kind_of_call, managed)
        for call in plan.locks:
            kind_of_call[call] = MANAGED
        if table.layouts or table.keys or not plan.has_ordinary_functions:
            self._choose_callers(plan, kind_of_call)
        if plan.task_count >= _ORDERED_FROM and len(plan.operands) > len(table.constants) and self.has_objects:
            self._save_memory(plan, kind_of_call)
        if queue_of is not None:
            self._routes[: len(queue_of)] = array("B", queue_of.tobytes())
        linking.route(self.address, addressof(plan.links), plan.task_count, kind_of_call.buffer_info()[0])
        if table.options and queue_of is None and plan.process_tasks:
            self._set_aside_process_roots(plan)
        if struct.roots_end + 1024 < plan.size:
            del self._roots[struct.roots_end :]
            struct.roots = self._roots.buffer_info()[0]

    def _set_aside_process_roots(self, plan: Plan) -> None:
        struct, direct = self.struct, plan.direct_process_tasks()
        lane_roots = self._roots[struct.worker_roots_end : struct.lane_roots_end]
        self.process_roots = [task for task in lane_roots if task in direct]
        others = array("i", [task for task in lane_roots if task not in direct])
        struct.roots_end = struct.lane_roots_end = struct.worker_roots_end + len(others)
        self._roots[struct.worker_roots_end : struct.roots_end] = others

    def _apply_options(self, plan: Plan, kind_of_call: "array[int]", managed: bool) -> None:
        options_by_call = plan.call_options()
        self.uses = plan.consumers[:]
        needs = {}
        for call, options in options_by_call.items():
            self.uses[plan.table.tasks_of(call)[0]] += options.keep
            if options.retries or options.needs or options.on == AWAITED:
                kind_of_call[call] = MANAGED
            if options.needs:
                needs[tuple(options.needs.items())] = (plan.table.tasks_of(call)[0], options.needs)
        for task in plan.process_tasks:
            kind_of_call[plan.call_of[task]] = MANAGED
        self.needs = tuple(needs.values())
        self.awaited = {plan.table.tasks_of(call)[0] for call, each in options_by_call.items() if each.on == AWAITED}
        if managed:
            kind_of_call[:] = array("B", (MANAGED if kind == PYTHON else kind for kind in kind_of_call))
        if managed or any(options.priority for options in options_by_call.values()):
            # Joins and inputs go first, so that they never hold back a task of a higher priority.
            self._priorities = array("d", [0]) * plan.task_count + array("d", [math.inf]) * (
                plan.size - plan.task_count
            )
            for task in plan.inputs.values():
                self._priorities[task] = math.inf
            for call, options in options_by_call.items():
                self._priorities[plan.table.tasks_of(call)[0]] = options.priority
            self.struct.ranked, self.struct.priorities = True, self._priorities.buffer_info()[0]

    def _save_memory(self, plan: Plan, kind_of_call: "array[int]") -> None:
        """Adopts an order that saves memory, unless it would send many compiled tasks through the lane one by one."""
        if plan.table.has_good_order:
            return
        if np.frombuffer(plan.in_degrees, np.int32).max() < 2:  # no value waits for another
            return
        if self._compiled is not None:
            kinds = np.asarray(kind_of_call)[np.asarray(plan.call_of)[: plan.task_count]]
            if 4 * np.count_nonzero(kinds < LANE_JOIN) > plan.task_count and not self.struct.ranked:
                return
        from taskgraph.planning.memory_order import frugal_places

        self.places = frugal_places(plan)
        if self.places is not None:
            self.struct.places = self.places.buffer_info()[0]
            if not self.struct.ranked:
                self._priorities = array("d", [0]) * plan.size
                self.struct.ranked, self.struct.priorities = True, self._priorities.buffer_info()[0]

    def _choose_callers(self, plan: Plan, kind_of_call: "array[int]") -> None:
        self.callers = callers = plan.table.functions[: plan.call_count]
        calls: Iterable[int] = range(len(callers))
        functions, numbers = distinct(callers) if len(callers) >= IN_BULK_FROM else ((), None)
        if numbers is not None and any(map(is_compiled, functions)):
            compiled = self._start_compiling(plan, kind_of_call)
            exemplars = compiled.exemplars(plan, numbers)
            self._choose(plan, kind_of_call, callers, np.flatnonzero(exemplars == np.arange(len(exemplars))).tolist())
            compiled.copy_from_exemplars(exemplars)
            callers[:] = np.fromiter(callers, object)[
                np.where(exemplars < 0, np.arange(len(exemplars)), exemplars)
            ].tolist()
            calls = np.flatnonzero(exemplars < 0).tolist()
        self._choose(plan, kind_of_call, callers, calls)

        kinds = set(kind_of_call)
        returns_number = any(COMPILED_INT <= kind <= COMPILED_BOOL for kind in kinds)
        self.has_scalars = returns_number or (self._compiled is not None and bool(np.asarray(plan.consumers).any()))
        self.has_objects = max(kinds, default=JOIN) >= LANE_JOIN
        if any(COMPILED <= kind <= COMPILED_BOOL for kind in kinds):
            self.kinds[plan.task_count :] = array("B", [JOIN]) * (plan.size - plan.task_count)
            for call, entry in plan.group_entries.items():  # a join and its many successors belong on one side
                self.kinds[entry] = JOIN if kind_of_call[call] < LANE_JOIN else LANE_JOIN

    def _choose(self, plan: Plan, kind_of_call: "array[int]", callers: list[Any], calls: Iterable[int]) -> None:
        table = plan.table
        may_assemble = table.layouts or table.keys
        for call in calls:
            function = callers[call]
            if type(function) is Op:
                kind_of_call[call] = MANAGED
                continue
            assembler = Assembler(table, call) if may_assemble else None
            if assembler is not None and assembler.is_trivial:
                assembler = None
            if is_compiled(function):
                if assembler is None and kind_of_call[call] == PYTHON:
                    compiled = self._compiled or self._start_compiling(plan, kind_of_call)
                    if compiled.choose(plan, call, function):
                        continue
                function = callers[call] = without_gil(function)
            if assembler is not None:
                callers[call] = assembling(function, assembler, plan.first_of_group[call] >= 0)

    def _start_compiling(self, plan: Plan, kind_of_call: "array[int]") -> CompiledCalls:
        self._compiled = compiled = CompiledCalls(plan, kind_of_call)
        self.struct.trampolines = compiled.trampolines.buffer_info()[0]
        self.struct.machine_code = compiled.machine_code.buffer_info()[0]
        self.struct.constant_words = compiled.constant_words.buffer_info()[0]
        return compiled
