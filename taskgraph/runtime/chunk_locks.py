"""Locks on the chunks of a store that is an input, or a task's value.

Such a store doesn't exist when the graph is planned, so `at=` orders its tasks by their elements alone. Two tasks whose
regions are apart may still share a chunk, which each would read, change and write whole. Their order doesn't matter,
so each chunk gets a readers-writer lock: a resource of which a reader needs one unit, and a writer needs all.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from taskgraph.graph.arguments import pick
from taskgraph.graph.libraries import array_of
from taskgraph.graph.marks import At
from taskgraph.graph.stores import grid_of
from taskgraph.graph.table import Table

CAPACITY = 1 << 30


class Chunk(NamedTuple):
    address: int  # as `stores` numbers them; or the id of an object that can't be divided


def demand(table: Table, call: int, operands: Sequence[Any]) -> dict[Hashable, int]:
    found: dict[Hashable, int] = {}
    for position, value in zip(table.positions(call), operands, strict=True):
        at = table.details.get(position)
        if type(at) is At and table.operands[position] >= 0 and type(value) is not np.ndarray:
            amount = CAPACITY if position in table.marks else 1
            for address in _shared(pick(value, table.keys.get(position, ())), at.key):
                found[Chunk(address)] = max(amount, found.get(Chunk(address), 0))
    return found


def _shared(value: Any, key: Any) -> list[int]:
    if array_of(value) is not None:
        return []
    if (grid := grid_of(value)) is None:
        return [id(value)]
    return list(grid.shared_chunks(key)) if grid.is_chunked else []
