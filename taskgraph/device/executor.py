"""What a device must do for the runtime.

One executor is one device. The runtime decides what to copy and when; the executor only carries it out. All methods
are called from the runtime's coordinator thread and must return without waiting for the device, except where their
docstrings say otherwise.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from taskgraph.device.operator import Operator


class DeviceError(RuntimeError):
    """A device couldn't be opened, couldn't build a kernel, or failed while working."""


class Unsupported(TypeError):
    """The device has no kernel for this operator and these arguments. The message says why."""


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    kind: str  # what `on=` calls it: "gpu", "npu", ...
    name: str  # for people
    memory: int  # bytes that the runtime may allocate
    largest_buffer: int | None = None  # bytes in one allocation, where that is less than `memory`
    streams: int = 1  # 1: nothing overlaps on this device
    simulated: bool = False  # its times come from a model
    emulated: bool = False  # a real driver that runs on the host's CPU
    bandwidth: float | None = None  # bytes a second over the link, where known
    latency: float | None = None  # seconds a copy, where known
    copies_within: bool = False  # it has `copy`, so tiles and halos meet on the device
    reconfigurable: bool = False  # it has `is_loaded` and `load`
    shares_memory: bool = False  # it has `borrow`, and the user asked for neither `memory=` nor `streams=`


class DeviceArray(NamedTuple):
    """A dense, C-ordered array at the start of a device buffer."""

    buffer: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class DeviceView(NamedTuple):
    """An array of any strides in a device buffer, for a prepared kernel that has `takes_views`. Units are bytes."""

    buffer: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    strides: tuple[int, ...]


class Patch(NamedTuple):
    """Where a box of bytes lies in a device buffer: byte (x, y, z) is at offset + x + y * row_pitch + z * slice_pitch.

    For a box of (width, rows, slices), `row_pitch` is at least `width`, and `slice_pitch` is a multiple of `row_pitch`
    and at least `rows * row_pitch`. Every byte of the box is in the buffer, but the gap after its last row may not be.
    """

    buffer: Any
    offset: int
    row_pitch: int
    slice_pitch: int


class Job:
    """One copy or kernel launch. The executor fills it in before `poll` returns it, and may subclass it."""

    __slots__ = ("end_ns", "error", "lane", "start_ns")
    _is_fault = False  # its error came from the device itself, which may have gone on to run the jobs behind it

    def __init__(self, lane: str = "") -> None:
        self.lane = lane  # the queue or engine that did the work, as "upload 0"
        self.start_ns = 0  # on the clock of time.perf_counter_ns
        self.end_ns = 0
        self.error: BaseException | None = None

    def pipes(self) -> Sequence[tuple[str, int, int]]:
        """When the units inside the device were busy with a launch, as (lane, start_ns, end_ns). Only traces ask."""
        return ()

    def lag_ns(self) -> int:
        """How long a simulator worked on a launch before `start_ns`. Placement counts it, as it is real time."""
        return 0


class Doorbell(Protocol):
    """Wakes the coordinator, which then calls `poll`. Never blocks, and is safe from any thread at any time."""

    def ring(self) -> None: ...

    @property
    def callback(self) -> tuple[int, int]:
        """The address of a C function `void f(void *, int32_t, void *data)` that rings with no GIL, and its `data`."""


class Executor(ABC):
    """A device with memory of its own.

    A job starts only once every job in its `after` has finished; those are earlier jobs of the same executor. If one
    of them failed, the job fails too, and what it would have written is undefined. Every job comes out of `poll`
    exactly once, and never before those in its `after`.
    """

    @abstractmethod
    def describe(self) -> DeviceInfo:
        """May be called from any thread, before `start`."""

    @abstractmethod
    def start(self, doorbell: Doorbell, timed: bool) -> None:
        """Opens the device, which may block. Ring after each job ends. Unless `timed`, jobs' times may be left at 0."""

    @abstractmethod
    def close(self) -> None:
        """Waits for the jobs in flight, then releases everything. The executor may be started again."""

    @abstractmethod
    def implements(self, op: Operator) -> bool:
        """Whether it has any kernel that it can use for `op`. May be called from any thread, before `start`."""

    @abstractmethod
    def prepare(self, op: Operator, arguments: Sequence[Any]) -> Any:
        """Chooses and builds the kernel for these arguments, for `launch`. Raises `Unsupported` if none fits.

        Called on a builder thread, so it may block. Arrays are `DeviceArray`s with no buffer. The result is reused
        for arguments with the same shapes, dtypes and scalar types (scalars' values may differ, dtypes' may not).
        """

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """An opaque buffer of at least one byte, with undefined contents. Raises `MemoryError` if there is no room."""

    @abstractmethod
    def free(self, buffer: Any) -> None:
        """Called once no job in flight uses the buffer."""

    @abstractmethod
    def upload(self, source: NDArray[Any], target: DeviceArray, after: Sequence[Job]) -> Job:
        """Copies a host array of any strides, which is valid now and stays unchanged until the job ends."""

    @abstractmethod
    def download(self, source: DeviceArray, target: NDArray[Any], after: Sequence[Job]) -> Job:
        """Copies into a host array of any strides, touching no other host memory. A failed job leaves it unchanged."""

    @abstractmethod
    def launch(self, kernel: Any, arguments: Sequence[Any], after: Sequence[Job]) -> Job:
        """Runs what `prepare` returned. Arrays are `DeviceArray`s; an output shares no buffer with another argument."""

    @abstractmethod
    def poll(self) -> Sequence[Job]:
        """The jobs that have ended since the last call. Also called after each batch of new jobs, and on a timer."""

    # The rest is optional. Without it, the same data goes through the host.

    def copy(self, source: Patch, target: Patch, box: tuple[int, int, int], after: Sequence[Job]) -> Job:
        """Copies a box of (width in bytes, rows, slices), none of them 0, between two different buffers of this device.

        The rest of the target stays as it was. Copies into one buffer are ordered by `after`, never concurrent. Called
        only if `DeviceInfo.copies_within`.
        """
        raise NotImplementedError

    def reaches(self, peer: "Executor") -> bool:
        """Whether `copy_from` can read the buffers of `peer`, another started executor. Asked once for each peer."""
        return False

    def copy_from(self, peer: "Executor", source: DeviceArray, target: DeviceArray, after: Sequence[Job]) -> Job:
        """Copies an array on `peer` into one of the same shape and dtype here, without the host's array.

        `source` is valid now, and stays unchanged until the job ends, though `peer` may read it meanwhile. The job, and
        those in `after`, are this executor's.
        """
        raise NotImplementedError

    def borrow(self, array: NDArray[Any], writable: bool) -> Any:
        """A buffer that is the memory of `array`, which is C-contiguous and not empty; or None if it can't be used in
        place (it is badly aligned, say). Called only if `DeviceInfo.shares_memory`.

        The buffer must hold no reference to `array`: the runtime keeps the memory alive while a job uses it, and may
        call `free` after it is gone. The buffer starts with the array's contents, and the host doesn't write them while
        it is in use. Kernels write it only if `writable`; the host then looks only after a `download` of the buffer to
        `array` itself, which must make the writes visible and need move nothing. A buffer that is being written
        overlaps no other one in use.
        """
        return None

    def is_loaded(self, kernel: Any) -> bool:
        """Whether the kernel can be launched without `load`. Called only if `DeviceInfo.reconfigurable`."""
        return True

    def load(self, kernel: Any) -> Job:
        """Reconfigures the device for a kernel, which loses its memory. Called only when it has no job in flight and no
        buffer, and nothing else is asked of it until this job has ended."""
        raise NotImplementedError

    # The rest is not yet part of the contract.

    _kernel_types = ""  # what users may register, for error messages
    _skips_after_failure = False  # a job whose `after` failed writes nothing, so updates in place may run ahead
    _window_alignment = 0  # of the windows that kernels can take; 0 if there is no `_window`
    _any_thread = False  # its methods may be called from any thread, one at a time
    _recorder: Any = None  # a `commands.Recorder`, once started

    def _generates(self, op: Operator) -> bool:
        """Whether it would run a step's generated kernel, and so may run one that is fused with its neighbours."""
        return False

    def _window(self, buffer: Any, offset: int, nbytes: int) -> Any:
        """A part of a buffer, to use in its place until it is freed. At an unaligned offset, only copies take it."""
        raise NotImplementedError


class HostExecutor(ABC):
    """The CPU. The runtime's own workers run its tasks on host memory, so it only has settings and kernels."""

    threads: int
    cores: int = 1  # that the process may use
    affinity: Sequence[int] | None = None  # the CPUs that workers are pinned to, in turn

    @abstractmethod
    def kernel(self, op: Operator, arguments: Sequence[Any]) -> Callable[..., Any]:
        """The fastest function that gives the reference's result for these arguments. Called from any thread."""
