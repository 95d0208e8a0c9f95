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
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.device import DeviceError
from taskgraph.graph.regions import Region
from taskgraph.memory.views import Views
from taskgraph.runtime.coordination.dispatch import Dispatcher
from taskgraph.runtime.coordination.keeping import loss_of
from taskgraph.runtime.coordination.placement import Placement
from taskgraph.runtime.coordination.sites import Host
from taskgraph.runtime.coordination.work import RunState, describe, echo

if TYPE_CHECKING:
    from taskgraph.runtime.execution import Execution
    from taskgraph.runtime.pool import WorkerPool

POLL_SECONDS = 0.02  # some drivers never call back after a failure
HOST_POLL_SECONDS = 0.001  # workers don't ring when they have room for a task that waits to be placed
_MOST_RECEIPTS = 16  # in one round, so that a stream of gates doesn't keep the devices waiting
_ANSWER_POLL_SECONDS = 0.05  # for Ctrl-C, and in case the coordinator has closed meanwhile

Request = Literal["fetch", "changed", "release"]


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
        self._askers: set[SimpleQueue[BaseException | None]] = set()  # those that wait for an answer
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="taskgraph coordinator", daemon=True)
        self._thread.start()

    def post(self, message: Callable[[], None]) -> None:
        """Has the coordinator call `message`. For any thread."""
        self._messages.append(message)
        self._pool.doorbell.ring()

    def begin(self, execution: Execution) -> None:
        self.post(partial(self._queues.update, execution.routing.queues))

    def inherit(self, child: Execution, giver: Execution, arrays: list[tuple[NDArray[Any], Access]]) -> None:
        self.post(lambda: self._dispatcher.keeper.inherit(self._run_of(child), self._runs.get(giver), arrays))

    def ask(self, request: Request, views: Views) -> None:
        """Has the keeper do something, and waits until it has."""
        answers: SimpleQueue[BaseException | None] = SimpleQueue()

        def answer(error: BaseException | None) -> None:
            self._askers.discard(answers)
            answers.put(error)

        def serve() -> None:
            self._askers.add(answers)
            getattr(self._dispatcher.keeper, request)(views, answer)

        self.post(serve)
        if threading.current_thread() is self._thread:  # an abandoned block, which the garbage collector is closing
            return
        while self._thread.is_alive() or not answers.empty():
            with contextlib.suppress(Empty):
                if (error := answers.get(timeout=_ANSWER_POLL_SECONDS)) is not None:
                    raise error
                return

    def end(self, execution: Execution, done: Callable[[], None]) -> None:
        self.post(partial(self._end, execution, done))

    def close(self, join: bool) -> None:
        """Lets the runs end, then closes the devices that were opened."""
        self.post(self._close)
        if join and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while not self._closing or self._runs or self._messages or self._dispatcher.traffic.busy:
            try:
                if self._round():
                    continue
            except BaseException as error:
                self._start_afresh(error)
                continue
            if self._dispatcher.undecided or self._placement.held or self._dispatcher.throttle.watching:
                self._pool.doorbell.wait(HOST_POLL_SECONDS)
            else:
                self._pool.doorbell.wait(POLL_SECONDS if self._dispatcher.traffic.busy else None)
        self._dispatcher.close()

    def _round(self) -> bool:
        """Returns whether anything happened."""
        progressed = self._receive()
        # Finishing one task of a chain that has run ahead readies the next. Taking them all refills the device at once.
        for _ in range(_MOST_RECEIPTS if progressed else 0):
            if not self._receive():
                break
        self._dispatcher.advance()
        return self._dispatcher.traffic.poll() or progressed

    def _receive(self) -> bool:
        """Takes in messages and ready tasks, and returns whether there were any."""
        dispatcher = self._dispatcher
        progressed = False
        for queue in self._queues:
            self._arrivals += self._pool.take(queue)
        while self._messages:  # after the taking, so that what was posted before a task was queued is seen before it
            progressed = True
            self._messages.popleft()()
        while self._arrivals:
            progressed = True
            execution, task = self._arrivals.popleft()
            run = self._runs.get(execution) or self._run_of(execution)
            run.in_hand.add(task)
            lost = run.lost or (_lost_operand(run, task) if run.holds else None)
            if lost is None:
                dispatcher.arrive(run, task)
            else:
                self._abandon(run, task, lost)
        return progressed

    def _run_of(self, execution: Execution) -> RunState:
        if execution not in self._runs:
            self._runs[execution] = RunState(execution, next(self._numbers))
        return self._runs[execution]

    def _close(self) -> None:
        """A runtime that is closed inside a `resident` block still brings its arrays home."""
        self._closing = True
        for hold in list(self._dispatcher.keeper.holds):
            self._dispatcher.keeper.release(hold, lambda error: None)

    def _start_afresh(self, error: BaseException) -> None:
        """An executor broke its contract, or the books are wrong. Nothing on a device can be trusted, so the runs in
        flight fail, rather than hang, and the devices are opened again for the next."""
        for step in (self._list_losses, self._dispatcher.close, partial(self._placement.forget, None)):
            with contextlib.suppress(BaseException):  # any of these may be what is broken
                step()
        self._dispatcher = Dispatcher(self._host, self._placement, self._pool.doorbell, self.post)
        lost = DeviceError(f"all that the devices held was lost: {describe(error)}")
        lost.__cause__ = error
        while self._askers:
            self._askers.pop().put(echo(lost))
        for run in list(self._runs.values()):
            run.lost, run.jobs = lost, 0
            run.execution.report(echo(lost))
            for task in list(run.in_hand):
                self._abandon(run, task, lost)
            if run.done is not None:
                with contextlib.suppress(Exception):
                    self._leave(run)
                self._announce_end(run)

    def _list_losses(self) -> None:
        directory = self._dispatcher.directory
        directory.reap()
        for replica in directory.dirty:
            run, message = replica.author.run, f"{loss_of(replica)}, which was lost"
            if not run.over:
                run.execution.submission.spoiled.append(message)
            for hold in {*run.holds, *self._dispatcher.keeper.holds}:
                if hold.live and hold.cover(replica):
                    hold.lost.append((replica.region, message))

    def _abandon(self, run: RunState, task: int, lost: BaseException) -> None:
        if run.execution.should_skip(task):
            run.release(task)
        else:
            run.fail(task, echo(lost), self._host.name)

    def _end(self, execution: Execution, done: Callable[[], None]) -> None:
        run = self._runs.get(execution)
        if run is None:
            try:
                self._placement.forget(execution)
            finally:
                done()
        else:
            run.done = done
            self._dispatcher.gates.write_back(run, partial(self._forget, run))

    def _forget(self, run: RunState) -> None:
        self._leave(run)  # first, so that if it raises the run is still there to be failed
        self._announce_end(run)

    def _leave(self, run: RunState) -> None:
        parent = run.execution.parent
        self._dispatcher.keeper.leave(run, None if parent is None or parent.routing is None else self._run_of(parent))
        self._placement.forget(run.execution)
        self._host.refresh()

    def _announce_end(self, run: RunState) -> None:
        done, run.done, run.when_idle = run.done, None, None
        del self._runs[run.execution]
        if done is not None:
            done()


def _lost_operand(run: RunState, task: int) -> DeviceError | None:
    """A task must not take the host's stale bytes for a resident result that was lost with its device."""
    for hold in run.holds:
        for region, message in hold.lost:
            if any(region.overlaps(Region.of(array)) for array, _ in run.execution.arrays(task)):
                return DeviceError(message)
    return None
