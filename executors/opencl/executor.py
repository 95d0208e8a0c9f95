"""One OpenCL device, behind the executor contract."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import pyopencl as cl
from numpy.typing import NDArray

from executors.opencl import generated
from executors.opencl.batch import Batch, Call
from executors.opencl.builtin import BUILTINS
from executors.opencl.commands import CheckedCompute, Compute, Download, Upload
from executors.opencl.copies import FromPeer, Publish, Within
from executors.opencl.device import choose_device, in_context, require_own_driver, usable_devices
from executors.opencl.kernel import Kernel, Routine, usable
from executors.opencl.launch import Launch, Library
from executors.opencl.layout import Offset, address_of, bytes_at, located
from executors.opencl.queues import Queues
from executors.opencl.tape import TapeRecorder
from taskgraph.device import DeviceArray, DeviceError, DeviceInfo, Doorbell, Executor, Job, Operator, Patch, Unsupported

_KIND = "gpu"
_DEFAULT_STREAMS = 2
_JOB_METHODS = "allocate", "borrow", "upload", "download", "launch", "copy", "copy_from", "poll"


class OpenCLExecutor(Executor):
    """Runs tasks on an OpenCL device. Raises `DeviceError` if there is no such device, or it doesn't work.

    `device` is an index into `discover()`, or a `pyopencl.Device`; by default, the best there is. `streams` is the
    number of compute queues, beside one for uploads and one for downloads; with 1, a single queue does everything.
    `memory` limits the bytes allocated on the device. Given neither, a device that shares the host's memory works on
    host arrays in place. `context` is a `pyopencl.Context` to work in, so that routines can use its buffers.
    """

    _queues: Queues  # only while started
    _kernel_types = "an opencl.Kernel or an opencl.Routine"
    _skips_after_failure = True

    def __init__(
        self, device: Any = None, streams: int | None = None, memory: int | None = None, *, context: Any = None
    ) -> None:
        may_borrow = streams is None and memory is None
        streams = _DEFAULT_STREAMS if streams is None else _positive("streams", streams)
        limit = None if memory is None else _positive("memory", memory)
        self._device = choose_device(device) if context is None else in_context(context, device)
        total = self._device.handle.global_mem_size
        # Leave room for the driver and the display or, where the memory is the host's, for the arrays themselves.
        default = total // 2 if self._device.shares_memory else total * 7 // 8
        memory = default if limit is None else min(limit, total)
        largest = self._device.handle.max_mem_alloc_size
        self._info = DeviceInfo(
            kind=_KIND,
            name=self._device.name,
            memory=memory,
            largest_buffer=largest if largest < memory else None,
            streams=streams,
            emulated=self._device.emulated,
            copies_within=True,
            shares_memory=may_borrow and self._device.shares_memory and bool(self._device.borrowing_alignment),
        )
        self._library = Library(self._device)
        self._buffers: dict[Any, int] = {}
        self._borrowed: dict[Any, int] = {}  # the address of each buffer that is a host array
        self._misaligned: set[Any] = set()  # those aligned worse than the driver's own
        self._windows: dict[Any, dict[tuple[int, int], Any]] = {}  # each buffer's sub-buffers, by offset and size
        self._allocated = 0
        self._allocation_queue: Any = None

    @property
    def _any_thread(self) -> bool:  # type: ignore[override]
        """Not if a subclass has replaced a method. Tapes and windows would pass that by, too."""
        return all(
            getattr(getattr(self, name), "__func__", None) is vars(OpenCLExecutor)[name] for name in _JOB_METHODS
        )

    def __repr__(self) -> str:
        return f"<OpenCLExecutor {self._info.name}>"

    def describe(self) -> DeviceInfo:
        return self._info

    def start(self, doorbell: Doorbell, timed: bool) -> None:
        require_own_driver()
        if hasattr(self, "_queues"):
            raise DeviceError(f"{self._info.name} is in use by another runtime; give each its own OpenCLExecutor")
        if (device := self._device.working()) is not self._device:
            self._device, self._library = device, Library(device)
        try:
            self._library.fault_word.clear()
            if not self._device.shares_memory:
                self._allocation_queue = cl.CommandQueue(self._device.context, self._device.handle)
            self._queues = Queues(self._device, self._info.streams, doorbell, timed)
        except cl.Error as error:
            raise self._device.loss() or DeviceError(f"{self._info.name} couldn't be opened: {error}") from error
        if self._any_thread:
            self._window_alignment = self._device.alignment
            try:
                self._recorder = TapeRecorder.of(self._device, self._queues, self._info.shares_memory)
            except BaseException:
                self.close()  # or the next attempt would find the executor in use
                raise

    def close(self) -> None:
        if hasattr(self, "_queues"):
            self._queues.close()
            del self._queues
            self._allocation_queue = self._recorder = None
            for buffer in [*self._buffers, *self._borrowed]:
                self.free(buffer)

    def implements(self, op: Operator) -> bool:
        return usable(op) or op.step is not None or (op.builtin and op.name in BUILTINS)

    def prepare(self, op: Operator, arguments: Sequence[Any]) -> Any:
        reasons = []
        try:
            for kernel in self._candidates(op, arguments):
                try:
                    if isinstance(kernel, Routine):
                        return Call(kernel, op, arguments)
                    if isinstance(kernel, Kernel):
                        return Launch(self._library.entry(kernel, op.name), kernel, op, arguments)
                    reasons.append(f"{kernel!r} is not an opencl.Kernel or an opencl.Routine")
                except Unsupported as reason:
                    reasons.append(str(reason))
            if op.step is not None:
                return generated.prepare(self._library, self._device, op, op.step, arguments)
        except Unsupported as reason:
            reasons.append(str(reason))
        except cl.Error as error:
            failure = DeviceError(f"{op.name} couldn't be prepared for {self._info.name}: {error}")
            raise self._device.loss() or failure from error
        raise Unsupported(f"{op.name} can't run on {self._info.name}: {'; '.join(reasons) or 'it has no kernel'}")

    def allocate(self, nbytes: int) -> Any:
        info = self._info
        if info.largest_buffer is not None and nbytes > info.largest_buffer:
            raise MemoryError(f"{info.name} allows {info.largest_buffer:,} bytes in one buffer, not {nbytes:,}")
        if nbytes > (free := info.memory - self._allocated):
            raise MemoryError(f"{info.name} has {free:,} of {info.memory:,} bytes free, too few for {nbytes:,}")
        try:
            buffer = cl.Buffer(self._device.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))
            if self._allocation_queue is not None:
                # Cards allocate at first use. Make that now, while the runtime can still evict something and retry.
                undefined = cl.mem_migration_flags.CONTENT_UNDEFINED
                cl.enqueue_migrate_mem_objects(self._allocation_queue, [buffer], undefined).wait()
        except cl.Error as error:
            shortage = MemoryError(f"{info.name} couldn't allocate {nbytes:,} bytes: {error}")
            raise self._device.loss() or shortage from error
        self._buffers[buffer] = nbytes
        self._allocated += nbytes
        return buffer

    def borrow(self, array: NDArray[Any], writable: bool) -> Any:
        device, address = self._device, address_of(array)
        if not device.borrowing_alignment or address % device.borrowing_alignment:
            return None
        # Intel's CPU runtime quietly copies a READ_ONLY buffer, so say that only of memory that may be protected.
        writable = writable or (device.emulated and array.flags.writeable)
        flags = cl.mem_flags.USE_HOST_PTR | (cl.mem_flags.READ_WRITE if writable else cl.mem_flags.READ_ONLY)
        try:
            buffer = cl.Buffer(device.context, flags, hostbuf=bytes_at(address, array.nbytes))
        except cl.Error:  # larger than one buffer may be, say
            return None
        self._borrowed[buffer] = address
        if address % device.alignment:
            self._misaligned.add(buffer)
        return buffer

    def free(self, buffer: Any) -> None:
        for window in self._windows.pop(buffer, {}).values():
            self._misaligned.discard(window)
            window.release()
        if self._borrowed.pop(buffer, None) is None:
            self._allocated -= self._buffers.pop(buffer)
        else:
            self._misaligned.discard(buffer)
        buffer.release()

    def upload(self, source: NDArray[Any], target: DeviceArray, after: Sequence[Job]) -> Job:
        return self._queues.submit(Upload(source, target.buffer, after))

    def download(self, source: DeviceArray, target: NDArray[Any], after: Sequence[Job]) -> Job:
        if source.buffer in self._borrowed and self._borrowed[source.buffer] == address_of(target):
            return self._queues.submit(Publish(source.buffer, after))
        return self._queues.submit(Download(target, source.buffer, after))

    def launch(self, kernel: Any, arguments: Sequence[Any], after: Sequence[Job]) -> Job:
        if type(kernel) is Call or (self._misaligned and kernel.needs_alignment):
            batch = Batch(kernel, arguments, self._misaligned, after)
            if type(kernel) is Call or batch.misaligned:
                return self._queues.submit(batch)
        return self._queues.submit((CheckedCompute if kernel.fault_word else Compute)(kernel, arguments, after))

    def copy(self, source: Patch, target: Patch, box: tuple[int, int, int], after: Sequence[Job]) -> Job:
        return self._queues.submit(Within(source, target, box, after))

    def reaches(self, peer: Executor) -> bool:
        if not isinstance(peer, OpenCLExecutor):
            return False
        try:
            if peer._device is not self._device:
                self._queues.lane_on(peer._device)
        except cl.Error:
            return False
        return True

    def copy_from(self, peer: Executor, source: DeviceArray, target: DeviceArray, after: Sequence[Job]) -> Job:
        assert isinstance(peer, OpenCLExecutor)
        nbytes = source.nbytes
        if nbytes and peer._device is not self._device:
            return self._queues.submit(FromPeer(peer._device, source, target, after))
        here, there = Patch(*located(target.buffer), nbytes, nbytes), Patch(*located(source.buffer), nbytes, nbytes)
        return self.copy(there, here, (nbytes, 1, 1), after)

    def poll(self) -> Sequence[Job]:
        return self._queues.poll() if hasattr(self, "_queues") else ()

    def _generates(self, op: Operator) -> bool:
        return not op.implementations(_KIND)

    def _window(self, buffer: Any, offset: int, nbytes: int) -> Any:
        if offset % self._device.alignment:
            return Offset(buffer, offset)
        windows = self._windows.setdefault(buffer, {})
        window = windows.get((offset, nbytes))
        if window is None:
            window = windows[offset, nbytes] = buffer.get_sub_region(offset, nbytes)
            if buffer in self._misaligned:
                self._misaligned.add(window)
        return window

    def _candidates(self, op: Operator, arguments: Sequence[Any]) -> Iterator[Any]:
        yield from op.implementations(_KIND)
        if op.builtin and op.name in BUILTINS and (kernel := BUILTINS[op.name](self._device, *arguments)):
            yield kernel


def discover() -> list[OpenCLExecutor]:
    """An executor for each device that works, real GPUs first. Empty if there is no driver."""
    return [OpenCLExecutor(device.handle) for device in usable_devices()]


def _positive(name: str, value: Any) -> int:
    if isinstance(value, float) and value.is_integer():  # as in memory=1e9
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return operator.index(value)
