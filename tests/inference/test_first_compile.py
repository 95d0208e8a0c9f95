"""Inference is compiled when the first large graph needs it. That may be begun twice, and numba must not suffer."""

from tests.helpers import script


def test_threads_may_plan_their_first_large_graphs_at_once():
    source = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import numba
        import numpy as np
        import taskgraph as tg

        def count(_):
            a, g = np.zeros(1), tg.Graph()
            for _ in range(10_000):
                g.add(np.add, a, 1, tg.write(a))
            together.wait()
            tg.run(g)
            return int(a[0])

        together = threading.Barrier(4)
        with ThreadPoolExecutor(4) as threads:
            print(*threads.map(count, range(4)), numba.njit(lambda: 7)())
    """
    assert script(source).split() == ["10000"] * 4 + ["7"]
