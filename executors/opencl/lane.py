"""One in-order queue, with the commands that are in it."""

from collections import deque
from typing import Any

import pyopencl as cl

from executors.opencl.commands import Command
from executors.opencl.completion import make_watcher
from executors.opencl.device import Device
from taskgraph.device import Doorbell


class Lane:
    def __init__(self, name: str, device: Device, timed: bool, doorbell: Doorbell) -> None:
        self.name = name
        self._device = device
        self._timed = timed
        self._doorbell = doorbell
        self.queue: Any = None
        self.renew_queue()
        self.commands: deque[Command] = deque()
        self.watcher = make_watcher(doorbell, device.wants_waiter)
        self.watched: Command | None = None
        self.unflushed = False
        self.free_ns = 0  # when its last command ended

    def renew_queue(self) -> None:
        properties = cl.command_queue_properties.PROFILING_ENABLE if self._timed else 0
        self.queue = cl.CommandQueue(self._device.context, self._device.handle, properties)

    def renew_watcher(self) -> None:
        self.watcher.close()
        self.watcher = make_watcher(self._doorbell, self._device.wants_waiter)

    def flush(self) -> None:
        self.unflushed = False
        try:
            self.queue.flush()
        except cl.Error:
            return  # the commands' own statuses will tell

    def watch(self, command: Command) -> None:
        if self.watched is not command and self.watcher.watch(command.event):
            self.watched = command
