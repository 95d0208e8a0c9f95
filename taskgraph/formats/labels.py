"""Short descriptions of the data on a graph's edges, from what is known before it runs."""

import contextlib
import reprlib
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from taskgraph.callables import positional_names
from taskgraph.formats.text import size
from taskgraph.graph.layout import operand_count
from taskgraph.graph.op import Op
from taskgraph.graph.parts import Part, box_of, boxes_meet
from taskgraph.graph.regions import Region
from taskgraph.graph.stand_ins import hollow, narrowed
from taskgraph.graph.stores import Extent
from taskgraph.graph.table import Table

_UNKNOWN = object()


class Labels:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._values: dict[int, Any] = {}  # stand-ins for the operators' values whose shapes are known
        self._parameters: dict[int, list[str]] = {}
        self._groups = {group.call for group in table.groups}
        for call, function in enumerate(table.functions):
            if isinstance(function, Op):
                self._infer_outputs(call, function)

    def operands(self, call: int) -> Iterator[tuple[int, str]]:
        """For each Task among a call's arguments, its index and a description of the value."""
        table = self._table
        for position, parameter in zip(table.positions(call), self._parameter_names(call), strict=False):
            if (task := table.operands[position]) >= 0:
                value, keys = self._operand(position), _keys(table.keys.get(position, ()))
                yield task, f"{keys} {_array(value)}".strip() if isinstance(value, np.ndarray) else keys or parameter

    def shared(self, earlier: Sequence[tuple[Any, int]], later: Sequence[tuple[Any, int]]) -> str:
        """The data over which two tasks conflict, given the target and access of each of their uses."""
        for (a, a_access), (b, b_access) in product(earlier, later):
            if not (a_access or b_access):
                continue
            if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
                if Region.of(a).overlaps(Region.of(b)):
                    return _array(a if a.nbytes < b.nbytes else b)
            elif isinstance(a, Part) and isinstance(b, Part):
                labels: dict[str, int] = {}
                if a.task == b.task and boxes_meet(box_of(a, labels), box_of(b, labels)):
                    return self._table.name(a.task) + _keys(b.keys or a.keys)
            elif isinstance(a, Extent) and isinstance(b, Extent):
                if a.region.overlaps(b.region):
                    return type(a.store).__name__
            elif a is b:
                return type(a).__name__
        return ""

    def _operand(self, position: int) -> Any:
        table = self._table
        operand = table.operands[position]
        value = self._values.get(operand, _UNKNOWN) if operand >= 0 else table.constants[~operand]
        if (keys := table.keys.get(position)) and (value := narrowed(value, keys)) is None:
            return _UNKNOWN
        return value

    def _infer_outputs(self, call: int, op: Op) -> None:
        """Binding works out an operator's outputs without reading its inputs."""
        arguments = [self._operand(position) for position in self._table.positions(call)]
        if call not in self._table.layouts and not any(argument is _UNKNOWN for argument in arguments):
            with contextlib.suppress(Exception):  # the run will report it, and a faulty graph is worth drawing
                self._values[self._table.tasks_of(call)[0]] = _without_data(op.bind(arguments)[1])

    def _parameter_names(self, call: int) -> Iterator[str]:
        """The name of the parameter that takes each operand, or "" where there is none."""
        table = self._table
        function, layout, count = table.functions[call], table.layouts.get(call), len(table.positions(call))
        if id(function) not in self._parameters:
            self._parameters[id(function)] = positional_names(function)
        names = self._parameters[id(function)]
        if call in self._groups:
            names = names[1:]  # the first takes the index
        nests, keywords = layout or ([None] * count, ())
        positional = len(nests) - len(keywords)
        for nest, name in zip(nests, [*(names + [""] * positional)[:positional], *keywords], strict=True):
            yield from [name] * operand_count(nest)


def _without_data(value: Any) -> Any:
    """Unlike `stand_in`, this keeps numbers, which a later operator may take."""
    if isinstance(value, np.ndarray):
        return hollow(value.shape, value.dtype)
    return tuple(map(_without_data, value)) if isinstance(value, tuple) else value


def _array(array: np.ndarray[Any, Any]) -> str:
    return f"{array.dtype.name}[{', '.join(map(str, array.shape))}] {size(array.nbytes)}"


def _keys(keys: tuple[Any, ...]) -> str:
    return "".join(f"[{', '.join(map(_key, key)) if type(key) is tuple and key else _key(key)}]" for key in keys)


def _key(key: Any) -> str:
    if isinstance(key, slice):
        bounds = (key.start, key.stop) if key.step is None else (key.start, key.stop, key.step)
        return ":".join("" if bound is None else _key(bound) for bound in bounds)
    if isinstance(key, np.integer):
        return str(key)
    return "..." if key is Ellipsis else reprlib.repr(key)
