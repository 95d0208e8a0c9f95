"""How far one run has got through one segment."""

from typing import Any

from taskgraph.offload.run import RunState
from taskgraph.offload.segments import Segment
from taskgraph.placement.sites import Candidates, Device

MOST_TASKS = 1024  # in a batch. The device idles while one is lowered


class Cursor:
    position = 0  # of the first task that hasn't finished
    stride = MOST_TASKS  # how many to bind at once. Fewer, after a batch that ran out of memory
    fetched = False  # the contents that binding its next task reads are on the host
    builds = 0  # the builds that it still waits for
    refusers: Candidates = ()  # the devices that couldn't run its task
    device: Device

    def __init__(self, run: RunState, segment: Segment, candidates: Candidates, rank: Any) -> None:
        self.run, self.segment, self.candidates, self.rank = run, segment, candidates, rank

    def __lt__(self, other: "Cursor") -> bool:
        return self.rank < other.rank  # type: ignore[no-any-return]

    @property
    def task(self) -> int:
        return self.segment.tasks[self.position]

    @property
    def is_alone(self) -> bool:
        return self.segment.number < 0
