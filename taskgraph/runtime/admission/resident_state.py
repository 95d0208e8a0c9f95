"""Keeps the state of pipelined runs on its device from one run to the next.

Without this, each submitted run of a graph that updates an array on a device would download the array, and the next run
would upload it again. So runs of one graph that are in flight together share a hold, as if the user had opened a
`resident` block, and the last of them downloads the arrays before it ends.

A run outside the hold would read the stale host copy. So when one that uses those arrays is submitted, the hold is
closed to further runs, and that run waits for the download.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import NDArray

from taskgraph.runtime.admission.footprint import Footprint


class ResidentState:
    def __init__(self, arrays: Sequence[NDArray[Any]], lock: AbstractContextManager[Any]) -> None:
        """`lock` guards `runs` and `is_open`."""
        from taskgraph.offload.memory.holds import Hold

        self.hold = Hold(arrays, ())
        self.footprint = Footprint((array, True) for array in arrays)
        self.runs = 0  # whose tasks haven't all ended
        self.is_open = True
        self._lock = lock

    def leave(self) -> bool:
        """Whether the run that calls this is the last."""
        with self._lock:
            self.runs -= 1
            if not self.runs:
                self.is_open = False
            return not self.runs
