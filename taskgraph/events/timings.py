"""When and where each task of a timed run ran.

A run knows how many tasks it has, so each has a row of its own here, which its worker fills in. That is much cheaper
than a trip through a ring: nothing is copied, and no worker stops to take the GIL.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from taskgraph.core.ring import COMPUTE_FINISHED, Event
from taskgraph.core.state import Timing

EVENT = np.dtype(Event.C)
_TIMING = np.dtype(Timing.C)

Records = NDArray[np.void]


class Timings:
    """Once the run has ended, it iterates as batches of COMPUTE_FINISHED records, whose `run` is `first_task`."""

    first_task = 0  # the number of its first task in the whole run

    def __init__(self, task_count: int) -> None:
        self._timings = np.zeros(task_count + 1, _TIMING)  # never empty, so that it has an address
        self.address = self._timings.ctypes.data

    def __iter__(self) -> Iterator[Records]:
        tasks = np.flatnonzero(self._timings["end_ns"])
        timings, events = self._timings[tasks], np.zeros(len(tasks), EVENT)
        events["type"], events["run"], events["task"] = COMPUTE_FINISHED, self.first_task, tasks
        events["source"], events["start_ns"], events["time_ns"] = (timings[f] for f in ("worker", "start_ns", "end_ns"))
        if len(events):
            yield events
