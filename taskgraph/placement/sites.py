"""The places where a task can run."""

from typing import Any, TypeAlias

from taskgraph.device import Executor


class Host:
    """The CPU workers."""

    name = "cpu:0"

    def __init__(self, threads: int, queue: int) -> None:
        self.queue = queue  # the core's queue for tasks that wait for a download, or have a choice of sites
        self.threads = threads
        self.slots = 2 * threads  # a spare task for each worker hides the wait for the coordinator
        self.reset()

    def reset(self) -> None:
        self.placed: list[tuple[Any, int]] = []  # (run, task) for tasks that were placed here and may not have ended
        self.gated = 0  # tasks that were placed here and still wait for downloads

    @property
    def load(self) -> int:
        return len(self.placed) + self.gated

    def left_gate(self, run: Any, task: int, will_run: bool) -> None:
        self.gated -= 1
        if will_run and len(self.placed) < self.slots:
            self.placed.append((run, task))

    def refresh(self) -> None:
        """Drops the tasks that have ended, since workers finish them without telling the coordinator."""
        self.placed = [(run, task) for run, task in self.placed if not run.has_ended(task)]


class Device:
    """An executor as one runtime sees it: with a name, a queue in the core, and a load."""

    def __init__(self, executor: Executor, index: int, queue: int) -> None:
        self.executor = executor
        self.info = executor.describe()
        self.name = f"{self.info.kind}:{index}"
        self.queue = queue
        self.slots = min(self.info.streams, 3) + 1  # one task each to upload, compute and download, and a spare
        self.window = max(8, 4 * self.info.streams)  # the most launches in flight; a later one can still be overtaken
        self._reaches: dict[Device, bool] = {}
        self.reset()

    def reset(self) -> None:
        self.load = 0  # tasks that the scheduler has for it
        self.running = 0  # those of them that are in batches

    def reaches(self, peer: "Device") -> bool:
        """Whether it can copy straight from `peer`. Both must be open."""
        if peer not in self._reaches:
            self._reaches[peer] = peer is not self and self.executor.reaches(peer.executor)
        return self._reaches[peer]

    def may_reach(self, peer: "Device") -> bool:
        """A guess, for devices that may not be open yet."""
        kind = type(self.executor)
        return self._reaches.get(peer, kind is type(peer.executor) and kind.reaches is not Executor.reaches)

    def __repr__(self) -> str:
        return f"<device {self.name}>"


Site: TypeAlias = Host | Device
Candidates: TypeAlias = tuple[Site, ...]
