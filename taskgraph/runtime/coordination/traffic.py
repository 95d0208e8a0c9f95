"""Jobs in flight on the devices, and the copies among them.

A replica stays dirty until its download has ended well, so a failed download loses nothing: whoever needs the data next
tries again, and gets the error if that fails too.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

from numpy.typing import NDArray

from taskgraph.device import DeviceError, Job, Patch
from taskgraph.device.span import Span
from taskgraph.graph.regions import Region
from taskgraph.memory.directory import Directory
from taskgraph.memory.geometry import Rect
from taskgraph.memory.replica import Replica
from taskgraph.runtime.coordination.sites import Device
from taskgraph.runtime.coordination.work import RunState, Work, echo

Then: TypeAlias = Callable[[BaseException | None], None]
Asker: TypeAlias = tuple[RunState, int]  # the task that a download is for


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
                ended = device.port.poll()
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
        job = replica.block.pool.site.port.upload(view, replica.array, ())
        self._filling(job, "h2d", view.nbytes, view, replica, work)

    def copy_within(self, source: Replica, rect: Rect, replica: Replica, work: Work) -> None:
        """Fills a part of `replica`. Its parts are filled one after another, so the last job stands for them all."""
        after = [job for job in (source.filling, replica.filling) if job is not None]
        patches = Patch(source.block.buffer, *rect.source), Patch(replica.block.buffer, *rect.target)
        job = replica.block.pool.site.port.copy(*patches, rect.size, after)
        self._filling(job, "local", rect.nbytes, source, replica, work)

    def copy_from_peer(self, source: Replica, replica: Replica, work: Work) -> None:
        peer = source.block.pool.site.executor
        job = replica.block.pool.site.executor.copy_from(peer, source.array, replica.array, ())
        self._filling(job, "d2d", replica.block.nbytes, source, replica, work)

    def download(self, replica: Replica, then: Then | None = None, asker: Asker | None = None) -> None:
        """Brings a dirty replica home, unless it is on its way, and then calls `then`. Raises if it can't start."""
        if replica.waiters is None:
            view = replica.host_view()
            if view is None:  # the array died a moment ago, on another thread
                self._directory.remove(replica)
                if then is not None:
                    then(None)
                return
            work: Work = replica.author
            device = replica.block.pool.site
            if work.run.over and asker is not None:  # resident since an earlier run
                work = Work(*asker, work.route, ready=True)
            job = device.port.download(replica.array, view, () if replica.filling is None else (replica.filling,))
            self.track(device, job, work.run, partial(self._downloaded, view, replica, work))
            replica.block.hold()
            replica.waiters = []
        if then is not None:
            replica.waiters.append(then)

    def fetch(self, views: Iterable[NDArray[Any]], then: Then, asker: Asker | None = None) -> bool:
        """Whether the host's `views` are valid. If not, `then` is called when it is worth asking again."""
        self._directory.reap()
        stale = [replica for view in views for replica in self._directory.newer_than_host(Region.of(view))]
        if stale:
            self.download_all(stale, then, asker)
        return not stale

    def download_all(self, replicas: list[Replica], then: Then, asker: Asker | None = None) -> None:
        """Calls `then` when the last has ended, by which time the others usually have."""
        for replica in replicas[:-1]:
            self.download(replica, None, asker)
        self.download(replicas[-1], then, asker)

    def _filling(self, job: Job, kind: str, nbytes: int, source: object, replica: Replica, work: Work) -> None:
        replica.filling = job
        replica.block.hold()
        if isinstance(source, Replica):
            source.block.hold()
        self.track(replica.block.pool.site, job, work.run, partial(self._filled, kind, nbytes, source, replica, work))

    def _filled(self, kind: str, nbytes: int, source: object, replica: Replica, work: Work, job: Job) -> None:
        if replica.filling is job:
            replica.filling = None
        if job.error is None:
            account(work, replica.block.pool.site, kind, job, nbytes)
        else:
            self._directory.remove(replica)
            if work.error is None:
                work.error = job.error  # the cause; its kernel will only say that something before it failed
        replica.block.let_go()
        if isinstance(source, Replica):
            source.block.let_go()

    def _downloaded(self, view: NDArray[Any], replica: Replica, work: Work, job: Job) -> None:
        waiters, replica.waiters = replica.waiters or [], None
        if job.error is None:
            if not (replica.block.borrowed or work.run.over):
                account(work, replica.block.pool.site, "d2h", job, view.nbytes)
            self._directory.mark_clean(replica)
        replica.block.let_go()
        error = job.error if replica.listed else None  # unlisted: its kernel failed, so there was nothing to bring
        for count, then in enumerate(waiters):
            then(echo(error) if count and error is not None else error)


def account(work: Work, device: Device, kind: str, job: Job, nbytes: int = 0) -> None:
    """Books a job that ended well. A trace shows a copy within a device as "d2d"."""
    run, execution, shown = work.run, work.run.execution, "d2d" if kind == "local" else kind
    if execution.pool.announcer is not None:
        execution.pool.announcer.job_ended(execution, work.task, device.name, shown, job.end_ns - job.start_ns, nbytes)
    if device.on_job is not None and work.route.chain is None:  # a chain's time is no one task's
        device.on_job(work, device, kind, job, nbytes)
    if kind != "compute":
        use = run.use(device)
        use.copies[kind] += 1
        use.copied_bytes[kind] += nbytes
    if run.tracing:
        span = Span(work.name, shown, device.name, job.lane, job.start_ns, job.end_ns, nbytes, device.info.simulated)
        execution.spans.append(span := span._replace(task=execution.first_task + work.task))
        for lane, start_ns, end_ns in job.pipes():
            execution.spans.append(span._replace(kind="pipe", lane=lane, start_ns=start_ns, end_ns=end_ns))
        run.note_memory(device)
