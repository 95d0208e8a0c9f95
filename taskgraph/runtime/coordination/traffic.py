"""Jobs in flight on the devices, and the copies among them.

A replica stays dirty until its download has ended well, so a failed download loses nothing: whoever needs the data next
tries again, and gets the error if that fails too.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from taskgraph.device import DeviceError, Job
from taskgraph.device.span import Span
from taskgraph.graph.regions import Region
from taskgraph.memory.directory import Directory
from taskgraph.memory.replica import Replica
from taskgraph.runtime.coordination.sites import Device
from taskgraph.runtime.coordination.work import RunState, Work, echo

Then: TypeAlias = Callable[[BaseException | None], None]


class Traffic:
    def __init__(self, directory: Directory) -> None:
        self.busy: dict[Device, None] = {}  # the devices with jobs in flight
        self._directory = directory

    def track(self, device: Device, job: Job, run: RunState, on_end: Callable[[Job], None]) -> None:
        device.jobs[job] = run, on_end
        run.jobs += 1
        self.busy[device] = None

    def poll(self) -> bool:
        """Deals with the jobs that have ended, and returns whether there were any."""
        progressed = False
        for device in list(self.busy):
            try:
                ended = device.executor.poll()
            except Exception as error:
                ended = list(device.jobs)
                for job in ended:
                    job.error = DeviceError(f"{device.name} was lost: {error!r}")
                    job.error.__cause__ = error
            for job in ended:
                progressed = True
                run, on_end = device.jobs.pop(job, (None, None))
                if run is None or on_end is None:  # given up for lost earlier
                    continue
                run.jobs -= 1
                on_end(job)
                if not run.jobs and run.when_idle is not None:
                    run.when_idle()
            if not device.jobs:
                del self.busy[device]
        return progressed

    def upload(self, view: NDArray[Any], replica: Replica, work: Work) -> None:
        device = work.device
        assert device is not None
        replica.filling = device.executor.upload(view, replica.array, ())
        replica.block.hold()
        self.track(device, replica.filling, work.run, partial(self._uploaded, view, replica, work))

    def download(self, replica: Replica, then: Then | None = None) -> None:
        """Brings a dirty replica home, unless it is on its way, and calls `then` later. Raises if it can't start."""
        if replica.waiters is None:
            author: Work = replica.author
            device = author.device
            assert device is not None
            view = replica.host_view()
            if view is None:
                view = _sink(replica)
            job = device.executor.download(replica.array, view, () if replica.filling is None else (replica.filling,))
            replica.block.hold()
            replica.waiters = []
            self.track(device, job, author.run, partial(self._downloaded, view, replica, author))
        if then is not None:
            replica.waiters.append(then)

    def fetch(self, views: Iterable[NDArray[Any]], then: Then) -> bool:
        """Whether the host's `views` are valid. If not, `then` is called when it is worth asking again."""
        self._directory.reap()
        stale = [replica for view in views for replica in self._directory.newer_than_host(Region.of(view))]
        if stale:
            self.download_all(stale, then)
        return not stale

    def download_all(self, replicas: list[Replica], then: Then) -> None:
        """Calls `then` when the last has ended, by which time the others usually have."""
        for replica in replicas[:-1]:
            self.download(replica)
        self.download(replicas[-1], then)

    def _uploaded(self, view: NDArray[Any], replica: Replica, work: Work, job: Job) -> None:
        if replica.filling is job:
            replica.filling = None
        if job.error is None:
            record(work, "h2d", job, view.nbytes)
        else:
            self._directory.remove(replica)
            work.error = job.error  # the cause; its kernel will only say that something before it failed
        replica.block.let_go()

    def _downloaded(self, view: NDArray[Any], replica: Replica, author: Work, job: Job) -> None:
        waiters, replica.waiters = replica.waiters or [], None
        if job.error is None:
            record(author, "d2h", job, view.nbytes)
            self._directory.mark_clean(replica)
        replica.block.let_go()
        error = job.error if replica.listed else None  # unlisted: its kernel failed, so there was nothing to bring
        for count, then in enumerate(waiters):
            then(echo(error) if count and error is not None else error)


def record(work: Work, kind: str, job: Job, nbytes: int = 0) -> None:
    execution, device = work.run.execution, work.device
    if execution.pool.announcer is not None and device is not None:
        execution.pool.announcer.job_ended(execution, work.task, device.name, kind, job.end_ns - job.start_ns, nbytes)
    if execution.tracing and device is not None:
        span = Span(work.name, kind, device.name, job.lane, job.start_ns, job.end_ns, nbytes, device.info.simulated)
        execution.spans.append(span._replace(task=execution.first_task + work.task))


def _sink(replica: Replica) -> NDArray[Any]:
    """Somewhere to download to, for a replica whose array died a moment ago, on another thread."""
    return np.empty(replica.array.shape, replica.array.dtype)
