"""Tasks in worker processes, against `ProcessPoolExecutor`, joblib and Dask's processes. All are warm."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import taskgraph as tg
from benchmarks.harness import WORKERS, Bench, Contender, Missing, expect_equal, section, timed
from benchmarks.workloads.pure_python import count_to, turns_for
from executors.process import ProcessExecutor, shared_empty

POOL = "ProcessPoolExecutor"
Map = Callable[[], Sequence[Any]]


class _Pools:
    def __init__(self, runtime: tg.Runtime, pool: ProcessPoolExecutor, joblib: Any) -> None:
        self.runtime, self.pool, self._joblib = runtime, pool, joblib

    def ours(self, function: Callable[..., Any], items: Sequence[Any]) -> Callable[[], Any]:
        """The graph is built off the clock. The result is a function that lists the values."""
        graph = tg.Graph()
        tasks = [graph.add(function, item, on="process") for item in items]
        return lambda: partial(map, self.runtime.run(graph).__getitem__, tasks)

    def peers(self, function: Callable[..., Any], items: Sequence[Any]) -> dict[str, Map | Missing]:
        peers: dict[str, Map | Missing] = {
            POOL: lambda: list(self.pool.map(function, items)),
            "joblib": Missing("install it with `pip install joblib`"),
            "Dask": Missing("install it with `pip install dask`"),
        }
        if self._joblib is not None:
            peers["joblib"] = lambda: self._joblib([(function, (item,), {}) for item in items])
        if find_spec("dask"):
            from dask.multiprocessing import get

            graph = {f"task-{index}": (function, item) for index, item in enumerate(items)}
            peers["Dask"] = lambda: get(graph, list(graph), pool=self.pool, chunksize=1 + len(items) // 64)
        return peers

    def contenders(
        self, function: Callable[..., Any], items: Sequence[Any], repeats: int = 1, **others: Map
    ) -> dict[str, Contender | Missing]:
        check = partial(expect_equal, expected=[function(item) for item in items])
        contenders: dict[str, Contender | Missing] = {
            "taskgraph": timed(self.ours(function, items), check=lambda values: check(list(values())), repeats=repeats)
        }
        for name, work in (self.peers(function, items) | others).items():
            contenders[name] = work if isinstance(work, Missing) else timed(work, check=check, repeats=repeats)
        return contenders


@contextlib.contextmanager
def _pools(bench: Bench) -> Iterator[_Pools]:
    """A quick run leaves joblib out: its workers stay until the program ends."""
    with contextlib.ExitStack() as stack:
        runtime = stack.enter_context(tg.Runtime(ProcessExecutor(WORKERS)))
        pool = stack.enter_context(ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")))
        joblib = None
        if find_spec("joblib") and not bench.quick:
            from joblib import Parallel

            joblib = stack.enter_context(Parallel(WORKERS))
        bench.note(f"{WORKERS} worker processes each; Dask uses the standard pool's")
        yield _Pools(runtime, pool, joblib)


@section
def scaling(bench: Bench) -> None:
    """Pure Python tasks of 10 ms, which hold the GIL."""
    items = [turns_for(0.01)] * bench.size(100, quick=2)
    with _pools(bench) as pools:
        contenders = pools.contenders(count_to, items, loop=lambda: [count_to(item) for item in items])
        result = bench.compare("10 ms tasks", contenders, count=len(items), unit="task", rounds=5)
    bench.ratio("speed over a loop", result.speedup("taskgraph", "loop"), at_least=1.7)


@section
def round_trip(bench: Bench) -> None:
    """One task that does next to nothing, from the call to its result."""
    with _pools(bench) as pools:
        contenders = pools.contenders(abs, [-1], bench.size(100, quick=2))
        result = bench.compare("one task", contenders)
    bench.ratio("speed over the standard pool", result.speedup("taskgraph", POOL), at_least=4)


@section
def arrays(bench: Bench) -> None:
    """A task that takes an array of 8 MiB and returns another."""
    x = np.arange(bench.size(1 << 20, quick=1 << 13), dtype=np.float64)
    source, target = shared_empty(x.shape), shared_empty(x.shape)
    source[:] = x
    graph = tg.Graph()
    graph.add(np.negative, source, tg.write(target), on="process")
    with _pools(bench) as pools:
        contenders = pools.contenders(np.negative, [x], bench.size(3, quick=1))
        contenders["taskgraph, shared_empty"] = timed(
            partial(pools.runtime.run, graph), reset=partial(target.fill, 0), check=lambda _: expect_equal(target, -x)
        )
        result = bench.compare("8 MiB each way", contenders)
    bench.ratio("speed over the standard pool", result.speedup("taskgraph", POOL), at_least=8)


@section
def tiny(bench: Bench) -> None:
    """10,000 tiny tasks, against `map` with the best of several chunk sizes."""
    count = bench.size(10_000, quick=40)
    cases = {"abs(i)": (abs, range(count)), "10 µs of Python": (count_to, [turns_for(1e-5)] * count)}
    with _pools(bench) as pools:
        for case, (function, items) in cases.items():
            chunked = {
                f"map, chunksize={size}": partial(_chunked, pools.pool, function, items, size)
                for size in (count // 40, count // 8, count // WORKERS)
            }
            contenders = pools.contenders(function, items, **chunked)
            del contenders[POOL]  # with no chunks it takes seconds
            result = bench.compare(case, contenders, count=count, unit="task", rounds=5)
            best = min(chunked, key=lambda name: result.seconds[name].median)  # type: ignore[union-attr]
            bench.ratio(f"{case}: time over the best chunked map", result.speedup(best, "taskgraph"), at_most=2)


def _chunked(pool: ProcessPoolExecutor, function: Callable[..., Any], items: Sequence[Any], size: int) -> list[Any]:
    return list(pool.map(function, items, chunksize=size))
