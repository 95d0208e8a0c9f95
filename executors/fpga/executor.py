"""The FPGA as a device of the runtime.

The link, the launch rate and the speed of loading are the card's published figures. The standard bitstream's pipeline,
its two compute units, and what an interrupt costs are assumptions.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from numpy.typing import NDArray

from executors.dma import Profile, SimulatedExecutor, Workload, options
from executors.dma.buffer import Buffer, contents
from executors.dma.engines import EngineJob
from executors.dma.executor import Prepared
from executors.fpga import transfers
from executors.fpga.completion import Interrupts, Polling
from executors.fpga.kernel import STANDARD, Bitstream, Kernel, pipeline_seconds
from executors.fpga.transfers import Counters
from taskgraph.device import DeviceArray, DeviceError, Doorbell, Job

_WORD_BYTES = 64
_INTERRUPT_SECONDS = 5e-6  # the part of a copy's latency that polling saves
_COMPLETIONS = {"interrupt": Interrupts, "polling": Polling}


def _kernel_seconds(work: Workload) -> float:
    words = max(1, math.ceil(work.elements * work.itemsize / _WORD_BYTES))
    return pipeline_seconds(depth=100, ii=1, clock=300e6, iterations=words)


class FPGAExecutor(SimulatedExecutor):
    """A simulated FPGA card: `on="fpga"`. Its results are real; its times come from a model.

    `channels` is its DMA engines in each direction. `counters` says what it has done, and `bitstream` what it holds.
    """

    profile = Profile(
        kind="fpga",
        name="Alveo U200 model",
        memory=2 << 30,
        upload_bandwidth=7.45e9,
        download_bandwidth=12.1e9,
        duplex_bandwidth=14.9e9,
        latency=13e-6,
        channels=4,
        compute_units=2,
        kernel_seconds=_kernel_seconds,
    )

    def __init__(
        self,
        *,
        channels: int = 4,
        completion: Literal["interrupt", "polling"] = "interrupt",
        streams: int = 4,
        memory: int | None = None,
        bandwidth: float | None = None,
        latency: float | None = None,
    ) -> None:
        if options.count("channels", channels) > self.profile.channels:
            raise ValueError(f"channels= must be from 1 to {self.profile.channels}, not {channels!r}")
        if not isinstance(completion, str) or completion not in _COMPLETIONS:
            raise ValueError(f'completion= must be "interrupt" or "polling", not {completion!r}')
        saved = _INTERRUPT_SECONDS if completion == "polling" else 0
        self.profile = dataclasses.replace(self.profile, channels=int(channels), latency=self.profile.latency - saved)
        super().__init__(streams=streams, memory=memory, bandwidth=bandwidth, latency=latency)
        self._info = dataclasses.replace(self._info, reconfigurable=True)
        self.counters = Counters()
        self.bitstream = STANDARD
        self._new_completion = _COMPLETIONS[completion]
        self._completion: Interrupts | None = None
        self._buffers: set[Buffer] = set()

    def start(self, doorbell: Doorbell, timed: bool) -> None:
        completion = self._new_completion(doorbell, self.counters)
        try:
            super().start(completion, timed)
        except BaseException:
            completion.close()
            raise
        self._completion = completion

    def close(self) -> None:
        super().close()
        if self._completion is not None:
            self._completion.close()
        self._completion = None
        self._buffers.clear()

    def allocate(self, nbytes: int) -> Buffer:
        buffer = super().allocate(nbytes)
        self._buffers.add(buffer)
        return buffer

    def free(self, buffer: Buffer) -> None:
        self._buffers.discard(buffer)
        super().free(buffer)

    def upload(self, source: NDArray[Any], target: DeviceArray, after: Sequence[Job]) -> Job:
        return self._dma("upload", source, lambda: transfers.to_card(contents(target, overwriting=True), source), after)

    def download(self, source: DeviceArray, target: NDArray[Any], after: Sequence[Job]) -> Job:
        return self._dma("download", target, lambda: transfers.from_card(target, contents(source)), after)

    def launch(self, kernel: Prepared, arguments: Sequence[Any], after: Sequence[Job]) -> Job:
        if not self.is_loaded(kernel):
            raise DeviceError(
                f"the kernel is in bitstream {_bitstream_of(kernel).name!r}, and {self.bitstream.name!r} is loaded"
            )
        return super().launch(kernel, arguments, after)

    def is_loaded(self, kernel: Prepared) -> bool:
        return _bitstream_of(kernel) == self.bitstream

    def load(self, kernel: Prepared) -> Job:
        for buffer in self._buffers:
            buffer.lost = True
        self.bitstream = _bitstream_of(kernel)
        self.counters.loads += 1
        duration_ns = math.ceil(self.bitstream.load_seconds * 1e9)
        return self._submit(EngineJob("upload", lambda: None, lambda start: start + duration_ns), ())

    def _dma(self, direction: str, host: NDArray[Any], work: Callable[[], None], after: Sequence[Job]) -> Job:
        nbytes, counters, bounce_ns = host.nbytes, self.counters, 0
        counters.descriptors += -(-nbytes // transfers.DESCRIPTOR_BYTES)
        if not transfers.is_reachable(host):
            counters.bounces += 1
            counters.bounced_bytes += nbytes
            bounce_ns = math.ceil(nbytes / transfers.BOUNCE_BYTES_PER_SECOND * 1e9)

        def model(start_ns: int) -> int:
            if direction == "upload":
                return self._link.book(direction, nbytes, start_ns + bounce_ns)
            return self._link.book(direction, nbytes, start_ns) + bounce_ns

        return self._submit(EngineJob(direction, work, model), after)

    def _submit(self, job: EngineJob, after: Sequence[Job]) -> Job:
        if self._completion is not None:
            self._completion.expect()
        return super()._submit(job, after)


def _bitstream_of(kernel: Prepared) -> Bitstream:
    return kernel.function.bitstream if isinstance(kernel.function, Kernel) else STANDARD
