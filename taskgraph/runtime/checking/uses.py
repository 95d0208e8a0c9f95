"""The data that a ready task was given, each under the name of its argument."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from taskgraph.access import Access
from taskgraph.graph.arguments import Nest, contents
from taskgraph.graph.op import Op
from taskgraph.graph.regions import Region
from taskgraph.runtime.execution import Execution
from taskgraph.runtime.operands import bytes_of, follow


class Use(NamedTuple):
    argument: str  # as "argument 2 ('out')"
    datum: Any  # an array, or an object that counts by identity
    access: Access
    exact: bool  # False if the task gets only a part of the datum, or a copy


def data_in(value: Any) -> Iterator[Any]:
    for held in contents(value):
        as_array = bytes_of(held)
        if type(held) is not tuple:  # it can't change, and equal ones may be shared by chance
            yield held if as_array is None else as_array


def overlap(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return Region.of(first).overlaps(Region.of(second))
    return first is second


def uses_of(execution: Execution, task: int) -> list[Use]:
    plan = execution.plan
    table, call = plan.table, plan.call_of[task]
    uses = []
    for position, operand, argument in zip(
        table.positions(call), execution.operands(task), _argument_names(execution, call), strict=True
    ):
        target, exact = follow(operand, table.keys.get(position, ()))
        uses += [Use(argument, datum, table.marks.get(position, Access.READ), exact) for datum in data_in(target)]
    return uses


def _argument_names(execution: Execution, call: int) -> list[str]:
    """One for each operand."""
    table = execution.plan.table
    layout = table.layouts.get(call)
    nests: Sequence[Nest | None] = layout.arguments if layout else [None] * len(table.positions(call))
    keywords = layout.keywords if layout else ()
    first = int(execution.plan.first_of_group[call] >= 0)
    parameters = _parameters(table.functions[call])
    names = [
        f"argument {index + 1}" + (f" ({parameters[index]!r})" if index < len(parameters) else "")
        for index in range(first, first + len(nests) - len(keywords))
    ] + [f"argument {keyword!r}" for keyword in keywords]
    return [name for name, nest in zip(names, nests, strict=True) for _ in range(_operand_count(nest))]


def _operand_count(nest: Nest | None) -> int:
    return 1 if nest is None else sum(map(_operand_count, nest.children))


def _parameters(function: Callable[..., Any]) -> list[str]:
    if isinstance(function, Op):
        return [parameter.name for parameter in function.parameters]
    try:
        parameters = inspect.signature(getattr(function, "py_func", function)).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
