"""OpenCL through taskgraph against careful hand-written pyopencl, with the same kernels on the same device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import taskgraph as tg
from benchmarks.harness import Bench, Contender, expect_close, section, timed
from benchmarks.harness.opencl import setups
from benchmarks.workloads import opencl_stages as stages


def _checked(work: Callable[[], object], output: NDArray[Any], expected: NDArray[Any]) -> Contender:
    def check(_: object) -> None:
        for actual, wanted in zip(output, expected, strict=True):
            expect_close(actual, wanted)

    return timed(work, reset=lambda: output.fill(np.nan), check=check)


@section
def pipeline(bench: Bench) -> None:
    """Frames go up, through a blur and a tone curve, and back, in one graph: against pyopencl with several queues."""
    found = list(setups(bench))
    if not found:
        return
    from benchmarks.peers import pyopencl_by_hand as by_hand

    # Thumbnails have no target: they show the cost of a task, which `solvers` is judged on.
    cases = [(8, 1080, 1920, 1.1), (32, 512, 512, 1.1), (64, 128, 128, None)]
    for count, height, width, target in bench.size(cases, quick=[(7, 20, 64, 1.1)]):
        frames = np.random.default_rng(0).random((count, height, width), dtype=np.float32)
        results = np.empty_like(frames)
        expected = np.stack([stages.tone(stages.blur(frame)) for frame in frames])
        g = tg.Graph("pipeline")
        for frame, result in zip(frames, results, strict=True):
            g.add(stages.tone, g.add(stages.blur, frame, on="gpu"), result, on="gpu")
        for setup in found:
            peer = (by_hand.InPlace if setup.in_place else by_hand.Pipeline)(setup.device, frames, results)
            case = f"{setup.label}, {count} frames of {width}x{height}"
            with tg.Runtime(setup.executor()) as rt:
                work = {"taskgraph": partial(rt.run, g), "pyopencl": peer}
                contenders = {name: _checked(each, results, expected) for name, each in work.items()}
                result = bench.compare(case, contenders, count=count, unit="frame", rounds=9)
            bench.ratio(f"{case}: time over pyopencl's", result.speedup("pyopencl", over="taskgraph"), at_most=target)
