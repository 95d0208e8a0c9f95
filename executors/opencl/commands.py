"""The jobs of an OpenCL device: what each does before it is enqueued, on the device, and afterwards.

Large host-side copies go to a thread, so that the caller never waits for one. A download touches its target only once
the jobs before it are known to have succeeded: it either lands in a staging block first, or is enqueued late.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from executors.opencl.staging import LARGEST_BLOCK, Block
from taskgraph.device import Job

if TYPE_CHECKING:
    from executors.opencl.launch import Launch
    from executors.opencl.queues import Lane, Queues

INLINE_BYTES = 128 << 10  # up to here, copying on the spot is quicker than waking a thread

# What pyopencl's enqueue_copy calls, after spending twice as long on working out which kind of copy was meant.
_write_buffer, _read_buffer = cl._cl._enqueue_write_buffer, cl._cl._enqueue_read_buffer


class Command(Job):
    """The steps run on the coordinator's thread. `before` and `afterwards` return False to be called again later."""

    __slots__ = ("after", "block", "ended", "event", "followers", "queue_lane")

    def __init__(self, after: Sequence[Any]) -> None:
        self.lane = ""
        self.start_ns = self.end_ns = 0
        self.error = None
        self.after: tuple[Command, ...] = tuple(after)
        self.followers: list[Command] | None = None  # held back until this one gets further
        self.queue_lane: Lane | None = None  # set once it has been enqueued, or has failed to be
        self.event: Any = None  # kept until it ends: dropping the event of an unfinished copy blocks
        self.block: Block | None = None
        self.ended = False

    def before(self, queues: "Queues") -> bool:
        return True

    def choose_lane(self, queues: "Queues") -> "Lane":
        raise NotImplementedError

    def enqueue(self, queue: Any, wait_for: list[Any] | None) -> Any:
        raise NotImplementedError

    def afterwards(self, queues: "Queues") -> bool:
        return True

    def forget(self) -> None:
        """Lets go of the user's data: the runtime may keep an ended job for long."""
        raise NotImplementedError


class Compute(Command):
    __slots__ = ("arguments", "launch")

    def __init__(self, launch: "Launch", arguments: Sequence[Any], after: Sequence[Any]) -> None:
        Command.__init__(self, after)
        self.launch = launch
        self.arguments = tuple(arguments)

    def choose_lane(self, queues: "Queues") -> "Lane":
        """A chain stays in one queue, where it needs no events; other work goes to the shortest."""
        lanes = queues.compute_lanes
        for earlier in self.after:
            lane = earlier.queue_lane
            if lane in lanes and lane.commands and lane.commands[-1] is earlier:
                return lane
        best = lanes[0]
        for lane in lanes:
            if len(lane.commands) < len(best.commands):
                best = lane
        return best

    def enqueue(self, queue: Any, wait_for: list[Any] | None) -> Any:
        return self.launch.enqueue(queue, self.arguments, wait_for)

    def forget(self) -> None:
        self.arguments = ()


class Transfer(Command):
    __slots__ = ("array", "buffer", "copied", "dense")

    def __init__(self, array: NDArray[Any], buffer: Any, after: Sequence[Any]) -> None:
        Command.__init__(self, after)
        self.array: Any = array
        self.buffer = buffer
        self.dense: Any = None  # what the driver reads or writes: the array itself, or its stand-in
        self.copied = False

    def forget(self) -> None:
        self.array = self.buffer = self.dense = None

    def _can_go_direct(self, queues: "Queues") -> bool:
        return bool(self.array.flags.c_contiguous and (queues.shares_memory or self.array.nbytes > LARGEST_BLOCK))

    def _stage(self, queues: "Queues") -> bool:
        array = self.array
        nbytes = array.nbytes
        if nbytes > LARGEST_BLOCK or (nbytes <= INLINE_BYTES and queues.shares_memory):
            self.dense = np.empty(array.shape, array.dtype)
            return True
        self.block = queues.take_block(self, nbytes)
        if self.block is None:
            return False
        self.dense = np.ndarray(array.shape, array.dtype, self.block)
        return True

    def _copy(self, queues: "Queues", target: NDArray[Any], source: NDArray[Any]) -> bool:
        self.copied = True
        if source.nbytes > INLINE_BYTES:
            queues.copy_on_thread(self, target, source)
            return False
        target[...] = source
        return True

    def _memory(self) -> Any:
        """Dates have no buffer interface, so they go as bytes."""
        return self.dense.reshape(-1).view(np.uint8) if self.dense.dtype.kind in "mMV" else self.dense


class Upload(Transfer):
    __slots__ = ()

    def before(self, queues: "Queues") -> bool:
        if self.copied or not self.array.size:
            return True
        if self._can_go_direct(queues):
            self.dense = self.array
            return True
        return self._stage(queues) and self._copy(queues, self.dense, self.array)

    def choose_lane(self, queues: "Queues") -> "Lane":
        return queues.upload_lane

    def enqueue(self, queue: Any, wait_for: list[Any] | None) -> Any:
        if self.dense is None:
            return cl.enqueue_marker(queue, wait_for)
        return _write_buffer(queue, self.buffer, self._memory(), 0, wait_for, False)


class Download(Transfer):
    __slots__ = ()

    def before(self, queues: "Queues") -> bool:
        nbytes = self.array.nbytes
        if nbytes <= INLINE_BYTES or not self._can_go_direct(queues):
            return not nbytes or self._stage(queues)
        for earlier in self.after:
            if not earlier.ended:  # waiting costs less than a second copy
                queues.hold(self, earlier)
                return False
        self.dense = self.array
        return True

    def choose_lane(self, queues: "Queues") -> "Lane":
        return queues.download_lane

    def enqueue(self, queue: Any, wait_for: list[Any] | None) -> Any:
        if self.dense is None:
            return cl.enqueue_marker(queue, wait_for)
        return _read_buffer(queue, self.buffer, self._memory(), 0, wait_for, False)

    def afterwards(self, queues: "Queues") -> bool:
        return self.dense is None or self.dense is self.array or self._copy(queues, self.array, self.dense)
