"""The simulated NPU: how near its model comes to published times, what it shows, and what simulating costs.

The kernels are those of the examples. Every time here but the last section's is simulated, and the same on any machine.
"""

import runpy
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import taskgraph as tg
from benchmarks.harness import Bench, Comparison, Samples, expect_equal, section, timed
from executors import NPUExecutor, npu

ELEMENTS = 8192 * 8192
PUBLISHED_MICROSECONDS = {
    "scalar loop, one core": 1_239_689,
    "vector, one core": 6_910,
    "48 cores": 306.6,
    "larger copies": 268.5,
    "double buffering": 264.0,
}


@cache
def example(name: str) -> dict[str, Any]:
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"npu_{name}.py"))


def add_microseconds(elements: int) -> dict[str, float]:
    """Each version's time for the published size. That for a smaller size is scaled up, all but its launch."""
    kernels, launch = example("add"), npu.CHIPS["910B1"].launch_seconds
    x, y = (np.resize(row, elements) for row in np.random.default_rng(0).random((2, 10_007)).astype(np.float16))
    expected, z = x + y, np.zeros_like(x)

    def scaled(kernel: npu.Kernel, n: int, *tiling: int, cores: int = 1) -> float:
        z[:n] = 0
        timing = kernel.simulate(x[:n], y[:n], z[:n], *tiling, block_dim=cores)
        expect_equal(z[:n].view(np.uint16), expected[:n].view(np.uint16))
        return (launch + (timing.seconds - launch) * ELEMENTS / n) * 1e6

    times = {"scalar loop, one core": scaled(kernels["scalar_add"], 1024)}
    for name, (tile, buffers, cores) in kernels["VERSIONS"].items():
        times[name] = scaled(kernels["vector_add"], elements, tile, buffers, cores=cores)
    return times


def _side_by_side(bench: Bench, case: str, seconds: dict[str, float]) -> Comparison:
    """Times that come from a model or a table, and so need only one round."""
    return bench.compare(
        case, {name: partial(float, value) for name, value in seconds.items()}, unit="kernel", rounds=1
    )


@section
def calibration(bench: Bench) -> None:
    """Adding two 8192 x 8192 arrays of halves on the simulated 910B1, against published times."""
    times = add_microseconds(bench.size(ELEMENTS, quick=1 << 16))
    bench.note("the scalar loop is extrapolated from 1,024 elements; three parameters were fitted to these five times")
    for name, published in PUBLISHED_MICROSECONDS.items():
        result = _side_by_side(bench, name, {"simulated": times[name] / 1e6, "published": published / 1e6})
        error = result.speedup("published", over="simulated")
        bench.ratio(f"{name}: simulated time over published", error, at_least=0.75, at_most=1.25)
    gain = Samples((times["larger copies"] / times["double buffering"],))
    bench.ratio("memory-bound add: simulated speed of two buffers over one", gain, at_least=0.95, at_most=1.05)


@section
def overlap(bench: Bench) -> None:
    """What overlap inside a core gains, in simulated time."""
    for name, versions, target in (
        ("double_buffering", {"one buffer": 1, "two buffers": 2}, 1.7),
        ("softmax", {"one row": 1, "two rows": 2}, 1.01),
        ("scalar_overlap", {"in turn": False, "hidden": True}, None),
    ):
        case, (plain, better) = name.replace("_", " "), versions
        seconds = {f"{version} (simulated)": example(name)["simulate"](x).seconds for version, x in versions.items()}
        gain = _side_by_side(bench, case, seconds).speedup(f"{better} (simulated)", over=f"{plain} (simulated)")
        bench.ratio(f"{case}: simulated speed of {better} over {plain}", gain, at_least=target)


@section
def simulating(bench: Bench) -> None:
    """The host's own time to simulate an add of a million floats."""
    x, y = np.random.default_rng(0).random((2, bench.size(1_000_000, quick=10_000)), np.float32)
    expected, z, g = x + y, np.empty_like(x), tg.Graph()
    g.add(tg.ops.add, x, y, z, on="npu")
    kernel, cores = example("add")["vector_add"], npu.CHIPS["910B1"].vector_cores
    checks: dict[str, Any] = {"reset": lambda: z.fill(0), "check": lambda _: expect_equal(z, expected)}
    with tg.Runtime(NPUExecutor()) as rt:
        contenders = {
            "NumPy": timed(lambda: np.add(x, y, out=z), **checks),
            "a user's kernel, simulated with all checks": timed(
                lambda: kernel.simulate(x, y, z, 8192, 2, block_dim=cores), **checks
            ),
            "tg.ops.add, simulated in a graph with its copies": timed(lambda: rt.run(g), **checks),
        }
        result = bench.compare("add", contenders, count=len(x), unit="element")
    for name in list(contenders)[1:]:
        bench.ratio(f"{name}: time over NumPy's", result.speedup("NumPy", over=name), at_most=100)
