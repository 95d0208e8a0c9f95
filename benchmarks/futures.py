"""`rt.futures()` against the standard thread pool."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

import taskgraph as tg
from benchmarks.harness import WORKERS, Bench, expect_equal, section, timed
from executors import CPUExecutor

OURS, THEIRS = "rt.futures()", "ThreadPoolExecutor"


def _next(x: int) -> int:
    return x + 1


def _submitting(pool: Executor, calls: int) -> float:
    """The workers run meanwhile, as they would for a user, but only the submitting is timed."""
    start = time.perf_counter()
    futures = [pool.submit(_next, x) for x in range(calls)]
    seconds = time.perf_counter() - start
    expect_equal([future.result() for future in futures], range(1, calls + 1))
    return seconds


def _all_at_once(pool: Executor, calls: int) -> int:
    return [future.result() for future in [pool.submit(_next, x) for x in range(calls)]][-1]


def _one_at_a_time(pool: Executor, calls: int) -> int:
    x = 0
    for _ in range(calls):
        x = pool.submit(_next, x).result()
    return x


@section
def calls(bench: Bench) -> None:
    """Empty calls: what `submit` costs, what a whole call costs among many, and a round trip."""
    many, few = bench.size((20_000, 1_000), quick=(200, 20))
    with tg.Runtime(CPUExecutor(threads=WORKERS)) as runtime, ThreadPoolExecutor(WORKERS) as standard:
        pools = {OURS: runtime.futures(), THEIRS: standard}
        contenders = {name: partial(_submitting, pool, many) for name, pool in pools.items()}
        result = bench.compare("submit", contenders, count=many, unit="call")
        bench.ratio("submit: time over the standard pool's", result.speedup(THEIRS, over=OURS), at_most=1)

        def compare(case: str, work: Callable[[Executor, int], int], count: int) -> None:
            check = partial(expect_equal, expected=count)
            whole = {name: timed(partial(work, pool, count), check=check) for name, pool in pools.items()}
            result = bench.compare(case, whole, count=count, unit="call")
            bench.ratio(f"{case}: time over the standard pool's", result.speedup(THEIRS, over=OURS))

        compare("submit all, then wait", _all_at_once, many)
        compare("round trip", _one_at_a_time, few)
