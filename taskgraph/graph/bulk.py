"""Going through a graph's long columns with no Python code for each entry: converting them, and finding repeats."""

import struct
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.graph.regions import address_of

IN_BULK_FROM = 200  # for fewer, NumPy's fixed costs outweigh its speed
_COMPILED_FROM = 2000  # rows; for fewer, loading the machine code would take longer than it saves


def distinct(objects: Sequence[Any]) -> tuple[list[Any], NDArray[np.intp]]:
    """The different objects, by identity and in order of first use, and the place among them of each one given."""
    if len(objects) < _COMPILED_FROM:
        by_id = dict(zip(map(id, objects), objects, strict=True))
        places = dict(zip(by_id, range(len(by_id)), strict=True))
        return list(by_id.values()), np.fromiter(map(places.__getitem__, map(id, objects)), np.intp, len(objects))
    held = np.fromiter(objects, object, len(objects))
    firsts = first_equal_rows(np.frombuffer(held.tobytes(), np.int64), np.arange(len(objects) + 1))
    is_first = firsts == np.arange(len(objects))
    return held[is_first].tolist(), (is_first.cumsum() - 1)[firsts]


def first_equal_rows(words: NDArray[Any], bounds: NDArray[Any]) -> NDArray[np.intp]:
    """Row `i` is the integers `words[bounds[i]:bounds[i + 1]]`. Returns, for each row, the first one that equals it."""
    words, bounds, count = (
        np.ascontiguousarray(words, np.int64),
        np.ascontiguousarray(bounds, np.int64),
        len(bounds) - 1,
    )
    if count < _COMPILED_FROM:
        text, starts = words.tobytes(), (8 * bounds).tolist()
        rows = map(text.__getitem__, map(slice, starts, starts[1:]))
        return np.fromiter(map(dict[bytes, int]().setdefault, rows, range(count)), np.intp, count)
    from taskgraph.core.grouping import find_firsts

    bits = count.bit_length() + 1
    table, firsts = np.zeros(1 << bits, np.int64), np.empty(count, np.int64)
    find_firsts(address_of(words), address_of(bounds), count, address_of(table), bits, address_of(firsts))
    return firsts


def int32_array(column: list[int]) -> "array[int]":
    """`struct` converts a long list twice as fast as `array` or NumPy does."""
    if len(column) < IN_BULK_FROM:
        return array("i", column)
    numbers = tuple(column)  # another thread may be adding to the graph
    return array("i", struct.pack(f"{len(numbers)}i", *numbers))
