"""The thread that owns the directory, the pools and the executors.

It drains the devices' queues, launches what it can, collects what has ended, and sleeps on the doorbell when a whole
round changed nothing. It never waits for a device or a build. Other threads reach it only through `post`.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from taskgraph.device import DeviceError
from taskgraph.runtime.coordination.dispatch import Dispatcher
from taskgraph.runtime.coordination.placement import Placement
from taskgraph.runtime.coordination.sites import Host
from taskgraph.runtime.coordination.work import RunState, echo

if TYPE_CHECKING:
    from taskgraph.runtime.execution import Execution
    from taskgraph.runtime.pool import WorkerPool

POLL_SECONDS = 0.02  # some drivers never call back after a failure
HOST_POLL_SECONDS = 0.001  # workers don't ring when they have room for a task that waits to be placed


class Coordinator:
    def __init__(self, pool: WorkerPool, host: Host, placement: Placement) -> None:
        self._pool = pool
        self._host = host
        self._placement = placement
        self._arrivals: deque[tuple[Execution, int]] = deque()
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

    def close(self, join: bool) -> None:
        """Lets the runs end, then closes the devices that were opened."""
        self.post(partial(setattr, self, "_closing", True))
        if join and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while not self._closing or self._runs or self._messages:
            try:
                if self._round():
                    continue
            except BaseException as error:
                self._start_afresh(error)
                continue
            if self._dispatcher.undecided:
                self._pool.doorbell.wait(HOST_POLL_SECONDS)
            else:
                self._pool.doorbell.wait(POLL_SECONDS if self._dispatcher.traffic.busy else None)
        self._dispatcher.close()

    def _round(self) -> bool:
        """Returns whether anything happened."""
        dispatcher = self._dispatcher
        progressed = bool(self._messages)
        while self._messages:
            self._messages.popleft()()
        for queue in self._queues:
            self._arrivals += self._pool.take(queue)
        while self._arrivals:
            progressed = True
            execution, task = self._arrivals.popleft()
            run = self._runs.get(execution)
            if run is None:
                run = self._runs[execution] = RunState(execution, next(self._numbers))
            run.in_hand.add(task)
            if run.lost is None:
                dispatcher.arrive(run, task)
            else:
                self._abandon(run, task, run.lost)
        dispatcher.advance()
        return dispatcher.traffic.poll() or progressed

    def _start_afresh(self, error: BaseException) -> None:
        """An executor broke its contract, or the books are wrong. Nothing on a device can be trusted, so the runs in
        flight fail, rather than hang, and the devices are opened again for the next."""
        with contextlib.suppress(Exception):
            self._dispatcher.close()
        self._dispatcher = Dispatcher(self._host, self._placement, self._pool.doorbell, self.post)
        lost = DeviceError(f"all that the devices held was lost: {error!r}")
        lost.__cause__ = error
        for run in list(self._runs.values()):
            run.lost, run.jobs = lost, 0
            run.execution.report(echo(lost))
            for task in list(run.in_hand):
                self._abandon(run, task, lost)
            if run.done is not None:
                self._forget(run)

    def _abandon(self, run: RunState, task: int, lost: BaseException) -> None:
        if run.execution.should_skip(task):
            run.release(task)
        else:
            run.fail(task, echo(lost), self._host.name)

    def _end(self, execution: Execution, done: Callable[[], None]) -> None:
        run = self._runs.get(execution)
        if run is None:
            done()
        else:
            run.done = done
            self._dispatcher.gates.write_back(run, partial(self._forget, run))

    def _forget(self, run: RunState) -> None:
        done, run.done, run.when_idle = run.done, None, None
        del self._runs[run.execution]
        self._host.refresh()
        if done is not None:
            done()
