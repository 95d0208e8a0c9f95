"""Notes when numba compiles or loads its cache, so that a first call isn't charged for that time."""

import threading
import time
from collections import deque
from typing import Any

from numba.core import event

_intervals: deque[tuple[int, int, int]] = deque(maxlen=64)  # thread, start, end


class _Listener(event.Listener):  # type: ignore[misc]
    _nesting = threading.local()

    def on_start(self, _: Any) -> None:
        vars(self._nesting).setdefault("starts", []).append(time.perf_counter_ns())

    def on_end(self, _: Any) -> None:
        starts = vars(self._nesting).get("starts")
        if starts:  # none if the lock was taken before this module was loaded
            start = starts.pop()
            if not starts:
                _intervals.append((threading.get_ident(), start, time.perf_counter_ns()))


event.register("numba:compiler_lock", _Listener())


def seconds_of_work(start_ns: int, end_ns: int, thread: int | None = None) -> float:
    """The time from start to end, less what `thread` spent compiling within it. None stands for every thread."""
    elapsed = end_ns - start_ns
    if _intervals and _intervals[-1][2] > start_ns:
        for compiler, start, end in _intervals.copy():
            if start_ns <= start and end <= end_ns and thread in (None, compiler):
                elapsed -= end - start
    return max(elapsed, 0) / 1e9
