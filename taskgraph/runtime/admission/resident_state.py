"""State that pipelined runs of one graph hand to each other on its device.

It is a `resident` block that nobody opened: the runs share a hold, and the last of them brings the arrays home before
it ends. Other runs aren't gated on those arrays. So the hold takes no more runs once another that uses them is
submitted, and that one waits until they are home.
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
