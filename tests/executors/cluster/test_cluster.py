"""A real cluster of two processes, on loopback."""

import functools
import gc
import operator
import os
import sys
import threading
import time
from concurrent.futures import CancelledError
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import ClusterExecutor, CPUExecutor, NPUExecutor
from taskgraph.device import DeviceError
from taskgraph.runtime.remote.packing import opened
from tests.helpers import PATIENCE, ROOT, Gate, inc, nothing, single, throw, value
from tests.programs import Program

distributed = pytest.importorskip("distributed")

# Dask leaves sockets to the collector when a worker dies.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None, "silence_logs": 50}
LOOPBACK["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}  # its health server


@pytest.fixture(scope="module")
def client():
    value(tg, tg.ops.relu, np.ones(1, np.float32))  # so that a cold cache is filled once, not by each worker
    path = os.pathsep.join([str(ROOT), *sys.path])
    options = {"n_workers": 2, "threads_per_worker": 1, "env": {"PYTHONPATH": path}, **LOOPBACK}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def rt(client):
    with tg.Runtime(CPUExecutor(threads=2), NPUExecutor(), ClusterExecutor(client), trace=True) as runtime:
        yield runtime


@pytest.fixture
def transfers(client, monkeypatch):
    """The number of calls in each batch, and the results that came back."""
    batches, fetched = [], []
    submit, fetch = ClusterExecutor.submit, ClusterExecutor.fetch

    def watched_fetch(self, call):
        answer = fetch(self, call)
        answer.add_done_callback(lambda done: fetched.extend(done.result().results))
        return answer

    monkeypatch.setattr(
        ClusterExecutor, "submit", lambda self, calls: (batches.append(len(calls)), submit(self, calls))
    )
    monkeypatch.setattr(ClusterExecutor, "fetch", watched_fetch)
    return batches, fetched


def test_tasks_prefer_the_cluster_and_appear_in_the_trace(rt):
    g = tg.Graph()
    far, named, near = g.add(os.getpid, name="far"), g.add(os.getpid, on="cluster"), g.add(os.getpid, on="cpu")
    start = time.perf_counter_ns()
    run = rt.run(g)
    assert run[near] == os.getpid() not in (run[far], run[named])
    (span,) = (span for span in run.trace.spans if span.name == "far")
    assert span.device == "cluster:0" and str(run[far]) in span.lane
    assert start < span.start_ns < span.end_ns < time.perf_counter_ns()
    assert "ran on cluster:0: tasks with no on=" in run.explain(far) and "It waited" in run.explain(named)


@pytest.mark.parametrize(
    "kinds", [("cluster",), ("cluster", "cluster", "cpu"), ("cluster", "cpu", "npu")], ids="-".join
)
def test_random_programs_equal_a_plain_loop(rt, kinds):
    for seed in range(2):
        program = Program(seed + len(set(kinds)) * 2, kinds, length=25)
        program.check(rt)
    program.disturb()
    program.check(rt)


def test_a_chain_goes_in_one_batch_and_only_its_ends_come_back(rt, transfers):
    def bump(tile):
        tile += 1

    a, g = np.zeros((4, 4)), tg.Graph()
    number = g.input("n")
    for _ in range(20):
        number = g.add(inc, number, after=[g.add(bump, tg.update(a[1:3, ::2]), after=[number])])
    assert rt.run(g, {"n": 0})[number] == 20 and a.sum() == 80 and a[1, 0] == 20
    batches, fetched = transfers
    assert len(batches) == 1
    assert sorted(np.sum(result) for result in map(opened, fetched) if result is not None) == [20, 80]


def test_a_tasks_own_overlapping_arguments_still_overlap(rt):
    def smear(source, target):
        for i in range(len(source)):
            target[i] = source[i]
        return os.getpid()

    a = np.arange(10.0)
    assert value(rt, smear, a[2:-2:2], tg.write(a[4::2]), on="cluster") != os.getpid()
    assert_array_equal(a, [0, 1, 2, 3, 2, 5, 2, 7, 2, 9])


def test_what_cannot_be_copied_back_stays_local(rt):
    log, a, g = [], np.zeros(4), tg.Graph()
    g.add(list.append, tg.update(log), g.add(inc, 1))
    g.add_many(lambda i, out: out.__setitem__(i, i), 4, tg.write(a))
    squares = g.add_many(lambda i, x, items: x[i] ** 2 + items[0], 4, a, log)
    assert rt.run(g)[squares] == [2, 3, 6, 11] and log == [2]
    with pytest.raises(tg.RunError) as caught:
        value(rt, list.append, tg.update(log), 1, on="cluster")
    assert caught.group_contains(tg.GraphError, match="allow 'cpu'")


def test_accumulations_continuations_and_retries(rt, tmp_path):
    def halves(a):
        g = tg.Graph()
        g.add(operator.iadd, tg.update(a[:2]), 1)
        return g.add(np.sum, a)

    def flaky(marker):
        if not marker.exists():
            marker.touch()
            raise OSError
        return "second try"

    a, g = np.zeros(4), tg.Graph()
    for amount in (1, 2, 3):
        g.add(operator.iadd, tg.accumulate(a), amount)
    total, retried = g.add(halves, tg.update(a)), g.add(flaky, tmp_path / "tried", retries=1)
    run = rt.run(g)
    assert (run[total], run[retried], a.tolist()) == (26, "second try", [7, 7, 6, 6])


def test_an_operator_uses_the_workers_own_devices(client):
    @tg.op(out=lambda x: x)
    def where(x: tg.In, out: tg.Out):
        out[...] = 0

    def where_on_the_npu(x, out):
        out[...] = 1

    def step(x):
        return tg.Graph().add(where, x, on="npu")

    where.register("npu", where_on_the_npu)
    executor = ClusterExecutor(client, runtime=lambda: tg.Runtime(CPUExecutor(threads=1), NPUExecutor()))
    with tg.Runtime(executor) as rt:
        assert value(rt, step, np.ones(3, np.float32)).tolist() == [1, 1, 1]
        assert value(rt, where, np.ones(3, np.float32)).tolist() in ([0, 0, 0], [1, 1, 1])


def test_a_failure_leaves_what_finished_tasks_wrote(rt):
    a, g = np.zeros(3), tg.Graph()
    g.add(np.copyto, tg.write(a), 1)
    bad = g.add(lambda a: (a.fill(9), 1 // 0), tg.update(a), name="bad")
    after = g.add(np.copyto, tg.write(a), 2)
    with pytest.raises(tg.RunError) as caught:
        rt.run(g)
    (error,), run = caught.value.exceptions, caught.value.run
    assert isinstance(error, ZeroDivisionError) and "task 'bad' on cluster:0" in error.__notes__[-1]
    assert (run.state(bad), run.state(after), a.tolist()) == ("failed", "skipped", [1, 1, 1])
    with pytest.raises(SystemExit):
        value(rt, sys.exit, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((threading.Lock().locked,), "its function can't be pickled"),
        ((nothing, threading.Lock()), "an argument can't be pickled"),
        ((threading.Lock,), "its result can't be pickled"),
    ],
    ids=["function", "argument", "result"],
)
def test_what_cannot_be_pickled_fails_its_own_task(rt, call, message):
    g = tg.Graph()
    g.add(*call, after=[g.add(nothing)])
    fine = g.add(inc, 1)
    with pytest.raises(tg.RunError) as caught:
        rt.submit(g, keep_going=True).wait(PATIENCE)
    assert caught.group_contains(Exception, match=message) and caught.value.run[fine] == 2


def test_a_value_that_cannot_pass_between_workers_is_an_error(rt, client):
    def meet(mine, other):  # so that one is on each worker
        mine.set()
        assert other.wait(PATIENCE)
        return threading.Lock()

    events, g = [distributed.Event(client=client) for _ in range(2)], tg.Graph()
    g.add(nothing, g.add(meet, *events), g.add(meet, *events[::-1]))
    with pytest.raises(tg.RunError) as caught:
        rt.submit(g, keep_going=True).wait(PATIENCE)
    assert caught.group_contains(DeviceError, match="its result can't be pickled")


def test_arrays_inside_a_value_can_be_written(rt):
    g = tg.Graph()
    made = g.add(lambda: {"a": np.zeros((300, 300), order="F")})
    g.add(operator.iadd, tg.update(made["a"]), 1, on="cpu")
    total = g.add(np.sum, made["a"])
    assert rt.run(g)[total] == 90_000


@pytest.mark.parametrize("kind", [StopIteration, CancelledError, OSError])
def test_an_error_keeps_its_type_and_leaves_nothing_on_the_cluster(rt, client, kind):
    before = set(client.futures)
    with pytest.raises(tg.RunError) as caught:
        value(rt, throw, kind("mine"))
    assert [(type(error), error.args) for error in caught.value.exceptions] == [(kind, ("mine",))]
    deadline = time.monotonic() + PATIENCE
    while set(client.futures) - before:
        assert time.monotonic() < deadline
        gc.collect()


def test_cancel_does_not_wait_for_the_cluster(rt, client):
    started, release = distributed.Event(client=client), distributed.Event(client=client)
    a = np.zeros(2)
    g, _ = single(
        lambda a, started, release: (started.set(), release.wait(PATIENCE), a.fill(1)), tg.update(a), started, release
    )
    run = rt.submit(g)
    assert started.wait(PATIENCE)
    run.cancel()
    with pytest.raises(tg.Cancelled):
        run.wait(PATIENCE / 2)
    release.set()
    assert value(rt, inc, 1) == 2 and not a.any()


def test_killing_a_worker_mid_run_gives_the_right_result(rt, client, tmp_path):
    def add_and_die_once(a, marker):
        a += 1
        if marker and not marker.exists():
            marker.touch()
            os._exit(1)

    a, g = np.arange(4.0), tg.Graph()
    for step in range(10):
        g.add(add_and_die_once, tg.update(a), step == 6 and tmp_path / "died")
    rt.submit(g).wait(3 * PATIENCE)
    assert (tmp_path / "died").exists() and a.tolist() == [10, 11, 12, 13]


def test_a_lost_scheduler_is_a_clear_error():
    impatient = pytest.importorskip("dask").config.set({"distributed.comm.timeouts.connect": "1s"})  # for closing
    with impatient, distributed.LocalCluster(n_workers=0, **LOOPBACK) as cluster:
        client = distributed.Client(cluster.scheduler_address, set_as_default=False, timeout=2)
        with client, tg.Runtime(ClusterExecutor(client)) as rt:
            gate = Gate()
            g, _ = single(inc, 1)
            g.add(gate, on="cpu")
            run = rt.submit(g)
            gate.reached()
            gate.open()
            cluster.sync(cluster.scheduler.close)
            for attempt in (lambda: run.wait(PATIENCE), lambda: rt.run(g)):
                with pytest.raises(tg.RunError) as caught:
                    attempt()
                assert caught.group_contains(DeviceError, match="Dask client|dropped")


def test_without_a_cluster_or_a_client():
    with pytest.raises(tg.GraphError, match="ClusterExecutor"):
        value(tg, throw, OSError, on="cluster")
    with pytest.raises(TypeError, match="Client"):
        ClusterExecutor("tcp://127.0.0.1:1")


def test_data_that_a_task_uses_indirectly_is_up_to_date(rt):
    index, a, g = np.zeros(2, int), np.ones(2), tg.Graph()
    g.add(np.copyto, tg.write(index), 3)
    picked = g.add(np.sum, g.add(np.arange, 5)[index])
    held = g.add(operator.attrgetter("size"), SimpleNamespace(size=picked))
    lazy = g.add(map, float, a)
    add = functools.wraps(tg.ops.add)(lambda *args: tg.ops.add(*args))
    g.add(add, a, 1, g.add(add, a, 1, a))
    total = g.add(sum, lazy)
    run = rt.run(g)
    assert (run[held], run[total], a.sum()) == (6, 6, 6)


def test_reductions_and_regions_keep_their_order_among_remote_tasks(rt):
    bins, g = np.zeros(4), tg.Graph()
    g.add(np.copyto, tg.write(bins), 100)
    for step in range(6):
        g.add(operator.iadd, tg.accumulate(bins, combine=np.add), step)
    total = g.add(np.sum, bins)
    for i in range(4):
        g.add(operator.setitem, tg.write(bins, at=i), i, i, on="cluster" if i % 2 else None)
    assert rt.run(g)[total] == 4 * 115
    assert_array_equal(bins, range(4))
