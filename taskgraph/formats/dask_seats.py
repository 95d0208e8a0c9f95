"""Keeping a `compute()` within its number of workers when its tasks call `compute()` themselves.

A task runs only while it has a seat, and there are as many seats as workers. A task that computes gives up its seat
meanwhile, and its worker sleeps. The inner tasks run on a runtime of their own, one for each depth of nesting, and
share the same seats.

Running them on the outer runtime would need a stand-in for the sleeping worker. A stand-in also starts further outer
tasks, so more of those would be under way, and holding their memory, than there are workers.
"""

import threading
from contextvars import ContextVar


class Seats:
    def __init__(self, count: int) -> None:
        self.count = count
        self._depths: dict[int, int] = {}  # of the task on each seated thread
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)
        self._waiting = 0

    def is_held(self) -> bool:
        """By this thread."""
        return threading.get_ident() in self._depths

    def take(self, depth: int) -> None:
        """Outermost tasks never wait for each other. There are too many only if one waits for a run of taskgraph's,
        and then the worker that stands in for it must stay free."""
        with self._lock:
            while len(self._depths) >= self.count and (depth or any(self._depths.values())):
                self._waiting += 1
                self._freed.wait()
                self._waiting -= 1
            self._depths[threading.get_ident()] = depth

    def give_up(self) -> None:
        with self._lock:
            del self._depths[threading.get_ident()]
            if self._waiting:
                self._freed.notify_all()


# The seats and the depth of the compute that a task belongs to. A task on a cluster has none.
current: ContextVar[tuple[Seats, int] | None] = ContextVar("dask seats", default=None)
