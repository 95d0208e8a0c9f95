"""The interface that the scheduler calls for a task with a choice of sites, and its simplest form: the "eager" policy.

The scheduler keeps such tasks in one queue for each set of candidates. Whenever something has changed, it calls
`choose` on the first of each queue. The placer names a site, leaves the task queued, or holds it and names a site in
`decisions`.

"eager" needs no costs. A task follows data that only a device has; otherwise a small task stays on the host; otherwise
it goes to the candidate with a free slot that has most of its inputs. `CostPlacer` serves the other policies.
"""

from collections.abc import Iterator, Mapping, Sized
from typing import Any, Literal

from taskgraph.costs.keys import Size
from taskgraph.graph.op import Op
from taskgraph.placement.choices import Assignment, Choices, Decision
from taskgraph.placement.learning import Learner
from taskgraph.placement.protocols import DataLocator, ReadyTask, Run
from taskgraph.placement.sites import Candidates, Device, Host, Site
from taskgraph.planning.plan import Plan

SMALL_BYTES = 32 << 10  # the host is done with this much before a copy could even start


class Placer:
    """Any thread may call `assign`. The rest need the coordinator's lock."""

    held: Sized = ()

    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    def assign(
        self, plan: Plan, choices: Choices, inputs: Mapping[str, Any], resident: bool
    ) -> tuple[Assignment | None, bool]:
        """Called as a run is submitted. Returns the placement, if that has settled, and whether to time the CPU."""
        return None, True

    def choose(self, ready: ReadyTask, data: DataLocator) -> Site | Literal["held"] | None:
        """The task's site; "held" if `decisions` will give it; or None to be asked again later."""
        site, reason = _eagerly(ready, data)
        if site is not None:
            ready.run.decisions[ready.task] = Decision(site.name, reason, ())
        return site

    def decisions(self, data: DataLocator) -> Iterator[tuple[ReadyTask, Site]]:
        """The held tasks that can go now. The caller must queue each on its site before it takes the next."""
        return iter(())

    def measured(self, run: Run, op: Op, size: Size, site: Site, seconds: dict[int, float]) -> None:
        """Some tasks have run on a device."""
        self.learner.ran(run.plan, op, size, site, seconds)
        for task in seconds if len(seconds) == 1 else ():  # a task with a choice is a batch by itself
            self.ended(run, task, site, seconds[task])

    def ended(self, run: Run, task: int, site: Site, seconds: float) -> None:
        """A task that had a choice has run."""

    def refused(self, run: Run, choices: Choices, task: int, device: Device, others: Candidates) -> None:
        """`device` couldn't run the task, and `others` are the candidates that remain."""
        if len(others) == 1:
            run.decisions[task] = Decision(others[0].name, f"{device.name} couldn't run it", ())

    def forget(self, run: Run | None) -> None:
        """Drops what is kept for a run, or for one pass of a repeated run, that has ended. None means every run."""


def _eagerly(ready: ReadyTask, data: DataLocator) -> tuple[Site | None, str]:
    candidates = ready.candidates
    present = dict.fromkeys(candidates, 0)
    for array in ready.arrays(reads=True):
        holders, modified = data.locate(array)
        for device in holders.intersection(candidates):
            if device in modified and device.load < device.window:
                return device, "its data was there"
            present[device] += array.nbytes
    if sum(array.nbytes for array in (*ready.arrays(reads=True), *ready.arrays(reads=False))) < SMALL_BYTES:
        for site in candidates:
            if isinstance(site, Host):
                return site, "its arrays are small"
    free = [site for site in candidates if site.load < site.slots]
    return max(free, key=lambda site: (present[site], -site.load / site.slots), default=None), "it had a free slot"
