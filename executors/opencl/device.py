"""Finding devices that work, and building programs for them.

A driver may list a device and then fail every build, so a device counts only once it has run a kernel. Contexts and
built programs are shared by every executor of a device.

On a card, a kernel that strays outside its buffers can kill the whole context. Every later call then fails, often with
a code for being out of memory. So after an error the test kernel is run again, and if that fails too, the `Device` is
given up: its errors say so, and later executors get a new one.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl

from executors.opencl import builds, clock
from executors.opencl.drivers import INSTALL_HINT, has_cache_folder, register_intel_runtime
from taskgraph.device import DeviceError

# It reads nothing, because Oclgrind takes a buffer over host memory to be uninitialised.
_PROBE = "__kernel void probe(__global int *x) { x[get_global_id(0)] = get_global_id(0) + 1; }"
_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
_PATIENCE = 0.1  # seconds for the test kernel to fail; one that is still waiting its turn is on a busy device
_KEPT_PROGRAMS = 512
_ALIGNMENTS = (16, 64, 128, 4096)  # NumPy gives 16; drivers ask for a cache line, their widest type or a page
# These keep their own builds on disk, or are debuggers, which must see the source.
_NOT_CACHED = ("portable computing language", "nvidia", "apple", "oclgrind")

_devices: dict[int, "Device"] = {}
_driver_pid: int | None = None

if not has_cache_folder():  # as in a read-only container, where pyopencl would otherwise fail to make any kernel
    cl._PYOPENCL_NO_CACHE = True


class Device:
    def __init__(self, handle: Any, is_successor: bool = False, context: Any = None) -> None:
        self.handle = handle
        self._users_context = context
        self.is_successor = is_successor  # of one whose context was lost
        self.name = f"{handle.name.strip()} ({handle.platform.name.strip()})"
        self.emulated = bool(handle.type & cl.device_type.CPU)
        self.shares_memory = self.emulated or _has_unified_memory(handle)
        extensions = handle.extensions.split()
        self.has_double = "cl_khr_fp64" in extensions
        self.has_half = "cl_khr_fp16" in extensions
        self.alignment = handle.mem_base_addr_align // 8  # of the driver's own buffers, which kernels may rely on
        # Intel's CPU runtime leaves one core to whichever thread waits for it, so that core idles unless one does.
        self.wants_waiter = self.emulated and "intel" in handle.platform.name.lower()
        self.caches_builds = not any(known in handle.platform.name.lower() for known in _NOT_CACHED)
        self._programs: dict[tuple[str, str], builds.Program] = {}
        self._lock = threading.RLock()
        self.tick_ns: float = 1  # the nanoseconds in a unit of profiling time, known once `fault` is
        self._test: _Probe | None = None  # kept, so that running it again needs no memory
        self.lost_to: str | None = None  # the error that showed the context to be dead

    @property
    def context(self) -> Any:
        with self._lock:
            return self._context

    @cached_property
    def _context(self) -> Any:
        return self._users_context or cl.Context([self.handle])

    @cached_property
    def fault(self) -> str | None:
        """Why the device is of no use, or None if it ran a kernel and gave the right answer."""
        try:
            values = np.zeros(4, np.int32)
            probe = _Probe(self, values, cl.mem_flags.COPY_HOST_PTR)
            probe.launch().wait()
            cl.enqueue_copy(probe.queue, values, probe.buffer)
            self._test = probe
            with suppress(cl.Error):  # now, while none of our work keeps the device busy
                self.tick_ns = clock.measure_tick(probe.launch)
        except (cl.Error, DeviceError) as error:
            return str(error)
        return None if values.tolist() == [1, 2, 3, 4] else "a test kernel gave a wrong answer"

    @cached_property
    def borrowing_alignment(self) -> int | None:
        """The least alignment at which kernels really work in the host's memory, where otherwise the driver would
        quietly keep a copy. None if there is none."""
        for alignment in _ALIGNMENTS:
            memory = np.zeros(4 * alignment, np.uint8)
            start = (alignment - memory.ctypes.data) % (2 * alignment)  # aligned to this, and to nothing larger
            values = memory[start : start + alignment].view(np.int32)
            with suppress(cl.Error):
                probe = _Probe(self, values, cl.mem_flags.USE_HOST_PTR)
                probe.launch().wait()
                if values[:4].all():
                    return alignment
        return None

    def failure(self, code: int, message: str) -> Exception:
        """The exception for one of the driver's errors."""
        if (loss := self.loss()) is not None:
            return loss
        if code in _OUT_OF_MEMORY:
            return MemoryError(f"{self.name} ran out of memory: {message}")
        return DeviceError(f"a command failed on {self.name}: {message}")

    def loss(self) -> DeviceError | None:
        """The exception to raise if the context has died, or None while it works."""
        if self.lost_to is None and self._test is not None:
            self.lost_to = self._test.failure()
        if self.lost_to is None:
            return None
        return DeviceError(
            f"{self.name} has lost its context ({self.lost_to}), and the data in it. The usual causes are a kernel "
            "that reached outside its buffers, and one that ran past the driver's time limit. A new Runtime opens a "
            "new context; some drivers need a new process."
        )

    def working(self) -> "Device":
        """This device, or a successor with a new context if this one's was lost. Raises `DeviceError` if that fails."""
        if self._users_context is not None and (loss := self.lost_to and self.loss()):
            raise loss  # only the user can replace that context
        return self if self.lost_to is None else choose_device(self.handle)

    def build(self, source: str, options: str = "") -> builds.Program:
        """Raises `DeviceError` with the compiler's log."""
        if (program := self._programs.get((source, options))) is not None:
            return program
        flags = f"-cl-kernel-arg-info {options}".encode()
        path = builds.path_for(self.handle, source, options) if self.caches_builds else None
        if path is None or (program := builds.load(path, self.context, self.handle, flags)) is None:
            program = builds.describe(self._compile(source, options, flags), self.handle)
            if path is not None:
                builds.store(path, program)
        with self._lock:
            if len(self._programs) >= _KEPT_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs[source, options] = program
        return program

    def _compile(self, source: str, options: str, flags: bytes) -> Any:
        # Below pyopencl's Program, which turns any chatter in the log into a Python warning, and whose cache of
        # binaries loses the parameters' types.
        program = cl._cl._Program(self.context, source)
        try:
            program._build(options=flags, devices=[self.handle])
        except cl.Error as error:
            if (loss := self.loss()) is not None:
                raise loss from error
            log = program.get_build_info(self.handle, cl.program_build_info.LOG).strip()
            using = f" with {options!r}" if options else ""
            raise DeviceError(f"the kernel doesn't compile{using} for {self.name}: {error}\n{log}") from None
        return program


class _Probe:
    """The test kernel, which writes 1, 2, 3 and 4 at the start of a buffer made of `values`."""

    def __init__(self, device: Device, values: Any, flags: int) -> None:
        self.queue = cl.CommandQueue(device.context, device.handle, cl.command_queue_properties.PROFILING_ENABLE)
        self.buffer = cl.Buffer(device.context, cl.mem_flags.READ_WRITE | flags, hostbuf=values)
        self._kernel = cl.Kernel(device.build(_PROBE).handle, "probe")
        self._kernel.set_arg(0, self.buffer)

    def launch(self) -> Any:
        return cl.enqueue_nd_range_kernel(self.queue, self._kernel, (4,), None)

    def failure(self) -> str | None:
        """Polls, because waiting for an event of a dead context may never return."""
        deadline = time.monotonic() + _PATIENCE
        try:
            event = self.launch()
            self.queue.flush()
            while (status := event.command_execution_status) > 0 and time.monotonic() < deadline:
                time.sleep(0.0002)
        except cl.Error as error:
            return str(error)
        return cl.status_code.to_string(status, "status %d") if status < 0 else None


def usable_devices() -> Iterator[Device]:
    """The best first. Each is probed only when it is reached."""
    if not _forked():
        yield from (device for device in _listed_devices() if device.fault is None)


def choose_device(choice: Any) -> Device:
    """The best usable device for None, one of `usable_devices()` for an index, or the given pyopencl device."""
    require_own_driver()
    if isinstance(choice, cl.Device):
        device = _shared(choice)
        if device.fault is not None:
            raise DeviceError(f"{device.name} doesn't work: {device.fault}")
        return device
    if choice is not None and (isinstance(choice, bool) or not isinstance(choice, int | np.integer)):
        raise TypeError(f"device must be an index or a pyopencl.Device, not {choice!r}")
    names = []
    for index, device in enumerate(usable_devices()):
        if index == (choice or 0):
            return device
        names.append(f"{index}: {device.name}")
    if names:
        raise DeviceError(f"there is no OpenCL device {choice}; the usable ones are {', '.join(names)}")
    faults = "".join(f"\n{device.name} doesn't work: {device.fault}" for device in _listed_devices())
    raise DeviceError(f"no usable OpenCL device was found. {INSTALL_HINT}{faults}")


def in_context(context: Any, choice: Any) -> Device:
    """One of the devices of a user's context, to work in that context: the first, or an index or a pyopencl device."""
    require_own_driver()
    if not isinstance(context, cl.Context):
        raise TypeError(f"context must be a pyopencl.Context, not {context!r}")
    handles = dict(enumerate(context.devices))
    handle = choice if isinstance(choice, cl.Device) else handles.get(choice or 0)
    if handle is None or handle not in handles.values():
        raise DeviceError(f"the context has no device {choice!r}; it has {', '.join(map(repr, context.devices))}")
    _shared(handle)  # from now on, a fork can't use the driver
    device = Device(handle, context=context)
    if device.fault is not None:
        raise DeviceError(f"{device.name} doesn't work: {device.fault}")
    return device


def require_own_driver() -> None:
    """A driver's threads don't survive a fork, so using it in the child would hang."""
    if _forked():
        raise DeviceError("OpenCL can't be used in a fork of a process that used it; use the 'spawn' start method")


def _forked() -> bool:
    return _driver_pid not in (None, os.getpid())


def _shared(handle: Any) -> Device:
    global _driver_pid
    _driver_pid = os.getpid()
    device = _devices.get(handle.int_ptr) or _devices.setdefault(handle.int_ptr, Device(handle))
    # A successor that failed its own test is tried again: a card can take some time to reset.
    if device.lost_to is not None or (device.is_successor and device.fault is not None):
        device = _devices[handle.int_ptr] = Device(handle, is_successor=True)
    return device


def _listed_devices() -> list[Device]:
    register_intel_runtime()
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # how the loader says that there are none
        return []
    found: list[Device] = []
    for platform in platforms:
        try:
            found += map(_shared, platform.get_devices())
        except cl.Error:  # a driver whose hardware is absent
            continue
    return sorted(dict.fromkeys(found), key=_rank)


def _rank(device: Device) -> tuple[bool, bool, bool]:
    """GPUs with memory of their own, integrated GPUs, other accelerators, then CPUs."""
    return device.emulated, not device.handle.type & cl.device_type.GPU, device.shares_memory


def _has_unified_memory(handle: Any) -> bool:
    try:
        return bool(handle.host_unified_memory)
    except cl.Error:  # the query is deprecated
        return False
