"""Brings one device a part of what another has written, such as a halo, and leaves the rest where it is.

The part is cut out on its own device, then copied from peer to peer, or else through a scratch array on the host. It
ends up as a replica like any other. A relay only saves time, so if it fails, the task asks again and goes by the host.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.device import Job, Patch
from taskgraph.graph.regions import Region
from taskgraph.memory.directory import Directory
from taskgraph.memory.geometry import Rect
from taskgraph.memory.replica import Replica, layout_of
from taskgraph.runtime.coordination.sites import Device
from taskgraph.runtime.coordination.traffic import Traffic, account
from taskgraph.runtime.coordination.work import Work


class Relays:
    """All of one task's. `then` is called when the last has ended, which is never before `start` returns."""

    def __init__(self, directory: Directory, traffic: Traffic, work: Work, then: Callable[[], None]) -> None:
        self._directory = directory
        self._traffic = traffic
        self._work = work
        self._then = then
        self.in_flight = 0

    def start(self, view: NDArray[Any], source: Replica, cut: Rect, device: Device) -> None:
        """Does nothing if either device is full."""
        holder: Device = source.block.pool.site
        blocks = []
        try:
            for pool in (holder.pool, device.pool):
                blocks += pool.take([view.nbytes])
            cutting = holder.executor.copy(
                Patch(source.block.buffer, *cut.source), Patch(blocks[0].buffer, *cut.target), cut.size, ()
            )
        except Exception:
            for block in blocks:
                block.let_go()
            return
        for site in (holder, device):
            self._work.run.note_memory(site)
        there, here = (Replica(layout_of(view), Region.of(view), block) for block in blocks)
        steps: list[tuple[Device, str, Callable[[], Job]]]
        if device.reaches(holder):
            steps = [(device, "d2d", partial(device.executor.copy_from, holder.executor, there.array, here.array, ()))]
        else:
            scratch = np.empty(view.shape, view.dtype)
            steps = [
                (holder, "d2h", partial(holder.executor.download, there.array, scratch, ())),
                (device, "h2d", partial(device.executor.upload, scratch, here.array, ())),
            ]
        source.block.hold()
        self.in_flight += 1
        self._follow(view, [(holder, "local", lambda: cutting), *steps], (source, there, here))

    def _follow(
        self, view: NDArray[Any], steps: list[tuple[Device, str, Callable[[], Job]]], held: tuple[Replica, ...]
    ) -> None:
        device, kind, begin = steps[0]

        def ended(job: Job) -> None:
            if job.error is None:
                account(self._work, device, kind, job, view.nbytes)
            if job.error is None and steps[1:]:
                self._follow(view, steps[1:], held)
            else:
                self._end(view if job.error is None else None, held)

        try:
            job = begin()
        except Exception:
            self._end(None, held)
        else:
            self._traffic.track(device, job, self._work.run, ended)

    def _end(self, arrived: NDArray[Any] | None, held: tuple[Replica, ...]) -> None:
        source, _, here = held
        self._directory.reap()
        if arrived is not None and source.listed and self._directory.find(here.block.pool, here.layout) is None:
            self._directory.add(here, arrived, dirty=False)
            self._directory.own(here, self._work.run)
        for replica in held:
            replica.block.let_go()
        self.in_flight -= 1
        if not self.in_flight:
            self._then()
