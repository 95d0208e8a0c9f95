"""Answers placement's questions about where data is."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from taskgraph.graph.regions import Region
from taskgraph.offload.lowering.binding import Call, signature_of
from taskgraph.offload.memory.directory import Directory
from taskgraph.offload.memory.frames import Frame
from taskgraph.offload.memory.holds import resident_cover
from taskgraph.offload.memory.ranges import covers, intersect, size
from taskgraph.offload.scheduling.builder import Builder
from taskgraph.placement.learning import Learner
from taskgraph.placement.protocols import ReadyTask
from taskgraph.placement.sites import Device


class Locator:
    def __init__(self, directory: Directory, builder_of: Callable[[Device], Builder], learner: Learner) -> None:
        self._directory, self._builder_of, self._learner = directory, builder_of, learner

    def locate(self, array: NDArray[Any]) -> tuple[set[Device], dict[Device, int]]:
        self._directory.reap()
        holders: set[Device] = set()
        modified: dict[Device, int] = {}
        if self._directory.listed and array.nbytes:
            frame = Frame.of(array)
            for replica in self._directory.overlapping(frame.region):
                valid, dirty = replica.state
                if covers(valid, frame.ranges):
                    holders.add(replica.device)
                if nbytes := min(size(intersect(dirty, frame.ranges)), frame.nbytes):
                    modified[replica.device] = modified.get(replica.device, 0) + nbytes
        return holders, modified

    def is_resident(self, ready: ReadyTask, array: NDArray[Any]) -> bool:
        holds = ready.work.run.execution.holds
        return bool(holds and resident_cover(holds, Region.of(array)))

    def is_built(self, ready: ReadyTask, device: Device) -> bool:
        call = Call(ready.task, ready.op, ready.arguments, None)
        call.signature = signature_of(ready.op, ready.arguments)
        return self._builder_of(device).prebuild(call, lambda error: self._learner.note_build())
