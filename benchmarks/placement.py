"""Placement with no hints against placement by hand, and simulated makespans against live ones.

The devices are simulated, except where a case names OpenCL or one of its drivers.
Learned costs start empty, and are not saved.
"""

import contextlib
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import taskgraph as tg
from benchmarks.harness import WORKERS, Bench, Contender, Samples, expect_close, expect_equal, section, timed
from benchmarks.harness.opencl import setups
from benchmarks.workloads.cholesky import tiled_cholesky
from benchmarks.workloads.paced import paced, pipeline
from examples import heat, image_stream, large_gemm, mixed_mlp
from executors import CPUExecutor, DSPExecutor, FPGAExecutor, NPUExecutor, opencl
from taskgraph.cli.demo.samples import make_samples

KINDS = ("cpu", "npu")


@contextlib.contextmanager
def _runtime(*executors: Any, **options: Any) -> Iterator[tg.Runtime]:
    before = os.environ.get("TASKGRAPH_CACHE_DIR")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TASKGRAPH_CACHE_DIR"] = folder
        try:
            with tg.Runtime(CPUExecutor(threads=WORKERS), *executors, **options) as rt:
                yield rt
        finally:
            os.environ["TASKGRAPH_CACHE_DIR"] = before or ""
            if before is None:
                del os.environ["TASKGRAPH_CACHE_DIR"]


def _running(rt: tg.Runtime, stages: Sequence[Any], items: Sequence[Any], hand: Any = None) -> Contender:
    g, chains = pipeline(stages, items, lambda stage, item: hand and hand[stage, item.size])

    def check(run: tg.Run) -> None:
        for item, chain in zip(items, chains, strict=True):
            expect_equal(run[chain[-1]], item + len(stages))

    return timed(partial(rt.run, g), check=check)


def _against_the_best(
    bench: Bench, case: str, auto: Contender, by_hand: Sequence[Contender], target: float, rounds: int
) -> None:
    third = [auto() for _ in range(3)][-1]
    best = min(by_hand, key=lambda run: min(run(), run()))
    result = bench.compare(case, {"auto": auto, "the best by hand": best}, rounds=rounds)
    bench.ratio(f"{case}: time over the best by hand", result.speedup("the best by hand", "auto"), at_most=target)
    first = Samples((third / result.seconds["the best by hand"].median,))
    bench.ratio(f"{case}: the same, in the third run", first, at_most=target)


@section
def live(bench: Bench) -> None:
    """No hints, from the third run on, against the best device by hand for each operator and size (simulated NPU)."""
    ms = bench.size(1e-3, quick=1e-5)
    small, large = (np.arange(size, dtype=np.float32) for size in (1 << 12, 1 << 18))
    stages = {
        "dense": paced("dense", cpu=40 * ms, npu=8 * ms),
        "branchy": paced("branchy", cpu=8 * ms, npu=24 * ms),
        "sized": paced("sized", cpu=(ms, 30 * ms), npu=(6 * ms, 2 * ms)),
        "even": paced("even", cpu=20 * ms, npu=10 * ms),
    }
    cases = {  # the stages, the items, the link, and the most that auto may take
        "one item, by operator": (["dense", "branchy", "dense"], [small], {}, 1.1),
        "six items, by operator": (["dense", "branchy"], [small] * 6, {}, 1.1),
        "by size": (["sized"], [large] * 4 + [small] * 8, {}, 1.1),
        "a very slow link": (["dense"], [large] * 2, {"bandwidth": bench.size(1e7, quick=1e9)}, 1.1),
        "two devices beat either": (["even"], [small] * 12, {}, 0.7),
    }
    for case, (names, items, link, target) in cases.items():
        ops, items = [stages[name] for name in names], [item.copy() for item in items]
        with _runtime(NPUExecutor(**link)) as rt, _runtime(NPUExecutor(**link), policy="eager") as other:
            choices = list(dict.fromkeys((op, item.size) for op in ops for item in items))
            hands = [dict(zip(choices, kinds, strict=True)) for kinds in itertools.product(KINDS, repeat=len(choices))]
            by_hand = [_running(other, ops, items, hand) for hand in hands]
            _against_the_best(bench, f"simulated: {case}", _running(rt, ops, items), by_hand, target, rounds=3)


def _products(count: int, side: int, rt: tg.Runtime, on: str | None) -> Contender:
    a, b = np.random.default_rng(0).random((2, side, side), np.float32)
    g, products, expected = tg.Graph("products"), np.empty((count, side, side), np.float32), a @ b
    for product in products:
        g.add(tg.ops.matmul, a, b, product, on=on)

    def check(_: object) -> None:
        for product in products:
            expect_close(product, expected, 1e-3)

    return timed(partial(rt.run, g), reset=partial(products.fill, 0), check=check)


def _factoring(n: int, tile: int, rt: tg.Runtime, on: str | None) -> Contender:
    original = np.random.default_rng(0).random((n, n))
    original += original.T + n * np.eye(n)
    matrix, expected = original.copy(), np.linalg.cholesky(original)
    return timed(
        partial(rt.run, tiled_cholesky(matrix, tile, on)),
        reset=partial(np.copyto, matrix, original),
        check=lambda _: expect_close(np.tril(matrix), expected, 1e-9),
    )


@section
def settled(bench: Bench) -> None:
    """Short tasks with no hints, from the third run on, against the better of the CPU and an OpenCL device."""
    count, side = bench.size((64, 384), quick=(3, 16))
    n, tile = bench.size((1536, 128), quick=(48, 16))
    cases = {
        f"{count} products of about 1 ms": partial(_products, count, side),
        "tiled Cholesky": partial(_factoring, n, tile),
    }
    for setup, (case, running) in itertools.product(setups(bench), cases.items()):
        with _runtime(setup.executor()) as rt, _runtime(setup.executor(), policy="eager") as other:
            by_hand = [running(other, kind) for kind in ("cpu", "gpu")]
            _against_the_best(bench, f"{setup.label}: {case}", running(rt, None), by_hand, 1.15, rounds=7)


@section
def merging(bench: Bench) -> None:
    """Tiny tasks behind a simulated link with 2 ms of latency, against the least that separate copies would take."""
    count, latency = bench.size((400, 2e-3), quick=(8, 5e-4))
    x = np.random.default_rng(0).standard_normal((count, 64), np.float32)
    g, y = tg.Graph(), np.empty_like(x)
    for source, target in zip(x, y, strict=True):
        g.add(tg.ops.relu, source, target, on="dsp")
    with _runtime(DSPExecutor(latency=latency)) as rt:
        merged = timed(partial(rt.run, g), reset=partial(y.fill, -1), check=lambda _: expect_equal(y, np.maximum(x, 0)))
        separate = count * latency / min(4, DSPExecutor.profile.channels)
        contenders = {"merged": merged, "separate (calculated)": lambda: separate}
        result = bench.compare("simulated DSP", contenders, count=count, unit="task", rounds=5)
    bench.ratio("simulated: speed over separate copies", result.speedup("merged", "separate (calculated)"))


def _examples(bench: Bench, scratch: Path) -> Iterator[tuple[str, tg.Graph, Any, Callable[[], list[Any]]]]:
    """Each one's name, graph, inputs and devices."""
    random = np.random.default_rng(0)
    (source,) = make_samples(scratch / "in", 1, *bench.size((960, 1280), quick=(24, 32)))
    files = {"source": source, "target": scratch / "out.png"}
    yield "a photo, simulated FPGA", image_stream.pipeline("fpga"), files, lambda: [FPGAExecutor()]

    n, tile = bench.size((1536, 256), quick=(32, 16))
    a, b = random.standard_normal((2, n, n), np.float32)
    product = large_gemm.gemm(a, b, np.empty_like(a), tile, "fpga")
    yield "a product, simulated FPGA", product, None, lambda: [FPGAExecutor(bandwidth=200e6)]

    plate = random.random((bench.size(2050, quick=34),) * 2, np.float32)
    yield "heat, CPU", heat.heat(plate, plate.copy(), 8, 6, "cpu"), None, list
    yield "heat, simulated FPGA", heat.heat(plate, plate.copy(), 4, 6, "fpga"), None, lambda: [FPGAExecutor()]

    if opencl.discover():
        rows, inputs, hidden = bench.size((1024, 512, 256), quick=(4, 16, 16))
        network = mixed_mlp.network(*mixed_mlp.random_weights(random, inputs, hidden, classes=10))
        batch = {"batch": random.random((rows, inputs), np.float32)}
        devices = lambda: [NPUExecutor(bandwidth=50e6), opencl.OpenCLExecutor(streams=2)]  # noqa: E731
        yield "a network, simulated NPU and OpenCL", network, batch, devices

    with contextlib.suppress(ImportError):  # it needs SciPy
        from examples import cholesky

        n = bench.size(2048, quick=64)
        yield "Cholesky, CPU", cholesky.cholesky(np.eye(n), n // bench.size(16, quick=2)), None, list


@section
def forecasts(bench: Bench) -> None:
    """The examples' pipelines, each simulated from its earlier runs and then run again."""
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1):
        for name, graph, inputs, devices in _examples(bench, Path(scratch)):
            with _runtime(*devices(), trace=True) as rt:
                rt.run(graph, inputs)
                simulated, taken = [], []
                for _ in range(1 + bench.size(5, quick=1)):
                    simulated.append(tg.simulate(graph, rt.machine).makespan)
                    start = time.perf_counter()
                    rt.run(graph, inputs)
                    taken.append(time.perf_counter() - start)
            medians = {"live": statistics.median(taken[1:]), "simulated": statistics.median(simulated[1:])}
            result = bench.compare(name, {label: seconds.__float__ for label, seconds in medians.items()}, rounds=1)
            bench.ratio(
                f"{name}: simulated over live", result.speedup("live", "simulated"), at_least=0.85, at_most=1.15
            )
