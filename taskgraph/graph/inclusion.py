"""Copying one graph into another."""

from collections.abc import Iterator, Mapping
from typing import Any

from taskgraph.errors import GraphError
from taskgraph.graph import insertion
from taskgraph.graph.calls import parse_call
from taskgraph.graph.layout import operand_count
from taskgraph.graph.options import DEFAULTS
from taskgraph.graph.table import Table
from taskgraph.graph.task import Owner, Task, TaskGroup, index_in, task_of


def bound_input(value: Any) -> Any:
    """Stands in for an included graph's input that was given something other than a Task."""
    return value


class Copies(Mapping[Task, Task]):
    """From the tasks of an included graph, or their names, to their copies."""

    def __init__(self, source: Owner, target: Owner, indices: list[int]) -> None:
        self._source, self._target, self._indices = source, target, indices

    def __getitem__(self, task: Task | str) -> Task:
        if isinstance(task, str):
            index = self._source._table.find(task)
        else:
            index = task._index if isinstance(task, Task) and task._graph is self._source else None
        if index is None or index >= len(self._indices):
            raise KeyError(f"{task!r} was not in graph {self._source.name!r} when it was included")
        return task_of(self._target, self._indices[index])

    def __iter__(self) -> Iterator[Task]:
        return iter(TaskGroup(self._source, range(len(self._indices))))

    def __len__(self) -> int:
        return len(self._indices)


def include(graph: Owner, other: Owner, inputs: Mapping[Any, Any], site: insertion.Site) -> Copies:
    source = other._table
    insertion.check_room(graph._table, len(source))
    bindings = _bindings(graph, other, inputs)
    groups = {group.call: group for group in source.groups}
    # Taken now, because a graph may include itself.
    calls, edges = len(source.functions), list(zip(source.edge_before, source.edge_after, strict=True))
    edge_bytes = dict(source.edge_bytes)

    graph._table.has_coroutines |= source.has_coroutines
    copies: list[int] = []
    for call in range(calls):
        task = len(copies)
        binding = bindings.get(task)
        if isinstance(binding, Task):
            copies.append(binding._index)
            continue
        copy = binding or _copy_call(graph, source, call, copies)
        added_at = site if binding else (source.caller_code[call], source.caller_offset[call])
        if group := groups.get(call):
            copies += insertion.record_group(graph, copy, added_at, group.size, (group.before, group.after))
        else:
            copies.append(insertion.record_task(graph, copy, added_at, _free_name(graph._table, source, task))._index)
    for edge in edges:
        insertion.record_edge(graph, copies[edge[0]], copies[edge[1]], edge_bytes.pop(edge, 0))
    if source.join_edges:
        joins = graph._table.join_count()
        ends = [end - joins if end < 0 else copies[end] for edge in source.join_edges for end in edge]
        graph._table.join_edges += tuple(zip(ends[::2], ends[1::2], strict=True))
    return Copies(other, graph, copies)


def _bindings(graph: Owner, other: Owner, inputs: Mapping[Any, Any]) -> dict[int, Task | insertion.Call]:
    source = other._table
    by_name = {key.name if isinstance(key, Task) else key: value for key, value in inputs.items()}
    check_input_names(other.name, source.inputs, by_name)
    written = {source.operands[position] for position in source.marks}
    bindings: dict[int, Task | insertion.Call] = {}
    for name, task in source.inputs.items():
        value = by_name[name]
        if isinstance(value, Task):
            bindings[task] = task_of(graph, index_in(graph, value))
            continue
        if task in written:
            insertion.check_writable(value, f"graph {other.name!r}, through its input {name!r},")
        call = parse_call(graph, bound_input, (value,), None, DEFAULTS)
        # As an alias, marks on the input apply to the data that it was given.
        given = range(1 if call.layout is None else operand_count(call.layout.arguments[0]))
        lent = [at for at in given if insertion.borrows(graph._table, call.operands[at][0])]
        bindings[task] = call._replace(aliases=tuple(given), borrowed=tuple((at, None) for at in lent))
    return bindings


def check_input_names(graph_name: str, expected: Mapping[str, Any], given: Mapping[Any, Any]) -> None:
    if expected.keys() == given.keys():
        return
    problems = [f"input {name!r} is missing" for name in expected if name not in given]
    problems += [f"it has no input {name!r}" for name in given if name not in expected]
    raise GraphError(f"graph {graph_name!r} takes the inputs {list(expected)}: {'; '.join(problems)}")


def _copy_call(graph: Owner, source: Table, call: int, copies: list[int]) -> insertion.Call:
    positions = source.positions(call)
    operands = [insertion.operand_at(source, position, graph, copies) for position in positions]
    aliases = tuple(None if at is None else at - positions.start for at in source.aliases.get(len(copies), ()))
    borrowed = tuple((at - positions.start, access) for at, access in source.borrowed.get(len(copies), ()))
    options = source.options.get(call, DEFAULTS)
    return insertion.Call(source.functions[call], operands, source.layouts.get(call), options, aliases, borrowed)


def _free_name(table: Table, source: Table, task: int) -> str | None:
    name = source.names.get(task)
    if name is None or table.find(name) is None:
        return name
    return table.unused_name(f"{name}#{len(table)}")
