import contextlib
import io
import operator
import re
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import taskgraph as tg
from tests.helpers import PATIENCE, ROOT, cpu, inc, throw, value

dask = pytest.importorskip("dask")
da, db = pytest.importorskip("dask.array"), pytest.importorskip("dask.bag")
diagnostics = pytest.importorskip("dask.diagnostics")


@pytest.fixture(autouse=True)
def ours():
    with dask.config.set(scheduler=tg.dask_get):
        yield


def test_arrays_bags_and_delayed_run_on_our_workers():
    a = np.random.default_rng(0).random((40, 40))
    x = da.from_array(a, chunks=7)
    assert_allclose((x @ x.T - x.mean(0)).compute(), a @ a.T - a.mean(0))
    assert db.range(100, npartitions=7).map(inc).groupby(lambda n: n % 2, shuffle="tasks").map(
        lambda kv: len(kv[1])
    ).compute() == [50, 50]
    name = dask.delayed(lambda: threading.current_thread().name)()
    assert name.compute(scheduler=tg.dask_get).startswith("taskgraph worker")


def test_dataframes_and_persist():
    pd, dd = pytest.importorskip("pandas"), pytest.importorskip("dask.dataframe")
    frame = pd.DataFrame({"k": np.arange(90) % 4, "v": np.arange(90.0)})
    kept = dd.from_pandas(frame, npartitions=5).assign(w=lambda f: f.v * 2).persist()
    pd.testing.assert_series_equal(
        kept.groupby("k").w.sum().compute().sort_index(), frame.groupby("k").v.sum() * 2, check_names=False
    )
    calls = []
    x = da.ones(10, chunks=5).map_blocks(lambda b: calls.append(1) or b, meta=np.ones(0)).persist()
    assert (x.sum().compute(), x.max().compute(), len(calls)) == (10, 1, 2)


def test_plain_dicts_nested_keys_and_only_what_is_needed():
    graph = {"a": 1, "b": (inc, "a"), "c": (operator.add, "b", (sum, ["a", "b"])), "alias": "c", "no": (throw, OSError)}
    assert tg.dask_get(graph, "c") == 5
    assert tg.dask_get(graph, [["alias", "a"], ["b"], []]) == ((5, 1), (2,), ())
    with pytest.raises(KeyError, match="absent"):
        tg.dask_get(graph, "absent")
    with pytest.raises(RuntimeError, match="Cycle"):
        tg.dask_get({"a": (inc, "b"), "b": (inc, "a")}, "a")


def test_the_original_exception_arrives_unchanged():
    error = ValueError("mine")
    with pytest.raises(ValueError) as caught:
        dask.delayed(inc)(dask.delayed(lambda: throw(error))()).compute()
    assert caught.value is error and not hasattr(error, "__notes__") and error.__context__ is None
    assert caught.traceback[-1].name == "throw"


def test_an_exit_arrives_unchanged_too():
    with pytest.raises(SystemExit) as caught:
        dask.delayed(sys.exit)(3).compute()
    assert caught.value.code == 3 and not hasattr(caught.value, "__notes__")


@pytest.mark.parametrize("keyword", ["runtime", "on_run"])
def test_a_wrong_keyword_is_refused_before_any_work(keyword):
    with pytest.raises(TypeError, match=f"{keyword} must be"):
        dask.delayed(throw)(OSError).compute(**{keyword: "fast"})


def test_callbacks_see_what_they_see_under_dask():
    class Log(dask.callbacks.Callback):
        def _start_state(self, graph, state):
            self.seen = [("ready", len(state["ready"]))]

        def _pretask(self, key, graph, state):
            self.seen.append(("pre", key, key in state["running"]))

        def _posttask(self, key, value, graph, state, worker):
            self.seen.append(("post", key, value, len(state["finished"]), sorted(state["cache"])))

        def _finish(self, graph, state, failed):
            self.seen.append(("end", failed))

    graph = {"a": 1, "b": (inc, "a"), "c": (inc, "b"), "d": (operator.truediv, "c", 0)}
    logs = []
    for get in (dask.threaded.get, tg.dask_get):
        with Log() as good:
            get(graph, "c")
        with Log() as bad, pytest.raises(ZeroDivisionError):
            get(graph, "d")
        logs.append((good.seen, bad.seen))
    assert logs[0] == logs[1]


def test_the_progress_bar_and_the_profiler():
    out = io.StringIO()
    with diagnostics.ProgressBar(out=out), diagnostics.Profiler() as profiler:
        assert da.ones(100, chunks=10).sum().compute() == 100
    assert "100% Completed" in out.getvalue() and len(profiler.results) > 10


def test_a_cache_supplies_and_receives_values():
    from dask.task_spec import Task, TaskRef

    cache = {"a": 4}
    assert tg.dask_get({"b": Task("b", inc, TaskRef("a"))}, "b", cache=cache) == cache["b"] == 5


def test_our_trace_names_dasks_tasks():
    runs = []
    with cpu(trace=True) as rt:
        dask.delayed(sum)([dask.delayed(inc)(i) for i in range(3)]).compute(runtime=rt, on_run=runs.append)
    names = sorted(span.name.split("#")[0] for span in runs[0].trace.spans)
    assert [name for name in names if name in ("inc", "sum")] == ["inc", "inc", "inc", "sum"]


def test_num_workers_and_nested_computes():
    barrier = threading.Barrier(5)
    waits = [dask.delayed(lambda: barrier.wait(PATIENCE), pure=False)() for _ in range(5)]
    assert sorted(dask.compute(*waits, num_workers=5)) == list(range(5))
    assert dask.delayed(lambda: da.ones(4, chunks=1).sum().compute(num_workers=1))().compute(num_workers=1) == 4


def test_chunks_are_dropped_as_it_goes_when_outputs_share_inputs():
    alive, counts = weakref.WeakValueDictionary(), []

    def load(block):
        alive[len(counts)] = loaded = block.copy()
        counts.append(len(alive))
        return loaded

    u, v = (da.full(300, n, chunks=1).map_blocks(load, meta=np.ones(0, int)) for n in (2, 3))
    assert dask.compute((u * u).sum(), (v * v).sum(), (u * v).sum(), num_workers=1) == (1200, 2700, 1800)
    assert max(counts) < 40


def test_a_quick_part_of_dasks_own_tests(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\n")
    modules = [f"dask.array.tests.test_{name}" for name in ("reductions", "slicing", "rechunk", "overlap", "linalg")]
    chosen = "test_reductions_1D_datetime or test_take or test_rechunk_4d or test_map_overlap_multiarray"
    chosen += " or test_tsqr_zero_height_chunks or test_fold or test_topk_argtopk3"
    command = [sys.executable, "-m", "pytest", "-q", "-c", tmp_path / "pytest.ini", "-p", "no:cacheprovider"]
    command += ["-p", "tests.formats.dask_plugin", "--pyargs", *modules, "dask.bag.tests.test_bag"]
    child = subprocess.run([*command, "-k", chosen], cwd=ROOT, capture_output=True, text=True, timeout=110)
    assert child.returncode == 0, child.stdout[-3000:]
    assert int(re.search(r"(\d+) graphs ran on taskgraph", child.stdout)[1]) > 50


class Crowd:
    """Counts the threads that are inside it at once."""

    def __init__(self):
        self._inside, self.most = [], 0

    def __enter__(self):
        self._inside.append(None)
        self.most = max(self.most, len(self._inside))

    def __exit__(self, *error):
        self._inside.pop()


@pytest.mark.parametrize("given_as", ["keyword", "setting", "runtime"])
@pytest.mark.parametrize("workers", [1, 3])
def test_nested_computes_stay_within_num_workers(given_as, workers):
    running, under_way = Crowd(), Crowd()

    def work():
        with running:
            time.sleep(0.001)  # so that tasks overlap if they can
        return 1

    def task(depth):
        with under_way if depth == 0 else contextlib.nullcontext():
            inner = [dask.delayed(task)(depth + 1) for _ in range(3 if depth < 2 else 0)]
            return work() + sum(dask.compute(*inner)) + work()

    with cpu(workers) as rt, dask.config.set(num_workers=workers if given_as == "setting" else None):
        options = {"keyword": {"num_workers": workers}, "setting": {}, "runtime": {"runtime": rt}}[given_as]
        assert dask.compute(*(dask.delayed(task)(0) for _ in range(5)), **options) == (26,) * 5
    assert running.most <= workers and under_way.most <= workers


def test_a_nested_compute_gets_the_idle_workers_and_raises_its_own_error():
    barrier = threading.Barrier(3)
    meet = dask.delayed(lambda: dask.compute(*(dask.delayed(barrier.wait)(PATIENCE) for _ in range(3))))
    assert sorted(meet().compute(num_workers=3)) == [0, 1, 2]
    with pytest.raises(OSError):
        dask.delayed(lambda: dask.delayed(throw)(OSError).compute())().compute(num_workers=3)


def test_a_task_may_hold_a_lock_while_it_computes():
    lock = threading.Lock()

    def task():
        with lock:
            return da.ones(6, chunks=1).sum().compute()

    assert dask.compute(*(dask.delayed(task)() for _ in range(8)), num_workers=2) == (6,) * 8


def test_a_task_may_run_a_graph_whose_task_computes():
    with cpu(1) as rt:
        task = dask.delayed(lambda: value(rt, lambda: da.ones(6, chunks=1).sum().compute(runtime=rt)))
        assert dask.compute(task(), task(), task(), runtime=rt) == (6,) * 3


def test_tiles_with_halos_take_no_more_memory_than_under_dask():
    """A halo's edges are values too, but small ones, so an order that only counts values keeps too many chunks."""
    tiles = da.ones((1600, 1600), chunks=200).map_blocks(np.copy)
    total = tiles.map_overlap(np.negative, depth=1, boundary="none").sum()

    def peak(scheduler):
        total.compute(scheduler=scheduler, num_workers=1)
        tracemalloc.start()
        try:
            assert total.compute(scheduler=scheduler, num_workers=1) == -(1600**2)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(tg.dask_get) < 1.15 * peak("sync")
