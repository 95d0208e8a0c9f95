"""Devices that must be reconfigured for some kernels, as an FPGA loads a bitstream: it is slow, and loses memory.

So a task whose kernel isn't loaded is held while the device has any other work, up to a limit on its patience. Then the
device is emptied: its modified replicas come home, and every block is freed. If one can't come home, the task fails and
nothing is loaded, so nothing is lost. After a load all the held tasks start again, and those that it serves go on.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from taskgraph.device.commands import Load
from taskgraph.offload.issuing.batch import Batch
from taskgraph.offload.issuing.issuer import Issuer
from taskgraph.offload.lowering.coherence import Coherence
from taskgraph.offload.memory.directory import Directory
from taskgraph.offload.replay.recording import Recording
from taskgraph.offload.run import device_error
from taskgraph.offload.scheduling.cursor import Cursor
from taskgraph.placement.sites import Device

PATIENCE_SECONDS = 1.0  # many times what a load takes, so that steady work of one kind can't starve another


class _Switch:
    def __init__(self) -> None:
        self.deferred: dict[Cursor, Any] = {}  # with the kernel that each needs
        self.due = time.monotonic() + PATIENCE_SECONDS
        self.begun = False  # no more tasks are launched


class Reconfiguration:
    def __init__(self, directory: Directory, issuer: Issuer, resume: Callable[[Cursor], None]) -> None:
        self.switches: dict[Device, _Switch] = {}
        self._directory, self._issuer, self._resume = directory, issuer, resume

    def is_closed(self, device: Device) -> bool:
        return device in self.switches and self.switches[device].begun

    def defer(self, cursor: Cursor, kernel: Any) -> None:
        self.switches.setdefault(cursor.device, _Switch()).deferred[cursor] = kernel

    def advance(self) -> None:
        for device, switch in list(self.switches.items()):
            is_busy = self._issuer.is_busy(device)
            switch.begun |= (device.load == len(switch.deferred) and not is_busy) or time.monotonic() > switch.due
            if switch.begun and not is_busy:
                self._take_step(device, min(switch.deferred))

    def _take_step(self, device: Device, first: Cursor) -> None:
        """Empties the device, or loads the kernel if it is empty."""
        if first.run.execution.should_skip(first.task):
            self._resume_all(device, first, None)
            return
        self._directory.reap()
        coherence, is_empty = Coherence(self._directory), not self._directory.on[device]
        if is_empty:
            self._directory.allocators[device].trim(0)
            coherence.draft.emit(Load(self.switches[device].deferred[first]), device, "load", 0)
        for replica in list(self._directory.on[device]):
            coherence.drop(replica)
        recording = Recording(coherence)
        recording.device = device
        batch = Batch(
            recording, recording.first_instance(), first.run, first.rank, partial(self._ended, first, is_empty)
        )
        batch.task, batch.stoppable = first.task, False
        self._issuer.start(batch)

    def _ended(self, first: Cursor, has_loaded: bool, batch: Batch) -> None:
        error = next(iter(batch.failures.values()), None)
        if error is not None and not has_loaded:
            reason = f"{first.device.name} can't be reconfigured: a result on it could not be saved"
            error = device_error([reason], error)
        if has_loaded or error is not None:
            self._resume_all(first.device, first, error)

    def _resume_all(self, device: Device, first: Cursor, error: BaseException | None) -> None:
        if error is not None:
            first.run.errors[first.task] = error
        for cursor in self.switches.pop(device).deferred:
            self._resume(cursor)
