"""The search for METG, on made-up runtimes whose answer is known."""

import pytest

from benchmarks.harness import WORKERS
from benchmarks.metg import Sweep

TASKS, ITERATION = 1000, 1e-9


def sweep(overhead, workers=WORKERS, **options):
    def run_with(iterations):
        return lambda: TASKS * (iterations * ITERATION + overhead) / workers

    return Sweep(TASKS, run_with, lambda iterations: iterations * ITERATION, longest_run=1, **options)


@pytest.mark.parametrize("overhead", [50e-9, 1e-6, 130e-6])
@pytest.mark.parametrize("start", [1, 2**20])
def test_a_fixed_overhead_is_a_quarter_of_the_metg(overhead, start):
    search = sweep(overhead, iterations=start)
    assert [search(), search()] == pytest.approx([4 * overhead] * 2, rel=0.05)
    assert search.gave_up == 0


def test_a_serial_runtime_never_gets_there():
    search = sweep(0, workers=1)
    assert search() > WORKERS / TASKS
    assert search.gave_up == 1
