"""Shape inference: the shapes of a graph's values, and the sizes of its operators' calls, before it runs.

A cost depends on the size of a call, but most arguments are values that don't exist yet. So shapes start from the
arrays that the graph captured and from the values that earlier runs saw, and pass through the operators' `out=` rules.
Each value is represented by a stand-in (`graph.stand_ins`).
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from taskgraph.costs.keys import Size, size_of
from taskgraph.graph.stand_ins import narrowed, stand_in
from taskgraph.planning.plan import Plan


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
