"""Shape inference: the shapes of a graph's values, and the sizes of its operators' calls, before it runs.

A cost depends on the size of a call, but most arguments are values that don't exist yet. So shapes start from the
arrays that the graph captured and from the values that earlier runs saw, and pass through the operators' `out=` rules.
Each value is represented by a *stand-in*: an array of its shape and dtype that takes no memory.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from taskgraph.costs.keys import Size, size_of
from taskgraph.graph.arguments import view_of
from taskgraph.planning.plan import Plan


def stand_in(value: Any) -> Any:
    """The stand-in for an array, or for a tuple with arrays. None for any other value."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _hollow(value.shape, value.dtype)
    if type(value) is tuple and any(isinstance(item, np.ndarray) for item in value):
        return tuple(stand_in(item) if isinstance(item, np.ndarray) else None for item in value)
    return None


@functools.lru_cache(maxsize=1024)
def _hollow(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    return as_strided(np.zeros(1, dtype), shape, (0,) * len(shape))


def shapes(plan: Plan, seen: Mapping[int, Any], sizes: Mapping[int, Size]) -> tuple[dict[int, Any], dict[int, Size]]:
    """Extends `seen` (stand-ins by task) and `sizes` (of operators' calls) with all that follows from them.

    A plain function whose value hasn't been seen is assumed to return what another task's call of it returned.
    """
    table, values, found = plan.table, dict(seen), dict(sizes)
    alike = {id(table.function(task)): value for task, value in values.items() if task not in plan.inputs.values()}
    answers: dict[Any, tuple[Any, Size]] = {}
    for task, op in plan.op_tasks.items():
        call, arguments = plan.call_of[task], []
        for position in table.positions(call):
            operand = table.operands[position]
            if operand < 0:
                arguments.append(table.constants[~operand])
                continue
            if operand not in values and operand not in plan.op_tasks and id(table.function(operand)) in alike:
                values[operand] = alike[id(table.function(operand))]
            arguments.append(narrowed(values.get(operand), table.keys.get(position, ())))
            if arguments[-1] is None:
                break
        else:
            with contextlib.suppress(Exception):  # the run will report wrong arguments
                key = op, *((a.shape, a.dtype) if isinstance(a, np.ndarray) else (type(a), id(a)) for a in arguments)
                if key not in answers:
                    layout = table.layouts.get(call)
                    bound, value = op.bind(arguments if layout is None else layout.assemble(arguments)[0])
                    answers[key] = stand_in(value), size_of(op, bound)
                value, found[task] = answers[key]
                if value is not None:
                    values[task] = value
    return values, found


def narrowed(value: Any, keys: tuple[Any, ...]) -> Any:
    """`value[keys[0]][keys[1]]...` for a stand-in, or None if that can't be told."""
    for key in keys:
        if isinstance(value, np.ndarray):
            value = view_of(value, key)
        elif type(value) is tuple and type(key) is int and -len(value) <= key < len(value):
            value = value[key]
        else:
            return None
    return value
