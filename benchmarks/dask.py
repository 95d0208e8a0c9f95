"""Dask collections on our scheduler, against Dask's threaded one. Optimising Dask's graph is on both clocks."""

import tracemalloc
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import taskgraph as tg
from benchmarks.harness import WORKERS, Bench, Missing, WrongResult, geometric_mean, section, timed
from benchmarks.harness.figures import Samples

_NO_DASK = Missing("install it with `pip install 'dask[array]'`")
Compute = Callable[[], Any]


def _workloads(blocks: int, side: int) -> dict[str, tuple[Any, ...]]:
    """Arrays of `blocks` by `blocks` chunks, each `side` by `side`."""
    import dask.array as da

    rng = da.random.default_rng(0)
    u, v = (rng.random((blocks * side, blocks * side), chunks=side) for _ in range(2))
    return {
        "transpose": ((u + u.T).sum(),),
        "anomaly": ((u - u.mean(axis=0)).std(),),
        "shared inputs": ((u * u).mean(), (v * v).mean(), (u * v).mean()),
        "overlap": (u.map_overlap(partial(np.roll, shift=1, axis=0), depth=1, boundary="none").sum(),),
    }


def _schedulers(outputs: tuple[Any, ...]) -> dict[str, Compute]:
    import dask

    compute = partial(dask.compute, *outputs, num_workers=WORKERS)
    return {"taskgraph": partial(compute, scheduler=tg.dask_get), "Dask": partial(compute, scheduler="threads")}


def _expect_close(actual: Any, expected: Any) -> None:
    if not np.allclose(actual, expected, rtol=1e-12):
        raise WrongResult(f"got {actual}, expected {expected}")


def _race(bench: Bench, blocks: int, side: int, at_least: float) -> None:
    label = "speed of taskgraph over Dask, geometric mean"
    if not find_spec("dask"):
        return bench.ratio(label, _NO_DASK, at_least=at_least)
    bench.note(f"{blocks} x {blocks} chunks of {side} x {side} float64, {WORKERS} workers")
    for name, outputs in _workloads(blocks, side).items():
        schedulers = _schedulers(outputs)
        check = partial(_expect_close, expected=schedulers["Dask"]())
        bench.compare(name, {who: timed(compute, check=check) for who, compute in schedulers.items()}, rounds=3)
    bench.ratio(
        label, geometric_mean(each.speedup("taskgraph", "Dask") for each in bench.comparisons), at_least=at_least
    )


@section
def small(bench: Bench) -> None:
    """Many small chunks, where the scheduler is most of the time."""
    _race(bench, bench.size(20, quick=2), 10, at_least=1.8)


@section
def large(bench: Bench) -> None:
    """Large chunks, where it is almost none."""
    _race(bench, *bench.size((6, 1000), quick=(2, 20)), at_least=1)


def _peak_bytes(compute: Compute) -> int:
    tracemalloc.start()
    try:
        compute()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@section
def memory(bench: Bench) -> None:
    """The most memory that Python and NumPy held at once."""
    blocks, side = bench.size((8, 400), quick=(2, 20))
    if not find_spec("dask"):
        return bench.ratio("peak memory over Dask's", _NO_DASK, at_most=1)
    bench.note(f"{blocks} x {blocks} chunks of {side} x {side} float64, {WORKERS} workers")
    for name, outputs in _workloads(blocks, side).items():
        ours, theirs = _schedulers(outputs).values()
        _expect_close(ours(), theirs())
        peaks = [(_peak_bytes(ours), _peak_bytes(theirs)) for _ in range(bench.size(3, quick=1))]
        bench.note(f"{name}: {' against '.join(f'{peak / 2**20:.1f} MiB' for peak in np.median(peaks, axis=0))}")
        bench.ratio(f"{name}: peak memory over Dask's", Samples(tuple(a / b for a, b in peaks)), at_most=1)
