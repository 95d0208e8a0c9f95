"""The threads that play a device's DMA engines and compute units.

A job whose predecessors have ended waits for an engine of its role, oldest first. The engine does the real work, sleeps
until the modelled end, and rings the doorbell. A job starts, in the model, when its engine and its predecessors ended
in the model, so a thread that wakes late catches up instead of passing its delay on.

The host may need longer for the real work than the model gives. The job's span is then stretched, unless its work
returns `Modelled`: that span keeps its modelled length and starts late instead, by the job's `lag`.
"""

import heapq
import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from taskgraph.device import DeviceError, Doorbell, Job

MAX_CATCH_UP_NS = 10_000_000  # an engine further behind than this is really too slow, and its spans should show that


class Modelled(NamedTuple):
    """What a kernel that models its own time returns."""

    duration_ns: int
    pipes: Callable[[], Sequence[tuple[str, int, int]]] = tuple  # as `Job.pipes`, but from the kernel's start


class EngineJob(Job):
    __slots__ = ("ended", "lag", "model", "modelled", "number", "role", "successors", "waiting_for", "work")

    def __init__(self, role: str, work: Callable[[], object], model: Callable[[int], int]) -> None:
        super().__init__()
        self.role = role
        self.work: Callable[[], object] | None = work
        self.model = model  # from the start to the modelled end, in ns
        self.number = 0
        self.waiting_for = 0
        self.successors: list[EngineJob] = []
        self.ended = False
        self.modelled: Modelled | None = None
        self.lag = 0

    def lag_ns(self) -> int:
        return self.lag

    def pipes(self) -> Sequence[tuple[str, int, int]]:
        pipes = self.modelled.pipes() if self.modelled else ()
        return [(lane, self.start_ns + start, self.start_ns + end) for lane, start, end in pipes]


class _EngineGroup:
    """The engines of one role, and the jobs that are ready for them."""

    def __init__(self, lock: threading.Lock, lanes: Sequence[str]) -> None:
        self.ready: list[tuple[int, EngineJob]] = []
        self.changed = threading.Condition(lock)
        self.idle = dict.fromkeys(lanes, 0)  # lane -> when its last job ended


class Engines:
    def __init__(self, name: str, counts: Mapping[str, int], serial: bool, doorbell: Doorbell) -> None:
        """`counts` gives the engines for each role. If `serial`, one engine does all the roles instead."""
        self._doorbell = doorbell
        self._lock = threading.Lock()
        self._drained = threading.Condition(self._lock)
        self._numbers = itertools.count()
        self._ended: list[EngineJob] = []
        self._in_flight = 0
        self._closed = False
        if serial:
            self._groups = dict.fromkeys(counts, _EngineGroup(self._lock, ["stream 0"]))
        else:
            self._groups = {
                role: _EngineGroup(self._lock, [f"{role} {i}" for i in range(n)]) for role, n in counts.items()
            }
        self._threads = [
            threading.Thread(target=self._serve, args=(group,), name=f"taskgraph {name} {lane}", daemon=True)
            for group in set(self._groups.values())
            for lane in group.idle
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, job: EngineJob, after: Sequence[Job]) -> EngineJob:
        job.start_ns = time.perf_counter_ns()
        with self._lock:
            job.number = next(self._numbers)
            self._in_flight += 1
            for earlier in after:
                assert isinstance(earlier, EngineJob)
                if earlier.ended:
                    _inherit(job, earlier)
                else:
                    earlier.successors.append(job)
                    job.waiting_for += 1
            if not job.waiting_for:
                self._make_ready(job)
        return job

    def take_ended(self) -> list[EngineJob]:
        with self._lock:
            ended, self._ended = self._ended, []
        return ended

    def close(self) -> None:
        with self._lock:
            self._drained.wait_for(lambda: not self._in_flight)
            self._closed = True
            for group in self._groups.values():
                group.changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _make_ready(self, job: EngineJob) -> None:
        group = self._groups[job.role]
        heapq.heappush(group.ready, (job.number, job))
        group.changed.notify()

    def _serve(self, group: _EngineGroup) -> None:
        with np.errstate(all="ignore"):  # hardware doesn't warn of an overflow
            while self._serve_one(group):
                self._doorbell.ring()

    def _serve_one(self, group: _EngineGroup) -> bool:
        with self._lock:
            while not group.ready:
                if self._closed:
                    return False
                group.changed.wait()
            _, job = heapq.heappop(group.ready)
            job.lane = min(group.idle, key=group.idle.__getitem__)
            free_ns = group.idle.pop(job.lane)
        _perform(job, free_ns)
        with self._lock:
            group.idle[job.lane] = job.end_ns
            self._end(job)
        return True

    def _end(self, job: EngineJob) -> None:
        job.ended = True
        self._ended.append(job)
        for successor in job.successors:
            _inherit(successor, job)
            successor.waiting_for -= 1
            if not successor.waiting_for:
                self._make_ready(successor)
        job.successors.clear()
        self._in_flight -= 1
        if not self._in_flight:
            self._drained.notify_all()


def _inherit(job: EngineJob, earlier: EngineJob) -> None:
    """Passes an ended predecessor's end time, and its failure, on to a job."""
    job.start_ns = max(job.start_ns, earlier.end_ns)
    if earlier.error is not None:
        job.error = DeviceError("a copy or kernel that this one waited for failed")


def _perform(job: EngineJob, engine_free_ns: int) -> None:
    began = time.perf_counter_ns()
    job.end_ns = job.start_ns = max(job.start_ns, engine_free_ns, began - MAX_CATCH_UP_NS)
    work, job.work = job.work, None  # a job that is kept must not keep its arrays
    if work is None or job.error is not None:
        return
    try:
        job.end_ns = job.model(job.start_ns)
        if isinstance(result := work(), Modelled):
            job.modelled, job.end_ns = result, job.start_ns + result.duration_ns
    except BaseException as error:
        job.error = error
    job.end_ns = max(job.end_ns, job.start_ns + time.perf_counter_ns() - began)
    if job.modelled is not None:
        job.lag = job.end_ns - job.start_ns - job.modelled.duration_ns
        job.start_ns += job.lag
    while (left_ns := job.end_ns - time.perf_counter_ns()) > 0:
        time.sleep(left_ns / 1e9)
