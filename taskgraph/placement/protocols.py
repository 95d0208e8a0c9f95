"""What a placer is told of a ready task, and what it may ask about the task's data."""

from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from taskgraph.graph.op import Op
from taskgraph.placement.choices import Choices, Decision
from taskgraph.placement.sites import Candidates, Device
from taskgraph.planning.plan import Plan


class Run(Protocol):
    plan: Plan
    progress: Any
    decisions: MutableMapping[int, Decision]

    def value(self, task: int) -> Any: ...
    def has_ended(self, task: int) -> bool: ...


class ReadyTask(NamedTuple):
    run: Run
    choices: Choices
    task: int
    op: Op
    arguments: list[Any]  # bound
    value: Any
    candidates: Candidates
    rank: tuple[Any, ...]  # the scheduler's order: priority, the run's age, follows no device task, tiebreaks
    work: Any  # the scheduler's own record of the task, which a placer only hands back

    def arrays(self, reads: bool) -> Sequence[NDArray[Any]]:
        """The arrays that the task reads, or else those that it writes."""
        uses = (use for use in zip(self.arguments, self.op.accesses, strict=True) if isinstance(use[0], np.ndarray))
        return [array for array, access in uses if access is not None and (access.reads if reads else access.writes)]


class DataLocator(Protocol):
    def locate(self, array: NDArray[Any]) -> tuple[set[Device], dict[Device, int]]:
        """The devices that hold the whole array; and, by device, how many of its bytes are newer than the host's."""

    def is_resident(self, ready: ReadyTask, array: NDArray[Any]) -> bool: ...

    def is_built(self, ready: ReadyTask, device: Device) -> bool:
        """Whether the task's kernel is built for the device. If not, its build starts in the background."""
