"""Which data each task uses, and how. A *use* is one task's access to one *target*: an array, or some other object.

An operator's value is the array that it was given to write, so a use of that Task is a use of the array. Every other
value doesn't exist yet, and is named by a `Part`.
"""

from array import array
from collections.abc import Sequence
from itertools import compress, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.graph.arguments import ATOMS, view_of
from taskgraph.graph.bulk import IN_BULK_FROM, int32_array
from taskgraph.graph.data import data_at, data_of
from taskgraph.graph.marks import At
from taskgraph.graph.op import Op
from taskgraph.graph.parts import Part
from taskgraph.graph.table import Table

_ATOM, _ARRAY, _OTHER = range(3)
_CATEGORIES = dict.fromkeys(ATOMS, _ATOM) | {np.ndarray: _ARRAY}


class Uses:
    def __init__(self, table: Table, call_count: int) -> None:
        self._table = table
        self._call_count = call_count
        # By a constant's id. The views in it keep their addresses from reuse, should their owner move its memory.
        self._data: dict[int, list[Any]] = {}
        # For each aliasing task, the data of each of its outputs. Filled in task order, so aliases need no recursion.
        self._outputs: dict[int, list[list[Any]]] = {}
        for task, positions in list(table.aliases.items()):
            self._outputs[task] = [
                [Part(task, (index,))] if position is None else self.targets(position)
                for index, position in enumerate(positions)
            ]

    def of_call(self, call: int) -> list[tuple[Any, Access]]:
        marks = self._table.marks
        return [
            (target, marks.get(position, Access.READ))
            for position in self._table.positions(call)
            for target in self.targets(position)
        ]

    def targets(self, position: int) -> list[Any]:
        """The data behind one operand: arrays, `Part`s, `Extent`s and other objects."""
        table = self._table
        operand = table.operands[position]
        at = table.details.get(position) if table.details else None
        if operand < 0:
            constant = table.constants[~operand]
            if type(at) is At:
                return data_at(constant, at.key)
            return [constant] if type(constant) is np.ndarray else self._data_of(constant)
        keys = table.keys.get(position, ())
        if type(at) is At:  # as a tuple, so that at=3 can be compared with at=np.s_[4:]
            keys = *keys, at.key if isinstance(at.key, tuple | str) else (at.key,)
        outputs = self._outputs.get(operand)
        if outputs is None:
            return [Part(operand, keys)]
        if len(outputs) > 1 and keys and isinstance(table.function(operand), Op) and _is_position(keys[0], outputs):
            outputs, keys = [outputs[keys[0]]], keys[1:]
        elif table.call_of(operand) in table.layouts and not isinstance(table.function(operand), Op):
            keys = ()  # they index a container around the data
        targets = [target for output in outputs for target in output]
        return [_narrowed(targets[0], keys)] if len(targets) == 1 else targets

    def _data_of(self, constant: Any) -> list[Any]:
        if type(constant) in ATOMS:
            return []
        if id(constant) not in self._data:
            self._data[id(constant)] = data_of(constant)
        return self._data[id(constant)]

    def columns(self) -> tuple[Sequence[int], list[Any], Sequence[int]]:
        """Every use that may order tasks: its task (a group's first), its target and its access."""
        table = self._table
        bounds = table.operand_bounds[: self._call_count + 1]
        if bounds[-1] >= IN_BULK_FROM and not table.sequence:
            return self._columns_in_bulk(bounds)
        relevant = self.written_values()
        tasks: list[int] = []
        targets: list[Any] = []
        accesses: list[int] = []
        for call in dict.fromkeys(map(table.call_of, table.sequence)) or range(self._call_count):
            task = table.tasks_of(call)[0] if table.groups else call
            for position in range(bounds[call], bounds[call + 1]):
                if (operand := table.operands[position]) < 0 or operand in relevant:
                    for target in self.targets(position):
                        tasks.append(task)
                        targets.append(target)
                        accesses.append(table.marks.get(position, 0))
        return tasks, targets, accesses

    def _columns_in_bulk(self, bounds: list[int]) -> tuple[Sequence[int], list[Any], Sequence[int]]:
        """Only the operands that are neither arrays nor atoms are looked at one by one."""
        table = self._table
        operands = np.frombuffer(int32_array(table.operands), np.int32)[: bounds[-1]]
        of_constants = np.flatnonzero(operands < 0)  # each constant has one operand, and they are in the same order
        constants = table.constants[: len(of_constants)]
        categories = np.frombuffer(bytearray(map(_CATEGORIES.get, map(type, constants), repeat(_OTHER))), np.uint8)
        if table.details:
            categories[np.isin(of_constants, list(table.details))] = _OTHER
        positions, targets = (
            of_constants[categories == _ARRAY],
            list(compress(constants, (categories == _ARRAY).tobytes())),
        )

        of_values = np.flatnonzero(operands >= 0)
        if len(of_values):
            of_values = of_values[np.isin(operands[of_values], list(self.written_values()))]
        others: list[int] = []
        for position in np.concatenate((of_constants[categories == _OTHER], of_values)).tolist():
            found = self.targets(position)
            targets += found
            others += [position] * len(found)
        if others:
            positions = np.concatenate((positions, others))
            order = positions.argsort(kind="stable")
            positions, targets = positions[order], list(map(targets.__getitem__, order.tolist()))

        marks = table.marks.copy()
        accesses = np.zeros(len(table.operands) + 1, np.uint8)
        accesses[np.fromiter(marks, np.int64, len(marks))] = np.frombuffer(bytes(marks.values()), np.uint8)
        sizes = np.ones(self._call_count, np.int64)
        for group in table.groups:
            sizes[group.call : group.call + 1] = group.size
        edges = np.frombuffer(int32_array(bounds), np.int32)
        tasks = np.repeat(sizes.cumsum() - sizes, edges[1:] - edges[:-1])
        return _as_array(tasks[positions]), targets, _as_array(accesses[positions])

    def written_values(self) -> set[int]:
        """The tasks whose values are written, or may stand for data that is."""
        operands = self._table.operands
        written = (position for position in list(self._table.marks) if operands[position] >= 0)
        parts = (target for position in written for target in self.targets(position) if type(target) is Part)
        return {part.task for part in parts} | self._outputs.keys()


def _as_array(column: NDArray[Any]) -> "array[int]":
    return array("i", column.astype(np.int32).tobytes())


def _is_position(key: Any, items: list[Any]) -> bool:
    return type(key) is int and -len(items) <= key < len(items)


def _narrowed(target: Any, keys: tuple[Any, ...]) -> Any:
    """`target[keys[0]][keys[1]]...` as far as that can be told in advance, and otherwise a target that contains it."""
    if type(target) is Part:
        return Part(target.task, target.keys + keys)
    for key in keys:
        view = view_of(target, key) if isinstance(target, np.ndarray) else None
        if view is None:
            break
        target = view
    return target
