"""A batch of frames as a careful author would write it with pyopencl.

Programs, queues and device buffers are made once, off the clock. Nothing blocks until the end, and every queue is
flushed before another waits for it. Each class is called to do its work once.
"""

import warnings
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from benchmarks.workloads.opencl_stages import SOURCE

_SLOTS = 4  # frames in flight: one going up, two in kernels, one coming down
_FLAGS = cl.mem_flags


class Program:
    def __init__(self, device: Any, source: str = SOURCE) -> None:
        self.context = cl.Context([device])
        self.shares_memory = bool(device.type & cl.device_type.CPU or device.host_unified_memory)
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            self.program = cl.Program(self.context, source).build()

    def buffer(self, like: NDArray[Any]) -> Any:
        return cl.Buffer(self.context, _FLAGS.READ_WRITE, like.nbytes)

    def kernel(self, name: str, *buffers: Any) -> Any:
        kernel = cl.Kernel(self.program, name)
        for index, buffer in enumerate(buffers):
            kernel.set_arg(index, buffer)
        return kernel


class Pipeline(Program):
    """An upload queue, two compute queues and a download queue, around a ring of buffers. A card's copies pass through
    pinned memory, without which they wouldn't overlap."""

    def __init__(self, device: Any, frames: NDArray[Any], results: NDArray[Any]) -> None:
        super().__init__(device)
        self._frames, self._results = frames, results
        self._up, *self._compute, self._down = (cl.CommandQueue(self.context) for _ in range(4))
        self._slots = []
        for _ in range(_SLOTS):
            source, middle, target = (self.buffer(frames[0]) for _ in range(3))
            self._slots.append(
                (source, self.kernel("blur", source, middle), middle, self.kernel("tone", middle, target), target)
            )
        self._pinned = [] if self.shares_memory else [(self._pin(), self._pin()) for _ in range(_SLOTS)]

    def _pin(self) -> Any:
        frame, access = self._frames[0], cl.map_flags.READ | cl.map_flags.WRITE
        buffer = cl.Buffer(self.context, _FLAGS.READ_WRITE | _FLAGS.ALLOC_HOST_PTR, frame.nbytes)
        return cl.enqueue_map_buffer(self._up, buffer, access, 0, frame.shape, frame.dtype)[0]

    def __call__(self) -> None:
        uploads: list[Any] = []  # kept, since dropping the event of an unfinished copy blocks
        downloads: list[Any] = []
        for i, (frame, result) in enumerate(zip(self._frames, self._results, strict=True)):
            source, blur, _, tone, target = self._slots[i % _SLOTS]
            vacated = [downloads[i - _SLOTS]] if i >= _SLOTS else None
            if self._pinned:
                if vacated:
                    self._collect(i - _SLOTS, downloads)
                self._pinned[i % _SLOTS][0][...] = frame
                frame, result = self._pinned[i % _SLOTS]
            queue = self._compute[i % 2]
            uploads.append(cl.enqueue_copy(self._up, source, frame, is_blocking=False, wait_for=vacated))
            self._up.flush()
            cl.enqueue_nd_range_kernel(queue, blur, frame.shape[::-1], None, wait_for=uploads[-1:])
            computed = cl.enqueue_nd_range_kernel(queue, tone, (frame.size,), None)
            queue.flush()
            downloads.append(cl.enqueue_copy(self._down, result, target, is_blocking=False, wait_for=[computed]))
            self._down.flush()
        for i in range(max(len(downloads) - _SLOTS, 0), len(downloads)) if self._pinned else ():
            self._collect(i, downloads)
        self._down.finish()

    def _collect(self, i: int, downloads: list[Any]) -> None:
        downloads[i].wait()
        self._results[i] = self._pinned[i % _SLOTS][1]


class InPlace(Program):
    """Where the device shares the host's memory: two queues, whose kernels work on the host's arrays themselves."""

    def __init__(self, device: Any, frames: NDArray[Any], results: NDArray[Any]) -> None:
        super().__init__(device)
        self._frames, self._results = frames, results
        self._lanes = [(cl.CommandQueue(self.context), self.buffer(frames[0])) for _ in range(2)]
        self._blur, self._tone = self.kernel("blur"), self.kernel("tone")

    def __call__(self) -> None:
        buffers = []  # made in each run, as the host may have changed the arrays in between
        for i, (frame, result) in enumerate(zip(self._frames, self._results, strict=True)):
            queue, middle = self._lanes[i % 2]
            # Not READ_ONLY, which Intel's CPU runtime would copy.
            source = cl.Buffer(self.context, _FLAGS.READ_WRITE | _FLAGS.USE_HOST_PTR, hostbuf=frame)
            target = cl.Buffer(self.context, _FLAGS.WRITE_ONLY | _FLAGS.USE_HOST_PTR, hostbuf=result)
            buffers += source, target
            self._blur(queue, frame.shape[::-1], None, source, middle)
            self._tone(queue, (frame.size,), None, middle, target)
            mapped, _ = cl.enqueue_map_buffer(
                queue, target, cl.map_flags.READ, 0, (result.nbytes,), np.uint8, is_blocking=False
            )
            mapped.base.release(queue)
            queue.flush()
        for queue, _ in self._lanes:
            queue.finish()
