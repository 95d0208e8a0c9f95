"""A device that is simulated on the host.

A kernel is a Python callable, which gets NumPy views of the device's memory. A job takes the time that the profile
gives it, or the time that the host needs for the real work if that is longer. A kernel that returns `Modelled` takes
exactly that time.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from executors.cpu.kernels import fastest
from executors.dma import options
from executors.dma.buffer import Buffer, Window, box_contents, contents
from executors.dma.engines import EngineJob, Engines
from executors.dma.link import Link
from executors.dma.profile import Profile, Workload
from taskgraph.device import (
    Access,
    DeviceArray,
    DeviceError,
    DeviceInfo,
    Doorbell,
    Executor,
    Job,
    Operator,
    Patch,
    Unsupported,
)

_WARM_UP_ELEMENTS = 8192  # enough that a kernel takes its compiled path


class Prepared(NamedTuple):
    function: Callable[..., Any]
    accesses: tuple[Access | None, ...]
    duration_ns: int


class SimulatedExecutor(Executor):
    """Subclasses set `profile`.

    `streams` is the most DMA engines in each direction, and the most compute units; with 1 nothing overlaps. `memory`
    is in bytes, `bandwidth` in bytes a second each way, and `latency` in seconds a copy.
    """

    profile: Profile
    _skips_after_failure = True
    _window_alignment = 32
    _kernel_types = "a Python callable"

    def __init__(
        self,
        *,
        streams: int = 4,
        memory: int | None = None,
        bandwidth: float | None = None,
        latency: float | None = None,
    ) -> None:
        profile = self.profile
        if bandwidth is None:
            self._bandwidths = profile.upload_bandwidth, profile.download_bandwidth, profile.duplex_bandwidth
        else:
            self._bandwidths = options.positive("bandwidth", bandwidth), bandwidth, None
        self._latency = profile.latency if latency is None else options.duration("latency", latency)
        self._info = DeviceInfo(
            kind=profile.kind,
            name=profile.name,
            memory=profile.memory if memory is None else options.count("memory", memory),
            streams=options.count("streams", streams),
            simulated=True,
            bandwidth=self._bandwidths[0],
            latency=self._latency,
            copies_within=True,
        )
        self._engines: Engines | None = None
        self._link = Link(*self._bandwidths, self._latency)
        self._allocated = 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}(streams={self._info.streams}, memory={self._info.memory})"

    def describe(self) -> DeviceInfo:
        return self._info

    def start(self, doorbell: Doorbell, timed: bool) -> None:
        if self._engines is not None:
            raise DeviceError(f"{self!r} is in use by another runtime; give each runtime an executor of its own")
        streams = self._info.streams
        channels = min(streams, self.profile.channels)
        counts = {"upload": channels, "compute": min(streams, self.profile.compute_units), "download": channels}
        self._engines = Engines(self._info.kind, counts | {"copy": 1}, streams == 1, doorbell)

    def close(self) -> None:
        if self._engines is not None:
            self._engines.close()
        self._engines = None
        self._allocated = 0

    def implements(self, op: Operator) -> bool:
        return op.builtin or op.step is not None or any(map(callable, op.implementations(self._info.kind)))

    def prepare(self, op: Operator, arguments: Sequence[Any]) -> Prepared:
        seconds = self.profile.kernel_seconds(Workload.of(arguments))
        return Prepared(self._function(op, arguments), _accesses(op), math.ceil(seconds * 1e9))

    def allocate(self, nbytes: int) -> Buffer:
        if self._allocated + nbytes > self._info.memory:
            left = self._info.memory - self._allocated
            raise MemoryError(f"{self._info.name} has {left:,} bytes free, and {nbytes:,} were asked for")
        buffer = Buffer(nbytes)
        self._allocated += nbytes
        return buffer

    def free(self, buffer: Buffer) -> None:
        self._allocated -= buffer.data.nbytes
        del buffer.data  # a use after this fails

    def upload(self, source: NDArray[Any], target: DeviceArray, after: Sequence[Job]) -> Job:
        return self._copy("upload", source.nbytes, lambda: np.copyto(contents(target, overwriting=True), source), after)

    def download(self, source: DeviceArray, target: NDArray[Any], after: Sequence[Job]) -> Job:
        return self._copy("download", target.nbytes, lambda: np.copyto(target, contents(source)), after)

    def launch(self, kernel: Prepared, arguments: Sequence[Any], after: Sequence[Job]) -> Job:
        job = EngineJob("compute", partial(_compute, kernel, arguments), lambda start: start + kernel.duration_ns)
        return self._submit(job, after)

    def poll(self) -> Sequence[Job]:
        return self._started().take_ended()

    def copy(self, source: Patch, target: Patch, box: tuple[int, int, int], after: Sequence[Job]) -> Job:
        """Takes as long as a kernel that reads and writes the same bytes, on an engine of its own."""
        nbytes = math.prod(box)
        duration_ns = math.ceil(self.profile.kernel_seconds(Workload(nbytes, 1, 2 * nbytes)) * 1e9)

        def move() -> None:
            np.copyto(box_contents(target, box), box_contents(source, box))

        return self._submit(EngineJob("copy", move, lambda start: start + duration_ns), after)

    def reaches(self, peer: Executor) -> bool:
        return isinstance(peer, SimulatedExecutor) and peer.profile.kind == self.profile.kind

    def copy_from(self, peer: Executor, source: DeviceArray, target: DeviceArray, after: Sequence[Job]) -> Job:
        """Occupies the peer's link outwards and this one's inwards, at the same time."""
        assert isinstance(peer, SimulatedExecutor)
        nbytes = source.nbytes

        def move() -> None:
            np.copyto(contents(target, overwriting=True), contents(source))

        def model(start_ns: int) -> int:
            return max(peer._link.book("download", nbytes, start_ns), self._link.book("upload", nbytes, start_ns))

        return self._submit(EngineJob("upload", move, model), after)

    def _window(self, buffer: Buffer, offset: int, nbytes: int) -> Window:
        return Window(buffer, offset, nbytes)

    def _generates(self, op: Operator) -> bool:
        return not op.implementations(self._info.kind)

    def _function(self, op: Operator, arguments: Sequence[Any]) -> Callable[..., Any]:
        kind = self._info.kind
        registered = op.implementations(kind)
        for function in registered:
            if callable(function):
                return function  # type: ignore[no-any-return]
        if op.step is not None and not op.builtin:
            return op.step.for_host(arguments)
        if registered and not op.builtin:
            raise Unsupported(f"a kernel for the simulated {kind} is a Python callable, not {registered[0]!r}")
        if not op.builtin:
            raise Unsupported(self._no_kernel(op))
        return self._on_host(op, arguments)

    def _no_kernel(self, op: Operator) -> str:
        return f"{op.name} has no {self._info.kind} kernel; add one with {op.name}.register({self._info.kind!r}, ...)"

    def _on_host(self, op: Operator, arguments: Sequence[Any]) -> Callable[..., Any]:
        """The host's own kernel for a built-in operator."""
        function = fastest(op)
        if function is not op.reference:
            _warm_up(Prepared(function, _accesses(op), 0), arguments)
        return function

    def _submit(self, job: EngineJob, after: Sequence[Job]) -> Job:
        return self._started().submit(job, after)

    def _copy(self, direction: str, nbytes: int, work: Callable[[], None], after: Sequence[Job]) -> Job:
        return self._submit(EngineJob(direction, work, partial(self._link.book, direction, nbytes)), after)

    def _started(self) -> Engines:
        if self._engines is None:
            raise DeviceError(f"{self!r} has not been started")
        return self._engines


def _accesses(op: Operator) -> tuple[Access | None, ...]:
    return tuple(parameter.access for parameter in op.parameters)


def _compute(kernel: Prepared, arguments: Sequence[Any]) -> object:
    values = list(arguments)
    for i, access in enumerate(kernel.accesses):
        if isinstance(values[i], DeviceArray):
            values[i] = contents(values[i])
            if access is Access.READ:
                values[i].flags.writeable = False  # other kernels share this copy
    return kernel.function(*values)


def _warm_up(kernel: Prepared, arguments: Sequence[Any]) -> None:
    """Runs a built-in kernel on small arrays, so that compiling it counts as building and not as the device's time."""
    samples = list(arguments)
    for i, argument in enumerate(arguments):
        if isinstance(argument, DeviceArray):
            side = math.ceil(_WARM_UP_ELEMENTS ** (1 / max(1, min(2, argument.ndim))))
            sample = DeviceArray(None, tuple(min(n, side) for n in argument.shape), argument.dtype)
            if sample.size > 16 * _WARM_UP_ELEMENTS:
                return
            samples[i] = sample._replace(buffer=Buffer(sample.nbytes))
    with contextlib.suppress(Exception), np.errstate(all="ignore"):  # the real call will raise whatever matters
        _compute(kernel, samples)
