"""The settings of a runtime's worker processes, and arrays that they share with it."""

import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from executors.cpu.cores import usable_cores
from taskgraph.device import DeviceError, Processes, Segment


class ProcessExecutor(Processes):
    """Runs the tasks that have `on="process"` in up to `workers` processes; by default, one for each usable core.

    Each runtime starts processes of its own, as its tasks need them.
    """

    def __init__(self, workers: int | None = None) -> None:
        _require_posix()
        cores = usable_cores()
        if workers is None:
            workers = cores
        if isinstance(workers, bool) or not hasattr(workers, "__index__"):
            raise TypeError(f"workers must be a whole number, not {workers!r}")
        if workers < 1:
            raise ValueError(f"workers must be at least 1, not {workers}")
        super().__init__(operator.index(workers), cores)

    def __repr__(self) -> str:
        return f"ProcessExecutor(workers={self.workers})"


def shared_empty(shape: int | Sequence[int], dtype: DTypeLike = float) -> NDArray[Any]:
    """Like `np.empty`, in memory that worker processes use with no copy. It is freed with its last view."""
    _require_posix()
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise TypeError(f"an array of {dtype} holds addresses, so processes can't share it")
    model = np.broadcast_to(np.empty((), dtype), shape)  # checks the shape as NumPy does
    try:
        segment = Segment.new(model.nbytes)
    except OSError as error:
        raise MemoryError(f"can't make {model.nbytes:,} bytes of shared memory: {error.strerror}") from error
    segment.is_users = True
    return np.ndarray(model.shape, model.dtype, segment.bytes(model.nbytes))


def _require_posix() -> None:
    if os.name != "posix":
        raise DeviceError("worker processes need a POSIX system, such as Linux; on Windows, use a ClusterExecutor")
