"""Where a task with a choice runs.

Such tasks wait in one line for each set of candidates, and a policy is asked about the first of each line whenever
something has changed. The eager policy needs no costs: a task follows data that only a device has, a small one stays on
the host, and any other goes to whichever candidate has a free slot, the one with most of its inputs first.
"""

from collections.abc import Sequence
from typing import Protocol

from taskgraph.memory.directory import Directory
from taskgraph.runtime.coordination.sites import Device, Host, Site
from taskgraph.runtime.coordination.work import Work

SMALL_BYTES = 32 << 10  # the host is done with this much before a copy could even start


class Placement(Protocol):
    def choose(self, work: Work, candidates: Sequence[Site], directory: Directory) -> Site | None:
        """A site for a task whose operands are known, or None to be asked again later."""


class Eager:
    def choose(self, work: Work, candidates: Sequence[Site], directory: Directory) -> Site | None:
        present = dict.fromkeys(candidates, 0)
        for site in candidates:
            if isinstance(site, Device):
                for operand in work.operands:
                    replica = directory.find(site.pool, operand.layout) if operand.reads else None
                    if replica is not None:
                        if replica.dirty and site.load < site.window:
                            return site
                        present[site] += replica.block.nbytes
        if sum(operand.array.nbytes for operand in work.operands) < SMALL_BYTES:
            for site in candidates:
                if isinstance(site, Host):
                    return site
        free = [site for site in candidates if site.load < site.slots]
        return max(free, key=lambda site: (present[site], -site.load / site.slots), default=None)
