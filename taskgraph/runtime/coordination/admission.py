"""Launches a task on a device, with the copies that it needs, under the device's memory limit.

A task gets blocks for all of its operands or for none, and only when its predecessors have finished or are enqueued on
the same device, so whatever is held will be let go. It fails for memory only if its own operands don't fit.

An output gets a new block, and the dirty replicas under it are kept aside until the kernel ends. So a launch that ran
ahead of a failure can be undone, and the host still gets everything that finished tasks wrote.

Launching early is what prefetches. It may evict what will be read again only while the device is short of work.
"""

import contextlib
import itertools
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from taskgraph.device import Job
from taskgraph.memory.directory import Directory
from taskgraph.memory.eviction import SOME_DAY, victims
from taskgraph.memory.pool import Block
from taskgraph.memory.replica import Replica
from taskgraph.runtime.coordination.builder import Resume
from taskgraph.runtime.coordination.foresight import next_use
from taskgraph.runtime.coordination.sites import Device
from taskgraph.runtime.coordination.supply import Supply, should_wait_to_borrow, sources_of
from taskgraph.runtime.coordination.traffic import Traffic, account
from taskgraph.runtime.coordination.work import Operand, Work

ENOUGH_LAUNCHES = 3  # one each in upload, compute and download


class Verdict(Enum):
    LAUNCHED = auto()
    PARKED = auto()  # it waits for downloads, and will be resumed
    FULL = auto()  # there is no room until a job ends
    WITHDRAWN = auto()  # it starts afresh when it next comes out of its queue


class Admission:
    def __init__(self, directory: Directory, traffic: Traffic, resume: Resume, on_end: Callable[[Work], None]) -> None:
        self._directory = directory
        self._traffic = traffic
        self._supply = Supply(directory, traffic)
        self._resume = resume
        self._on_end = on_end
        self._serials = itertools.count()

    def admit(self, work: Work, device: Device) -> Verdict:
        supply = self._supply
        self._directory.reap()
        if stale := supply.look_up(work, device):
            self._traffic.download_all(stale, partial(self._resume, work), (work.run, work.task))
            return Verdict.PARKED
        if not work.ready and (_cannot_be_undone(work) or (device.info.shares_memory and should_wait_to_borrow(work))):
            return Verdict.WITHDRAWN
        relayed = supply.relay(work, device, partial(self._resume, work, None)) if work.has_recipes else None
        if relayed is not None:
            return Verdict.PARKED if relayed else self.admit(work, device)
        try:
            verdict = self._fill_and_launch(work, device)
        except MemoryError:
            if work.job is not None or not work.has_recipes:
                raise
            work.by_host, verdict = True, None  # the host's way needs less room
        finally:
            if work.job is None:
                _let_go(work)
        return self.admit(work, device) if verdict is None else verdict

    def _fill_and_launch(self, work: Work, device: Device) -> Verdict:
        supply, borrowed, missing = self._supply, [], []
        for group in _missing(work):
            if device.info.shares_memory and (block := supply.borrow(work, device, group)) is not None:
                work.held.append(block)
                borrowed.append((group, block))
            else:
                missing.append(group)
        sizes = [_size(group[0]) for group in missing]
        if work.has_recipes:  # their uploads take these blocks from the end
            sizes += [view.nbytes for first, *_ in missing if first.recipe for view, _ in first.recipe.uploads][::-1]
        blocks = self._reserve(work, device, sizes)
        if blocks is None:
            return Verdict.FULL
        work.held += blocks
        work.run.note_memory(device)
        if work.route.contends and not work.run.acquire(work.task):
            return Verdict.WITHDRAWN
        spare = blocks[len(missing) :]
        for group, block in (*borrowed, *zip(missing, blocks, strict=False)):
            supply.fill(work, group, block, spare)
        self._launch(work, device)
        return Verdict.LAUNCHED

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
        keep = {*(operand.replica for operand in work.operands), *sources_of(work)}
        choose = partial(victims, self._directory.on(device.pool), nbytes, keep, partial(next_use, device))
        chosen = choose(SOME_DAY) if device.launches >= ENOUGH_LAUNCHES else choose()
        use = work.run.use(device)
        for replica in chosen:
            if not replica.dirty:
                self._directory.remove(replica)
                use.evictions += 1
            elif replica.waiters is None:
                self._traffic.download(replica, partial(_spilled, work), (work.run, work.task))
                use.spills += 1
        return bool(chosen)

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
        work.job = device.port.launch(work.kernel, arguments, tuple(after))
        work.serial = next(self._serials)
        if work.run.tracing:
            work.run.use(device).ready_ns[work.name] = work.ready_ns
        if work.run.foresight and device in work.run.foresight:
            work.run.foresight[device].launched(work.task)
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
            if replica.dirty:
                work.superseded.append(replica)
            directory.mark_dirty(replica, operand.array)
        else:
            directory.add(replica, operand.array, dirty=True)
            directory.own(replica, work.run)
        replica.author, replica.filling = work, work.job
        if work.route.goes_home(replica.block.pool.site) and not work.run.keeps_resident(replica):
            with contextlib.suppress(Exception):  # only a head start: whoever needs the data will try again
                self._traffic.download(replica)

    def _launch_ended(self, work: Work, job: Job) -> None:
        assert work.device is not None
        work.ended = True
        work.device.launches -= 1
        if job.error is None:
            work.error = None
            account(work, work.device, "compute", job)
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
            written = {operand.replica: operand for operand in work.operands if operand.writes and operand.replica}
            for output, operand in written.items():
                for replica in self._directory.overlapping(operand.region):
                    if replica.block is output.block or not replica.dirty:  # the latter were made from it
                        self._directory.remove(replica)
            for replica in work.superseded:
                if replica in written:
                    self._salvage(work, written[replica], replica.block)
                else:
                    self._directory.restore(replica, work.run)

    def _salvage(self, work: Work, operand: Operand, block: Block) -> None:
        """An update in place failed on the only copy of earlier tasks' results. As on the CPU, what it left is kept.
        The replica is a new one, since any download of the old one waits for the launch, and so fails."""
        replica = Replica(operand.layout, operand.region, block)
        replica.author = work
        self._directory.add(replica, operand.array, dirty=True)
        self._directory.own(replica, work.run)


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
    if len(operands) == 1:
        return [operands]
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
