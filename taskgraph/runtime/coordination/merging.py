"""Small work goes to a device in batches, once its times have been measured.

Kernels: a task known to be brief may be enqueued beyond the device's usual window, so long chains and wide batches of
them are handed over at once.

Copies: where a link's latency far exceeds the cost of a copy within the device, small copies that wait at the same time
cross it as one, packed into a scratch buffer. Nothing waits for company: they gather only while the link is busy. If a
packed copy fails, its members go again one by one, so an error still belongs to one task. Each has its own job, and its
own slice of the packed copy's time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.device import DeviceArray, DeviceError, Job, Patch
from taskgraph.memory.pool import Block

if TYPE_CHECKING:
    from taskgraph.runtime.coordination.sites import Device
    from taskgraph.runtime.coordination.work import Work

BRIEF_SECONDS = 100e-6
MOST_LAUNCHES = 128
SLOW_LATENCY = 400e-6  # several times what the coordinator spends on a copy within a device
_MOST_BYTES = 4 << 20  # in one packed copy
_IN_FLIGHT = 2  # each way
_ALIGNMENT = 64


def is_brief(work: Work, device: Device) -> bool:
    return sum(operand.array.nbytes for operand in work.operands) <= device.brief.get(work.route.op.name, -1)


def note_kernel(work: Work, device: Device, nbytes: int, seconds: float) -> None:
    """`seconds` is the estimate for calls of this size, which one spike doesn't move."""
    name = work.route.op.name
    if seconds < BRIEF_SECONDS:
        device.brief[name] = max(device.brief.get(name, 0), nbytes)
    elif nbytes <= device.brief.get(name, -1):
        del device.brief[name]


def note_link(device: Device, latency: float, bandwidth: float) -> None:
    small = int(min(latency * bandwidth / 4, _MOST_BYTES // 16)) if latency >= SLOW_LATENCY else 0
    if isinstance(device.port, Merger):
        device.port.small = small
    elif small and device.info.copies_within and not device.info.shares_memory:
        device.port = Merger(device, small)


class Deferred(Job):
    """Stands for a job that the executor hasn't been given yet."""

    __slots__ = ("after", "array", "issue", "merged", "real", "view")

    def __init__(self, issue: Callable[[Sequence[Job]], Job], after: Sequence[Job]) -> None:
        super().__init__()
        self.issue: Callable[[Sequence[Job]], Job] | None = issue
        self.after = after
        self.real: Job | None = None
        self.merged = False
        self.view: Any = None  # the two ends of a small copy
        self.array: Any = None

    def pipes(self) -> Sequence[tuple[str, int, int]]:
        return () if self.real is None or self.merged else self.real.pipes()

    def lag_ns(self) -> int:
        return 0 if self.real is None else self.real.lag_ns()


class Merger:
    """Takes the executor's place for jobs. It keeps the executor's promises about their order and their failures."""

    def __init__(self, device: Device, small: int) -> None:
        self.small = small  # bytes
        self._device, self._executor = device, device.executor
        self._gathering: dict[str, list[Deferred]] = {"up": [], "down": []}
        self._crossing = {"up": 0, "down": 0}
        self._blocked: list[Deferred] = []  # behind one that is deferred, in order
        self._issued: dict[Job, Callable[[Job], None]] = {}  # with what to do after each
        self._ended: list[Job] = []

    def upload(self, source: NDArray[Any], target: DeviceArray, after: Sequence[Job]) -> Job:
        return self._copy("up", partial(self._executor.upload, source, target), source, target, after)

    def download(self, source: DeviceArray, target: NDArray[Any], after: Sequence[Job]) -> Job:
        return self._copy("down", partial(self._executor.download, source, target), target, source, after)

    def launch(self, kernel: Any, arguments: Sequence[Any], after: Sequence[Job]) -> Job:
        return self._submit(partial(self._executor.launch, kernel, arguments), after)

    def copy(self, source: Patch, target: Patch, box: tuple[int, int, int], after: Sequence[Job]) -> Job:
        return self._submit(partial(self._executor.copy, source, target, box), after)

    def poll(self) -> Sequence[Job]:
        for way, gathered in self._gathering.items():
            if gathered and self._crossing[way] < _IN_FLIGHT:
                self._send(way)
        while True:
            blocked, self._blocked = self._blocked, []
            for job in blocked:
                self._issue(job)
            ended = self._executor.poll()
            for real in ended:
                self._issued.pop(real, self._ended.append)(real)
            if not ended:
                result, self._ended = self._ended, []
                return result

    def _submit(self, issue: Callable[[Sequence[Job]], Job], after: Sequence[Job]) -> Job:
        reals = _reals(after)
        if reals is not None:
            return issue(reals)
        self._blocked.append(job := Deferred(issue, after))
        return job

    def _copy(self, way: str, issue: Any, view: NDArray[Any], array: DeviceArray, after: Sequence[Job]) -> Job:
        if not 0 < view.nbytes <= self.small:
            return self._submit(issue, after)
        self._gathering[way].append(job := Deferred(issue, after))
        job.view, job.array = view, array
        return job

    def _is_due(self, job: Deferred) -> bool:
        """Whether all that it waits for has been reported."""
        return not any(earlier in self._device.jobs for earlier in job.after)

    def _issue(self, job: Deferred, then: Callable[[], None] | None = None) -> bool:
        """Gives one job to the executor, if it can yet. `then` is called when that has ended."""
        reals = _reals(job.after)
        if job.error is None and reals is not None and job.issue is not None:
            try:
                job.real = job.issue(reals)
                self._issued[job.real] = partial(self._real_ended, job, then)
                return True
            except Exception as error:
                job.error = error
        if not self._is_due(job):
            self._blocked.append(job)
        else:
            job.error = job.error or DeviceError("a copy or kernel that this one waited for failed")
            self._end(job)
        return False

    def _real_ended(self, job: Deferred, then: Callable[[], None] | None, real: Job) -> None:
        job.error = real.error
        if not job.merged:
            job.lane, job.start_ns, job.end_ns = real.lane, real.start_ns, real.end_ns
        if then is not None:
            then()
        self._end(job)

    def _end(self, job: Deferred) -> None:
        job.issue, job.after, job.view, job.array = None, (), None, None
        self._ended.append(job)

    def _send(self, way: str) -> None:
        members, later, size = [], [], 0
        for job in self._gathering[way]:
            if size >= _MOST_BYTES or not self._is_due(job):
                later.append(job)
            elif any(earlier.error is not None for earlier in job.after):
                self._issue(job)
            else:
                members.append((job, size))
                size += -(-job.view.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._gathering[way] = later
        crossed = partial(self._count, way, -1)
        if len(members) < 2 or not self._send_packed(way, members, size):
            for job, _ in members:
                self._crossing[way] += self._issue(job, crossed)

    def _count(self, way: str, change: int) -> None:
        self._crossing[way] += change

    def _send_packed(self, way: str, members: list[tuple[Deferred, int]], size: int) -> bool:
        pool, executor = self._device.pool, self._executor
        room = 1 << (size - 1).bit_length()  # few sizes, so that the pool reuses them
        if 2 * room > pool.available:
            return False
        try:
            (scratch,) = pool.take([room])
        except Exception:
            return False
        host = np.zeros(size, np.uint8)
        packed, real, whole = DeviceArray(scratch.buffer, (size,), host.dtype), None, False
        try:
            if way == "up":
                for job, offset in members:
                    np.copyto(_slice(host, job, offset), job.view)
                real = executor.upload(host, packed, ())
            else:
                for job, offset in members:
                    inside, own, box = _patches(scratch, job, offset)
                    real = executor.copy(own, inside, box, () if real is None else (real,))
                    self._issued[real] = _ignore
                real = executor.download(packed, host, () if real is None else (real,))
            whole = True
        except Exception:
            if real is None:
                scratch.let_go()
                return False
        self._crossing[way] += 1
        self._issued[real] = partial(self._unpack, way, members, scratch, host, whole)
        return True

    def _unpack(
        self, way: str, members: list[tuple[Deferred, int]], scratch: Block, host: Any, whole: bool, real: Job
    ) -> None:
        self._crossing[way] -= 1
        length = real.end_ns - real.start_ns
        for count, (job, offset) in enumerate(members):
            if real.error is not None or not whole:
                self._issue(job)
                continue
            job.merged, job.lane = True, real.lane
            job.start_ns, job.end_ns = (real.start_ns + length * n // len(members) for n in (count, count + 1))
            if way == "up":
                job.issue = partial(self._executor.copy, *_patches(scratch, job, offset))
                if self._issue(job, scratch.let_go):
                    scratch.hold()
            else:
                try:
                    np.copyto(job.view, _slice(host, job, offset))
                except Exception as error:
                    job.error = error
                self._end(job)
        scratch.let_go()


def _reals(after: Sequence[Job]) -> list[Job] | None:
    """The executor's own jobs for these, or None if it hasn't been given them all."""
    reals = [job.real if isinstance(job, Deferred) else job for job in after]
    return None if None in reals else reals  # type: ignore[return-value]


def _slice(host: NDArray[Any], job: Deferred, offset: int) -> NDArray[Any]:
    return np.ndarray(job.view.shape, job.view.dtype, host, offset)


def _patches(scratch: Block, job: Deferred, offset: int) -> tuple[Patch, Patch, tuple[int, int, int]]:
    nbytes = job.view.nbytes
    return Patch(scratch.buffer, offset, nbytes, nbytes), Patch(job.array.buffer, 0, nbytes, nbytes), (nbytes, 1, 1)


def _ignore(job: Job) -> None:
    pass
