"""Writing a call into a graph's table. Every check comes first, so a refusal changes nothing."""

from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.errors import GraphError
from taskgraph.graph.arguments import Operand, Original, contents
from taskgraph.graph.containers import holder_of
from taskgraph.graph.layout import Layout
from taskgraph.graph.marks import DETAILS
from taskgraph.graph.options import DEFAULTS, Options
from taskgraph.graph.regions import Region
from taskgraph.graph.table import MAX_TASKS, Borrowed, Group, Table
from taskgraph.graph.task import Item, Owner, Task, index_in, task_of

Site = tuple[CodeType, int]  # the code that added a task, and the offset in it


class Call(NamedTuple):
    function: Callable[..., Any]
    operands: Sequence[Operand]
    layout: Layout | None
    options: Options
    aliases: tuple[int | None, ...] = ()  # which operands make up the value
    borrowed: Borrowed = ()


def writes_what_it_reads(uses: Iterable[tuple[NDArray[Any], Access]]) -> bool:
    regions = [(Region.of(array), access) for array, access in uses if array.nbytes]
    written = [region for region, access in regions if access.writes]
    return any(region.overlaps(other) for region, access in regions if not access.writes for other in written)


def check_writable(value: Any, writer: str) -> None:
    for held in contents(value):
        if isinstance(held, np.ndarray) and not held.flags.writeable:
            raise GraphError(f"{writer} writes to a read-only array ({held.dtype}, shape {held.shape}); pass a copy")


def record_task(graph: Owner, call: Call, site: Site, name: Any = None, after: Any = ()) -> Task:
    table = graph._table
    task = len(table.functions) + table.extra_tasks
    if task >= MAX_TASKS:
        check_room(table, 1)
    if name is not None:
        if not isinstance(name, str) or not name:
            raise GraphError(f"a task's name must be a non-empty string, not {name!r}")
        if table.find(name) is not None:
            raise GraphError(f"graph {graph.name!r} already has a task named {name!r}")
    if type(after) is not tuple and (isinstance(after, Task | Item) or not isinstance(after, Iterable)):
        after = (after,)
    predecessors = () if type(after) is tuple and not after else [index_in(graph, before) for before in after]

    start = len(table.operands)
    _record_call(graph, call, site, task, 1)
    if call.aliases:
        table.aliases[task] = tuple([None if alias is None else start + alias for alias in call.aliases])
    if name is not None:
        table.names[task] = name
        table.named[name] = task
    for before in predecessors:
        record_edge(graph, before, task)
    return task_of(graph, task)


def record_group(graph: Owner, call: Call, site: Site, size: int, edges: Any) -> range:
    table = graph._table
    first = len(table)
    check_room(table, size)
    before, after = _group_edges(edges, size)
    if size:
        _record_call(graph, call, site, first, size)
        table.groups.append(Group(len(table.functions) - 1, first, size, before, after))
        table.extra_tasks += size - 1
    return range(first, first + size)


def record_edge(graph: Owner, before: int, after: int, nbytes: int = 0) -> None:
    table = graph._table
    graph._plan = None
    table.edge_before.append(before)
    table.edge_after.append(after)
    if nbytes:
        table.edge_bytes[before, after] = table.edge_bytes.get((before, after), 0) + nbytes


def check_room(table: Table, more: int) -> None:
    if len(table) + more > MAX_TASKS:
        raise GraphError(f"a graph holds at most {MAX_TASKS:,} tasks, and this would make {len(table) + more:,}")


def _record_call(graph: Owner, call: Call, site: Site, first: int, size: int) -> None:
    table = graph._table
    if table.borrowed:
        call = _with_borrowed_data(graph, call)
    graph._plan = None
    has_holders = False
    try:
        for value, access, keys in call.operands:
            if access:
                table.marks[len(table.operands)] = access
            if keys:
                if type(keys[-1]) in DETAILS:
                    table.details[len(table.operands)], keys = keys[-1], keys[:-1]
                if keys:
                    table.keys[len(table.operands)] = keys
            if isinstance(value, Task):
                table.operands.append(value._index)
            else:
                table.constants.append(value)
                table.operands.append(-len(table.constants))
                if type(value) is not ndarray and (access or type(value) is Original):
                    has_holders = True
        if call.layout is not None:
            table.layouts[len(table.functions)] = call.layout
        if call.options is not DEFAULTS:
            table.options[len(table.functions)] = call.options
        table.caller_code.append(site[0])
        table.caller_offset.append(site[1])
        table.functions.append(call.function)
        table.operand_bounds.append(len(table.operands))
    except BaseException:
        table.discard_partial_call()
        raise
    if has_holders:
        _note_holders(table, table.operand_bounds[-2])
    if call.borrowed:
        start = table.operand_bounds[-2]
        borrowed = tuple((start + at, access) for at, access in call.borrowed)
        table.borrowed.update(dict.fromkeys(range(first, first + size), borrowed))


def _note_holders(table: Table, start: int) -> None:
    """Sees that a holder which any task writes reaches every task as it is, whichever was added first."""
    for position in range(start, len(table.operands)):
        index = ~table.operands[position]
        if index < 0:
            continue
        constant = table.constants[index]
        if type(constant) is Original:
            if id(constant.holder) in table.holders.as_is:
                table.constants[index] = constant.holder
            else:
                table.holders.copied.setdefault(id(constant.holder), []).append(index)
        elif position in table.marks and type(constant) is not np.ndarray:
            for held in contents(constant):
                if isinstance(held, dict) or holder_of(type(held)):
                    table.holders.as_is[id(held)] = held
                    for earlier in table.holders.copied.pop(id(held), ()):
                        table.constants[earlier] = held


def borrows(table: Table, value: Any) -> bool:
    """Whether it is a Task whose value goes on using that task's operands."""
    return type(value) is Task and value._index in table.borrowed


def operand_at(table: Table, position: int, graph: Owner, numbers: Sequence[int] | None = None) -> Operand:
    """As a call gives it. `numbers` has the place in `graph` of each of the table's tasks, if that differs."""
    operand = table.operands[position]
    value = table.constants[~operand] if operand < 0 else task_of(graph, numbers[operand] if numbers else operand)
    keys = table.keys.get(position, ())
    if position in table.details:
        keys = *keys, table.details[position]
    return value, table.marks.get(position, Access.READ), keys


def _with_borrowed_data(graph: Owner, call: Call) -> Call:
    """A generator's body runs in the task that iterates over it, so that task uses the generator's arguments.

    They become indirect operands. If this call's value borrows in turn, it borrows those, so a chain doesn't pile up.
    """
    table, operands = graph._table, list(call.operands)
    places = {_identity(operand): at for at, operand in enumerate(operands)}
    behind: dict[int, list[tuple[int, Access | None]]] = {}
    for at, (task, access, _) in enumerate(call.operands):
        for position, use in table.borrowed[task._index] if borrows(table, task) else ():
            value, _, keys = operand_at(table, position, graph)
            operand = value, (Access.UPDATE if access else Access.READ) if use is None else use, keys
            if (place := places.setdefault(_identity(operand), len(operands))) == len(operands):
                operands.append(operand)
            behind.setdefault(at, []).append((place, use))
    if not behind:
        return call
    borrowed = dict.fromkeys(
        (place, max((each for each in (use, inner) if each is not None), default=None))
        for at, use in call.borrowed
        for place, inner in behind.get(at, [(at, use)])
    )
    layout = call.layout or Layout([None] * len(call.operands), ())
    return call._replace(operands=operands, layout=layout, borrowed=tuple(borrowed))


def _identity(operand: Operand) -> tuple[int, Access, int]:
    value, access, keys = operand
    return ~value._index if type(value) is Task else id(value), access, id(keys)


def _group_edges(edges: Any, size: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Copies, so that the caller may reuse its arrays."""
    try:
        before, after = (np.asarray(ends) for ends in (((), ()) if edges is None else edges))
    except (TypeError, ValueError):
        raise GraphError("edges must be two integer arrays: (from, to)") from None
    if before.ndim != 1 or before.shape != after.shape:
        raise GraphError(f"edges must be two flat arrays of one length, not of shapes {before.shape} and {after.shape}")
    for ends in (before, after) if before.size else ():
        if ends.dtype.kind not in "iu":
            raise GraphError(f"edges must be integers, not {ends.dtype}")
        if ends.min() < 0 or ends.max() >= size:
            outside = ends[(ends < 0) | (ends >= size)][0]
            raise GraphError(f"an edge names task {outside}, outside this group of {size} tasks")
    return before.astype(np.int32), after.astype(np.int32)
