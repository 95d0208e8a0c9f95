"""Whatever the devices and the views, a run equals a plain NumPy loop."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor, FPGAExecutor, NPUExecutor
from tests.helpers import script
from tests.programs import Program, take_away
from tests.sessions import check_session

ONE_TASK = 4 * 8 * 8 * 4  # the most bytes that a task of a random program needs


@pytest.mark.parametrize(
    ("options", "seeds"),
    [({}, range(60)), ({"streams": 1}, range(60, 80)), ({"memory": ONE_TASK}, range(80, 120))],
    ids=["roomy", "one stream", "cramped"],
)
def test_random_programs_on_every_kind_of_device(opencl, options, seeds):
    used = set()
    devices = [kind(**options) for kind in (opencl, NPUExecutor, FPGAExecutor)]
    with tg.Runtime(CPUExecutor(threads=2), *devices, trace=True) as rt:
        for seed in seeds:
            program = Program(seed)
            used |= {span.device for span in program.check(rt).trace.spans if span.kind == "compute"}
            program.disturb()
            program.check(rt)
    assert used == {"cpu:0", "gpu:0", "npu:0", "fpga:0"}


def test_random_programs_on_two_slow_devices_of_one_kind():
    with tg.Runtime(NPUExecutor(latency=2e-4), NPUExecutor(memory=2 * ONE_TASK)) as rt:
        for seed in range(200, 230):
            Program(seed, kinds=("npu", "npu:0", "npu:1", "cpu")).check(rt)


def test_random_programs_in_flight_together():
    programs = [Program(seed, kinds=("npu", "fpga", "cpu")) for seed in range(300, 320)]
    expected = [program.expected()[0] for program in programs]
    with tg.Runtime(NPUExecutor(memory=2 * ONE_TASK), FPGAExecutor()) as rt:
        for run in [rt.submit(program.graph) for program in programs]:
            run.wait(60)
    assert_array_equal([program.arrays for program in programs], expected)


@pytest.mark.parametrize("memory", [None, ONE_TASK], ids=["roomy", "cramped"])
def test_random_programs_with_resident_arrays_and_continuations(device, on, memory):
    with tg.Runtime(CPUExecutor(threads=2), device(memory=memory), NPUExecutor(memory=memory), NPUExecutor()) as rt:
        for seed in range(400, 408):
            check_session(rt, seed, kinds=(on, on, "npu:0", "npu:1", "cpu"))


def copies(run):
    return sorted((span.kind, span.nbytes) for span in run.trace.spans if span.kind not in ("compute", "pipe"))


def test_a_chain_moves_only_its_ends(rt, on):
    g = tg.Graph()
    x = value = np.ones(100, np.float32)
    for _ in range(30):
        value = g.add(tg.ops.add, value, x, on=on)
    run = rt.run(g)
    assert_array_equal(run[value], 31 * x)
    assert copies(run) == [("d2h", 400), ("h2d", 400)]


def test_an_array_that_is_rewritten_comes_home_once(rt, on):
    g, a, b = tg.Graph(), np.ones(100, np.float32), np.zeros(100, np.float32)
    for _ in range(5):
        g.add(tg.ops.add, a, a, b, on=on)
        g.add(tg.ops.add, b, b, a, on=on)
    assert copies(rt.run(g)) == [("d2h", 400), ("d2h", 400), ("h2d", 400)]
    assert (a == 1024).all() and (b == 512).all()


def test_a_value_that_a_host_task_changes_is_uploaded_again(rt, on):
    g = tg.Graph()
    made = g.add(np.ones, 8, np.float32)
    before = g.add(tg.ops.relu, made, on=on)
    g.add(np.ndarray.fill, tg.write(made), 5)
    after = g.add(tg.ops.relu, made, on=on)
    run = rt.run(g)
    assert (run[before] == 1).all() and (run[after] == 5).all()


def test_an_index_that_copies_sees_what_the_device_wrote(rt, on):
    g = tg.Graph()
    doubled = g.add(tg.ops.add, x := np.arange(8, dtype=np.float32), x, on=on)
    picked, one = g.add(tg.ops.relu, doubled[[1, 5]], on=on), g.add(tg.ops.add, x, doubled[3], on=on)
    run = rt.run(g)
    assert_array_equal(run[picked], [2, 10])
    assert_array_equal(run[one], x + 6)


def test_memory_that_numpy_does_not_own_is_written_back(rt, on):
    g, memory = tg.Graph(), bytearray(32)
    view = g.add(lambda: np.frombuffer(memory, np.float32))
    g.add(int, after=[g.add(tg.ops.relu, np.ones(8, np.float32), view, on=on)])
    rt.run(g)
    assert (np.frombuffer(memory, np.float32) == 1).all()


def test_accumulations_from_the_host_and_a_device_lose_nothing(rt, on):
    g, total, one = tg.Graph(), np.zeros(64, np.float32), np.ones(64, np.float32)
    for _ in range(40):
        g.add(take_away, one, tg.accumulate(total), on=on)
        g.add(take_away, one, tg.accumulate(total), on="cpu")
    rt.run(g)
    assert (total == -80).all()


def test_inputs_are_read_afresh_by_each_run(rt, on):
    g, x = tg.Graph(), np.zeros(8, np.float32)
    task = g.add(tg.ops.relu, g.input("x"), on=on)
    for fill in range(5):
        x[...] = fill
        assert (rt.run(g, {"x": x})[task] == fill).all()


def test_a_stream_keeps_its_items_apart(rt, on):
    g, weights = tg.Graph(), np.arange(8, dtype=np.float32)
    task = g.add(tg.ops.multiply, g.add(tg.ops.relu, g.input("x"), on=on), weights, on=on)
    items = ({"x": np.full(8, i, np.float32)} for i in range(50))
    assert_array_equal([run[task] for run in rt.stream(g, items)], np.outer(range(50), weights))


def test_a_continuation_sees_and_changes_what_a_device_holds(rt, on):
    def double(a, times):
        child = tg.Graph()
        child.add(tg.ops.add, a, a, a, on=on)
        return child.add(double, tg.update(a), times - 1) if times > 1 else child.add(int)

    g, a = tg.Graph(), np.ones(8, np.float32)
    g.add(tg.ops.add, a, a, a, on=on)
    g.add(double, tg.update(a), 3)
    last = g.add(tg.ops.relu, a, on=on)
    assert (rt.run(g)[last] == 16).all()


def test_every_task_of_a_group_is_gated(rt, on):
    g, a = tg.Graph(), np.ones(8, np.float32)
    g.add(tg.ops.add, a, a, a, on=on)
    g.add_many(lambda i, a: a.__setitem__(i, a[i] + i), 8, tg.update(a))
    last = g.add(tg.ops.relu, a, on=on)
    assert_array_equal(rt.run(g)[last], np.arange(2, 10))


def test_rows_the_whole_and_a_column_changed_on_the_host_agree(rt, on):
    g, a = tg.Graph(), np.zeros((4, 6), np.float32)
    for number, row in enumerate(a):
        g.add(tg.ops.relu, np.full(6, number, np.float32), row, on=on)
    before = g.add(tg.ops.relu, a, on=on)
    g.add(np.ndarray.fill, tg.write(a[:, 2]), 9)
    row, whole = g.add(tg.ops.relu, a[1], on=on), g.add(tg.ops.add, a[:, :4], a[:, :4].T, on=on)
    run = rt.run(g)
    assert_array_equal(run[before], np.arange(4).repeat(6).reshape(4, 6))
    assert_array_equal(run[row], [1, 1, 9, 1, 1, 1])
    assert_array_equal(run[whole], a[:, :4] + a[:, :4].T)


def test_the_interpreter_exits_with_kernels_in_flight(device):
    printed = script(f"""
        import threading, numpy as np, taskgraph as tg, executors

        g, started, a = tg.Graph(), threading.Event(), np.ones(1 << 14, np.float32)
        value = g.add(tg.ops.relu, a, a, on={device().describe().kind!r})
        g.add(started.set, after=[value])
        for _ in range(300):
            value = g.add(tg.ops.relu, value, on={device().describe().kind!r})
        rt = tg.Runtime(executors.{device.__name__}())
        block = rt.resident(a)
        block.__enter__()
        rt.submit(g)
        print(started.wait(60))
    """)
    assert printed == "True\n"
