"""Checking a call and writing it into a graph's table. Every check comes first, so a refusal changes nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.errors import GraphError
from taskgraph.graph.arguments import Layout, Nest, Operand, contents, flatten
from taskgraph.graph.marks import Mark
from taskgraph.graph.op import Op
from taskgraph.graph.options import DEFAULTS, Options
from taskgraph.graph.regions import Region
from taskgraph.graph.table import MAX_TASKS, Group, Table, function_name
from taskgraph.graph.task import Item, Task, task_of

if TYPE_CHECKING:
    from taskgraph.graph.graph import Graph

Site = tuple[CodeType, int]  # the code that added a task, and the offset in it
_READ = Access.READ  # the only access that is false, which is quicker to ask than `writes`


class Call(NamedTuple):
    function: Callable[..., Any]
    operands: Sequence[Operand]
    layout: Layout | None
    options: Options
    aliases: tuple[int | None, ...] = ()  # which operands make up the value


def parse_call(graph: "Graph", fn: Any, args: Sequence[Any], kwargs: Any, options: Options) -> Call:
    if not callable(fn):
        raise GraphError(f"a task's function must be callable, and a {type(fn).__name__} is not")
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise GraphError("kwargs must be a dict whose keys are strings")

    operands: list[Operand] = []
    keywords: tuple[str, ...] = ()
    if isinstance(fn, Op):
        nests, aliases = _flatten_for_op(fn, fn.arrange(args, kwargs), operands)
    else:
        if kwargs:
            args, keywords = (*args, *kwargs.values()), tuple(kwargs)
        nests, aliases = [], ()
        for arg in args:
            nests.append(flatten(arg, operands))
    layout = Layout(nests, keywords) if keywords or any(nests) else None
    for value, access, _ in operands:
        if isinstance(value, Task):
            if value._graph is not graph:
                graph._index_of(value)  # raises
        elif access and not (type(value) is np.ndarray and value.flags.writeable):
            check_writable(value, f"task {function_name(fn)!r}")
        if access and options.retries and access.reads:
            raise GraphError("a task that updates or accumulates can't have retries: a second try would apply it twice")
    if options.retries and writes_what_it_reads((v, access) for v, access, _ in operands if isinstance(v, np.ndarray)):
        raise GraphError("a task that writes memory it also reads can't have retries: a second try would read that")
    return tuple.__new__(Call, (fn, operands, layout, options, aliases))


def writes_what_it_reads(uses: Iterable[tuple[NDArray[Any], Access]]) -> bool:
    regions = [(Region.of(array), access) for array, access in uses if array.nbytes]
    written = [region for region, access in regions if access.writes]
    return any(region.overlaps(other) for region, access in regions if not access.writes for other in written)


def _flatten_for_op(
    op: Op, arguments: Sequence[Any], operands: list[Operand]
) -> tuple[list[Nest | None], tuple[int | None, ...]]:
    """An operator's annotations are its marks."""
    nests: list[Nest | None] = []
    starts: list[int | None] = []
    for argument, access in zip(arguments, op.accesses):  # noqa: B905  (`arrange` made them equal, and strict is slow)
        if access is None or argument is None:
            access = _READ
        if isinstance(argument, Mark):
            if argument.access.writes != access.writes:
                use = "writes" if access.writes else "only reads"
                mark, name = argument.access.name.lower(), op.parameters[len(nests)].name
                raise GraphError(f"{op.name} {use} {name!r}, so it can't be marked {mark}; leave the mark off")
            if argument.access is Access.ACCUMULATE and access is Access.UPDATE:
                access = Access.ACCUMULATE
            argument = argument.target
        starts.append(None if arguments[len(nests)] is None else len(operands))
        nests.append(flatten(argument, operands, access))
    aliases = tuple([starts[position] for position in op.value_positions])
    return nests, aliases if aliases.count(None) < len(aliases) else ()


def check_writable(value: Any, writer: str) -> None:
    for held in contents(value):
        if isinstance(held, np.ndarray) and not held.flags.writeable:
            raise GraphError(f"{writer} writes to a read-only array ({held.dtype}, shape {held.shape}); pass a copy")


def record_task(graph: "Graph", call: Call, site: Site, name: Any = None, after: Any = ()) -> Task:
    table = graph._table
    task = len(table)
    if task >= MAX_TASKS:
        check_room(table, 1)
    if name is not None:
        if not isinstance(name, str) or not name:
            raise GraphError(f"a task's name must be a non-empty string, not {name!r}")
        if table.find(name) is not None:
            raise GraphError(f"graph {graph.name!r} already has a task named {name!r}")
    if type(after) is not tuple and (isinstance(after, Task | Item) or not isinstance(after, Iterable)):
        after = (after,)
    predecessors = () if type(after) is tuple and not after else [graph._index_of(before) for before in after]

    start = len(table.operands)
    _record_call(graph, call, site)
    if call.aliases:
        table.aliases[task] = tuple([None if alias is None else start + alias for alias in call.aliases])
    if name is not None:
        table.names[task] = name
        table.named[name] = task
    for before in predecessors:
        record_edge(graph, before, task)
    return task_of(graph, task)


def record_group(graph: "Graph", call: Call, site: Site, size: int, edges: Any) -> range:
    table = graph._table
    first = len(table)
    check_room(table, size)
    before, after = _group_edges(edges, size)
    if size:
        _record_call(graph, call, site)
        table.groups.append(Group(len(table.functions) - 1, first, size, before, after))
        table.extra_tasks += size - 1
    return range(first, first + size)


def record_edge(graph: "Graph", before: int, after: int, nbytes: int = 0) -> None:
    table = graph._table
    graph._plan = None
    table.edge_before.append(before)
    table.edge_after.append(after)
    if nbytes:
        table.edge_bytes[before, after] = table.edge_bytes.get((before, after), 0) + nbytes


def check_room(table: Table, more: int) -> None:
    if len(table) + more > MAX_TASKS:
        raise GraphError(f"a graph holds at most {MAX_TASKS:,} tasks, and this would make {len(table) + more:,}")


def _record_call(graph: "Graph", call: Call, site: Site) -> None:
    table = graph._table
    graph._plan = None
    try:
        for value, access, keys in call.operands:
            if access:
                table.marks[len(table.operands)] = access
            if keys:
                table.keys[len(table.operands)] = keys
            if isinstance(value, Task):
                table.operands.append(value._index)
            else:
                table.constants.append(value)
                table.operands.append(-len(table.constants))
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
