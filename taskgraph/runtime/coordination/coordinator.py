"""The thread that owns the directory, the pools and the executors.

It drains the devices' queues, launches what it can, collects what has ended, and sleeps on the doorbell when a whole
round changed nothing. It never waits for a device or a build. Other threads reach it only through `post`.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from taskgraph.runtime.coordination.dispatch import Dispatcher
from taskgraph.runtime.coordination.placement import Placement
from taskgraph.runtime.coordination.sites import Host
from taskgraph.runtime.coordination.work import RunState

if TYPE_CHECKING:
    from taskgraph.runtime.execution import Execution
    from taskgraph.runtime.pool import WorkerPool

POLL_SECONDS = 0.02  # some drivers never call back after a failure
HOST_POLL_SECONDS = 0.001  # workers don't ring when they have room for a task that waits to be placed


class Coordinator:
    def __init__(self, pool: WorkerPool, host: Host, placement: Placement) -> None:
        self._pool = pool
        self._host = host
        self._dispatcher = Dispatcher(host, placement, pool.doorbell, self.post)
        self._messages: deque[Callable[[], None]] = deque()
        self._runs: dict[Execution, RunState] = {}
        self._numbers = itertools.count()
        self._queues: set[int] = set()
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="taskgraph coordinator", daemon=True)
        self._thread.start()

    def post(self, message: Callable[[], None]) -> None:
        """Has the coordinator call `message`. For any thread."""
        self._messages.append(message)
        self._pool.doorbell.ring()

    def begin(self, execution: Execution) -> None:
        self.post(partial(self._queues.update, execution.routing.queues))

    def end(self, execution: Execution, done: Callable[[], None]) -> None:
        self.post(partial(self._end, execution, done))

    def close(self) -> None:
        """Lets the runs end, then closes the devices that were opened."""
        self.post(partial(setattr, self, "_closing", True))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        dispatcher = self._dispatcher
        while not self._closing or self._runs or self._messages:
            if self._round():
                continue
            if dispatcher.undecided:
                self._pool.doorbell.wait(HOST_POLL_SECONDS)
            else:
                self._pool.doorbell.wait(POLL_SECONDS if dispatcher.traffic.busy else None)
        dispatcher.close()

    def _round(self) -> bool:
        """Returns whether anything happened."""
        dispatcher = self._dispatcher
        progressed = bool(self._messages)
        while self._messages:
            self._messages.popleft()()
        for queue in self._queues:
            for execution, task in self._pool.take(queue):
                progressed = True
                run = self._runs.get(execution)
                if run is None:
                    run = self._runs[execution] = RunState(execution, next(self._numbers))
                dispatcher.arrive(run, task)
        dispatcher.advance()
        return dispatcher.traffic.poll() or progressed

    def _end(self, execution: Execution, done: Callable[[], None]) -> None:
        run = self._runs.get(execution)
        if run is None:
            done()
        else:
            self._dispatcher.gates.write_back(run, partial(self._forget, execution, done))

    def _forget(self, execution: Execution, done: Callable[[], None]) -> None:
        del self._runs[execution]
        self._host.refresh()
        done()
