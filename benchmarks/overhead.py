"""What a task costs on the CPU, over five shapes of graph, and whether a second worker halves the time."""

import hashlib
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata

import taskgraph as tg
from benchmarks.harness import WORKERS, Bench, Contender, Missing, expect_equal, geometric_mean, section, timed
from benchmarks.peers import launch
from benchmarks.peers.native import Peer
from benchmarks.workloads import values
from benchmarks.workloads.compiled import (
    Stamping,
    empty_on_peer,
    empty_on_taskgraph,
    nothing,
    send_graph,
    stamp_on_peer,
)
from benchmarks.workloads.shapes import SHAPES, Edges, Shape, Step, chain, diamond, edges_of, stencil, wavefront
from executors import CPUExecutor


def _runtime(threads: int = WORKERS) -> tg.Runtime:
    return tg.Runtime(CPUExecutor(threads=threads))


def _mean_speedup(bench: Bench, contender: str, over: str, **target: float) -> None:
    mean = geometric_mean(each.speedup(contender, over) for each in bench.comparisons)
    bench.ratio(f"speed of {contender} over {over}, geometric mean", mean, **target)


def _run_again(runtime: tg.Runtime, shape: Shape, step: Step, size: int, repeats: int = 1) -> Contender:
    graph, outputs = values.build(shape, step, size)
    expected = shape(values.combine, size)
    return timed(
        lambda: runtime.run(graph),
        check=lambda run: expect_equal([run[task] for task in outputs], expected),
        repeats=repeats,
    )


def _scaled(contender: Contender | Missing, factor: float) -> Contender | Missing:
    return contender if isinstance(contender, Missing) else lambda: contender() * factor


@section
def compiled(bench: Bench) -> None:
    """Empty compiled tasks, the graph run again, against Taskflow, oneTBB and StarPU in C++."""
    (size, starpu_size), repeats = bench.size((65_536, 4096), quick=(256, 64)), 4
    bench.note(f"{size:,} tasks ({starpu_size:,} for StarPU), {WORKERS} workers")
    with _runtime() as runtime, launch.peers(bench, *launch.RUNTIMES) as peers:
        for shape in SHAPES:
            edges, fewer = edges_of(shape, size), edges_of(shape, starpu_size)
            stamping = Stamping(edges)
            starpu = empty_on_peer(peers["StarPU"], fewer, Stamping(fewer), repeats=1)
            contenders = {
                "taskgraph": empty_on_taskgraph(runtime, edges, stamping, repeats),
                "Taskflow": empty_on_peer(peers["Taskflow"], edges, stamping, repeats),
                "oneTBB": empty_on_peer(peers["oneTBB"], edges, stamping, repeats),
                "StarPU": _scaled(starpu, edges.tasks / fewer.tasks),
            }
            bench.compare(shape.__name__, contenders, count=edges.tasks, unit="task", rounds=11)
    _mean_speedup(bench, "taskgraph", "Taskflow", at_least=3)
    for each in bench.comparisons:
        bench.ratio(f"{each.case}: speed over Taskflow", each.speedup("taskgraph", "Taskflow"), at_least=2)
    _mean_speedup(bench, "taskgraph", "oneTBB")
    _mean_speedup(bench, "taskgraph", "StarPU")


def _back_to_back(runtime: tg.Runtime, graph: tg.Graph, repeats: int, check: Callable[[tg.Run], None]) -> Contender:
    """With no check between two runs, as in the C++ peers: a gap would let the workers fall asleep."""

    def contender() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            run = runtime.run(graph)
        seconds = time.perf_counter() - start
        check(run)
        return seconds / repeats

    return contender


def _add_up(*arguments: int) -> int:
    return sum(arguments) + 1


@section
def small(bench: Bench) -> None:
    """A graph of ten tasks, run again from Python, against Taskflow in C++."""
    tasks, repeats = 10, bench.size(1000, quick=3)
    bench.note(f"{repeats:,} runs back to back, {WORKERS} workers")
    with _runtime() as runtime, launch.peers(bench, "Taskflow") as peers:

        def measure(shape: Shape) -> None:
            edges = edges_of(shape, tasks)
            stamping = Stamping(edges)
            stamping.on(runtime)()
            empty = tg.Graph("empty")
            last = empty.add_many(nothing, tasks, edges=(edges.before, edges.after))[-1]
            adding, (total,) = values.build(shape, _add_up, tasks)
            ours = {
                "compiled tasks": _back_to_back(
                    runtime, empty, repeats, lambda run: expect_equal(run.state(last), "done")
                ),
                "Python tasks": _back_to_back(
                    runtime, adding, repeats, lambda run: expect_equal([run[total]], shape(_add_up, tasks))
                ),
            }
            contenders = {f"taskgraph, {kind}": contender for kind, contender in ours.items()}
            taskflow = empty_on_peer(peers["Taskflow"], edges, stamping, repeats)
            result = bench.compare(shape.__name__, {**contenders, "Taskflow": taskflow}, rounds=11)
            for kind in ours:
                slowdown = result.speedup("Taskflow", over=f"taskgraph, {kind}")
                bench.ratio(f"{shape.__name__}, {kind}: time over Taskflow's", slowdown, at_most=1.5)

        measure(chain)
        measure(diamond)


def _passes_on_taskflow(peer: Peer | Missing, edges: Edges, stamping: Stamping, passes: int) -> Contender | Missing:
    if isinstance(peer, Missing):
        return peer
    send_graph(peer, edges)
    stamp_on_peer(peer, 0, stamping.expected)
    return lambda: float(peer.ask("repeat", passes))


@section
def repeat(bench: Bench) -> None:
    """The same ten tasks as one run of many passes, against Taskflow's run_n."""
    tasks, passes = 10, bench.size(1000, quick=3)
    bench.note(f"repeat={passes:,}, {WORKERS} workers")
    with _runtime() as runtime, launch.peers(bench, "Taskflow") as peers:

        def looping(graph: tg.Graph) -> Contender:
            return timed(lambda: runtime.run(graph, repeat=passes), check=lambda run: expect_equal(run.passes, passes))

        for shape in (chain, diamond):
            edges = edges_of(shape, tasks)
            stamping = Stamping(edges)
            stamping.check_passes(runtime, passes)
            empty = tg.Graph("empty")
            empty.add_many(nothing, tasks, edges=(edges.before, edges.after))
            contenders = {
                "taskgraph, compiled tasks": looping(empty),
                "taskgraph, Python tasks": looping(values.build(shape, _add_up, tasks)[0]),
                "Taskflow": _passes_on_taskflow(peers["Taskflow"], edges, stamping, passes),
            }
            result = bench.compare(shape.__name__, contenders, count=passes, unit="pass", rounds=21)
            for kind, target in ("compiled tasks", 1), ("Python tasks", None):  # ten Python calls outlast a C++ pass
                slowdown = result.speedup("Taskflow", over=f"taskgraph, {kind}")
                bench.ratio(f"{shape.__name__}, {kind}: time over run_n's", slowdown, at_most=target)


@section
def python(bench: Bench) -> None:
    """Python tasks that pass values, built and run, against Dask, a thread pool and a plain loop."""
    size, no_dask = bench.size(4096, quick=64), None
    try:
        bench.note(f"Dask {metadata.version('dask')}, threaded scheduler")
    except metadata.PackageNotFoundError:
        no_dask = Missing("install it with `pip install dask`")
    bench.note(f"{size:,} tasks, {WORKERS} workers")
    with _runtime() as runtime, ThreadPoolExecutor(WORKERS) as pool:
        for shape in SHAPES:
            work = (shape, values.combine, size)
            checked = partial(timed, check=partial(expect_equal, expected=shape(values.combine, size)))
            contenders = {
                "taskgraph": checked(partial(values.with_taskgraph, *work, runtime), repeats=3),
                "Dask": no_dask or checked(partial(values.with_dask, *work, WORKERS)),
                "ThreadPoolExecutor": checked(partial(values.with_pool, *work, pool)),
                "a plain loop": checked(partial(shape, values.combine, size), repeats=3),
            }
            bench.compare(shape.__name__, contenders, count=edges_of(shape, size).tasks, unit="task", rounds=5)
    _mean_speedup(bench, "taskgraph", "Dask", at_least=80)
    for each in bench.comparisons:
        bench.ratio(f"{each.case}: speed over Dask", each.speedup("taskgraph", "Dask"), at_least=50)
    _mean_speedup(bench, "taskgraph", "ThreadPoolExecutor")
    _mean_speedup(bench, "a plain loop", "taskgraph")


@section
def again(bench: Bench) -> None:
    """The same Python tasks, the graph run again, against a plain loop over the same calls."""
    size, repeats = bench.size(4096, quick=64), 5
    bench.note(f"{size:,} tasks, {WORKERS} workers")
    with _runtime() as runtime:
        for shape in SHAPES:
            loop = partial(shape, values.combine, size)
            contenders = {
                "taskgraph": _run_again(runtime, shape, values.combine, size, repeats),
                "a plain loop": timed(loop, check=partial(expect_equal, expected=loop()), repeats=repeats),
            }
            bench.compare(shape.__name__, contenders, count=edges_of(shape, size).tasks, unit="task", rounds=15)
    _mean_speedup(bench, "a plain loop", "taskgraph", at_most=3)


def _sleeping(*arguments: int) -> int:
    time.sleep(1e-3)
    return values.combine(*arguments)


def _hashing_for(seconds: float) -> Step:
    """A task that keeps a core busy with the GIL released, as hashlib does on large inputs."""
    trial = bytes(1 << 20)
    fastest = min(timeit.repeat(lambda: hashlib.sha256(trial), number=1, repeat=10))
    block = bytes(round(len(trial) * seconds / fastest))

    def hashing(*arguments: int) -> int:
        hashlib.sha256(block)
        return values.combine(*arguments)

    return hashing


@section
def parallel(bench: Bench) -> None:
    """Two workers against one, on Python tasks that release the GIL."""
    size = bench.size(256, quick=16)
    bench.note(f"{size} tasks")
    python_steps = {"sleeping": _sleeping, "hashing": _hashing_for(1e-3)}
    with _runtime(1) as one, _runtime(2) as two:
        for shape in (wavefront, stencil):
            for name, step in python_steps.items():
                on_two, on_one = (_run_again(runtime, shape, step, size) for runtime in (two, one))
                case = f"{shape.__name__}, 1 ms {name}"
                result = bench.compare(
                    case, {"2 workers": on_two, "1 worker": on_one}, count=size, unit="task", rounds=5
                )
                bench.ratio(f"{case}: speed-up", result.speedup("2 workers", over="1 worker"), at_least=1.7)
