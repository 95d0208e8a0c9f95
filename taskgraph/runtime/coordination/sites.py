"""The places where a task can run, as the coordinator sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from taskgraph.device import Executor, Job
from taskgraph.memory.pool import Pool

if TYPE_CHECKING:
    from taskgraph.runtime.coordination.merging import Merger
    from taskgraph.runtime.coordination.work import RunState, Work
    from taskgraph.runtime.execution import Execution


class Host:
    """The CPU workers."""

    name = "cpu:0"

    def __init__(self, threads: int, queue: int) -> None:
        self.queue = queue  # of gates, and of tasks with a choice
        self.threads = threads
        self.slots = 2 * threads  # one in hand for each worker hides the time until the coordinator looks again
        self.reset()

    def reset(self) -> None:
        self.placed: list[tuple[Execution, int]] = []  # tasks that had a choice and may not have ended
        self.gated = 0  # more of those, which wait for downloads

    @property
    def load(self) -> int:
        return len(self.placed) + self.gated

    def refresh(self) -> None:
        """Workers finish tasks without telling the coordinator."""
        self.placed = [(execution, task) for execution, task in self.placed if not execution.has_ended(task)]


class Device:
    def __init__(self, executor: Executor, index: int, queue: int) -> None:
        self.executor = executor
        self.info = executor.describe()
        self.name = f"{self.info.kind}:{index}"
        self.queue = queue
        self.slots = min(self.info.streams, 3) + 1  # one task in each of upload, compute and download, and one in hand
        self.window = max(8, 4 * self.info.streams)  # the most launches in flight: beyond it, priorities still count
        self._reaches: dict[Device, bool] = {}
        self.reset()

    def reset(self) -> None:
        self.pool = Pool(self.executor, self.info.memory, self)
        self.waiting: list[Work] = []  # a heap of the tasks placed here and not yet launched
        self.parked = 0  # more of those, which wait for a build or a download
        self.launches = 0  # in flight
        self.port: Executor | Merger = self.executor  # takes its jobs
        self.brief: dict[str, int] = {}  # by operator: the most bytes of a call that is known to be brief
        self.on_job: Callable[[Work, Device, str, Job, int], None] | None = None  # learns from each that ends well
        self.jobs: dict[Job, tuple[RunState, Callable[[Job], None]]] = {}  # in flight, with what to do after each

    @property
    def load(self) -> int:
        return len(self.waiting) + self.parked + self.launches

    def reaches(self, peer: Device) -> bool:
        """Whether it can copy straight from `peer`. Both must be open."""
        if peer not in self._reaches:
            self._reaches[peer] = peer is not self and self.executor.reaches(peer.executor)
        return self._reaches[peer]

    def may_reach(self, peer: Device) -> bool:
        """A guess, for devices that may not be open yet."""
        kind = type(self.executor)
        return self._reaches.get(peer, kind is type(peer.executor) and kind.reaches is not Executor.reaches)

    def __repr__(self) -> str:
        return f"<device {self.name}>"


Site: TypeAlias = Host | Device
