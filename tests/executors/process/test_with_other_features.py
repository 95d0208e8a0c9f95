"""Process tasks together with streams, reductions, regions, steps and devices."""

import linecache
import operator
import time

import numba
import numpy as np
import pytest

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor, ProcessExecutor
from tests.executors.process.remote import PATIENCE


def test_state_in_a_pipelined_stream_sees_the_items_in_order(rt):
    seen, count, g = [], np.zeros(1), tg.Graph()
    g.add(list.append, tg.update(seen), g.add(abs, g.input("x"), on="process"), on="process")
    g.add(operator.iadd, tg.update(count), 1, on="process")
    list(rt.stream(g, ({"x": -x} for x in range(30)), pipelined=True))
    assert (seen, count[0]) == (list(range(30)), 30)


def test_private_arrays_are_combined(rt):
    total, g = np.zeros(2), tg.Graph()
    for term in range(20):
        g.add(operator.iadd, tg.accumulate(total, np.add), term, on="process")
    rt.run(g, repeat=2)
    assert total.tolist() == [380, 380]


@pytest.mark.parametrize("kind", ["array", "zarr in memory", "zarr on disk"])
def test_tasks_that_write_regions_at_once_keep_each_others_writes(rt, kind, tmp_path):
    def fill(store, start):
        time.sleep(0.02)  # so that two workers have the store at once
        store[start : start + 2] = start + 1

    store, g = np.zeros(8), tg.Graph()
    if kind != "array":
        store = pytest.importorskip("zarr").zeros((8,), chunks=2, store=str(tmp_path) if "disk" in kind else None)
    for start in range(0, 8, 2):
        g.add(fill, tg.write(store, at=slice(start, start + 2)), start, on="process")
    rt.run(g)
    assert store[::2].tolist() == [1, 3, 5, 7]


def test_a_write_to_a_temporary_copy_is_refused(rt):
    g = tg.Graph()
    g.add(np.copyto, tg.write(g.add(np.zeros, 4)[[0, 1]]), 1, on="process")
    with pytest.raises(tg.RunError) as failure:
        rt.run(g)
    assert failure.group_contains(Exception, match="copy")


def test_a_kernel_from_a_notebook_runs_in_a_process(rt, monkeypatch):
    cell = "@tg.kernel\ndef count(out: tg.Out):\n    for i in numba.prange(len(out)):\n        out[i] = i\n"
    monkeypatch.setitem(linecache.cache, "<cell>", (len(cell), None, cell.splitlines(keepends=True), "<cell>"))
    names = {"__name__": "__main__", "numba": numba, "tg": tg}
    exec(compile(cell, "<cell>", "exec"), names)
    out, g = np.zeros(3), tg.Graph()
    g.add(names["count"], out, on="process")
    rt.run(g)
    assert out.tolist() == [0, 1, 2]


def test_a_loop_over_a_resident_array_and_a_choice_between_a_device_and_a_process():
    x, g = np.zeros(4, np.float32), tg.Graph()
    g.add(tg.ops.add, x, 1, x, on="npu")
    g.add(operator.imul, tg.update(x), 2, on="process")
    sums = [g.add(tg.ops.add, x, k, on=("process", "npu", "cpu")) for k in range(80)]
    with tg.Runtime(CPUExecutor(1), NPUExecutor(), ProcessExecutor(1)) as rt:
        with rt.resident(x):
            run = rt.submit(g, repeat=2).wait(PATIENCE)
        assert [each[0] for each in run[sums]] == list(range(6, 86)) and x[0] == 6
