"""A device's profiling times, moved onto the host's clock.

The two clocks start far apart and drift, so every job calibrates: it can't have been queued before the host asked for
it, nor have ended after the host saw it finished. The offset moves only as far as those two facts demand.
"""

from time import perf_counter_ns
from typing import Any

import pyopencl as cl

_QUEUED, _START, _END = cl.profiling_info.QUEUED, cl.profiling_info.START, cl.profiling_info.END


class Clock:
    def __init__(self) -> None:
        self._offset = -(1 << 64)

    def span(self, first: Any, last: Any, asked_ns: int) -> tuple[int, int]:
        """From the start of one finished event to the end of another. The host began to enqueue at `asked_ns`."""
        now = perf_counter_ns()
        try:
            read = first.get_profiling_info
            queued, start, end = read(_QUEUED), read(_START), last.get_profiling_info(_END)
        except cl.Error:
            return now, now
        if not 0 < start <= end:  # some drivers don't time markers
            return now, now
        if not 0 < queued <= start:
            queued = start
        self._offset = offset = min(max(self._offset, asked_ns - queued), now - end)
        return max(start + offset, asked_ns), max(end + offset, asked_ns)
