"""A large wavefront from one `add_many`, whose check takes no memory for each task."""

import numba
import numpy as np
from numpy.typing import NDArray

import taskgraph as tg


@numba.njit
def _descend(task: int, depths: NDArray[np.int64]) -> None:
    """Counts the task in its column, if the tasks above it and to its left have run."""
    row, column = divmod(task, len(depths))
    if depths[column] == row and (column == 0 or depths[column - 1] > row):
        depths[column] += 1


def _edges(side: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    cells = np.arange(side * side).reshape(side, side)
    before = np.concatenate((cells[:-1], cells[:, :-1]), axis=None)
    return before, np.concatenate((cells[1:], cells[:, 1:]), axis=None)


def wavefront(runtime: tg.Runtime, side: int) -> int:
    """Makes the edges, builds the graph and runs it. Returns how many tasks ran in order."""
    depths = np.zeros(side, np.int64)
    graph = tg.Graph("wavefront")
    graph.add_many(_descend, side * side, tg.update(depths), edges=_edges(side))
    runtime.run(graph)
    return int(depths.sum())
