"""A chain of kernels as one job: all that can be is worked out once, and a launch is one tight loop."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from executors.opencl.commands import STATUS, Command, OnDevice
from executors.opencl.launch import Binding, Launch
from taskgraph.device import Unsupported

if TYPE_CHECKING:
    from executors.opencl.queues import Queues


class Script:
    """Each launch has its arguments, in which an array's buffer is a position among those of a `Replay`."""

    def __init__(self, launches: Sequence[tuple[Launch, Sequence[Any]]]) -> None:
        self.steps = []
        bindings: dict[Any, Binding] = {}  # steps that share one don't set its constants again
        for launch, arguments in launches:
            binding, grid, group = launch.fitted(arguments)
            if 0 in grid:
                raise Unsupported("an empty grid can't be in a chain")
            scalars = [(index, launch.packed(index, pack, arguments[at])) for index, at, pack in binding.scalars]
            fixed = Binding([], [], binding.constants + scalars, binding.scratch)
            fixed = bindings.setdefault((launch, *fixed.constants, *fixed.scratch), fixed)
            places = [(index, arguments[position].buffer) for index, position in binding.buffers]
            self.steps.append((launch.entry, launch.entry.handle, fixed, places, grid, group))


class Replay(OnDevice):
    """An exception is reported only when the kernels enqueued before it have ended, as they use the buffers."""

    __slots__ = ("buffers", "checked", "failure", "script")

    def __init__(self, script: Script, arguments: Sequence[Any], after: Sequence[Any]) -> None:
        Command.__init__(self, after)
        self.script = script
        self.buffers = [array.buffer for array in arguments]
        self.checked = 0  # the events that are known to have ended well
        self.failure: Exception | None = None

    def enqueue(self, queue: Any, wait_for: list[Any] | None) -> Any:
        events: list[Any] = []
        buffers, enqueue = self.buffers, cl.enqueue_nd_range_kernel
        try:
            for entry, handle, binding, places, grid, group in self.script.steps:
                if entry.binding is not binding:
                    entry.take_constants(binding)
                for index, place in places:
                    handle.set_arg(index, buffers[place])
                events.append(enqueue(queue, handle, grid, group, None, wait_for))
                wait_for = None
        except Exception as error:
            if not events:
                raise
            self.failure = error
        self.leading = events
        return events[-1]

    def status(self) -> int:
        """Of the first kernel not to have ended well: after a failure, drivers may forget the rest or fake them."""
        events = self.leading
        for index in range(self.checked, len(events)):
            if status := events[index].get_info(STATUS):
                self.checked = index
                return status  # type: ignore[no-any-return]
        return 0

    def afterwards(self, queues: "Queues") -> bool:
        self.error = self.failure
        return True

    def forget(self) -> None:
        self.buffers, self.failure = [], None
