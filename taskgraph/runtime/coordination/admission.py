"""Launches a task on a device, with the copies that it needs, under the device's memory limit.

A task gets blocks for all of its operands or for none, and only when its predecessors have finished or are enqueued on
the same device, so whatever is held will be let go. It fails for memory only if its own operands don't fit.

An output gets a new block, and the dirty replicas under it are kept aside until the kernel ends. So a launch that ran
ahead of a failure can be undone, and the host still gets everything that finished tasks wrote.
"""

import contextlib
import itertools
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from taskgraph.device import Job
from taskgraph.memory.directory import Directory
from taskgraph.memory.eviction import victims
from taskgraph.memory.pool import Block
from taskgraph.memory.replica import Replica
from taskgraph.runtime.coordination.builder import Resume
from taskgraph.runtime.coordination.sites import Device
from taskgraph.runtime.coordination.traffic import Traffic, record
from taskgraph.runtime.coordination.work import Operand, Work


class Verdict(Enum):
    LAUNCHED = auto()
    PARKED = auto()  # it waits for downloads, and will be resumed
    FULL = auto()  # there is no room until a job ends
    WITHDRAWN = auto()  # it starts afresh when it next comes out of its queue


class Admission:
    def __init__(self, directory: Directory, traffic: Traffic, resume: Resume, on_end: Callable[[Work], None]) -> None:
        self._directory = directory
        self._traffic = traffic
        self._resume = resume
        self._on_end = on_end
        self._serials = itertools.count()

    def admit(self, work: Work, device: Device) -> Verdict:
        self._directory.reap()
        if stale := self._look_up(work, device):
            self._traffic.download_all(stale, partial(self._resume, work))
            return Verdict.PARKED
        if not work.ready and _cannot_be_undone(work):
            return Verdict.WITHDRAWN
        missing = _missing(work)
        blocks = self._reserve(work, device, [_size(group[0]) for group in missing])
        if blocks is None:
            return Verdict.FULL
        work.held = blocks
        try:
            if work.route.contends and not work.run.acquire(work.task):
                return Verdict.WITHDRAWN
            for group, block in zip(missing, blocks, strict=True):
                self._fill(work, group, block)
            self._launch(work, device)
        finally:
            if work.job is None:
                _let_go(work)
        return Verdict.LAUNCHED

    def _look_up(self, work: Work, device: Device) -> list[Replica]:
        """Finds the replicas that the task can use, and returns the dirty ones that must come home first."""
        directory, stale = self._directory, []
        for operand in work.operands:
            operand.replica = None
            if operand.fresh or not operand.array.nbytes:
                continue
            if operand.reads:
                if not operand.private:
                    operand.replica = directory.find(device.pool, operand.layout)
                if operand.replica is None:
                    stale += directory.newer_than_host(operand.region)
                elif operand.writes and operand.replica.waiters is not None:
                    stale.append(operand.replica)
            else:
                for old in directory.newer_than_host(operand.region):
                    if old.waiters is not None or not operand.region.covers(old.region):
                        stale.append(old)
        return stale

    def _reserve(self, work: Work, device: Device, sizes: list[int]) -> list[Block] | None:
        pool, wanted = device.pool, sum(sizes)
        if wanted > pool.available:
            self._evict(work, device, wanted - pool.available)
        if wanted <= pool.available:
            try:
                return pool.take(sizes)
            except MemoryError:  # the device has less than it said
                if self._evict(work, device, wanted) and not self._traffic.busy:
                    return self._reserve(work, device, sizes)
                if not self._traffic.busy:
                    raise
        if not self._traffic.busy:
            raise MemoryError(f"{wanted:,} more bytes are needed on {device.name}, which has {pool.available:,} free")
        return None

    def _evict(self, work: Work, device: Device, nbytes: int) -> bool:
        chosen = victims(self._directory.on(device.pool), nbytes, [operand.replica for operand in work.operands])
        for replica in chosen:
            if not replica.dirty:
                self._directory.remove(replica)
            elif replica.waiters is None:
                self._traffic.download(replica, partial(_spilled, work))
        return bool(chosen)

    def _fill(self, work: Work, group: list[Operand], block: Block) -> None:
        """Makes the replica that a group of identical operands lacks."""
        first = group[0]
        replica = Replica(first.layout, first.region, block)
        for operand in group:
            operand.replica = replica
        if first.reads and first.array.nbytes:
            self._traffic.upload(first.array, replica, work)
            if not first.private:
                self._directory.add(replica, first.array, dirty=False)
                self._directory.own(replica, work.run)

    def _launch(self, work: Work, device: Device) -> None:
        arguments = list(work.arguments or ())
        after = {leader.job: None for leader in work.leaders if leader.job is not None and not leader.ended}
        for operand in work.operands:
            replica = operand.replica
            assert replica is not None
            arguments[operand.position] = replica.array
            replica.block.hold()
            work.held.append(replica.block)
            if replica.filling is not None:
                after[replica.filling] = None
            if replica.listed:
                self._directory.own(replica, work.run)
        work.job = device.executor.launch(work.kernel, arguments, tuple(after))
        work.serial = next(self._serials)
        device.launches += 1
        self._traffic.track(device, work.job, work.run, partial(self._launch_ended, work))
        for leader in work.leaders:
            if not leader.ended:
                leader.followers.append(work)
        for operand in work.operands:
            if operand.writes and operand.array.nbytes:
                self._record_write(work, operand)

    def _record_write(self, work: Work, operand: Operand) -> None:
        directory, replica = self._directory, operand.replica
        assert replica is not None
        if not operand.fresh:
            for other in directory.overlapping(operand.region):
                if other is replica:
                    continue
                if other.dirty:
                    other.block.hold()
                    work.held.append(other.block)
                    work.superseded.append(other)
                directory.remove(other)
        if replica.listed:
            directory.mark_dirty(replica, operand.array)
        else:
            directory.add(replica, operand.array, dirty=True)
            directory.own(replica, work.run)
        replica.author, replica.filling = work, work.job
        if any(work.device not in candidates for candidates in work.route.readers):
            with contextlib.suppress(Exception):  # only a head start: whoever needs the data will try again
                self._traffic.download(replica)

    def _launch_ended(self, work: Work, job: Job) -> None:
        assert work.device is not None
        work.ended = True
        work.device.launches -= 1
        if job.error is None:
            work.error = None
            record(work, "compute", job)
        elif not work.doomed:
            work.error = job.error if work.error is None else work.error
            self._undo(work)
        for operand in work.operands:
            if operand.replica is not None and operand.replica.filling is job:
                operand.replica.filling = None
        _let_go(work)
        self._on_end(work)

    def _undo(self, failed: Work) -> None:
        """Takes back the writes of a failed launch and of all that ran ahead of it, the latest first."""
        works, unvisited = {failed}, [failed]
        while unvisited:
            for follower in unvisited.pop().followers:
                if not follower.doomed:
                    follower.doomed = True
                    works.add(follower)
                    unvisited.append(follower)
        for work in sorted(works, key=lambda work: -work.serial):
            for operand in work.operands:
                if operand.writes and operand.replica is not None:
                    self._directory.remove(operand.replica)
            for replica in work.superseded:
                self._directory.restore(replica)


def check_fits(work: Work, device: Device) -> None:
    """Raises `MemoryError` if the task's own operands are too much for the empty device."""
    info = device.info
    if sum(map(_size, work.operands)) <= (info.largest_buffer or info.memory):
        return
    sizes = [_size(group[0]) for group in _groups(work.operands)]
    if sum(sizes) > info.memory:
        raise MemoryError(f"its arrays need {sum(sizes):,} bytes on {device.name}, which has {info.memory:,}")
    if info.largest_buffer is not None and max(sizes, default=0) > info.largest_buffer:
        raise MemoryError(
            f"one of its arrays has {max(sizes):,} bytes, and {device.name} allows {info.largest_buffer:,} in one"
        )


def _size(operand: Operand) -> int:
    return operand.array.nbytes or 1


def _missing(work: Work) -> list[list[Operand]]:
    return _groups([operand for operand in work.operands if operand.replica is None])


def _groups(operands: list[Operand]) -> list[list[Operand]]:
    """The operands by the block that they will use. Only inputs share one."""
    groups: dict[object, list[Operand]] = {}
    for operand in operands:
        groups.setdefault(operand if operand.writes else operand.layout, []).append(operand)
    return list(groups.values())


def _cannot_be_undone(work: Work) -> bool:
    """Whether running ahead would update, in place, the only copy of data that a leader's failure should spare."""
    for operand in work.operands:
        replica = operand.replica
        if not operand.writes or replica is None or not replica.dirty:
            continue
        if any(leader is not replica.author for leader in work.leaders if not leader.ended):
            return True
    return False


def _spilled(work: Work, error: BaseException | None) -> None:
    if error is not None and work.job is None:
        work.error = error


def _let_go(work: Work) -> None:
    for block in work.held:
        block.let_go()
    work.held = []
