"""The jobs of an OpenCL device: what each does before it is enqueued, on the device, and afterwards.

Large host-side copies go to a thread, so that the caller never waits for one. A download touches its target only once
the jobs before it are known to have succeeded: it either lands in a staging block first, or is enqueued late.

A tile goes in one rectangular copy wherever a contiguous array would go directly. To a card it is gathered into pinned
memory instead, since a copy from ordinary memory can't overlap with kernels.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from executors.opencl.clock import Clock
from executors.opencl.layout import Rectangle, address_of, bytes_at, located, rectangle
from executors.opencl.staging import LARGEST_BLOCK, Block
from taskgraph.device import Job

if TYPE_CHECKING:
    from executors.opencl.lane import Lane
    from executors.opencl.launch import Launch
    from executors.opencl.queues import Queues

INLINE_BYTES = 128 << 10  # up to here, copying on the spot is quicker than waking a thread

# pyopencl's enqueue_copy spends twice as long on working out which kind of copy was meant as these do on the copy.
_driver = cl._cl
_ORIGIN = 0, 0, 0
STATUS = cl.event_info.COMMAND_EXECUTION_STATUS


class Command(Job):
    """The steps run on the coordinator's thread. `before` and `afterwards` return False to be called again later."""

    __slots__ = ("_is_fault", "after", "block", "ended", "event", "failure", "followers", "leading", "queue_lane")
    is_awaitable = False  # a thread may wait for it, in place of a callback
    internal = False  # a step of another command, which the runtime never sees
    begun = False  # it has work in a queue already, so it must be enqueued even after a failure

    def __init__(self, after: Sequence[Any]) -> None:
        self.lane = ""
        self.start_ns = self.end_ns = 0
        self.error = None
        self._is_fault = False
        self.failure: BaseException | None = None  # its error, to report once what it has enqueued has ended
        self.after: tuple[Command, ...] = tuple(after)
        self.followers: list[Command] | None = None  # held back until this one gets further
        self.queue_lane: Lane | None = None  # set once it has been enqueued, or has failed to be
        self.event: Any = None  # kept until it ends: dropping the event of an unfinished copy blocks
        self.leading: Any = None  # the events of its earlier steps, if it has several
        self.block: Block | None = None
        self.ended = False

    def before(self, queues: "Queues") -> bool:
        return True

    def choose_lane(self, queues: "Queues") -> "Lane":
        raise NotImplementedError

    def enqueue(self, queue: Any, wait_for: list[Any] | None) -> Any:
        raise NotImplementedError

    def status(self) -> int:
        """OpenCL's: positive until it ends, and negative if it failed."""
        return self.event.get_info(STATUS)  # type: ignore[no-any-return]

    def time(self, clock: Clock, not_before_ns: int) -> None:
        start, end = clock.span(self.leading[0] if self.leading else self.event, self.event, self.start_ns)
        self.start_ns = max(start, not_before_ns)
        self.end_ns = max(self.start_ns, end)

    def afterwards(self, queues: "Queues") -> bool:
        self.error = self.failure
        return True

    def forget(self) -> None:
        """Lets go of the user's data: the runtime may keep an ended job for long."""


class OnDevice(Command):
    __slots__ = ()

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


class Compute(OnDevice):
    __slots__ = ("arguments", "launch")

    def __init__(self, launch: "Launch", arguments: Sequence[Any], after: Sequence[Any]) -> None:
        Command.__init__(self, after)
        self.launch = launch
        self.arguments = tuple(arguments)

    def enqueue(self, queue: Any, wait_for: list[Any] | None) -> Any:
        return self.launch.enqueue(queue, self.arguments, wait_for)

    def forget(self) -> None:
        self.arguments = ()


class CheckedCompute(Compute):
    """A kernel that may report a fault, and behind it a read of the word in which it would."""

    __slots__ = ("dense",)  # what the driver writes, named as in `Transfer` so that a write-off keeps it alive

    def enqueue(self, queue: Any, wait_for: list[Any] | None) -> Any:
        assert self.launch.fault_word is not None
        self.leading, self.dense = [super().enqueue(queue, wait_for)], np.zeros(1, np.int32)
        self._is_fault = True  # if the read is refused, the kernel is left running
        event = _driver._enqueue_read_buffer(queue, self.launch.fault_word.buffer, self.dense, 0, None, False)
        self._is_fault = False
        return event

    def status(self) -> int:
        return self.leading[0].get_info(STATUS) or super().status()

    def afterwards(self, queues: "Queues") -> bool:
        assert self.launch.fault_word is not None
        if self.dense[0]:
            self.error, self._is_fault = self.launch.fault_word.error(self.dense[0]), True
        return True


class Transfer(Command):
    __slots__ = ("array", "buffer", "copied", "dense", "offset", "tile")

    def __init__(self, array: NDArray[Any], buffer: Any, after: Sequence[Any]) -> None:
        Command.__init__(self, after)
        self.array: Any = array
        self.buffer, self.offset = located(buffer)
        self.dense: Any = None  # what the driver reads or writes: the array itself, or its stand-in
        self.copied = False
        self.tile: Rectangle | None = None  # set if the driver itself is to step over the array's gaps

    def forget(self) -> None:
        self.array = self.buffer = self.dense = None

    def _can_go_direct(self, queues: "Queues") -> bool:
        array = self.array
        if not queues.shares_memory and array.nbytes <= LARGEST_BLOCK:
            return False
        if array.flags.c_contiguous:
            return True
        self.tile = None if self.offset else rectangle(array)
        return self.tile is not None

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
            queues.copiers.call(self, partial(target.__setitem__, ..., source))
            return False
        target[...] = source
        return True

    def _move(self, queue: Any, wait_for: list[Any] | None, flat: Any, rectangular: Any) -> Any:
        memory, tile = self.dense, self.tile
        if memory is None:
            return cl.enqueue_marker(queue, wait_for)
        if tile is not None:
            memory = bytes_at(address_of(memory), tile.extent)
            return rectangular(
                queue, self.buffer, memory, _ORIGIN, _ORIGIN, tile.box, None, tile.pitches, wait_for, False
            )
        if memory.dtype.kind in "mMV":  # dates have no buffer interface
            memory = memory.reshape(-1).view(np.uint8)
        return flat(queue, self.buffer, memory, self.offset, wait_for, False)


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
        return self._move(queue, wait_for, _driver._enqueue_write_buffer, _driver._enqueue_write_buffer_rect)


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
        return self._move(queue, wait_for, _driver._enqueue_read_buffer, _driver._enqueue_read_buffer_rect)

    def afterwards(self, queues: "Queues") -> bool:
        return self.dense is None or self.dense is self.array or self._copy(queues, self.array, self.dense)
