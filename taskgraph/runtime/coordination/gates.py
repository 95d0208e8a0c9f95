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
                if not self._traffic.fetch([array for array, _ in arrays], partial(self.admit, run, task, then)):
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
        """Brings home what the run left on the devices, drops its replicas, and calls `done`. Its tasks have ended."""
        if run.jobs:  # a head start on a download may yet fail, and deserves a second try
            run.when_idle = partial(self.write_back, run, done)
            return
        self._directory.reap()
        for replica in self._directory.owned_by(run):
            if replica.dirty and replica.author.run is run:
                report = partial(_report_loss, run, replica)
                try:
                    self._traffic.download(replica, report)
                except Exception as error:
                    report(error)
        run.when_idle = partial(self._leave, run, done)
        if not run.jobs:
            self._leave(run, done)

    def _clear(self, run: RunState, task: int, arrays: list[tuple[NDArray[Any], Access]]) -> bool:
        """Drops the replicas of what the task will write. False if it must first wait for a resource or its turn."""
        # A turn to accumulate must be taken here: on a worker, a device could take one between this gate and the task.
        if run.execution.plan.contends(task) and not run.acquire(task):
            return False
        for array, access in arrays:
            if access.writes and array.nbytes:
                for replica in self._directory.overlapping(Region.of(array)):
                    self._directory.remove(replica)
        return True

    def _leave(self, run: RunState, done: Callable[[], None]) -> None:
        run.when_idle = None
        self._directory.disown(run)
        done()


def _report_loss(run: RunState, replica: Replica, error: BaseException | None) -> None:
    if error is not None:
        author, array = replica.author, replica.array
        lost = DeviceError(
            f"the {array.dtype} array of shape {array.shape} that task {author.name!r} wrote "
            f"could not be copied back from {author.device.name}: {error}"
        )
        lost.__cause__ = error
        run.execution.report(lost)
