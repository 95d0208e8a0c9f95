"""Choosing the `@njit` tasks that workers can call directly.

That takes knowing the types in advance: each argument must be a number or an array in the graph, or the result of
another such task. The rest are called from the lane, with the GIL released.
"""

import inspect
from array import array
from typing import Any

from taskgraph.core.state import MAX_COMPILED_OPERANDS
from taskgraph.core.trampoline import RESULT_TYPES, Packed, Target, pack, target_of
from taskgraph.planning.callers import uses_threads
from taskgraph.planning.plan import Plan

_INDEX = pack(0)
_UNUSUAL_PARAMETERS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class CompiledCalls:
    def __init__(self, plan: Plan, kinds: "array[int]") -> None:
        self._kinds = kinds  # by call, and filled in as they are chosen
        self._targets: dict[tuple[int, ...], Target | None] = {}
        self.trampolines = array("q", [0]) * plan.call_count
        self.machine_code = self.trampolines[:]
        self.constant_words = array("q", [0]) * len(plan.table.constants)
        self.packed: dict[int, Packed | None] = {}  # by the constant's id; it owns the arrays' descriptions

    def choose(self, plan: Plan, call: int) -> bool:
        """Calls must come in order."""
        function = plan.table.functions[call]
        types = [_INDEX.type] if _INDEX and plan.first_of_group[call] >= 0 else []
        for operand in plan.operands[plan.operand_bounds[call] : plan.operand_bounds[call + 1]]:
            kind = (
                self._constant_type(plan, ~operand)
                if operand < 0
                else RESULT_TYPES.get(self._kinds[plan.call_of[operand]])
            )
            if kind is None:
                return False
            types.append(kind)
        key = (id(function), *map(id, types))  # numba's types are interned, and slow to hash
        if key not in self._targets:
            self._targets[key] = target_of(function, tuple(types)) if _is_plain(function, len(types)) else None
        target = self._targets[key]
        if target is None:
            return False
        self._kinds[call], self.trampolines[call], self.machine_code[call] = target
        return True

    def _constant_type(self, plan: Plan, index: int) -> Any:
        constant = plan.table.constants[index]
        if id(constant) not in self.packed:
            self.packed[id(constant)] = pack(constant)
        packed = self.packed[id(constant)]
        if packed is None:
            return None
        self.constant_words[index] = packed.word
        return packed.type


def _is_plain(dispatcher: Any, count: int) -> bool:
    code = dispatcher.py_func.__code__
    return (
        count == code.co_argcount <= MAX_COMPILED_OPERANDS
        and not (code.co_flags & _UNUSUAL_PARAMETERS or code.co_kwonlyargcount)
        and not uses_threads(dispatcher)
    )
