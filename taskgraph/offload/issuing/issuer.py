"""The issue loop: the one way that commands reach an executor, and that their ends are heard of.

Batches are served in order of rank, and each one's slices in order, while the device's window has room. A slice that
fails halts its batch; once its other jobs have ended, `recovery` puts the directory right.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from typing import Any

from taskgraph.core import device_entry, entry
from taskgraph.device import DeviceArray, DeviceView, Job
from taskgraph.device.commands import Copy, Download, HostArray, Launch, PeerCopy, Publish, Upload
from taskgraph.offload.issuing.accounting import Accounting
from taskgraph.offload.issuing.batch import Batch
from taskgraph.offload.issuing.recovery import recover
from taskgraph.offload.memory.directory import Directory, Replica
from taskgraph.offload.memory.frames import array_at
from taskgraph.offload.run import RunState
from taskgraph.placement.sites import Device


class Issuer:
    def __init__(self, directory: Directory, accounting: Accounting) -> None:
        self.batches: dict[Batch, None] = {}  # in flight, the oldest first
        self.jobs: dict[Job, tuple[Batch, int]] = {}  # in flight, with their slices
        self.retired = 0  # counts batches
        self.wants_poll = False  # a job has been issued that may not start until its executor is polled
        self._directory, self._accounting = directory, accounting
        self._unissued: list[Batch] = []  # by rank
        self._busy: defaultdict[Device, int] = defaultdict(int)  # jobs in flight
        self._weights: defaultdict[Device, int] = defaultdict(int)  # of those

    def start(self, batch: Batch) -> None:
        if self.batches:
            batch.follow(self.batches)
        batch.enter(self._directory)
        self.batches[batch] = None
        if batch.run is not None:
            batch.run.batches += 1
        self._accounting.began(batch)
        insort(self._unissued, batch)

    def take_played(self, batch: Batch, failure: Job | None) -> None:
        """Ends a batch that has just started, whose one tape `inline` has already played."""
        self._unissued.remove(batch)
        job = batch.jobs[0] = failure or Job()
        batch.issued, piece = 1, batch.slices[0]
        self._busy[piece.device] += 1
        self._weights[piece.device] += piece.weight
        self._ended(job, batch, 0)

    def issue(self) -> bool:
        """Issues every slice that may go now. Returns whether a batch has ended."""
        retired = self.retired
        for batch in self._unissued.copy():
            if batch.waits:
                batch.waits = [wait for wait in batch.waits if not wait[0].ended[wait[1]]]
            if batch.revoked or batch.waits:
                continue
            self._issue_slices(batch)
            if batch.halted or batch.issued == len(batch.slices):
                self._unissued.remove(batch)
                if not batch.jobs:
                    self._retire(batch)
        return self.retired > retired

    def poll(self) -> bool:
        """Deals with the jobs that have ended, and returns whether there were any."""
        progressed = self.wants_poll = False
        for device in list(self._busy):
            for job in device.executor.poll():
                progressed = True
                self._ended(job, *self.jobs.pop(job))
        return progressed

    def is_busy(self, device: Device) -> bool:
        return any(device in batch.recording.devices for batch in self.batches)

    def downloading(self) -> set[Replica]:
        """The replicas that a batch in flight downloads."""
        batches = [batch for batch in self.batches if batch.recording.has_downloads]
        return {replica for batch in batches for replica, slot in batch.replicas.items() if slot.last_download}

    def _issue_slices(self, batch: Batch) -> None:
        slices, jobs, run = batch.slices, batch.jobs, batch.run
        while batch.issued < len(slices) and not batch.halted:
            piece = slices[batch.issued]
            device = piece.device
            if not piece.continues:
                if run is not None and batch.stoppable and run.execution.stopped:
                    batch.halted = True
                    return
                if (piece.weight and self._weights[device] >= device.window) or not jobs.keys().isdisjoint(
                    piece.awaited
                ):
                    return
            after = [jobs[earlier] for earlier in piece.after if earlier in jobs] if jobs else ()
            try:
                buffers, tables = batch.recording.tables(batch.instance.blocks)
                if piece.tape is not None:
                    recorder = device.executor._recorder
                    job = recorder.play(piece.tape, tables[device], batch.instance.shifts, after, batch.timed)
                else:
                    job, self.wants_poll = _issue(batch, piece.first, buffers, after), True
            except Exception as error:
                batch.halted, batch.failures[piece.first] = True, error
                return
            jobs[batch.issued], self.jobs[job] = job, (batch, batch.issued)
            batch.issued += 1
            self._busy[device] += 1
            self._weights[device] += piece.weight
            if piece.tasks and run is not None and batch.segment is not None:
                execution, first = run.execution, batch.position
                place = execution.pool_address, execution.address, batch.segment.roster
                source = execution.observers(device.name)[0]
                device_entry.start_tasks(*place, first + piece.tasks.start, first + piece.tasks.stop, source)

    def _ended(self, job: Job, batch: Batch, index: int) -> None:
        piece = batch.slices[index]
        del batch.jobs[index]
        self._weights[piece.device] -= piece.weight
        self._busy[piece.device] -= 1
        if not self._busy[piece.device]:
            del self._busy[piece.device]
        last, tasks = piece.last, piece.tasks
        if job.error is not None:
            if job._is_fault:
                raise job.error
            last = piece.first + (0 if piece.tape is None else job.completed)  # type: ignore[attr-defined]
            tasks = range(tasks.start, bisect_left(batch.recording.ends, last))
            if all(batch.ended[batch.slices[earlier].last - 1] for earlier in piece.after):
                batch.failures[last] = job.error
            if not batch.halted and batch.issued < len(batch.slices):
                self._unissued.remove(batch)
            batch.halted = True
        batch.ended[piece.first : last] = b"\1" * (last - piece.first)
        if batch.timed and last > piece.first:
            self._accounting.observe(batch, piece, last, job, lambda times: self._finish(batch, tasks, times))
        elif tasks:
            self._finish(batch, tasks, 0)
        if not batch.jobs and (batch.halted or batch.issued == len(batch.slices)):
            self._retire(batch)

    def _finish(self, batch: Batch, tasks: range, durations: int) -> None:
        run, segment = batch.run, batch.segment
        if not tasks or run is None or segment is None:
            return
        execution, first = run.execution, batch.position
        if len(segment.tasks) == 1:
            execution.release_resources(segment.tasks[0])
        run.owned.difference_update(segment.tasks[first + tasks.start : first + tasks.stop])
        issued = first + batch.slices[batch.issued - 1].tasks.stop
        source = execution.observers(batch.recording.device.name)[0]
        finish_tasks(run, segment.roster, first + tasks.start, first + tasks.stop, issued, source, durations)

    def _retire(self, batch: Batch) -> None:
        ending = [batch]
        if batch.halted:
            ending = recover(batch, self.batches, self._directory)
            for revoked in ending[1:]:
                self._unissued.remove(revoked)
        for each in ending:
            del self.batches[each]
        for each in ending:
            self.retired += 1
            each.leave(self._directory, self.batches)
            self._accounting.ended(each)
        for each in ending:
            each.then(each)
            run = each.run
            del each.instance, each.replicas, each.then  # others may still name the batch in their waits
            if run is not None:
                run.batches -= 1
                if not run.batches and run.when_idle is not None:
                    when_idle, run.when_idle = run.when_idle, None
                    when_idle()


def finish_tasks(run: RunState, roster: int, first: int, last: int, issued: int, source: int, durations: int) -> None:
    execution = run.execution
    pool = execution.pool_address
    result = device_entry.finish_tasks(pool, execution.address, roster, first, last, issued, source, durations)
    if result == device_entry.WOKE_LANE:
        entry.announce(pool)
    elif result == device_entry.ENDED:
        execution.end()


def _issue(batch: Batch, number: int, buffers: list[Any], after: Any) -> Job:
    """One command, through the executor contract."""
    node, instance = batch.recording.nodes[number], batch.instance
    executor = node.device.executor

    def host(array: HostArray) -> Any:
        layout = array.address + instance.shifts[array.anchor], array.shape, array.strides, array.dtype
        return array_at(layout, (instance.arrays, instance.roots, batch.recording))

    def at(array: Any, offset: int = 0, owner: Any = executor) -> Any:
        buffer = buffers[array.buffer]
        return array._replace(buffer=owner._window(buffer, offset, array.nbytes) if offset else buffer)

    match node.command:
        case Launch(kernel, arguments):
            bound = [at(x) if type(x) in (DeviceArray, DeviceView) else x for x in arguments]
            if numbers := instance.numbers.get(node.task):
                for index, position in enumerate(batch.recording.positions[number]):  # type: ignore[attr-defined]
                    if type(bound[index]) not in (DeviceArray, DeviceView):
                        bound[index] = numbers[position]
            return executor.launch(kernel, bound, after)
        case Upload(source, target, offset):
            return executor.upload(host(source), at(target, offset), after)
        case Download(source, offset, target):
            return executor.download(at(source, offset), host(target), after)
        case Publish(source, target):
            return executor.download(at(source), host(target), after)
        case Copy(source, target, box):
            return executor.copy(at(source), at(target), box, after)
        case PeerCopy(peer, source, source_offset, target, offset):
            return executor.copy_from(peer, at(source, source_offset, peer), at(target, offset), after)
    return executor.load(node.command.kernel)
