"""Python tasks in parallel, on a free-threaded CPython."""

import sys
import time
from functools import partial

import taskgraph as tg
from benchmarks.harness import WORKERS, Bench, Missing, expect_equal, section, timed
from executors import CPUExecutor

_TASK_SECONDS = 200e-6
_WIDTH = 16


def _mix(rounds: int, left: int, right: int) -> int:
    x = left + right
    for _ in range(rounds):
        x = (x * 31 + 7) % 251  # small constants are immortal, so the threads share no reference count
    return x


def _rounds_in(seconds: float) -> int:
    def time_of(rounds: int) -> float:
        start = time.perf_counter()
        _mix(rounds, 1, 2)
        return time.perf_counter() - start

    return round(seconds / min(time_of(2000) for _ in range(20)) * 2000)


@section
def python_tasks(bench: Bench) -> None:
    """Pure Python tasks of 200 µs, each taking two values from the row before, on two workers and on one."""
    rows, rounds = bench.size(128, quick=2), _rounds_in(_TASK_SECONDS)

    def stencil(call: object) -> list[object]:
        row: list[object] = list(range(_WIDTH))
        for _ in range(rows):
            row = [call(_mix, rounds, row[i - 1], row[i]) for i in range(_WIDTH)]
        return row

    def loop() -> list[object]:
        return stencil(lambda function, *arguments: function(*arguments))

    g, check = tg.Graph(), partial(expect_equal, expected=loop())
    last = stencil(g.add)
    with tg.Runtime(CPUExecutor(threads=WORKERS)) as two, tg.Runtime(CPUExecutor(threads=1)) as one:
        contenders = {
            "two workers": timed(lambda: two.run(g)[last], check=check),
            "one worker": timed(lambda: one.run(g)[last], check=check),
            "a loop": timed(loop, check=check),
        }
        result = bench.compare("stencil", contenders, count=rows * _WIDTH, unit="task")
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    speedup = Missing("the GIL is on") if has_gil else result.speedup("two workers", over="one worker")
    bench.ratio("two workers over one", speedup, at_least=1.7)
