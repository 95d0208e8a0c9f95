"""Carries the copies of a loop's state from one turn's graph into the next.

The task that builds the next turn runs on the CPU, and its mark allows it to write the state, though it seldom does. So
its gate turns each copy into the replica of a snapshot, which can be evicted like any other. If the array still equals
the snapshot when the next graph begins, the copy is the array's again.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.graph.regions import Region, address_of
from taskgraph.memory.directory import Directory
from taskgraph.memory.pool import Block
from taskgraph.memory.replica import Replica, layout_of
from taskgraph.runtime.checking.snapshots import cells

# Beyond both, uploading again is quicker than making a snapshot and comparing it.
MOST_BYTES = 1 << 20
SLOW_BANDWIDTH = 3e9


class SetAside(NamedTuple):
    view: NDArray[Any]
    snapshot: NDArray[Any]
    replica: Replica  # of the snapshot


def set_aside(directory: Directory, replica: Replica, array: NDArray[Any], owner: object) -> SetAside | None:
    """`replica` is clean, and overlaps `array`, which a task is about to be allowed to write."""
    block, (address, shape, strides, dtype) = replica.block, replica.layout
    is_slow = (block.pool.site.info.bandwidth or np.inf) < SLOW_BANDWIDTH
    is_usable = replica.listed and replica.filling is None and not block.borrowed
    if not (is_usable and (block.nbytes <= MOST_BYTES or is_slow)):
        return None
    view = np.asarray(array)
    if replica.layout != layout_of(view):
        if not (view.flags.c_contiguous and Region.of(view).covers(replica.region)):
            return None
        view = np.ndarray(shape, dtype, view, address - address_of(view), strides)
    snapshot = view.copy()
    directory.reap()
    return SetAside(view, snapshot, _list(directory, snapshot, block, owner)) if replica.listed else None


def take_back(directory: Directory, aside: SetAside, owner: object) -> None:
    """Nothing may be writing the view, and every later write must be seen by the coordinator."""
    view, snapshot, replica = aside
    is_wanted = replica.listed and directory.find(replica.block.pool, layout_of(view)) is None
    if is_wanted and np.array_equal(cells(view), cells(snapshot)):
        _list(directory, view, replica.block, owner)
    directory.remove(replica)


def _list(directory: Directory, view: NDArray[Any], block: Block, owner: object) -> Replica:
    replica = Replica(layout_of(view), Region.of(view), block)
    directory.add(replica, view, dirty=False)
    directory.own(replica, owner)
    return replica
