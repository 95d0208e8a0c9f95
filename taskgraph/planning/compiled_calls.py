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

_RESULT_TYPE_IDS = {kind: id(result) for kind, result in RESULT_TYPES.items()}
_UNUSUAL_PARAMETERS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class CompiledCalls:
    def __init__(self, plan: Plan, kinds: "array[int]") -> None:
        self._kinds = kinds  # by call, and filled in as they are chosen
        self._targets: dict[tuple[int, ...], Target | None] = {}
        self.trampolines = array("q", [0]) * plan.call_count
        self.machine_code = self.trampolines[:]
        self.constant_words = array("q", [0]) * len(plan.table.constants)
        self._packed: list[Packed] = []  # it owns the arrays' descriptions
        self._seen: dict[int, tuple[int, int]] = {}  # by a constant's id: its word, and the id of its type or 0
        # numba's types are interned, and slow to hash, so ids stand for them.
        self._types = {id(kind): kind for kind in RESULT_TYPES.values()}
        self._index_type = self._describe(0)[1]

    def choose(self, plan: Plan, call: int) -> bool:
        """Calls must come in order."""
        function, constants, bounds = plan.table.functions[call], plan.table.constants, plan.operand_bounds
        signature = [id(function), self._index_type] if plan.first_of_group[call] >= 0 else [id(function)]
        for operand in plan.operands[bounds[call] : bounds[call + 1]]:
            if operand < 0:
                constant = constants[~operand]
                self.constant_words[~operand], kind = self._seen.get(id(constant)) or self._describe(constant)
            else:
                kind = _RESULT_TYPE_IDS.get(self._kinds[plan.call_of[operand]], 0)
            if not kind:
                return False
            signature.append(kind)
        key = tuple(signature)
        try:
            target = self._targets[key]
        except KeyError:
            types = tuple(self._types[kind] for kind in signature[1:])
            target = self._targets[key] = target_of(function, types) if _is_plain(function, len(types)) else None
        if target is None:
            return False
        self._kinds[call], self.trampolines[call], self.machine_code[call] = target
        return True

    def _describe(self, constant: Any) -> tuple[int, int]:
        packed, description = pack(constant), (0, 0)
        if packed is not None:
            self._packed.append(packed)
            self._types[id(packed.type)] = packed.type
            description = packed.word, id(packed.type)
        self._seen[id(constant)] = description
        return description


def _is_plain(dispatcher: Any, count: int) -> bool:
    code = dispatcher.py_func.__code__
    return (
        count == code.co_argcount <= MAX_COMPILED_OPERANDS
        and not (code.co_flags & _UNUSUAL_PARAMETERS or code.co_kwonlyargcount)
        and not uses_threads(dispatcher)
    )
