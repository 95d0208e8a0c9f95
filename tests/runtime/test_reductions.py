"""`tg.accumulate` with `combine=`, and what plain accumulations cost on a device."""

import gc
import operator
import random
import threading
import weakref

import numpy as np
import pytest
import xarray as xr
from numba import njit
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor, opencl
from tests.helpers import PATIENCE, Gate, cpu, nothing, throw


@tg.op
def bump(bins: tg.InOut, step: np.int32):
    bins += step


bump.register("gpu", opencl.Kernel("__kernel void bump(__global int *b, int step) { b[get_global_id(0)] += step; }"))
bump.register("npu", bump.reference)


def summed(x):
    return tg.accumulate(x, combine=np.add)


def add_to(x, step):
    x += step


def raise_to(x, value):
    np.maximum(x, value, out=x)


@pytest.fixture(params=["npu", "gpu"])
def on(request):
    return request.param


@pytest.fixture
def rt(request, on):
    device = NPUExecutor if on == "npu" else request.getfixturevalue("opencl")
    with tg.Runtime(CPUExecutor(threads=2), device(streams=2), trace=True) as runtime:
        yield runtime


@pytest.mark.parametrize("grouped", [False, True])
def test_each_worker_updates_an_array_of_its_own(grouped):
    bins, together, seen, g = np.full(4, 10), threading.Barrier(4), {}, tg.Graph()

    def count(i, private):
        seen[id(private)] = private
        together.wait(PATIENCE)
        private += i

    if grouped:
        g.add_many(count, 12, summed(bins))
    else:
        for i in range(12):
            g.add(count, i, summed(bins))
    total = g.add(np.sum, bins)
    with cpu(4) as rt:
        assert rt.run(g)[total] == 4 * 76
    assert (len(seen), len(g)) == (4, 13)
    assert id(bins) not in seen


@pytest.mark.parametrize(
    ("combine", "identity", "dtype"),
    [
        (np.multiply, None, float),
        (np.bitwise_and, None, np.uint8),
        (np.logical_or, None, bool),
        (np.logaddexp, None, np.float32),
        (np.maximum, -np.inf, float),
        (np.minimum, [255, 255, 255], np.uint8),
        (operator.add, 0, complex),
        (add_to, 0, int),
    ],
)
def test_ways_to_combine(combine, identity, dtype):
    def apply(x, item):
        if (result := combine(x, item)) is not None:
            x[...] = result

    items = np.random.default_rng(0).integers(1, 8, (9, 3)).astype(dtype)
    x, expected, g = items[0].copy(), items[0].copy(), tg.Graph()
    for item in items[1:]:
        g.add(apply, tg.accumulate(x, combine, identity), item)
        apply(expected, item)
    tg.run(g)
    np.testing.assert_allclose(x, expected, rtol=1e-6)


def test_inputs_values_items_compiled_tasks_and_other_libraries():
    g, grid, compiled = tg.Graph(), xr.DataArray(np.ones(3), dims="x"), njit(add_to)
    made = g.add(np.ones, 3, keep=True)
    for target in g.input("a"), g.input("d")["k"][1:], made, grid:
        for step in range(4):
            g.add(compiled if target is made else add_to, summed(target), step)
    a, d = np.ones(3), {"k": np.ones(3)}
    with cpu(check=1) as rt:
        run = rt.run(g, {"a": a, "d": d}, repeat=2)
    assert [list(x) for x in (a, d["k"], run[made], grid.values)] == [[13] * 3, [1, 13, 13], [7] * 3, [13] * 3]


def test_a_device_has_one_array_that_goes_there_and_back_once(rt, on):
    bins, g = np.ones(4096, np.int32), tg.Graph()
    tasks = [g.add(bump, summed(bins), 1, on=where) for where in ["cpu", on] * 16]
    for runs in 1, 2:
        run = rt.run(g)
        assert (bins == 1 + 32 * runs).all()
        moved = run.stats.bytes_moved[f"{on}:0"]
        assert (moved["h2d"], moved["d2h"]) == (bins.nbytes, bins.nbytes)
        assert all(run[task] is bins for task in tasks)
    assert "combine" in run.to_dot()


def test_two_devices_of_a_kind_have_an_array_each():
    bins, g = np.zeros(64, np.int32), tg.Graph()
    for _ in range(12):
        g.add(bump, summed(bins), 1, on="npu")
    with tg.Runtime(NPUExecutor(), NPUExecutor(), trace=True) as rt:
        spans = rt.run(g).trace.spans
    assert (bins == 12).all()
    assert sum(span.name.startswith("private_array") for span in spans) == 2


def test_plain_accumulations_download_only_when_the_cpu_has_the_next_turn(rt, on):
    bins, g = np.zeros(4096, np.int32), tg.Graph()
    for where in ["cpu", on] * 16:
        g.add(bump, tg.accumulate(bins), 1, on=where)
    run = rt.run(g)
    assert (bins == 32).all()
    order = "".join("c" if span.device == "cpu:0" else "d" for span in run.trace.spans if span.kind == "compute")
    assert run.stats.bytes_moved[f"{on}:0"]["d2h"] <= (order + "c").count("dc") * bins.nbytes


def random_program(rng, on, a):
    """Returns a graph, and its steps for a loop."""
    g, steps, copies = tg.Graph(), [], []
    while len(steps) < 30:
        key, kind = rng.choice([np.s_[:], np.s_[:4], np.s_[4:], np.s_[2:6], np.s_[::-1]]), rng.randrange(6)
        for _ in range(rng.randint(1, 4)):
            step, where = rng.randint(1, 9), rng.choice(["cpu", on, None, ("cpu", on)])
            if kind < 3:
                g.add(bump, rng.choice([summed, summed, tg.accumulate, tg.update])(a[key]), step, on=where)
                steps.append(lambda x, key=key, step=step: add_to(x[key], step))
            elif kind == 3:
                g.add(nothing, a)
                g.add(raise_to, tg.accumulate(a[key], np.maximum, -(2**31)), 10 * step)
                g.add(nothing, a)
                steps.append(lambda x, key=key, step=step: raise_to(x[key], 10 * step))
            elif kind == 4:
                copies.append(g.add(np.copy, a[key]))
                steps.append(lambda x, key=key: x[key].copy())
            else:  # its value is used, so it accumulates into the array itself
                copies.append(g.add(np.copy, g.add(bump, summed(a[key]), step, on=where)))
                steps.append(lambda x, key=key, step=step: bump(x[key], step).copy())
    return g, steps, copies


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_equal_a_loop(rt, on, seed):
    a, expected = np.zeros(8, np.int32), np.zeros(8, np.int32)
    g, steps, copies = random_program(random.Random(seed), on, a)
    runs = [rt.run(g)]
    with rt.resident(a):
        runs.append(rt.run(g))
    runs += [rt.submit(g, pipelined=True) for _ in range(3)]
    for run in runs:
        wanted = [value for step in steps if (value := step(expected)) is not None]
        assert [run[task].tolist() for task in copies] == [value.tolist() for value in wanted]
    assert_array_equal(a, expected)


def test_what_succeeded_counts_after_a_failure(rt, on):
    bins, g = np.zeros(8, np.int32), tg.Graph()
    g.add(bump, bins, 100, on=on)
    g.add(bump, summed(bins), 1, on=on)
    g.add(throw, ValueError(), summed(bins))
    g.add(add_to, summed(bins), 10)
    reader = g.add(np.sum, bins)
    with rt.resident(bins):
        runs = [rt.submit(g, keep_going=True, pipelined=True) for _ in range(3)]
        for run in runs:
            with pytest.raises(tg.RunError):
                run.wait()
            assert run.state(reader) == "skipped"
    assert (bins == 333).all()


def test_what_ran_counts_after_a_cancel():
    bins, gate, g = np.zeros(2), Gate(), tg.Graph()
    first = g.add(add_to, summed(bins), 1)
    g.add(add_to, summed(bins), g.add(gate, 10, after=first))
    with cpu() as rt:
        run = rt.submit(g)
        gate.reached()
        run.cancel()
        gate.open()
    assert isinstance(run.error, tg.Cancelled)
    assert (bins == 1).all()


def test_a_task_that_continues_keeps_its_array_to_itself():
    def split(private, depth):
        assert not private.any()
        g = tg.Graph()
        parts = [g.add(split, summed(private), depth - 1) if depth else g.add(add_to, summed(private), 1) for _ in "ab"]
        return g.add(nothing, parts)

    bins, g = np.zeros(2), tg.Graph()
    g.add(split, summed(bins), 4)
    with cpu(1) as rt:
        rt.run(g)
    assert (bins == 32).all()


def test_a_graph_can_be_extended_and_included_and_keeps_no_private_array():
    bins, privates, g = np.zeros(2, np.int32), [], tg.Graph()
    g.add(lambda x: privates.append(weakref.ref(x)), summed(bins))
    g.add(bump, summed(bins), 1)
    run = tg.run(g)
    gc.collect()
    gc.collect()  # a free-threaded CPython frees the private array's holder in the first
    assert privates[0]() is None
    later = g.add(bump, summed(bins), 1)
    with pytest.raises(KeyError):
        run[later]
    g.include(g)
    tg.run(g)
    assert (bins == 5).all()


def test_bad_reductions_are_refused():
    a = np.zeros(3, int)
    for options, message in [
        ({"combine": np.maximum}, "maximum has no identity"),
        ({"combine": "add"}, "function of two arrays"),
        ({"combine": np.sqrt}, "function of two arrays"),
        ({"identity": 0}, "needs combine="),
        ({"combine": np.maximum, "identity": -np.inf}, "doesn't fit"),
        ({"combine": np.add, "identity": [0, 0]}, "doesn't fit"),
    ]:
        with pytest.raises(tg.GraphError, match=message):
            tg.Graph().add(nothing, tg.accumulate(a, **options))
    g = tg.Graph()
    with pytest.raises(tg.GraphError, match="takes an array, not a list"):
        g.add(nothing, summed([a]))
    g.add(nothing, summed(g.input("x")))
    with pytest.raises(tg.RunError) as failure:
        tg.run(g, {"x": {}})
    assert "takes an array, not a dict" in str(failure.value.exceptions[0])


def test_a_combine_that_raises_fails_the_run_once():
    g = tg.Graph()
    g.add(nothing, tg.accumulate(np.zeros(3), lambda a, b: 1 / 0, 0))
    with pytest.raises(tg.RunError) as failure:
        tg.run(g)
    assert [type(error) for error in failure.value.exceptions] == [ZeroDivisionError]
