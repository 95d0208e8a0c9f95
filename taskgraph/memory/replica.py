"""A dense copy, on one device, of one view of host memory.

A replica doesn't keep its host array alive. When the last reference to the array goes, as an intermediate value's does
after its last use, nobody can see the data any more, so the replica is dropped without a download, whatever aliases
there were. The exception is memory that NumPy doesn't own: it may be seen by other means, so it is kept until written.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from taskgraph.device import DeviceArray, Job
from taskgraph.graph.regions import Region, address_of
from taskgraph.memory.pool import Block

Layout: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], np.dtype[Any]]  # address, shape, strides, dtype
Watch: TypeAlias = "weakref.ref[NDArray[Any]]"


def layout_of(array: NDArray[Any]) -> Layout:
    """Equal for views with the same elements in the same order. `a` and `a.T` differ, though their regions don't."""
    return address_of(array), array.shape, array.strides, array.dtype


def has_gaps(dtype: np.dtype[Any]) -> bool:
    """Whether an element spans bytes that aren't its own, as in a view of some of a record's fields. Writing such a
    view doesn't write all of its region."""
    if dtype.names is None:
        return False
    fields = [dtype[name] for name in dtype.names]
    return sum(field.itemsize for field in fields) != dtype.itemsize or any(has_gaps(field.base) for field in fields)


class Replica:
    __slots__ = (
        "_kept",
        "array",
        "author",
        "block",
        "dirty",
        "filling",
        "layout",
        "listed",
        "owners",
        "region",
        "waiters",
        "watch",
    )
    watch: Watch

    def __init__(self, layout: Layout, region: Region, block: Block) -> None:
        self.layout = layout
        self.region = region
        self.block = block
        self.array = DeviceArray(block.buffer, layout[1], layout[3])
        self.dirty = False  # the host's bytes are older than these
        self.author: Any = None  # the task that made it dirty
        self.filling: Job | None = None  # the upload or kernel in flight that gives it its value
        self.waiters: list[Callable[[BaseException | None], None]] | None = None  # not None while it is downloading
        self.owners: set[object] = set()
        self.listed = False  # in the directory
        self._kept: NDArray[Any] | None = None

    def attach(self, view: NDArray[Any], dirty: bool, on_death: Callable[[Watch], None]) -> None:
        root = view
        while isinstance(root.base, np.ndarray):
            root = root.base
        self.watch = weakref.ref(root, on_death)
        self.dirty = dirty
        self._kept = None
        if dirty:
            flags = root.flags
            if not (flags.owndata and flags.writeable and flags.forc):
                self._kept = view

    def mark_clean(self) -> None:
        self.dirty = False
        self._kept = self.author = None

    def host_view(self) -> NDArray[Any] | None:
        """Where a dirty replica belongs, or None if that array is gone."""
        if self._kept is not None:
            return self._kept
        root = self.watch()
        if root is None:
            return None
        address, shape, strides, dtype = self.layout
        return np.ndarray(shape, dtype, root, address - address_of(root), strides)
