"""Finding the arrays in a ready task's operands without reading them, since their contents may be on a device."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.graph.arguments import PLAIN, contents, data_in_keys, view_of
from taskgraph.graph.libraries import array_of, views_of
from taskgraph.graph.libraries import bytes_of as bytes_of
from taskgraph.graph.marks import At
from taskgraph.graph.table import Table


def arrays(table: Table, call: int, operands: Sequence[Any]) -> list[tuple[NDArray[Any], Access]]:
    found = []
    for position, operand in zip(table.positions(call), operands, strict=True):
        access = table.marks.get(position, Access.READ)
        target, exact = follow(operand, table.keys.get(position, ()))
        if position in table.details:
            target, exact = narrow(target, exact, table.details[position])
        if access is Access.WRITE and not exact:
            access = Access.UPDATE
        found += [(held, access) for held in arrays_in(target)]
    return found


def writes_an_object_it_reads(table: Table, call: int, operands: Sequence[Any]) -> bool:
    read: set[int] = set()
    written: set[int] = set()
    for position, operand in zip(table.positions(call), operands, strict=True):
        target, exact = follow(operand, table.keys.get(position, ()))
        if exact and type(target) not in PLAIN:  # arrays are told apart by their bytes
            (written if position in table.marks else read).add(id(target))
    return not read.isdisjoint(written)


def indexed_arrays(table: Table, call: int, operands: Sequence[Any]) -> list[NDArray[Any]]:
    found: list[NDArray[Any]] = []
    for position, operand in zip(table.positions(call), operands, strict=True):
        if position in table.keys:
            target, exact = follow(operand, table.keys[position])
            if not exact or (isinstance(target, np.ndarray) and target.ndim == 0):  # an element is a copy too
                found += arrays_in([target, *data_in_keys(table.keys[position])])
    return found


def follow(value: Any, keys: Sequence[Any]) -> tuple[Any, bool]:
    """Applies keys for as long as that reads no array and runs no user code. Also says if it applied them all."""
    for key in keys:
        if isinstance(value, np.ndarray):
            view = view_of(value, key)
            if view is None:
                return value, False
            value = view
        elif type(value) in (list, dict) or getattr(type(value), "__getitem__", None) is tuple.__getitem__:
            try:
                value = value[key]
            except (LookupError, TypeError):
                return value, False  # the task will raise this
        else:
            return value, False
    return value, True


def narrow(target: Any, exact: bool, detail: Any) -> tuple[Any, bool]:
    """Takes what `follow` returned on to the mark's `at=`, if it has one."""
    if type(detail) is not At or not exact:
        return target, exact
    array = array_of(target)
    return (target, False) if array is None else follow(array, (detail.key,))


def arrays_in(value: Any) -> Iterator[NDArray[Any]]:
    for held in (value,) if type(value) is np.ndarray else contents(value):
        if isinstance(held, np.ndarray):
            yield held
        elif (as_array := bytes_of(held)) is not None:
            yield as_array
        else:
            yield from views_of(held)
