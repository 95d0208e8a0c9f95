"""Copies that involve no host array: within a device, from another device, and none at all for borrowed memory."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from executors.opencl.commands import Command, OnDevice
from executors.opencl.device import Device
from executors.opencl.layout import is_dense, located, place
from executors.opencl.staging import LARGEST_BLOCK
from taskgraph.device import DeviceArray, Patch

if TYPE_CHECKING:
    from executors.opencl.lane import Lane
    from executors.opencl.queues import Queues


class Within(OnDevice):
    __slots__ = ("box", "source", "target")

    def __init__(self, source: Patch, target: Patch, box: tuple[int, int, int], after: Sequence[Any]) -> None:
        Command.__init__(self, after)
        self.source, self.target, self.box = source, target, box

    def enqueue(self, queue: Any, wait_for: list[Any] | None) -> Any:
        source, target, box = self.source, self.target, self.box
        if 0 in box:
            return cl.enqueue_marker(queue, wait_for)
        if is_dense(source, box) and is_dense(target, box):
            return cl._cl._enqueue_copy_buffer(
                queue, source.buffer, target.buffer, math.prod(box), source.offset, target.offset, wait_for
            )
        (source_origin, source_pitches), (target_origin, target_pitches) = place(source, box), place(target, box)
        return cl._cl._enqueue_copy_buffer_rect(
            queue,
            source.buffer,
            target.buffer,
            source_origin,
            target_origin,
            box,
            source_pitches,
            target_pitches,
            wait_for,
        )


class FromPeer(Command):
    """OpenCL has no copy between contexts, and in a shared one drivers move whole buffers at times of their own choice.
    So the bytes are read into a staging block, through a queue of ours on the peer, and written from there."""

    __slots__ = ("memory", "nbytes", "peer", "read", "source", "target")

    def __init__(self, peer: Device, source: DeviceArray, target: DeviceArray, after: Sequence[Any]) -> None:
        Command.__init__(self, after)
        self.peer, self.source, self.target, self.nbytes = peer, source.buffer, target.buffer, source.nbytes
        self.memory: Any = None
        self.read: _PeerRead | None = None

    def before(self, queues: "Queues") -> bool:
        if self.read is None:
            if self.nbytes > LARGEST_BLOCK:
                self.memory = np.empty(self.nbytes, np.uint8)
            else:
                self.block = queues.take_block(self, self.nbytes)
                if self.block is None:
                    return False
                self.memory = self.block[: self.nbytes]
            self.read = _PeerRead(self.peer, self.source, self.memory)
            self.after += (queues.submit(self.read),)  # so that this one can't end, and free the block, before it
        if not self.read.ended:  # an event means nothing in another context
            queues.hold(self, self.read)
        return self.read.ended

    def choose_lane(self, queues: "Queues") -> "Lane":
        return queues.upload_lane

    def enqueue(self, queue: Any, wait_for: list[Any] | None) -> Any:
        buffer, offset = located(self.target)
        return cl._cl._enqueue_write_buffer(queue, buffer, self.memory, offset, wait_for, False)

    def forget(self) -> None:
        self.memory = self.read = None


class _PeerRead(Command):
    __slots__ = ("buffer", "memory", "peer")
    internal = True

    def __init__(self, peer: Device, buffer: Any, memory: Any) -> None:
        Command.__init__(self, ())
        self.peer, self.buffer, self.memory = peer, buffer, memory

    def choose_lane(self, queues: "Queues") -> "Lane":
        return queues.lane_on(self.peer)

    def enqueue(self, queue: Any, wait_for: list[Any] | None) -> Any:
        buffer, offset = located(self.buffer)
        return cl._cl._enqueue_read_buffer(queue, buffer, self.memory, offset, None, False)

    def forget(self) -> None:
        self.memory = None


class Publish(Command):
    """Lets the host see what kernels wrote to its own memory, which OpenCL promises only once the buffer is mapped."""

    __slots__ = ("buffer",)

    def __init__(self, buffer: Any, after: Sequence[Any]) -> None:
        Command.__init__(self, after)
        self.buffer = buffer

    def choose_lane(self, queues: "Queues") -> "Lane":
        return queues.download_lane

    def enqueue(self, queue: Any, wait_for: list[Any] | None) -> Any:
        mapped, event = cl.enqueue_map_buffer(
            queue, self.buffer, cl.map_flags.READ, 0, (self.buffer.size,), np.uint8, "C", None, wait_for, False
        )
        self.leading = [event]
        return mapped.base.release(queue)
