"""The data behind a value, in the forms that can be compared: arrays, extents of stores, and objects."""

from typing import Any

import numpy as np

from taskgraph.graph.arguments import contents, view_of
from taskgraph.graph.libraries import array_of, views_of
from taskgraph.graph.stores import grid_of


def data_of(value: Any) -> list[Any]:
    """All that the value holds, and for each array of another library its memory or its chunks as well."""
    if type(value) is np.ndarray:
        return [value]
    found = []
    for held in contents(value):
        found.append(held)
        if type(held) is not np.ndarray:
            found += views_of(held)
            if (grid := grid_of(held)) is not None:
                found.append(grid.whole())
    return found


def data_at(value: Any, key: Any) -> list[Any]:
    """As much of `value[key]` as can be told without reading it; never less than the truth."""
    if (array := array_of(value)) is not None:
        view = view_of(array, key)
        return [array if view is None else view]
    grid = grid_of(value)
    return data_of(value) if grid is None else [grid.extent(key)]
