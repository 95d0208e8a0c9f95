"""A device's profiling times, moved onto the host's clock.

Profiling times should be nanoseconds, but Apple's GPUs count ticks of 125/3 ns, so each device's tick is measured.

The two clocks also start far apart and drift, so every job calibrates: it can't have been queued before the host asked
for it, nor have ended after the host saw it finished. The offset moves only as far as those two facts demand.
"""

import math
from collections.abc import Callable
from time import perf_counter_ns, sleep
from typing import Any

import pyopencl as cl

_QUEUED, _START, _END = cl.profiling_info.QUEUED, cl.profiling_info.START, cl.profiling_info.END
_LONGEST_PAUSE = 0.25  # seconds


class Clock:
    def __init__(self, tick_ns: float = 1) -> None:
        self._tick_ns = tick_ns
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
        if (tick := self._tick_ns) != 1:
            queued, start, end = int(queued * tick), int(start * tick), int(end * tick)
        self._offset = offset = min(max(self._offset, asked_ns - queued), now - end)
        return max(start + offset, asked_ns), max(end + offset, asked_ns)


def measure_tick(launch: Callable[[], Any]) -> float:
    """The nanoseconds in a unit of profiling time. `launch` enqueues a short kernel, and returns its profiled event.

    Each kernel ends between two readings of the host's clock, so two kernels give bounds for the tick. The pause
    between them grows until the bounds confirm a nanosecond, or are a hundredth apart.
    """

    def timed() -> tuple[int, int, int]:
        before, event = perf_counter_ns(), launch()
        event.wait()
        return before, event.get_profiling_info(_END), perf_counter_ns()

    def quickest() -> tuple[int, int, int]:
        return min((timed() for _ in range(3)), key=lambda times: times[2] - times[0])

    first_before, first_ticks, first_after = quickest()
    pause = 0.001
    while True:
        sleep(pause)
        before, ticks, after = quickest()
        if ticks <= first_ticks:  # a clock that is coarse, or doesn't run
            least, most = 0.0, math.inf
        else:
            least, most = (before - first_after) / (ticks - first_ticks), (after - first_before) / (ticks - first_ticks)
        gave_up = pause >= _LONGEST_PAUSE
        if least < 1.05 and most > 0.95:  # the clocks may drift, and the device's may be coarse
            if most < 2 * least or gave_up:
                return 1
        elif gave_up or (most < 1.01 * least and pause > 0.05):
            return (least + most) / 2
        pause *= 2
