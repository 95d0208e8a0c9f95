"""Finding Tasks, marks and arrays inside a call's arguments.

A call is flattened into *operands*, which the scheduler can see, and a `Layout`, which puts their values back into
containers of the original types. A container with no Task or mark in it is one operand, and is passed on as it is.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from taskgraph.access import Access
from taskgraph.errors import GraphError
from taskgraph.graph.marks import Mark
from taskgraph.graph.task import Item, Task, TaskGroup

MAX_NESTING = 100
CONTAINERS = (list, tuple, dict)
# Immutable and holding nothing, so they never order tasks.
ATOMS = frozenset(
    {int, float, bool, complex, str, bytes, range, slice, type(None), type}
    | {np.dtype(code).type for code in "?bhilqBHILQefdFD"}
)
_REFERENCES = (Task, Item, Mark, TaskGroup)
PLAIN = ATOMS | {np.ndarray}  # each is one operand, as it stands

# A Task or a constant, how it is used, and the keys of task[key]. A named tuple would take ten times as long to make.
Operand = tuple[Any, Access, tuple[Any, ...]]


class Nest(NamedTuple):
    """A container to rebuild. A child that is None takes the next operand."""

    rebuild: Callable[[list[Any]], Any]
    children: Sequence["Nest | None"]


class Layout(NamedTuple):
    """How a call's operands make up its arguments. The last `len(keywords)` arguments are passed by name."""

    arguments: Sequence[Nest | None]
    keywords: tuple[str, ...]

    def assemble(self, operands: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        values = _fill(self.arguments, iter(operands))
        positional = len(values) - len(self.keywords)
        return values[:positional], dict(zip(self.keywords, values[positional:], strict=True))


def _fill(children: Sequence[Nest | None], operands: Iterator[Any]) -> list[Any]:
    return [next(operands) if nest is None else nest.rebuild(_fill(nest.children, operands)) for nest in children]


def contents(value: Any) -> Iterator[Any]:
    """`value` and all that it holds in lists, tuples and dicts, at any depth, less the atoms."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if type(value) in ATOMS:
            continue
        if isinstance(value, CONTAINERS):
            if id(value) in seen:
                continue
            seen.add(id(value))
            items = _items(value)
            if not ATOMS.issuperset(map(type, items)):
                pending.extend(items)
        yield value


def _items(container: Any) -> Iterable[Any]:
    return dict.values(container) if isinstance(container, dict) else container


def flatten(value: Any, operands: list[Operand], access: Access = Access.READ, depth: int = 0) -> Nest | None:
    """Appends the operands of one argument. A mark on a container applies to all that it holds."""
    if isinstance(value, Mark):
        value, access = value.target, value.access
    if type(value) in PLAIN or type(value) is Task:
        operands.append((value, access, ()))
        return None
    if type(value) is TaskGroup:
        value = list(value)
    if isinstance(value, Item):
        operands.append((value._task, access, value._keys))
    elif isinstance(value, CONTAINERS) and any(isinstance(held, _REFERENCES) for held in contents(value)):
        if depth == MAX_NESTING:
            raise GraphError(
                f"an argument holds a Task or a mark more than {MAX_NESTING} containers deep, or contains itself"
            )
        return Nest(_rebuilder(value), [flatten(item, operands, access, depth + 1) for item in _items(value)])
    else:
        operands.append((value, access, ()))
    return None


def _rebuilder(container: Any) -> Callable[[list[Any]], Any]:
    kind = type(container)
    if kind is list or kind is tuple:
        return kind
    if isinstance(container, tuple):
        return partial(_rebuild_tuple, kind, getattr(container, "__dict__", None))
    # A blank copy keeps the type and its attributes, without keeping the Tasks alive or seeing later changes.
    keys = list(dict.keys(container)) if isinstance(container, dict) else []  # a copy may hold them in another order
    return partial(_refill, _refill(container, keys, [None] * len(container)), keys)


def _rebuild_tuple(kind: type[tuple[Any, ...]], attributes: Mapping[str, Any] | None, items: list[Any]) -> Any:
    rebuilt = tuple.__new__(kind, items)  # a subclass's own constructor may take anything
    if attributes:
        vars(rebuilt).update(attributes)
    return rebuilt


def _refill(template: Any, keys: list[Any], items: list[Any]) -> Any:
    filled = copy.copy(template)
    if filled is template:
        raise GraphError(f"a {type(template).__name__} can't be copied, so it can't hold Tasks; use a dict or a list")
    if isinstance(filled, dict):
        dict.update(filled, zip(keys, items, strict=True))
    else:
        list.__setitem__(filled, slice(None), items)
    return filled


def pick(value: Any, keys: Iterable[Any]) -> Any:
    for key in keys:
        value = value[key]
    return value


def view_of(array: np.ndarray[Any, Any], key: Any) -> np.ndarray[Any, Any] | None:
    """The elements that `array[key]` selects, without reading them. None if no view can express that."""
    parts = key if type(key) is tuple else (key,)
    if not all(_is_basic_index(part) for part in parts):
        return None
    try:
        # The ellipsis makes a single element a 0-d view.
        return array[parts if any(part is ... for part in parts) else (*parts, ...)]
    except (IndexError, TypeError, ValueError):
        return None  # the task that uses the key will raise this


def _is_basic_index(part: Any) -> bool:
    return part is None or part is ... or (isinstance(part, slice | int | np.integer) and not isinstance(part, bool))
