"""OpenCL through taskgraph against careful hand-written pyopencl, with the same kernels on the same device."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import taskgraph as tg
from benchmarks.harness import Bench, Contender, Missing, WrongResult, section, timed
from benchmarks.workloads import opencl_stages as stages
from executors import opencl
from taskgraph.device import DeviceError


def _device(bench: Bench) -> tuple[str, Any] | None:
    """What to call the device in figures, and its pyopencl handle."""
    try:
        info = opencl.OpenCLExecutor().describe()
    except DeviceError as error:
        bench.compare("OpenCL", {"an OpenCL device": Missing(str(error))})
        return None
    from executors.opencl.device import choose_device

    bench.note(info.name)
    return "OpenCL on a CPU" if info.emulated else "OpenCL", choose_device(None).handle


def _checked(work: Callable[[], object], output: NDArray[Any], expected: NDArray[Any], repeats: int = 1) -> Contender:
    def check(_: object) -> None:
        for actual, wanted in zip(np.atleast_2d(output), np.atleast_2d(expected), strict=True):
            if not (error := np.abs(actual - wanted).max()) < 1e-5:
                raise WrongResult(f"an element is off by {error}")

    return timed(work, reset=lambda: output.fill(np.nan), check=check, repeats=repeats)


@section
def pipeline(bench: Bench) -> None:
    """Frames go up, through a blur and a tone curve, and back: against pyopencl with several queues."""
    if (found := _device(bench)) is None:
        return
    from benchmarks.peers import pyopencl_by_hand as by_hand

    label, device = found
    # Thumbnails have no target: they show the cost of a task, which the chain below is judged on.
    cases = [(8, 1080, 1920, 1.1), (32, 512, 512, 1.1), (64, 128, 128, None)]
    for count, height, width, target in bench.size(cases, quick=[(7, 20, 64, 1.1)]):
        frames = np.random.default_rng(0).random((count, height, width), dtype=np.float32)
        results = np.empty_like(frames)
        expected = np.stack([stages.tone(stages.blur(frame)) for frame in frames])
        g = tg.Graph("pipeline")
        for frame, result in zip(frames, results, strict=True):
            g.add(stages.tone, g.add(stages.blur, frame, on="gpu"), result, on="gpu")
        copying, in_place = by_hand.Pipeline(device, frames, results), by_hand.InPlace(device, frames, results)
        with tg.Runtime(opencl.OpenCLExecutor(streams=2)) as queues, tg.Runtime(opencl.OpenCLExecutor()) as default:
            work = {
                "taskgraph, streams=2": lambda g=g, runtime=queues: runtime.run(g),
                "pyopencl, four queues": copying,
            }
            if in_place.possible:
                work |= {"taskgraph, in place": lambda g=g, rt=default: rt.run(g), "pyopencl, in place": in_place}
            case = f"{label}, {count} frames of {width}x{height}"
            contenders = {name: _checked(each, results, expected) for name, each in work.items()}
            result = bench.compare(case, contenders, count=count, unit="frame", rounds=9)
        copied = result.speedup("pyopencl, four queues", over="taskgraph, streams=2")
        bench.ratio(f"{case}: time over pyopencl's, both copying", copied, at_most=target)
        if in_place.possible:
            shared = result.speedup("pyopencl, in place", over="taskgraph, in place")
            bench.ratio(f"{case}: time over pyopencl's, both in place", shared, at_most=target)


@section
def chain(bench: Bench) -> None:
    """A chain of small kernels, run again: against a pyopencl loop."""
    if (found := _device(bench)) is None:
        return
    from benchmarks.peers import pyopencl_by_hand as by_hand

    label, device = found
    length = bench.size(1000, quick=10)
    start = np.arange(1024, dtype=np.float32)
    end = np.empty_like(start)
    g = tg.Graph("chain")
    value: Any = start
    for _ in range(length - 1):
        value = g.add(stages.step, value, on="gpu")
    g.add(stages.step, value, end, on="gpu")
    with tg.Runtime(opencl.OpenCLExecutor()) as runtime:
        work = {"taskgraph": lambda: runtime.run(g), "pyopencl": by_hand.Chain(device, start, end, length)}
        contenders = {name: _checked(each, end, start + length, repeats=3) for name, each in work.items()}
        result = bench.compare(f"{label}, {length:,} kernels", contenders, count=length, unit="kernel")
    bench.ratio(f"{label}: time over the pyopencl loop", result.speedup("pyopencl", over="taskgraph"), at_most=1)
