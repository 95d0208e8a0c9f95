"""Finding Tasks, marks and arrays inside a call's arguments.

A call is flattened into *operands*, which the scheduler can see, and a `Layout`, which puts their values back into
containers of the original types. A container with no Task or mark in it is one operand, and is passed on as it is.

A holder (see `containers`) may also be an object with a life of its own, which only happens to hold a Task. So it is
passed as it is if any task of the graph writes it, or if it holds the graph itself; and a Task of another graph, which
is an error in a list, is just an object in a holder. One that can't be copied, such as a node that points back to its
parent, is passed as it is with a warning.
"""

import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from taskgraph.access import Access
from taskgraph.errors import GraphError
from taskgraph.graph.containers import BY_KEYS, RECORD, Holder, Rebuilder, holder_of, items_of, rebuilder_of
from taskgraph.graph.containers import CONTAINERS as CONTAINERS
from taskgraph.graph.layout import Nest
from taskgraph.graph.marks import DetailedMark, Mark
from taskgraph.graph.task import Item, Owner, Task, TaskGroup

MAX_NESTING = 100
# Immutable and holding nothing, so they never order tasks.
ATOMS = frozenset(
    {int, float, bool, complex, str, bytes, range, slice, type(None), type}
    | {np.dtype(code).type for code in "?bhilqBHILQefdFD"}
)
SCALARS = ATOMS - {slice}  # a slice's bounds may be Tasks
PLAIN = SCALARS | {np.ndarray}  # each is one operand, as it stands
# `PLAIN`, and the other types that `flatten` has met and found to be neither containers nor holders.
opaque_types: set[type] = set(PLAIN)
_MOST_OPAQUE_TYPES = 1024
PLACEHOLDER = getattr(functools, "Placeholder", object())  # from Python 3.14, a gap in a partial's arguments
_REFERENCES = (Task, Item, Mark, TaskGroup)
_MOST_REPEATS = 10_000  # each path to a shared holder makes another copy, and paths can double at every level
_LONG_SEARCH = 1000  # items

# A Task or a constant, how it is used, and the keys of task[key], then any detail of its mark. A named tuple would take
# ten times as long to make.
Operand = tuple[Any, Access, tuple[Any, ...]]


class Original:
    """An operand that keeps a place for a holder that was copied. The holder takes it if a task comes to write it."""

    __slots__ = ("holder",)

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return Original, (None,)  # the Tasks in it can't be pickled


class Descent:
    """How far `flatten` has gone into one argument's holders."""

    def __init__(self) -> None:
        self.path: dict[int, Any] = {}
        self.entered: set[int] = set()
        self.repeats = 0

    def enter(self, holder: Any) -> None:
        self.repeats += id(holder) in self.entered
        if id(holder) in self.path or self.repeats > _MOST_REPEATS:
            raise _Tangled
        self.entered.add(id(holder))
        self.path[id(holder)] = holder


class _Tangled(GraphError):
    pass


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
            items = items_of(value)
            if not ATOMS.issuperset(map(type, items)):
                pending.extend(items)
        yield value


def flatten(
    value: Any,
    operands: list[Operand],
    graph: Owner,
    access: Access = Access.READ,
    held: Descent | None = None,
    depth: int = 0,
) -> Nest | None:
    """Appends the operands of one argument. A mark on a container applies to all that it holds.

    `held` is given for a value that is in a holder.
    """
    if isinstance(value, Mark):
        if type(value) is DetailedMark:
            target = value.target
            source, keys = (target._task, target._keys) if isinstance(target, Item) else (target, ())
            operands.append((source, value.access, (*keys, value.detail)))
            return None
        value, access = value.target, value.access
    if type(value) in PLAIN or (type(value) is Task and not held):
        operands.append((value, access, ()))
        return None
    if held and isinstance(value, _REFERENCES) and owner_of(value) is not graph:  # a mark was taken off above
        operands.append(([value], access, ()))  # in a list, since a bare Task would stand for its value
        return Nest(_unboxed, [None])
    if type(value) is TaskGroup:
        value = list(value)
    if isinstance(value, Item):
        operands.append((value._task, access, value._keys))
        return None
    is_container = isinstance(value, CONTAINERS)
    if not (is_container or holder_of(type(value))):
        if len(opaque_types) < _MOST_OPAQUE_TYPES and _speaks_for_its_type(value):
            opaque_types.add(type(value))
        operands.append((value, access, ()))
        return None
    if not has_references(value, graph, access, bool(held)):
        operands.append((value, access, ()))
        return None
    if depth == MAX_NESTING:
        raise _Tangled(
            f"an argument holds a Task or a mark more than {MAX_NESTING} containers deep, or contains itself"
        )
    if not is_container:
        return flatten_holder(value, holder_of(type(value)) or RECORD, operands, graph, held, depth)
    has_keys = isinstance(value, dict) and not SCALARS.issuperset(map(type, value))
    if has_keys and _may_open(value, graph, access) and has_references(list(value), graph, held=True):
        return flatten_holder(value, BY_KEYS, operands, graph, held, depth)
    children = [flatten(item, operands, graph, access, held, depth + 1) for item in items_of(value)]
    return Nest(rebuilder_of(value), children)


def _speaks_for_its_type(constant: Any) -> bool:
    """A proxy doesn't: it claims the class of what it wraps, and the next one may wrap a list of Tasks."""
    is_proxy = getattr(constant, "__class__", None) is not type(constant)
    return not (is_proxy or isinstance(constant, _REFERENCES) or constant is PLACEHOLDER)


def flatten_holder(
    value: Any, holder: Holder, operands: list[Operand], graph: Owner, held: Descent | None = None, depth: int = 0
) -> Nest | None:
    held = held or Descent()
    start, is_outermost = len(operands), not held.path
    try:
        held.enter(value)
        operands.append((Original(value), Access.READ, ()))
        children = [flatten(item, operands, graph, Access.READ, held, depth + 1) for item in holder.items(value)]
    except _Tangled:
        if not is_outermost:
            raise
        warnings.warn(
            f"a {type(value).__name__} that holds Tasks contains itself or is too deep to copy, so it is passed as it "
            "is: its Tasks are neither waited for nor replaced. If that is meant, mark it tg.update",
            RuntimeWarning,
            stacklevel=1,
        )
        graph._table.holders.as_is.update(held.path)
        held.path.clear()
        operands[start:] = [(value, Access.READ, ())]
        return None
    del held.path[id(value)]
    return Nest(partial(_copy_or_original, holder.rebuilder(value)), [None, *children])


def _copy_or_original(rebuild: Rebuilder, items: list[Any]) -> Any:
    return rebuild(items[1:]) if type(items[0]) is Original else items[0]


def _unboxed(items: list[Any]) -> Any:
    return items[0][0]


def owner_of(reference: Task | Item | TaskGroup | Mark) -> Owner | None:
    if isinstance(reference, Mark):
        return None
    return reference._task._graph if isinstance(reference, Item) else reference._graph


def _may_open(holder: Any, graph: Owner, access: Access) -> bool:
    return not access and id(holder) not in graph._table.holders.as_is


def has_references(value: Any, graph: Owner, access: Access = Access.READ, held: bool = False) -> bool:
    """Whether `flatten` must take the value apart."""
    if not held and type(value) in CONTAINERS:  # most are answered by their own items
        kinds = set(map(type, items_of(value)))
        if Task in kinds:
            return True
        if kinds <= PLAIN and (type(value) is not dict or SCALARS.issuperset(map(type, value))):
            return False
    searched = graph._table.holders.searched
    root, pending, steps = value, [(value, held)], 0
    seen: dict[tuple[int, bool], tuple[Any, int]] = {}  # the values keep the ids in use
    while pending:
        value, held = pending.pop()
        if isinstance(value, _REFERENCES):
            if not held or owner_of(value) in (None, graph):
                return True
            continue
        groups = [] if (id(value), held) in seen else _groups_in(value, graph, access, held)
        if not groups:
            continue
        size = len(groups[0][0])
        seen[id(value), held] = value, size
        # Many tasks may share one large object, which must stay unchanged until they have run. An argument's own
        # fields are few, though, and the likeliest to be set again.
        is_known = id(value) in searched and searched[id(value)][1] == size
        is_known = is_known and not (value is root and holder_of(type(value)) is RECORD)
        for items, within in groups:
            if not (within and is_known):
                steps += len(items)
                if not PLAIN.issuperset(map(type, items)):  # from a copy: a running task may change a shared queue
                    pending += [(item, within) for item in tuple(items) if type(item) not in PLAIN]
    if steps > _LONG_SEARCH and not access:
        searched.update({key[0]: entry for key, entry in seen.items()})
    return False


def _groups_in(value: Any, graph: Owner, access: Access, held: bool) -> list[tuple[Collection[Any], bool]]:
    """The items to search, and whether they are in a holder."""
    if isinstance(value, CONTAINERS):
        if isinstance(value, dict) and _may_open(value, graph, access):
            return [(dict.values(value), held), (dict.keys(value), True)]
        return [(items_of(value), held)]
    holder = holder_of(type(value))
    if holder is None or not _may_open(value, graph, access):
        return []
    items = holder.items(value)
    return [] if holder is RECORD and any(item is graph for item in items) else [(items, True)]


def data_in_keys(keys: Iterable[Any]) -> list[Any]:
    """The arrays and lists that `task[key]` reads as indices."""
    found = []
    for key in keys:
        if isinstance(key, tuple):
            found += data_in_keys(key)
        elif type(key) is slice:
            if not (type(key.start) in SCALARS and type(key.stop) in SCALARS and type(key.step) in SCALARS):
                found += data_in_keys((key.start, key.stop, key.step))
        elif type(key) not in ATOMS and key is not ...:
            found.append(key)
    return found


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
    if isinstance(part, slice):  # a bound that is a 0-d array has yet to be read
        return not any(isinstance(bound, np.ndarray) for bound in (part.start, part.stop, part.step))
    return part is None or part is ... or (isinstance(part, int | np.integer) and not isinstance(part, bool))
