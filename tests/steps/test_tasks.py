"""Steps as tasks of a graph: on every kind of device, as NumPy's own functions, and fused with their neighbours."""

import itertools
import json
import os
import subprocess
import sys
import types

import numba
import numpy as np
import pytest

import taskgraph as tg
from executors import CPUExecutor, DSPExecutor, FPGAExecutor, NPUExecutor
from executors.opencl import Kernel
from tests.helpers import ROOT
from tests.steps.comparing import assert_same

rng = np.random.default_rng(0)
KINDS = ["cpu", "gpu", "npu", "fpga", "dsp"]


def floats(*shape):
    return rng.random(shape, np.float32)


@pytest.fixture(scope="module")
def rt(opencl):
    with tg.Runtime(CPUExecutor(2), opencl(), NPUExecutor(), FPGAExecutor(), DSPExecutor(), trace=True) as runtime:
        yield runtime


@tg.fuse
def scale(x, k):
    return x * k


@tg.fuse
def blend(a, b):
    return np.where(a > b, a, b / 2)


@tg.fuse
def smooth(x, out: tg.InOut):
    out[1:-1] = (x[:-2] + x[2:]) / 2


@tg.fuse
def shares(x, axis):
    return x / x.sum(axis=axis, keepdims=True), x.max()


@tg.kernel(out=lambda x, bins: ((bins,), np.int32))
def histogram(x, bins: int, counts: tg.Out):
    counts[:] = 0
    for i in numba.prange(len(x)):
        counts[int(x[i] * bins)] += 1


@pytest.mark.parametrize("on", KINDS)
def test_steps_run_everywhere_on_views_and_in_place(rt, on):
    grid, long = floats(40, 30), floats(300_000)
    expected = grid.copy()
    smooth(expected[:, 3], expected[:, 3])
    scale(expected[::2, 5:9], 2, expected[1::2, 10:14])
    g = tg.Graph()
    g.add(smooth, grid[:, 3], grid[:, 3], on=on)
    g.add(scale, grid[::2, 5:9], 2, grid[1::2, 10:14], on=on)
    parts, counts = g.add(shares, long, 0, on=on), g.add(histogram, long[:999:3], 7, on=on)
    empty = g.add(scale, floats(0, 3), 2, on=on)
    run = rt.run(g)
    assert_same(grid, expected)
    for got, wanted in zip((*run[parts], run[counts]), (*shares(long, 0), histogram(long[:999:3], 7)), strict=True):
        assert_same(got, wanted)
    assert run[empty].shape == (0, 3)


@pytest.mark.parametrize("on", ["cpu", "gpu", "dsp"])
def test_a_rerun_sees_new_numbers_and_new_axes(rt, on):
    x, g = floats(5, 5), tg.Graph()
    scaled, shared = g.add(scale, x, g.input("k"), on=on), g.add(shares, x, g.input("axis"), on=on)
    for k, axis in (2.0, 0), (3.0, 1), (3.0, None), (np.float64(2), 0), (floats(5), 1), (4.0, 0):
        run = rt.run(g, {"k": k, "axis": axis})
        assert_same(run[scaled], x * k)
        assert_same(run[shared][0], shares(x, axis)[0])


GAIN = 2


def amplify(x):
    return x * GAIN


@pytest.mark.parametrize("on", ["cpu", "gpu", "npu"])
def test_a_rerun_sees_what_has_changed_around_a_step(rt, on, monkeypatch):
    config, table, shift, traces = types.SimpleNamespace(dt=1.0, frames=0), {"k": [3]}, 0, itertools.count()

    @tg.fuse
    def advance(x):
        next(traces)
        return amplify(x) * config.dt + table["k"][0]

    @tg.kernel
    def offset(x, out: tg.Out):
        for i in numba.prange(len(x)):
            out[i] = amplify(x[i]) + shift

    x, out, g = floats(5), floats(5), tg.Graph()
    g.add(offset, g.add(scale, g.add(advance, x, on=on), 2, on=on), out, on=on)

    def check():
        rt.run(g, repeat=2)
        assert_same(out, ((x * GAIN * config.dt + table["k"][0]) * 2) * GAIN + shift)

    check()
    before, config.frames = next(traces), 1
    check()
    assert next(traces) == before + 1  # the body doesn't read that
    config.dt = 0.5
    check()
    table["k"][0], shift = 4, 1
    check()
    monkeypatch.setitem(globals(), "GAIN", 5)
    check()


def test_an_output_that_does_not_fit_the_result_is_refused():
    with pytest.raises(TypeError, match=r"returns a float32 array of shape \(9,\), but its output"):
        tg.execute(tg.fuse(lambda x: x + 1, out=lambda x: ((2,), x.dtype)), floats(9))


def test_views_of_a_resident_array_are_not_copied(opencl):
    grid, g = floats(64, 64), tg.Graph()
    g.add(scale, grid, 2, grid, on="gpu")
    g.add(smooth, grid[:, 0], grid[::-1, 5], on="gpu")
    with tg.Runtime(opencl(streams=2), trace=True) as rt, rt.resident(grid):
        rt.run(g)
        g = tg.Graph()
        g.add(smooth, grid[:, 1], grid[::-1, 7], on="gpu")
        assert [span.kind for span in rt.run(g).trace.spans] == ["compute"]


def test_verify_execute_and_register(opencl):
    @tg.fuse
    def twice(x):
        return x + x

    x = floats(9)
    report = tg.verify(twice, x)
    assert {label.rpartition(" on ")[2].partition(":")[0] for label in report.passed} == set(KINDS)
    assert tg.verify(histogram, x, 3, executors=[opencl()]).passed
    assert_same(tg.execute("twice", x, on="gpu"), 2 * x)
    twice.register("gpu", Kernel("__kernel void k(__global const float *x, __global float *out) { *out = -1; }"))
    g = tg.Graph()
    last = g.add(twice, g.add(twice, x[:1], on="gpu"), on="gpu")
    assert tg.run(g)[last] == -1
    assert_same(tg.execute(twice, np.arange(3), on="gpu"), np.arange(3) * 2)  # the registered kernel takes only floats


def test_a_refusal_fails_the_task_with_the_users_line(rt):
    @tg.fuse
    def absolute(x):
        return x if x[0] > 0 else -x

    for on in "cpu", "gpu":
        g = tg.Graph()
        g.add(absolute, floats(3), on=on)
        with pytest.raises(tg.RunError) as failure:
            rt.run(g)
        assert failure.group_contains(TypeError, match=r"test_tasks.py:\d+: `return x if x\[0\] > 0 else -x`.*np.where")
    assert absolute(np.float32([-1, 2])).tolist() == [1, -2]  # NumPy itself can


def test_compiled_loops_are_found_by_the_next_process(tmp_path):
    script = """if 1:
        import numba.core.event, numpy as np, taskgraph as tg
        step, x = tg.fuse(lambda x: x * 3 + 1), np.arange(int(__import__("sys").argv[1]))
        arguments, value = step.bind([x, None])
        with numba.core.event.install_recorder("numba:run_pass") as passes:
            step.step.for_host(arguments)(*arguments)
        print(bool(passes.buffer), (value == x * 3 + 1).all())
    """
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}

    def run(length):
        return subprocess.check_output([sys.executable, "-c", script, length], env=environment, text=True, timeout=100)

    assert run("5") == "True True\n"
    assert run("900") == "False True\n"


@pytest.mark.parametrize("on", ["gpu", "fpga"])
def test_numpys_functions_run_on_a_device_and_give_numpys_types(rt, on):
    x, z, out, wide = floats(6, 5), floats(5) + 1j, floats(6, 5), np.zeros(5)
    calls = [(np.exp, x), (np.add, x, 2), (np.abs, z), (np.sum, x), (np.max, x, 0), (np.divmod, np.array(7), 2)]
    calls += [(np.where, x[0, 0] > 0, np.array(1), 2), (np.add.reduce, x), (np.matmul, x, z)]
    g = tg.Graph()
    tasks = [g.add(*call, on=on, keep=True) for call in calls]
    mean = g.add(np.mean, x, kwargs={"axis": (0, 1), "keepdims": True}, on=on)
    written = g.add(np.sqrt, x, tg.write(out), on=on)
    g.add(np.sum, x, kwargs={"axis": 0, "out": tg.write(wide)}, on=on)
    seen, centred = g.add(type, tasks[3]), g.add(np.subtract, x, tasks[3], on=on)
    for _ in range(2):
        run = rt.run(g)
        for task, (function, *args) in zip(tasks, calls, strict=True):
            assert type(run[task]) is type(function(*args)), function
            assert_same(run[task], function(*args))
        assert run[seen] is np.float32 and type(run[tasks[5]][0]) is np.int64
        assert run[mean].shape == (1, 1) and run[written] is out
        assert_same(run[centred], x - x.sum())
        assert_same([out[0], wide.astype("f4")], [np.sqrt(x[0]), x.sum(axis=0)])
        assert {span.device for span in run.trace.spans if span.name != seen.name} == {f"{on}:0"}


def test_many_of_numpys_functions_with_a_choice_of_places_all_run_and_are_measured(rt):
    g, x = tg.Graph(), floats(8)
    tasks = [g.add(np.add, x, k, on=("npu", "cpu")) for k in range(80)]
    for _ in range(2):
        run = rt.submit(g).wait(60)
        assert_same(run[tasks], [x + k for k in range(80)])
    assert "nothing had been measured" not in run.explain(tasks[0])


def test_another_librarys_array_keeps_its_meaning_for_numpys_functions_and_is_viewed_by_steps(rt):
    grid = pytest.importorskip("xarray").DataArray([1, np.nan])
    g = tg.Graph()
    total, doubled = g.add(np.sum, grid, on=("npu", "cpu")), g.add(scale, g.input("grid"), 2, on="npu")
    run = rt.run(g, {"grid": grid})
    assert run[total] == 1
    assert_same(run[doubled], [2, np.nan])
    g.add(np.sum, grid, on="npu")
    with pytest.raises(tg.RunError) as failure:
        rt.run(g, {"grid": grid})
    assert failure.group_contains(TypeError, match="is a DataArray; pass a NumPy array")


def test_on_the_cpu_a_numpy_function_stays_the_plain_call(rt):
    masked, g = np.ma.masked_less(floats(9), 0.5), tg.Graph()
    texts = g.add(np.add, np.array(["a"]), "b", on=("gpu", "cpu"))
    listed = g.add(np.sum, [g.add(int, 1), 2], on=("gpu", "cpu"))
    hidden = g.add(np.mean, masked, on=("gpu", "cpu"))
    for _ in range(3):
        run = rt.run(g)
        assert (run[texts].tolist(), run[listed], run[hidden]) == (["ab"], 3, masked.mean())
    g = tg.Graph()
    g.add(np.sort, floats(3), on="gpu")
    with pytest.raises(tg.GraphError, match="runs only on the CPU"):
        rt.run(g)


def diamond(x, on, **options):
    g = tg.Graph()
    a = g.add(scale, x, 2, on=on, name="a")
    b = g.add(scale, a, -1.5, on=on, name="b", **options)
    return g, g.add(blend, g.add(blend, a, x, on=on, name="c"), b, on=on, name="d")


@pytest.mark.parametrize("on", KINDS)
def test_neighbours_become_one_kernel_and_keep_their_states_and_events(rt, on, tmp_path):
    x = floats(1000) - 0.5
    g, last = diamond(x, on)
    for _ in range(2):
        ended = []
        with rt.events.subscribe(lambda event, ended=ended: ended.append(event.task), tg.EventType.COMPUTE_FINISHED):
            run = rt.run(g)
            rt.events.flush()
        assert_same(run[last], blend(blend(x * 2, x), x * 2 * -1.5))
        assert sorted(ended) == ["a", "b", "c", "d"] and {run.state(task) for task in g} == {"done"}
        spans = [span for span in run.trace.spans if span.kind == "compute"]
        assert sorted(span.name for span in spans) == sorted(ended) and {span.fused for span in spans} == {
            tuple("abcd")
        }
        assert on == "cpu" or [span.name for span in spans if span.end_ns > span.start_ns] == ["d"]
        assert "fused with 'a', 'c', 'd'" in run.explain("b")
    slices = json.loads(run.trace.save(tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["args"]["fused"] for each in slices if each["name"] == "d" and each["cat"] == "compute"] == [
        list("abcd")
    ]


@pytest.mark.parametrize("on", ["cpu", "gpu"])
def test_a_value_that_something_else_needs_is_computed(rt, on):
    x = floats(50)
    g, last = diamond(x, on, keep=True)
    total = g.add(np.sum, g["c"])
    run = rt.run(g)
    assert_same([run["b"], run[last]], [x * -3, blend(x * 2, x * -3)])
    assert_same(run[total], (x * 2).sum())
    g = tg.Graph()
    small = g.add(tg.fuse(lambda x: x.max() < 1), g.add(scale, x, 1, on=on), on=on)
    g.add(scale, small, 2, on=on)
    assert rt.run(g, repeat=5, until=small).passes == 1


@pytest.mark.parametrize("on", ["cpu", "gpu", "fpga"])
def test_an_input_that_is_overwritten_meanwhile_or_by_the_group_is_read_first(rt, on):
    x, y = floats(200), floats(200)
    expected = blend(x * 2, np.ones_like(x)), y.copy()
    smooth(y * 2, expected[1])
    g = tg.Graph()
    doubled = g.add(scale, x, 2, on=on)
    g.add(scale, np.ones_like(x), 1, x, on=on)
    result = g.add(blend, doubled, x, on=on)
    g.add(smooth, g.add(scale, y, 2, on=on), y, on=on)
    assert_same([rt.run(g)[result], y], expected)


@pytest.mark.parametrize("on", ["cpu", "gpu"])
def test_in_a_group_the_task_at_fault_fails(rt, on):
    g = tg.Graph()
    first = g.add(scale, floats(4), 2, on=on)
    wrong = g.add(blend, first, floats(5), on=on)
    last = g.add(scale, wrong, 2, on=on)
    run = rt.submit(g)
    with pytest.raises(tg.RunError, match="failed") as failure:
        run.wait()
    assert failure.group_contains(ValueError, match="broadcast")
    assert [run.state(task) for task in (first, wrong)] == ["done", "failed"] and run.state(last) != "done"


def test_a_fused_task_whose_numbers_raise_is_the_one_that_fails(rt):
    g = tg.Graph()
    first = g.add(scale, np.ones(4, np.uint8), g.input("k"), on="cpu")
    g.add(scale, first, 2, on="cpu")
    rt.run(g, {"k": 2})
    run = rt.submit(g, {"k": 300})
    assert isinstance(run.future().exception(60).exceptions[0], OverflowError) and run.state(first) == "failed"


def test_built_in_operators_and_numpys_functions_are_fused_tile_by_tile(rt):
    tiles, g = floats(3, 100) - 0.5, tg.Graph()
    values = list(tiles)
    for call in (tg.ops.relu,), (np.exp,), (tg.ops.add, 1), (tg.ops.cast, np.float16):
        values = [g.add(call[0], value, *call[1:], on="gpu") for value in values]
    run = rt.run(g)
    assert_same([run[value] for value in values], (np.exp(np.maximum(tiles, 0)) + 1).astype(np.float16))
    assert sum(span.kind == "compute" and span.end_ns > span.start_ns for span in run.trace.spans) == 3


def test_a_replayed_run_gives_the_same_scalar_and_says_what_was_fused(opencl):
    x, g = floats(100), tg.Graph()
    total = g.add(np.sum, g.add(np.exp, x, on="gpu"), on="gpu")
    with tg.Runtime(opencl()) as rt:
        for _ in range(8):
            x += 0.1
            run = rt.run(g)
            assert type(run[total]) is np.float32 and run[total] == pytest.approx(np.exp(x).sum())
            assert "fused with 'exp#0'" in run.explain(total)
