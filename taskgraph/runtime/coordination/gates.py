"""Where the host takes over from the devices: before a CPU task, and at the end of a run.

A gate downloads even what its task will overwrite, since the task may yet be cancelled, or fail half-way.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.device import DeviceError
from taskgraph.graph.regions import Region
from taskgraph.memory.directory import Directory
from taskgraph.memory.replica import Replica
from taskgraph.runtime.coordination.carrying import set_aside
from taskgraph.runtime.coordination.keeping import loss_of, result_arrays
from taskgraph.runtime.coordination.traffic import Traffic
from taskgraph.runtime.coordination.work import RunState


class Gates:
    def __init__(self, directory: Directory, traffic: Traffic) -> None:
        self._directory = directory
        self._traffic = traffic

    def admit(
        self, run: RunState, task: int, then: Callable[[bool], None] | None = None, error: BaseException | None = None
    ) -> None:
        """Hands a task to the CPU workers once its arrays are valid on the host.

        `then` is called when it leaves the gate, with whether it is to run now.
        """
        skip = run.execution.should_skip(task)
        cleared = False
        if not skip and error is None:
            try:
                arrays = run.execution.arrays(task) if len(self._directory) else []
                again = partial(self.admit, run, task, then)
                if not self._traffic.fetch([array for array, _ in arrays], again, (run, task)):
                    return
                cleared = self._clear(run, task, arrays)
            except Exception as raised:
                error = raised
        if skip or cleared:
            run.release(task)
        elif error is not None:
            run.fail(task, error, "cpu:0")
        if then is not None:
            then(cleared)

    def write_back(self, run: RunState, done: Callable[[], None]) -> None:
        """Once its tasks have ended, brings home what the run left on devices, unless resident, and calls `done`."""
        if run.jobs:  # a head start on a download may yet fail, and deserves a second try
            run.when_idle = partial(self.write_back, run, done)
            return
        run.when_idle, left = None, 1

        def arrived(replica: Replica | None, error: BaseException | None) -> None:
            nonlocal left
            if replica is not None and error is not None:
                lost = DeviceError(f"{loss_of(replica)}: {error}")
                lost.__cause__ = error
                run.execution.report(lost)
            left -= 1
            if not left:
                done()

        self._directory.reap()
        # The graph that gets a continuation's value can't tell that it is a resident array.
        handed_back = list(map(Region.of, result_arrays(run.execution))) if run.holds else []
        for replica in self._directory.owned_by(run):
            if replica.dirty and (replica.author.run is run or replica.author.run.over):
                if run.keeps_resident(replica) and not any(map(replica.region.overlaps, handed_back)):
                    continue
                left += 1
                try:
                    self._traffic.download(replica, partial(arrived, replica))
                except Exception as error:
                    arrived(replica, error)
        arrived(None, None)

    def _clear(self, run: RunState, task: int, arrays: list[tuple[NDArray[Any], Access]]) -> bool:
        """Drops the replicas of what the task will write. False if it must first wait for a resource or its turn."""
        # A turn to accumulate must be taken here: on a worker, a device could take one between this gate and the task.
        if run.execution.plan.contends(task) and not run.acquire(task):
            return False
        result = run.execution.result
        may_loop = result is not None and result[0] == task
        for array, access in arrays:
            if access.writes and array.nbytes:
                for replica in self._directory.overlapping(Region.of(array)):
                    if may_loop and access.reads and (aside := set_aside(self._directory, replica, array, run)):
                        run.set_aside.append(aside)
                    self._directory.remove(replica)
        return True
