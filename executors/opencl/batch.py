"""Launches that are several commands: a user's routine, or a kernel whose borrowed arrays must first be realigned.

They lie between a barrier and a marker in one queue, and the marker stands for them all. An exception is reported only
when the marker ends, because what was enqueued before it is still using the buffers.
"""

from collections.abc import Container, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from executors.opencl.commands import Command, OnDevice
from executors.opencl.kernel import Routine
from executors.opencl.launch import Launch
from taskgraph.device import DeviceArray, DeviceError, Operator, Unsupported

if TYPE_CHECKING:
    from executors.opencl.lane import Lane
    from executors.opencl.queues import Queues


class Call:
    """A routine fitted to one call's shapes and dtypes. Raises `Unsupported` if it doesn't accept them."""

    needs_alignment = True  # there is no telling what a library's kernels assume

    def __init__(self, routine: Routine, op: Operator, arguments: Sequence[Any]) -> None:
        if routine.accepts is not None and not routine.accepts(*arguments):
            arrays = ", ".join(f"{x.dtype}{list(x.shape)}" for x in arguments if isinstance(x, DeviceArray))
            raise Unsupported(f"{routine!r} doesn't accept {arrays}")
        self.parameters = op.parameters
        self._function = routine.function
        self._array = import_module("pyopencl.array").Array  # slow to import, and only routines need it

    def enqueue(self, queue: Any, arguments: Sequence[Any], wait_for: None) -> Any:
        values = [
            self._array(queue, x.shape, x.dtype, data=x.buffer) if isinstance(x, DeviceArray) else x for x in arguments
        ]
        self._function(queue, *values)


class Batch(OnDevice):
    __slots__ = ("arguments", "begun", "launch", "misaligned", "place")

    def __init__(
        self, launch: Launch | Call, arguments: Sequence[Any], misaligned: Container[Any], after: Sequence[Any]
    ) -> None:
        Command.__init__(self, after)
        self.launch = launch
        self.arguments = list(arguments)
        self.misaligned = [i for i, x in enumerate(arguments) if isinstance(x, DeviceArray) and x.buffer in misaligned]
        self.begun = False
        self.place: tuple[Lane, Any] | None = None  # the lane, and the queue that it had at the time

    def choose_lane(self, queues: "Queues") -> "Lane":
        return super().choose_lane(queues) if self.place is None else self.place[0]

    def before(self, queues: "Queues") -> bool:
        if self.begun:
            return True
        lane = self.choose_lane(queues)
        self.leading = [cl.enqueue_barrier(lane.queue, queues.wait_list(self, lane))]
        self.begun, self.place, lane.unflushed = True, (lane, lane.queue), True
        if isinstance(self.launch, Call):
            queues.routines.call(self, self._fill)
            return False
        self._fill()
        return True

    def enqueue(self, queue: Any, wait_for: list[Any] | None) -> Any:
        if self.place is None or queue is not self.place[1]:
            raise DeviceError("another command failed on the device while this one was being enqueued")
        return cl.enqueue_marker(queue)

    def afterwards(self, queues: "Queues") -> bool:
        """A routine's own call of the driver may be the first to meet a dead context."""
        self.error = (isinstance(self.failure, cl.Error) and queues.device.loss()) or self.failure
        return True

    def forget(self) -> None:
        self.arguments, self.failure = [], None

    def _fill(self) -> None:
        assert self.place is not None
        queue, events, copy = self.place[1], self.leading, cl._cl._enqueue_copy_buffer
        borrowed = {position: self.arguments[position] for position in self.misaligned}
        try:
            for position, array in borrowed.items():
                aligned = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, array.nbytes)
                self.arguments[position] = array._replace(buffer=aligned)
                events.append(copy(queue, array.buffer, aligned, array.nbytes))
            events.append(self.launch.enqueue(queue, self.arguments, None))
            for position, array in borrowed.items():
                if (access := self.launch.parameters[position].access) is not None and access.writes:
                    events.append(copy(queue, self.arguments[position].buffer, array.buffer, array.nbytes))
        except BaseException as error:
            self.failure = error
