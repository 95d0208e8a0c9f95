"""How a generated kernel reports an index that is out of bounds.

A kernel can't raise. So the work-item writes the number of its message to a word on the device, and ends. The word is
read back behind the kernel, or once at the end of a tape, so no launch waits for the host. By then later commands have
used the unfinished result, and so the error counts as a fault of the device, as a failed assertion does in CUDA.
"""

import struct
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from executors.opencl.device import Device

_CLEAR = bytes(4)


class FaultWord:
    """One for each executor, and only for the thread that launches."""

    def __init__(self, device: Device) -> None:
        self.buffer: Any = None  # until a kernel needs it
        self._device = device
        self._messages: list[str] = []
        self._offsets: dict[tuple[str, ...], int] = {}  # of each kernel's messages among those

    def parameters(self, messages: Sequence[str]) -> list[bytes]:
        """The last two arguments of a kernel that may fail with these messages."""
        if self.buffer is None:
            self.buffer = cl.Buffer(self._device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=_CLEAR)
        if (key := tuple(messages)) not in self._offsets:
            self._offsets[key] = len(self._messages)
            self._messages += messages
        return [struct.pack("P", self.buffer.int_ptr), struct.pack("i", self._offsets[key])]

    def error(self, number: int) -> IndexError:
        return IndexError(self._messages[number - 1])

    def clear(self) -> None:
        """Call while no kernel is in flight."""
        if self.buffer is not None:
            cl.enqueue_copy(cl.CommandQueue(self._device.context, self._device.handle), self.buffer, _CLEAR)
