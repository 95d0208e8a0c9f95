"""Whether uploads, kernels and downloads overlap: the same chunks through a device with four streams and with one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

import taskgraph as tg
from benchmarks.harness import Bench, Comparison, Contender, Missing, WrongResult, expect_equal, section, timed
from executors import FPGAExecutor, NPUExecutor
from executors.dma import SimulatedExecutor
from taskgraph.device import DeviceError, Executor

BANDWIDTH = 250e6  # bytes a second, each way: slow enough that the copies dominate
LATENCY = 10e-6


class Chunks:
    """Independent chunks, each of which goes up to the device, through `relu`, and back."""

    def __init__(self, bench: Bench, kind: str, count: int = 32, elements: int = 1 << 18) -> None:
        self.count, elements = bench.size((count, elements), quick=(4, 1 << 10))
        self.inputs = np.random.default_rng(0).standard_normal((self.count, elements), dtype=np.float32)
        self._outputs = np.empty_like(self.inputs)
        self._graph = tg.Graph("chunks")
        for source, target in zip(self.inputs, self._outputs, strict=True):
            self._graph.add(tg.ops.relu, source, target, on=kind)

    def __str__(self) -> str:
        return f"{self.count} chunks of {self.inputs[0].nbytes // 1024:,} KiB"

    def on(self, runtime: tg.Runtime) -> Contender:
        return timed(lambda: runtime.run(self._graph), reset=self._change, check=self._check)

    def _change(self) -> None:
        """New inputs for each run, so that a copy left over from the last gives a wrong answer."""
        self.inputs += np.float32(0.01)
        self._outputs.fill(np.nan)

    def _check(self, run: tg.Run) -> None:
        expect_equal(self._outputs, np.maximum(self.inputs, 0))


def _no_faster_than(seconds: float, contender: Contender) -> Contender:
    def checked() -> float:
        taken = contender()
        if taken < seconds:
            raise WrongResult(f"took {taken:.6f} s, where the link needs {seconds:.6f} s")
        return taken

    return checked


def _over_slow_link(bench: Bench, case: str, chunks: Chunks, device: Callable[..., Executor]) -> Comparison:
    one_way = chunks.inputs.nbytes / BANDWIDTH
    link: dict[str, Any] = {"bandwidth": BANDWIDTH, "latency": LATENCY}
    with tg.Runtime(device(streams=4, **link)) as four, tg.Runtime(device(streams=1, **link)) as one:
        contenders = {
            "streams=4": _no_faster_than(one_way, chunks.on(four)),
            "streams=1": _no_faster_than(2 * one_way, chunks.on(one)),
            "the link's limit (calculated)": lambda: one_way,
        }
        return bench.compare(case, contenders, count=chunks.count, unit="chunk")


@section
def simulated(bench: Bench) -> None:
    """Four streams against one on simulated devices, where copies dominate."""
    for kind, device in {"npu": NPUExecutor, "fpga": FPGAExecutor}.items():
        case, chunks = f"simulated {kind.upper()}", Chunks(bench, kind)
        bench.note(f"{case}: {chunks}, {BANDWIDTH / 1e6:g} MB/s each way, {LATENCY * 1e6:g} us a copy")
        result = _over_slow_link(bench, case, chunks, device)
        bench.ratio(
            f"{case}: speed of streams=4 over streams=1", result.speedup("streams=4", "streams=1"), at_least=1.7
        )
        of_limit = result.speedup("streams=4", "the link's limit (calculated)")
        bench.ratio(f"{case}: speed of streams=4 over the link's limit", of_limit, at_most=1)


@section
def balanced(bench: Bench) -> None:
    """A simulated device whose upload, kernel and download take equally long, so that overlap can give 3x at most."""
    chunks = Chunks(bench, "fpga", count=100, elements=1 << 16)
    stage = 2e-3

    class Balanced(SimulatedExecutor):
        profile = dataclasses.replace(
            FPGAExecutor.profile, channels=1, compute_units=1, kernel_seconds=lambda workload: stage
        )

    case = "simulated, equal stages"
    link: dict[str, Any] = {"bandwidth": chunks.inputs[0].nbytes / stage, "latency": 0}
    bench.note(f"{case}: {chunks}, {stage * 1e3:g} ms each for upload, kernel and download; one engine for each")
    with tg.Runtime(Balanced(streams=4, **link)) as four, tg.Runtime(Balanced(streams=1, **link)) as one:
        contenders = {
            "streams=4": _no_faster_than((chunks.count + 2) * stage, chunks.on(four)),
            "streams=1": _no_faster_than(3 * chunks.count * stage, chunks.on(one)),
            "no overlap (calculated)": lambda: 3 * chunks.count * stage,
        }
        result = bench.compare(case, contenders, count=chunks.count, unit="chunk", rounds=5)
    bench.ratio(f"{case}: speed of streams=4 over streams=1", result.speedup("streams=4", "streams=1"), at_least=2.8)
    over_ideal = result.speedup("streams=4", "no overlap (calculated)")
    bench.ratio(f"{case}: speed of streams=4 over no overlap (calculated)", over_ideal, at_least=2.8)


@section
def opencl(bench: Bench) -> None:
    """Four streams against one on OpenCL. There is no target: the gain depends on the device's copy engines."""
    from executors import OpenCLExecutor

    try:
        info = OpenCLExecutor().describe()
    except DeviceError as error:
        bench.compare("OpenCL", {"an OpenCL device": Missing(str(error))})
        return
    case, chunks = "OpenCL on a CPU" if info.emulated else "OpenCL", Chunks(bench, info.kind)
    bench.note(f"{case}: {info.name}, {chunks}")
    with tg.Runtime(OpenCLExecutor(streams=4)) as four, tg.Runtime(OpenCLExecutor(streams=1)) as one:
        contenders = {"streams=4": chunks.on(four), "streams=1": chunks.on(one)}
        result = bench.compare(case, contenders, count=chunks.count, unit="chunk", rounds=15)
    bench.ratio(f"{case}: speed of streams=4 over streams=1", result.speedup("streams=4", "streams=1"))
