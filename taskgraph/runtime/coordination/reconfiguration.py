"""Devices that must be reconfigured for some kernels, as an FPGA loads a bitstream: it is slow, and loses memory.

So a task whose kernel isn't loaded is held while the device has any other work, up to a limit on its patience. Then the
device is emptied: its dirty replicas come home, and every block is freed. If one can't come home, the task fails and
nothing is loaded, so nothing is lost. After a load all the held tasks start again, and those that it serves go on.
"""

import time
from functools import partial

from taskgraph.device import DeviceError, Job
from taskgraph.device.span import Span
from taskgraph.memory.directory import Directory
from taskgraph.runtime.coordination.admission import Verdict
from taskgraph.runtime.coordination.builder import Resume
from taskgraph.runtime.coordination.sites import Device
from taskgraph.runtime.coordination.traffic import Traffic
from taskgraph.runtime.coordination.work import Work

PATIENCE_SECONDS = 1.0  # many times what a load takes, so that steady work of one kind can't starve another


class _Switch:
    def __init__(self) -> None:
        self.held: list[Work] = []
        self.due = time.monotonic() + PATIENCE_SECONDS
        self.begun = False  # no more tasks are launched
        self.loading = False
        self.error: BaseException | None = None  # of a download


class Reconfiguration:
    def __init__(self, directory: Directory, traffic: Traffic, resume: Resume) -> None:
        self.switches: dict[Device, _Switch] = {}
        self._directory = directory
        self._traffic = traffic
        self._resume = resume

    def must_wait(self, work: Work, device: Device) -> bool:
        switch = self.switches.get(device)
        return (switch is not None and switch.begun) or not device.executor.is_loaded(work.kernel)

    def hold(self, work: Work, device: Device) -> Verdict:
        if not work.ready:  # its leaders may yet fail
            return Verdict.WITHDRAWN
        self.switches.setdefault(device, _Switch()).held.append(work)
        return Verdict.PARKED

    def advance(self) -> bool:
        """Returns whether it let any task go."""
        resumed = False
        for device, switch in list(self.switches.items()):
            if switch.loading:
                continue
            idle = device.load == len(switch.held)
            switch.begun |= idle or time.monotonic() > switch.due
            if not idle:
                continue
            work = min(switch.held)
            try:
                if work.run.execution.should_skip(work.task):
                    self._let_go(device, work, None)
                elif self._is_emptied(device, switch, work):
                    job = device.executor.load(work.kernel)
                    self._traffic.track(device, job, work.run, partial(self._loaded, device, work))
                    switch.loading = True
            except Exception as error:
                self._let_go(device, work, error)
            resumed |= device not in self.switches
        return resumed

    def _is_emptied(self, device: Device, switch: _Switch, work: Work) -> bool:
        if switch.error is not None:
            raise DeviceError(
                f"{device.name} can't be reconfigured: a result on it could not be saved"
            ) from switch.error
        self._directory.reap()
        for replica in list(self._directory.on(device.pool)):
            if not replica.dirty:
                self._directory.remove(replica)
            elif replica.waiters is None:
                self._traffic.download(replica, partial(_saved, switch), (work.run, work.task))
        if device.pool.used and not self._traffic.busy:
            raise DeviceError(f"{device.name} can't be reconfigured: {device.pool.used:,} bytes on it are still in use")
        if device.pool.used or device.jobs:  # a peer may still be reading from it
            return False
        device.pool.trim(0)
        return True

    def _loaded(self, device: Device, work: Work, job: Job) -> None:
        execution = work.run.execution
        if job.error is None and work.run.tracing:
            span = Span(work.name, "load", device.name, job.lane, job.start_ns, job.end_ns, 0, device.info.simulated)
            execution.spans.append(span._replace(task=execution.first_task + work.task))
        self._let_go(device, work, job.error)

    def _let_go(self, device: Device, first: Work, error: BaseException | None) -> None:
        for work in self.switches.pop(device).held:
            self._resume(work, error if work is first else None)


def _saved(switch: _Switch, error: BaseException | None) -> None:
    if error is not None:
        switch.error = error
