"""Regions of stores: arrays, such as zarr's and h5py's, whose elements are in no memory that a task can be shown.

A store is read and written a chunk at a time, so two tasks meet when they touch one chunk. Each store is lent a range
of addresses that no machine has, with a byte for each chunk. A box of chunks is then a `Region` like an array's tile,
and inference and the runs' footprints need nothing else. For a 4 x 4 grid of chunks at address A:

    z[0:64, 0:64] in chunks of 32    ->    bytes A, A + 1, A + 4, A + 5

The range comes from a hash of the store's location. Two stores that share one, by a chance in a billion, count as one.
"""

import itertools
import math
import operator
import os
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from taskgraph.graph.libraries import is_labelled, views_of
from taskgraph.graph.regions import Region

_FIRST_ADDRESS = 1 << 60
_RANGES = 1 << 30
_RANGE_SIZE = 1 << 30  # with more chunks than this, neighbours share a byte


class Extent:
    """Some of a store's chunks."""

    __slots__ = ("region", "store")

    def __init__(self, store: Any, region: Region) -> None:
        self.store, self.region = store, region


class Grid:
    """How a store is cut into chunks."""

    def __init__(self, store: Any, shape: tuple[int, ...], chunks: tuple[int, ...]) -> None:
        self.store, self._shape, self._chunks = store, shape, list(chunks)
        while math.prod(counts := self._counts()) > _RANGE_SIZE:
            self._chunks[counts.index(max(counts))] *= 2
        self._strides = tuple(math.prod(counts[axis + 1 :]) for axis in range(len(counts)))
        self._address = _FIRST_ADDRESS + hash((_location(store),)) % _RANGES * _RANGE_SIZE

    def whole(self) -> Extent:
        return Extent(self.store, Region.at(self._address, (_RANGE_SIZE,), (1,), 1))

    def extent(self, key: Any) -> Extent:
        """The box of chunks around `store[key]`."""
        box = self._box(key)
        start = self._address + sum(along.start * stride for along, stride in zip(box, self._strides, strict=True))
        return Extent(self.store, Region.at(start, tuple(map(len, box)), self._strides, 1))

    def shared_chunks(self, key: Any) -> Iterator[int]:
        """The addresses of the chunks that `store[key]` may share with keys that select none of its elements."""
        ranges = positions(key, self._shape)
        sides = []  # for each axis: the chunks that the key touches, and those of them that it doesn't fill
        for along, touched, chunk, size in zip(ranges, self._box(key), self._chunks, self._shape, strict=True):
            if along is None or along.step != 1 or not along:
                sides.append((touched, list(touched)))
            else:
                ends = [touched[0]] * bool(along.start % chunk) + [touched[-1]] * bool(
                    along.stop % chunk and along.stop < size
                )
                sides.append((touched, ends))
        for axis, (_, partial) in enumerate(sides):
            face = [partial if other == axis else touched for other, (touched, _) in enumerate(sides)]
            for cell in itertools.product(*face):
                yield self._address + sum(map(operator.mul, cell, self._strides))

    @property
    def is_chunked(self) -> bool:
        return any(chunk > 1 for chunk in self._chunks)

    def _counts(self) -> list[int]:
        return [max(-(-size // chunk), 1) for size, chunk in zip(self._shape, self._chunks, strict=True)]

    def _box(self, key: Any) -> list[range]:
        """A key that selects nothing counts as the nearest chunk: an earlier task may have made the store larger."""
        box = []
        for along, chunk, count in zip(positions(key, self._shape), self._chunks, self._counts(), strict=True):
            if along is None:
                box.append(range(count))
            else:
                first, last = sorted((along[0], along[-1])) if along else (max(along.start, 0),) * 2
                box.append(range(min(first // chunk, count - 1), min(last // chunk, count - 1) + 1))
        return box


def grid_of(value: Any) -> Grid | None:
    """None unless the value is a store: it has a shape, takes writes by key, and shows no memory."""
    kind = type(value)
    if not (hasattr(kind, "__setitem__") and hasattr(kind, "__getitem__")) or isinstance(
        value, np.ndarray | memoryview
    ):
        return None
    try:
        shape = tuple(map(operator.index, value.shape))
        if is_labelled(value) or views_of(value):
            return None
        # A shard is one file of several chunks, and is rewritten whole.
        chunks = getattr(value, "shards", None) or getattr(value, "chunks", None) or (1,) * len(shape)
        chunks = tuple(max(operator.index(chunk), 1) for chunk in chunks)
        return Grid(value, shape, chunks) if len(chunks) == len(shape) else None
    except Exception:  # it has no shape, or irregular chunks, or its file is closed
        return None


def positions(key: Any, shape: tuple[int, ...]) -> list[range | None]:
    """What a key selects along each axis; None where that can't be told, as for a list or a mask."""
    parts = [part for part in (key if type(key) is tuple else (key,)) if part is not None]
    unknown: list[range | None] = [None] * len(shape)
    if not all(part is ... or type(part) is slice or _is_integer(part) or _is_flat(part) for part in parts):
        return unknown
    gap = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    parts[gap : gap + 1] = [slice(None)] * (len(shape) - len(parts) + (gap < len(parts)))
    if len(parts) != len(shape):
        return unknown  # the task will raise
    return [_along(part, size) for part, size in zip(parts, shape, strict=True)]


def _along(part: Any, size: int) -> range | None:
    if _is_integer(part):
        index = int(part) + size * bool(part < 0)
        return range(index, index + 1) if index >= 0 else None
    if type(part) is slice and part.step != 0:
        bounds = part.start, part.stop, part.step
        return range(*part.indices(size)) if all(bound is None or _is_integer(bound) for bound in bounds) else None
    return None


def _is_integer(part: Any) -> bool:
    return isinstance(part, int | np.integer) and not isinstance(part, bool)


def _is_flat(part: Any) -> bool:
    """Whether it indexes exactly one axis."""
    return (isinstance(part, np.ndarray) and part.ndim == 1) or (type(part) is list and all(map(np.isscalar, part)))


def _location(store: Any) -> Hashable:
    """The same for two handles to one stored array, as `group["a"]` gives a new one each time."""
    if (path := getattr(store, "store_path", None)) is not None:  # zarr
        root = getattr(path.store, "root", None)
        return os.path.realpath(os.path.join(root, path.path)) if isinstance(root, os.PathLike) else str(path)
    if hasattr(store, "id") and isinstance(store, Hashable):  # h5py's hash is of the file and the object in it
        return hash(store)
    return id(store)
