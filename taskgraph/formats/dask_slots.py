"""Keeps a `compute()` within its number of workers when its tasks call `compute()` themselves.

When a task waits for a run on its own runtime, the runtime adds a spare worker. That worker would also start further
outer tasks, so more of them would be under way, and holding their memory, than there are workers.

So inner tasks run on a runtime of their own, one for each depth of nesting, and all depths share a semaphore with one
*slot* for each worker. A task runs only while it holds a slot, and releases it while it waits for an inner `compute()`.
"""

import threading
from contextvars import ContextVar


class WorkerSlots:
    def __init__(self, count: int) -> None:
        self.count = count
        self._depths: dict[int, int] = {}  # by each thread that holds a slot: its task's depth
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)
        self._waiting = 0

    def is_held(self) -> bool:
        """Whether this thread holds a slot."""
        return threading.get_ident() in self._depths

    def acquire(self, depth: int) -> None:
        """Waits for a slot, unless this task and all the holders are outermost.

        Outermost tasks exceed the count only when one of them waits for a `Run`, and the spare worker that then
        replaces it must not block.
        """
        with self._lock:
            while len(self._depths) >= self.count and (depth or any(self._depths.values())):
                self._waiting += 1
                self._freed.wait()
                self._waiting -= 1
            self._depths[threading.get_ident()] = depth

    def release(self) -> None:
        with self._lock:
            del self._depths[threading.get_ident()]
            if self._waiting:
                self._freed.notify_all()


# The slots and the depth of the compute that a task belongs to. A task on a cluster has none.
current: ContextVar[tuple[WorkerSlots, int] | None] = ContextVar("dask slots", default=None)
