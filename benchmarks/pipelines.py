"""The pipelines in `examples/`, each against what its user would otherwise do. The code timed is the examples' own."""

import dataclasses
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import taskgraph as tg
from benchmarks.harness import WORKERS, Bench, Contender, Missing, Samples, WrongResult, section, timed
from examples import custom_operator, heat, image_stream, large_gemm, mixed_mlp
from executors import CPUExecutor, FPGAExecutor, NPUExecutor, opencl
from taskgraph.cli.demo.images import agree, decode, encode, load, result_names, store
from taskgraph.cli.demo.samples import make_samples

_BLAS_SPIN_SECONDS = 0.2  # OpenBLAS's threads spin after a call, and would take a core from the next contender


def _expect_close(actual: Any, expected: Any, atol: float) -> None:
    if not (error := np.abs(actual - expected).max()) <= atol:
        raise WrongResult(f"off by {error}, with {atol} allowed")


def _host_bytes(run: tg.Run) -> int:
    return sum(span.nbytes for span in run.trace.spans if span.kind in ("h2d", "d2h"))


def _opencl(bench: Bench) -> tuple[Any, str] | None:
    """The best device and what to call it, or None once its absence has been reported."""
    for executor in opencl.discover():
        return executor, "OpenCL on a CPU" if executor.describe().emulated else "OpenCL"
    bench.compare("OpenCL", {"an OpenCL device": Missing(opencl.INSTALL_HINT)})
    return None


@section
def images(bench: Bench) -> None:
    """A stream of photos, from file to file, against the same stages in a loop."""
    count, height, width = bench.size((16, 480, 640), quick=(2, 24, 32))
    host = CPUExecutor(threads=WORKERS)

    def compiled(op: Any, image: Any) -> Any:
        out = np.empty_like(image)
        host.kernel(op, (image, out))(image, out)
        return out

    with tempfile.TemporaryDirectory() as scratch, tg.Runtime(host) as rt:
        sources = make_samples(Path(scratch, "in"), count, height, width)
        names, output, expected = result_names(sources), Path(scratch, "out"), Path(scratch, "expected")

        def loop(apply: Callable[[Any, Any], Any], folder: Path) -> None:
            for source, name in zip(sources, names, strict=True):
                pixels, extras = decode(load(source))
                store(encode(apply(tg.ops.enhance, apply(tg.ops.denoise, pixels)), extras), folder / name)

        def check(failures: Any) -> None:
            if failures or not all(agree(output / name, expected / name) for name in names):
                raise WrongResult(f"the images differ from NumPy's: {failures}")
            for name in names:
                (output / name).unlink()

        output.mkdir()
        expected.mkdir()
        with_numpy = partial(loop, lambda op, image: op(image))
        with_numpy(expected)
        ours = timed(lambda: list(image_stream.process(rt, sources, output)), check=check)
        peers = [
            ("our compiled stages, serially", partial(loop, compiled, output), 5, 1.7),
            ("NumPy and Pillow", partial(with_numpy, output), 1, None),  # far slower, so it gets fewer rounds
        ]
        for peer, work, rounds, target in peers:
            contenders = {"taskgraph": ours, peer: timed(work, check=check)}
            case = f"{count} photos of {width} x {height}"
            result = bench.compare(case, contenders, count=count, unit="image", rounds=rounds)
            bench.ratio(f"speed over {peer}", result.speedup("taskgraph", peer), at_least=target)


@section
def gemm(bench: Bench) -> None:
    """A product with ten times a simulated device's memory, where a tile takes twice as long to make as to copy."""
    n, tile, tile_seconds = bench.size((2048, 128, 6e-3), quick=(64, 4, 1e-6))
    a, b = np.random.default_rng(0).standard_normal((2, n, n), np.float32)
    with threadpool_limits(1):
        c, expected = np.empty_like(a), a @ b
    graph, tiles = large_gemm.gemm(a, b, c, tile, on="fpga"), (n // tile) ** 2
    link = {"memory": 3 * a.nbytes // 10, "bandwidth": a[:tile].nbytes / (tile_seconds / 2)}
    bench.note(f"{n} x {n} float32, {link['memory']:,} bytes on the device, {link['bandwidth'] / 1e6:.0f} MB/s")

    class Device(FPGAExecutor):
        profile = dataclasses.replace(FPGAExecutor.profile, compute_units=1, kernel_seconds=lambda _: tile_seconds)

    hidden: list[float] = []

    def check(run: tg.Run) -> None:
        _expect_close(c, expected, 1e-6 * n)

    def overlapped() -> float:
        """All of the run's time that isn't computing counts as copying that wasn't hidden."""
        runs: list[tg.Run] = []
        seconds = timed(lambda: four.run(graph), reset=partial(c.fill, np.nan), check=runs.append)()
        check(runs[0])
        spans = runs[0].trace.spans
        computing = sum(span.end_ns - span.start_ns for span in spans if span.kind == "compute") / 1e9
        hidden.append(1 - (seconds - computing) / (_host_bytes(runs[0]) / link["bandwidth"]))
        return seconds

    with (
        threadpool_limits(1),
        tg.Runtime(Device(streams=4, **link), trace=True) as four,
        tg.Runtime(Device(streams=1, **link), trace=True) as one,
    ):
        in_turn = timed(lambda: one.run(graph), reset=partial(c.fill, np.nan), check=check)
        contenders = {"streams=4": overlapped, "streams=1": in_turn}
        result = bench.compare("simulated device", contenders, count=tiles, unit="tile", rounds=3)
    bench.ratio("simulated: share of the copy time that is hidden", Samples(tuple(hidden[1:])), at_least=0.9)
    bench.ratio("simulated: speed of streams=4 over streams=1", result.speedup("streams=4", "streams=1"))


@section
def cholesky(bench: Bench) -> None:
    """Tiled Cholesky, building included. The loop and Dask call the same kernels on the same views."""
    try:
        import dask.threaded
        import scipy.linalg
        from dask.task_spec import Task, TaskRef

        from examples import cholesky as example
    except ImportError as error:
        bench.compare("Cholesky", {"SciPy and Dask": Missing(str(error))})
        return
    n, size = bench.size((4096, 128), quick=(100, 32))
    rng = np.random.default_rng(0)
    original = rng.random((n, n))
    original += original.T + n * np.eye(n)
    matrix, probe = original.copy(), rng.standard_normal(n)
    expected = original @ probe

    def serially() -> None:
        for function, *tiles in example.steps(matrix, size):
            function(*tiles)

    def on_dask() -> None:
        """In place, which spares Dask the copies that pure tasks would make."""
        graph: dict[int, Any] = {}
        writer: dict[int, int] = {}
        for key, (function, *tiles) in enumerate(example.steps(matrix, size)):
            after = [TaskRef(writer[id(tile)]) for tile in tiles if id(tile) in writer]
            graph[key] = Task(key, partial(_call, function, tiles), *after)
            writer[id(tiles[-1])] = key
        dask.threaded.get(graph, len(graph) - 1, num_workers=WORKERS)

    def check(result: Any) -> None:
        lower = np.tril(matrix)
        _expect_close(lower @ (probe @ lower), expected, 1e-12 * n)

    def contender(work: Callable[[], Any], blas_threads: int) -> Contender:
        def once() -> float:
            time.sleep(bench.size(_BLAS_SPIN_SECONDS, quick=0))
            with threadpool_limits(blas_threads):
                return timed(work, reset=partial(np.copyto, matrix, original), check=check)()

        return once

    with tg.Runtime(CPUExecutor(threads=WORKERS)) as rt:
        whole = partial(scipy.linalg.cho_factor, matrix.T, overwrite_a=True, check_finite=False)
        contenders = {
            "taskgraph": contender(lambda: rt.run(example.cholesky(matrix, size)), 1),
            "a serial loop": contender(serially, 1),
            "Dask": contender(on_dask, 1),
            "SciPy": contender(whole, WORKERS),
        }
        result = bench.compare(f"n = {n}, tiles of {size}", contenders, rounds=5)
    for peer, target in ("a serial loop", 1.5), ("Dask", 1), ("SciPy", 1):
        bench.ratio(f"speed over {peer}", result.speedup("taskgraph", peer), at_least=target)


def _call(function: Callable[..., None], tiles: list[Any], *after: None) -> None:
    function(*tiles)


@section
def stencil(bench: Bench) -> None:
    """Heat in strips with halos, on the CPU and on OpenCL, against NumPy."""
    side, strips, steps = bench.size((2050, 8, 20), quick=(34, 2, 2))
    start = np.random.default_rng(0).random((side, side), np.float32)
    plate, spare, expected = start.copy(), start.copy(), heat.with_numpy(start, steps)
    device = _opencl(bench)
    reset = partial(np.copyto, plate, start)

    # With streams= the device gets copies, even where it shares the host's memory.
    devices = [opencl.OpenCLExecutor(streams=2)] if device else []
    with tg.Runtime(CPUExecutor(threads=WORKERS), *devices, trace=True) as rt:
        places = {"taskgraph, CPU": "cpu"} | ({f"taskgraph, {device[1]}": "gpu"} if device else {})
        graphs = {name: heat.heat(plate, spare, strips, steps, on) for name, on in places.items()}
        contenders = {
            name: timed(partial(rt.run, graph), reset=reset, check=lambda _: _expect_close(plate, expected, 1e-5))
            for name, graph in graphs.items()
        }
        contenders["NumPy"] = timed(
            partial(heat.with_numpy, start, steps), check=lambda result: _expect_close(result, expected, 0)
        )
        result = bench.compare(f"{side} x {side}, {strips} strips", contenders, count=steps, unit="step", rounds=5)
        for name in graphs:
            bench.ratio(f"{name}: speed over NumPy", result.speedup(name, "NumPy"))
        if device:
            moved = _host_bytes(rt.run(graphs[f"taskgraph, {device[1]}"])) / plate.nbytes
            # The plate goes up once, and it and the spare come back once.
            bench.ratio(f"plates moved through the host in {steps} steps", Samples((moved,)), at_most=3.5)


@section
def mlp(bench: Bench) -> None:
    """A network over the CPU, a simulated NPU and OpenCL, with float16 activations and with float32 ones."""
    if (device := _opencl(bench)) is None:
        return
    count, rows, inputs, hidden = bench.size((8, 256, 512, 256), quick=(2, 4, 16, 16))
    batches = [{"batch": batch} for batch in np.random.default_rng(0).random((count, rows, inputs), np.float32)]
    half = mixed_mlp.random_weights(np.random.default_rng(1), inputs, hidden, classes=10)
    single = [array.astype(np.float32) for array in half]
    expected = np.stack([mixed_mlp.with_numpy(item["batch"], *half) for item in batches])
    moved = {}

    def contender(name: str, weights: Any, atol: float) -> Contender:
        graph = mixed_mlp.network(*weights)

        def check(runs: list[tg.Run]) -> None:
            _expect_close(np.stack([run["probabilities"] for run in runs]), expected, atol)
            moved[name] = sum(map(_host_bytes, runs))

        return timed(lambda: list(rt.stream(graph, batches)), check=check)

    npu = NPUExecutor(bandwidth=50e6)
    bench.note("the simulated NPU's link carries 50 MB/s each way, so that copies count")
    with tg.Runtime(npu, opencl.OpenCLExecutor(streams=2), trace=True) as rt, rt.resident(*half, *single):
        contenders = {"float16": contender("float16", half, 2e-3), "float32": contender("float32", single, 1e-5)}
        result = bench.compare(f"simulated NPU and {device[1]}", contenders, count=count, unit="batch", rounds=5)
    bench.ratio("simulated: speed of float16 over float32", result.speedup("float16", "float32"))
    bench.ratio("bytes copied, float16 over float32", Samples((moved["float16"] / moved["float32"],)), at_most=0.51)


@section
def custom(bench: Bench) -> None:
    """An operator's verified kernels against its NumPy prototype, one task at a time, copies included."""
    op = custom_operator.rms_norm
    x = np.random.default_rng(0).standard_normal(bench.size((4096, 1024), quick=(3, 70)), np.float32)
    out, expected = np.empty_like(x), op(x, 1e-6)
    device = _opencl(bench)
    contender = partial(timed, reset=partial(out.fill, np.nan), check=lambda _: _expect_close(out, expected, 1e-5))
    with tg.Runtime(CPUExecutor(threads=WORKERS), *(device[:1] if device else ())) as rt:
        contenders = {}
        for name, on in ({"numba": "cpu"} | ({device[1]: "gpu"} if device else {})).items():
            graph = tg.Graph(name)
            graph.add(op, x, 1e-6, out, on=on)
            contenders[name] = contender(partial(rt.run, graph))
        kernels = list(contenders)
        contenders["the prototype"] = contender(partial(op, x, 1e-6, out))
        result = bench.compare(f"rms_norm of {x.shape[0]} x {x.shape[1]}", contenders)
    for name in kernels:
        bench.ratio(f"{name}: speed over the prototype", result.speedup(name, "the prototype"))
