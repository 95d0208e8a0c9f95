"""The runs that have work on devices: from a run's first task here, through a loop's pauses, to its end.

A run ends only once its batches have, and its results are on the host. If the devices are lost, every run fails here.
"""

import contextlib
import itertools
from collections.abc import Callable
from functools import partial

from taskgraph.device import DeviceError
from taskgraph.graph.regions import Region
from taskgraph.offload.issuing.write_back import READ, WRITE, Failures, Request
from taskgraph.offload.memory.holds import Hold
from taskgraph.offload.run import Execution, RunState, copy_of, device_error
from taskgraph.offload.scheduling.scheduler import Scheduler, dissolve
from taskgraph.placement.placer import Placer
from taskgraph.placement.sites import Host


class Runs:
    def __init__(self, host: Host, placer: Placer, scheduler: Scheduler) -> None:
        self.active: dict[Execution, RunState] = {}
        self._host, self._placer, self._scheduler = host, placer, scheduler
        self._numbers = itertools.count()

    def state_of(self, execution: Execution) -> RunState:
        if execution not in self.active:
            self.active[execution] = RunState(execution, next(self._numbers))
        return self.active[execution]

    def arrive(self, execution: Execution, task: int) -> None:
        """A task has come out of its queue."""
        run = self.state_of(execution)
        run.owned.add(task)
        lost = run.lost or (_lost_operand(run, task) if run.has_losses else None)
        if lost is None:
            self._scheduler.arrive(run, task)
        else:
            self._abandon(run, task, lost)

    def pause(self, execution: Execution, done: Callable[[], None]) -> None:
        """A pass of a loop has ended. `done` is called once the value that decides about the next is on the host."""
        self._when_idle(execution, self._pause, done)

    def end(self, execution: Execution, done: Callable[[], None]) -> None:
        """Every task has ended. `done` is called once the host's arrays are up to date."""
        self._when_idle(execution, self._end, done)

    def _when_idle(self, execution: Execution, then: Callable[[RunState], None], done: Callable[[], None]) -> None:
        run = self.state_of(execution)
        run.done = done
        if run.batches:
            run.when_idle = partial(then, run)
        else:
            then(run)

    def _pause(self, run: RunState) -> None:
        def fetched(failures: Failures) -> None:
            for replica, error in failures.items():
                run.execution.report(device_error([f"{replica.loss_message}: {error}"], error))
            self._placer.forget(run.execution)
            run.begin_pass()
            done, run.done = run.done, None
            assert done is not None
            done()

        uses = [(array, READ) for array in run.execution.wanted_arrays()] if run.execution.wanted >= 0 else []
        # A CPU task may return the same buffer in the next pass, refilled with nobody to see.
        refillable = [(frame, WRITE) for root, frame in run.cpu_values if root() is not None]
        self._scheduler.write_back.request(Request([*uses, *refillable], fetched, run))

    def _end(self, run: RunState) -> None:
        self._scheduler.residency.bring_back(run, partial(self._forget, run))

    def _forget(self, run: RunState) -> None:
        self._leave(run)  # first, so that if it raises the run is still there to be failed
        self._announce_end(run)

    def _leave(self, run: RunState) -> None:
        parent = run.execution.parent
        has_devices = parent is not None and parent.routing is not None and parent.routing.uses_queues
        self._scheduler.residency.leave(run, self.state_of(parent) if parent is not None and has_devices else None)
        self._scheduler.throttle.forget(run)
        self._placer.forget(run.execution)
        if self._host.placed:
            self._host.refresh()

    def _announce_end(self, run: RunState) -> None:
        done, run.done, run.when_idle = run.done, None, None
        del self.active[run.execution]
        if done is not None:
            done()

    def fail_all(self, lost: BaseException, scheduler: Scheduler) -> None:
        """The devices' state is gone, and `scheduler` is the new one. Every run fails, and none is left waiting."""
        self._scheduler = scheduler
        for run in list(self.active.values()):
            run.lost, run.batches = lost, 0
            run.execution.report(copy_of(lost))
            for segment in run.begun:
                if segment.number not in run.dissolved:
                    dissolve(run, segment)
            for task in list(run.owned):
                self._abandon(run, task, lost)
            if run.done is not None:
                with contextlib.suppress(Exception):
                    self._leave(run)
                self._announce_end(run)

    def list_losses(self) -> None:
        """Tells runs and `resident` blocks what is lost: the modified replicas, and those being downloaded."""
        scheduler = self._scheduler
        scheduler.directory.reap()
        for replica in {*scheduler.directory.modified(), *scheduler.issuer.downloading()}:
            message = f"{replica.loss_message}, which was lost"
            holds: set[Hold] = {hold for run in self.active.values() for hold in run.execution.holds}
            for run in replica.users:
                run.execution.note_spoiled(message)
            for hold in holds | {*scheduler.residency.kept}:
                if hold.live and hold.cover(replica.frame.region):
                    hold.lost.append((replica.frame.region, message))

    def _abandon(self, run: RunState, task: int, lost: BaseException) -> None:
        execution = run.execution
        run.owned.remove(task)
        if execution.has_ended(task):
            return
        if execution.should_skip(task) or task >= execution.plan.task_count or task in execution.routing.inputs:
            execution.release(task)
        else:
            execution.fail(task, copy_of(lost), self._host.name)


def _lost_operand(run: RunState, task: int) -> BaseException | None:
    """A task must not take the host's stale bytes for a resident result that was lost with its device."""
    for hold in run.execution.holds:
        for region, message in hold.lost:
            if any(region.overlaps(Region.of(array)) for array, _ in run.execution.arrays(task)):
                return DeviceError(message)
    return None
