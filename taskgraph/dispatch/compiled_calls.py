"""Choosing the `@njit` tasks that workers can call directly.

That takes knowing the types in advance: each argument must be a number or an array in the graph, or the result of
another such task. The rest are called from the lane, with the GIL released.
"""

import inspect
from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.core.state import MAX_COMPILED_OPERANDS, PYTHON
from taskgraph.core.trampoline import RESULT_TYPES, Target, pack, target_of
from taskgraph.dispatch.wrappers import uses_threads
from taskgraph.graph.bulk import IN_BULK_FROM, distinct, first_equal_rows
from taskgraph.graph.regions import address_of
from taskgraph.planning.plan import Plan

_RESULT_TYPE_IDS = {kind: id(result) for kind, result in RESULT_TYPES.items()}
_UNFIT, _A_RESULT = 0, 1  # in place of the id of a type
_UNUSUAL_PARAMETERS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class CompiledCalls:
    def __init__(self, plan: Plan, kinds: "array[int]") -> None:
        self._kinds = kinds  # by call; `choose` writes to it
        self._targets: dict[tuple[int, ...], Target | None] = {}
        self.trampolines = array("q", [0]) * plan.call_count
        self.machine_code = self.trampolines[:]
        self._descriptions: list[Any] = []  # keeps alive the array descriptors that `constant_words` point to
        # numba's types are interned, and slow to hash, so ids stand for them.
        self._types = {id(kind): kind for kind in RESULT_TYPES.values()}
        self._index_type = self._describe(0)[1]

        constants = plan.table.constants.copy()
        if len(plan.operands) < IN_BULK_FROM:
            described = [*map(self._describe, constants)]
            self.constant_words = array("q", [word for word, _ in described])
            self._operand_types = array("q", [described[~at][1] if at < 0 else _A_RESULT for at in plan.operands])
            return
        constants, places = distinct(constants)
        words, types = np.array([*map(self._describe, constants), (0, _A_RESULT)], np.int64).T
        operands = np.frombuffer(plan.operands, np.int32)
        of_operands = np.append(places, -1)[np.where(operands < 0, ~operands, -1)]
        self.constant_words = array("q", words[places].tobytes())
        self._operand_types = array("q", types[of_operands].tobytes())

    def exemplars(self, plan: Plan, function_numbers: NDArray[np.intp]) -> NDArray[np.intp]:
        """For each call, its *exemplar*: one call that stands for all with the same function and types of constants.

        Only exemplars need go through `choose`. A call that takes a result or needs assembling has none, and gets -1.
        """
        table, count = plan.table, plan.call_count
        bounds = np.frombuffer(plan.operand_bounds, np.int32)[: count + 1]
        types = np.frombuffer(self._operand_types, np.int64)[: bounds[-1]]
        # A call's function and the types of its operands lie side by side, as one row.
        functions = 2 * function_numbers + (np.frombuffer(plan.first_of_group, np.int32) >= 0)
        exemplars = first_equal_rows(np.insert(types, bounds[:-1], functions), bounds + np.arange(count + 1))

        unusual = np.frombuffer(self._kinds, np.uint8) != PYTHON
        positions = np.append(np.flatnonzero(types == _A_RESULT), [at for at in table.keys.copy() if at < len(types)])
        unusual[bounds.searchsorted(positions, "right") - 1] = True
        unusual[[call for call in table.layouts.copy() if call < count]] = True
        return np.where(unusual | unusual[exemplars], -1, exemplars)

    def copy_from_exemplars(self, exemplars: NDArray[np.intp]) -> None:
        """Gives each call the target that `choose` found for its exemplar."""
        calls = np.flatnonzero(exemplars >= 0)
        for column in map(np.asarray, (self._kinds, self.trampolines, self.machine_code)):
            column[calls] = column[exemplars[calls]]

    def choose(self, plan: Plan, call: int, function: Any) -> bool:
        """Makes a call a compiled one, if it can be. The calls whose results it takes must have been chosen already."""
        bounds = plan.operand_bounds
        signature = self._operand_types[bounds[call] : bounds[call + 1]].tolist()
        if _A_RESULT in signature:
            for place, operand in enumerate(plan.operands[bounds[call] : bounds[call + 1]]):
                if operand >= 0:
                    signature[place] = _RESULT_TYPE_IDS.get(self._kinds[plan.call_of[operand]], _UNFIT)
        if plan.first_of_group[call] >= 0:
            signature.insert(0, self._index_type)
        key = (id(function), *signature)
        try:
            target = self._targets[key]
        except KeyError:
            fits = _UNFIT not in signature and _is_plain(function, len(signature))
            types = tuple(map(self._types.get, signature))
            target = self._targets[key] = target_of(function, types) if fits else None
            if target is not None:
                plan.hold_code(function)
        if target is None:
            return False
        self._kinds[call], self.trampolines[call], self.machine_code[call] = target
        return True

    def _describe(self, constant: Any) -> tuple[int, int]:
        """The machine word that passes a constant, and the id of its numba type."""
        packed = pack(constant, address_of)
        if packed is None:
            return 0, _UNFIT
        self._descriptions.append(packed.keep_alive)
        self._types[id(packed.type)] = packed.type
        return packed.word, id(packed.type)


def _is_plain(dispatcher: Any, count: int) -> bool:
    code = dispatcher.py_func.__code__
    return (
        count == code.co_argcount <= MAX_COMPILED_OPERANDS
        and not (code.co_flags & _UNUSUAL_PARAMETERS or code.co_kwonlyargcount)
        and not uses_threads(dispatcher)
    )
