"""The thread on which the futures of runs are completed.

A run ends on whichever thread finishes its last task: a worker, a device's coordinator or an event loop. A future's
callbacks are the user's, and may block or wait for another run, so they must not be called there.
"""

import contextvars
import queue
import threading
from collections.abc import Callable
from functools import partial

from taskgraph.signals import shielded


class Notifier:
    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # the collector may close a runtime anywhere
        self._is_open = True
        serve = partial(contextvars.Context().run, self._serve)  # a free-threaded CPython would pass on the caller's
        self.thread = threading.Thread(target=serve, name="taskgraph futures", daemon=True)
        shielded(self.thread.start)

    def post(self, work: Callable[[], None]) -> None:
        """The last run may tell of its end just after its runtime has closed. Then `work` is called here."""
        with self._lock:
            if self._is_open:
                self._work.put(work)
                return
        work()

    def close(self, join: bool) -> None:
        with self._lock:
            self._is_open = False
            self._work.put(None)
        if join and threading.current_thread() is not self.thread:
            self.thread.join()

    def _serve(self) -> None:
        while (work := self._work.get()) is not None:
            try:
                work()
            except BaseException as error:  # a Future logs its callbacks' errors, but not their SystemExit
                threading.excepthook(threading.ExceptHookArgs([type(error), error, error.__traceback__, self.thread]))
            del work  # it holds a run's values
