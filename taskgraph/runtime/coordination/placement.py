"""Where a task with a choice runs.

Such tasks wait in one line for each set of candidates, and a placement is asked about the first of each line whenever
something has changed. It may answer, leave the task in line, or hold it and decide later.

The eager policy needs no costs: a task follows data that only a device has, a small one stays on the host, and any
other goes to whichever candidate has a free slot, the one with most of its inputs first. `Balancer` serves the rest.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sized
from typing import TYPE_CHECKING, Literal

from taskgraph.device import Job
from taskgraph.memory.directory import Directory
from taskgraph.runtime.coordination.learning import Learner
from taskgraph.runtime.coordination.sites import Device, Host, Site
from taskgraph.runtime.coordination.work import Work

if TYPE_CHECKING:
    from taskgraph.planning.plan import Plan
    from taskgraph.runtime.coordination.routing import Routing
    from taskgraph.runtime.execution import Execution

SMALL_BYTES = 32 << 10  # the host is done with this much before a copy could even start


class Placement(ABC):
    """For the coordinator's thread, except `prepare`. Tasks come with their operands known."""

    held: Sized = ()
    is_built: Callable[[Work, Device], bool]  # set by the dispatcher; it starts the build if need be

    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    def measured(self, work: Work, device: Device, kind: str, job: Job, nbytes: int) -> None:
        """A job has ended well."""
        if kind == "compute":
            self.ended(work.run.execution, work.task, device, self.learner.ran(work, device, job))
        elif kind in ("h2d", "d2h"):
            self.learner.copied(device, kind, nbytes, job)
        elif kind == "local":
            self.learner.assembled(work, job)

    def refused(self, work: Work) -> None:  # noqa: B027
        """The task's device can't run it."""

    def prepare(self, plan: Plan, routing: Routing) -> bool:
        """Called by the thread that submits a run, before it starts. False sends all of it straight to the workers."""
        return True

    @abstractmethod
    def choose(self, work: Work, directory: Directory) -> Site | Literal["held"] | None:
        """None leaves the task in line."""

    def follows(self, work: Work, device: Device, directory: Directory) -> bool:
        """Whether a task that isn't ready should be enqueued behind its predecessors."""
        return self.choose(work, directory) is device

    def decisions(self, directory: Directory) -> Iterator[tuple[Work, Site]]:
        """The held tasks that can go now. Each is assigned before the next is asked for."""
        return iter(())

    def ended(self, execution: Execution, task: int, site: Site, seconds: float) -> None:  # noqa: B027
        """An operator's task has run."""

    def forget(self, execution: Execution | None) -> None:  # noqa: B027
        """A run is over; with None, all are."""


class Eager(Placement):
    def choose(self, work: Work, directory: Directory) -> Site | None:
        site, reason = _eagerly(work, directory)
        if site is not None:
            work.run.execution.decisions[work.task] = site.name, reason, ()
        return site


def _eagerly(work: Work, directory: Directory) -> tuple[Site | None, str]:
    candidates = work.candidates
    present = dict.fromkeys(candidates, 0)
    for site in candidates:
        if isinstance(site, Device):
            for operand in work.operands:
                replica = directory.find(site.pool, operand.layout) if operand.reads else None
                if replica is not None:
                    if replica.dirty and site.load < site.window:
                        return site, "its data was there"
                    present[site] += replica.block.nbytes
    if sum(operand.array.nbytes for operand in work.operands) < SMALL_BYTES:
        for site in candidates:
            if isinstance(site, Host):
                return site, "its arrays are small"
    free = [site for site in candidates if site.load < site.slots]
    return max(free, key=lambda site: (present[site], -site.load / site.slots), default=None), "it had a free slot"
