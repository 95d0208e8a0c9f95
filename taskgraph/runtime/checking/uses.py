"""The data that a ready task was given, each under the name of its argument."""

import gc
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np

from taskgraph.access import Access
from taskgraph.callables import positional_names
from taskgraph.graph.arguments import SCALARS, Original, contents
from taskgraph.graph.graph import Graph
from taskgraph.graph.layout import operand_count
from taskgraph.graph.libraries import array_of, bytes_of, views_of
from taskgraph.graph.operands import follow, narrow
from taskgraph.graph.regions import Region
from taskgraph.graph.task import Item, Task, TaskGroup
from taskgraph.planning.plan import Plan

_MOST_REACHED = 500  # objects; a logger or a model leads to the whole program
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, CodeType, FrameType)
_NOT_ENTERED = (*_CODE, Graph, Task, Item, TaskGroup, Original, BaseException)


class Running(Protocol):
    """A graph that is being run."""

    @property
    def plan(self) -> Plan: ...

    def operands(self, task: int) -> list[Any]: ...

    def value(self, task: int) -> Any: ...


class Use(NamedTuple):
    argument: str  # as "argument 2 ('out')"
    datum: Any  # an array, or an object that counts by identity
    access: Access
    exact: bool  # False if the task gets only a part of the datum, or a copy
    owner: Any = None  # the tensor or the like, if the datum is its memory
    whole: Any = None  # the array that the task is given, if the datum is its at=


def data_in(value: Any) -> Iterator[Any]:
    for held in contents(value):
        as_array = bytes_of(held)
        if type(held) is not tuple:  # it can't change, and equal ones may be shared by chance
            yield held if as_array is None else as_array
            # A read-only view is of an immutable array, or of a table that copies itself before any write.
            yield from (view for view in views_of(held) if view.flags.writeable)


def reachable(value: Any) -> Iterator[Any]:
    """The value and the objects nearest to it, whatever their types: attributes, and a generator's variables too."""
    pending, seen = deque([value]), {id(value)}
    while pending:
        yield (value := pending.popleft())
        if isinstance(value, _NOT_ENTERED):
            continue
        for held in islice(_referents(value), max(_MOST_REACHED - len(seen), 0)):
            if id(held) not in seen:
                seen.add(id(held))
                pending.append(held)


def _referents(value: Any) -> Iterator[Any]:
    """NumPy's objects hide theirs from the garbage collector."""
    found: Iterable[Any]
    if isinstance(value, np.ndarray):
        found = np.asarray(value).flat if value.dtype == object else ()
    elif isinstance(value, np.flatiter):
        found = [value.base]
    else:
        found = gc.get_referents(value)
    return (held for held in found if type(held) not in SCALARS)


def overlap(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return Region.of(first).overlaps(Region.of(second))
    return first is second


def uses_of(execution: Running, task: int) -> list[Use]:
    plan = execution.plan
    table, call = plan.table, plan.call_of[task]
    names = chain(_argument_names(plan, call), repeat("index or generator's argument"))
    uses = []
    for position, operand, argument in zip(table.positions(call), execution.operands(task), names, strict=False):
        target, exact = follow(operand, table.keys.get(position, ()))
        access, owner, whole = table.marks.get(position, Access.READ), target, None
        if position in table.details:
            target, exact = narrow(target, exact, table.details[position])
            whole = None if target is owner else array_of(owner)
        for datum in data_in(target):
            is_shown = isinstance(datum, np.ndarray) and datum is not owner and whole is None
            uses.append(Use(argument, datum, access, exact, owner if is_shown else None, whole))
    return uses


def _argument_names(plan: Plan, call: int) -> list[str]:
    """One for each operand that isn't indirect."""
    table = plan.table
    layout = table.layouts.get(call)
    nests = layout.arguments if layout else [None] * len(table.positions(call))
    keywords = layout.keywords if layout else ()
    first = int(plan.first_of_group[call] >= 0)
    parameters = positional_names(table.functions[call])
    names = [
        f"argument {index + 1}" + (f" ({parameters[index]!r})" if index < len(parameters) else "")
        for index in range(first, first + len(nests) - len(keywords))
    ] + [f"argument {keyword!r}" for keyword in keywords]
    return [name for name, nest in zip(names, nests, strict=True) for _ in range(operand_count(nest))]
