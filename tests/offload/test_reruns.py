"""What happened to be true of a first run isn't taken for granted in the next, nor in a loop's next pass."""

import threading

import numpy as np

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from tests.helpers import PATIENCE


def test_two_items_that_were_one_array_may_part(rt, on):
    g = tg.Graph()
    pair = g.input("pair")
    total = g.add(tg.ops.add, pair["previous"], pair["current"], on=on)
    first, second = np.ones(4, np.float32), np.full(4, 10, np.float32)
    runs = [rt.run(g, {"pair": {"previous": first, "current": current}}) for current in (first, second)]
    assert [run[total][0] for run in runs] == [2, 11]


def test_an_output_that_was_none_may_be_an_array(rt, on):
    x, out = np.ones(4, np.float32), np.zeros(4, np.float32)
    g = tg.Graph()
    g.add(tg.ops.add, x, x, g.input("out"), on=on)
    rt.run(g, {"out": None})
    rt.run(g, {"out": out})
    assert out.tolist() == [2] * 4


def test_a_number_may_become_a_total_that_is_on_the_device():
    @tg.op(out=lambda x, factor: x)
    def scale(x: tg.In, factor: float, out: tg.Out):
        out[...] = x * factor

    scale.register("npu", scale.reference)
    x, total = np.ones(4, np.float32), np.zeros((), np.float32)
    summing, g = tg.Graph(), tg.Graph()
    summing.add(tg.ops.sum, x, total, on="npu")
    scaled = g.add(scale, g.add(tg.ops.relu, x, on="npu"), g.input("factor"), on="npu")
    with tg.Runtime(NPUExecutor()) as rt, rt.resident(total):
        rt.run(g, {"factor": 1.0})
        rt.run(summing)
        assert rt.run(g, {"factor": total})[scaled].tolist() == [4] * 4


def test_a_retry_finds_the_value_that_it_took_a_view_of():
    attempts = []

    @tg.op(out=lambda x: x)
    def flaky(x: tg.In, out: tg.Out):
        attempts.append(None)
        if len(attempts) == 1:
            raise ValueError("once")
        out[...] = x

    flaky.register("npu", flaky.reference)
    x = np.full((4, 4), 3, np.float32)
    g = tg.Graph()
    column = g.add(flaky, g.add(tg.ops.add, x, x, on="npu")[:, 1], on="npu", retries=1)
    with tg.Runtime(NPUExecutor()) as rt:
        assert rt.run(g)[column].tolist() == [6] * 4


def test_changed_takes_a_long_column_in_another_shape(rt, on):
    x = np.ones((40_000, 2), np.float32)
    g = tg.Graph()
    g.add(tg.ops.add, x[:, 0], x[:, 1], x[:, 0], on=on)
    with rt.resident(x):
        rt.run(g)
        x[:, :1] = 9
        rt.changed(x[:, :1])
    assert (x[:, 0] == 9).all()


def test_a_loop_sees_a_buffer_that_a_task_refills_and_returns(rt, on):
    buffer, sums = np.zeros((2, 4), np.float32)

    def read():
        buffer[...] += 1
        return buffer

    g = tg.Graph()
    g.add(tg.ops.add, sums, g.add(read), sums, on=on)
    rt.run(g, repeat=4)
    assert sums.tolist() == [1 + 2 + 3 + 4] * 4


def test_a_loop_sees_a_write_through_a_view_that_a_task_returned(rt, on):
    x, sums = np.zeros(4, np.float32), np.zeros(4, np.float32)
    g = tg.Graph()
    bumped = g.add(np.ndarray.__iadd__, tg.update(g.add(lambda whole: whole[:2], x)), 1)
    g.add(tg.ops.add, sums, x, sums, on=on, after=[bumped])
    rt.run(g, repeat=4)
    assert sums.tolist() == [10, 10, 0, 0]


def test_a_task_waits_for_a_download_from_a_buffer_that_an_ended_run_made():
    """Two runs use different columns of one array, and so one buffer. The first ends while the second downloads."""
    passes, first_has_ended = threading.Semaphore(0), threading.Event()

    @tg.op
    def look(left: tg.In, right: tg.In, y: tg.Out):
        y[...] = 1
        passes.release()

    @tg.op
    def fill(u: tg.Out, v: tg.Out, columns: tg.Out):
        first_has_ended.wait(PATIENCE)
        u[...] = v[...] = columns[...] = 7  # u and v keep both download engines busy

    for op in look, fill:
        op.register("npu", op.reference)
    x, y = np.zeros((64, 8), np.float32), np.zeros(4, np.float32)
    first, second = tg.Graph(), tg.Graph()
    first.add(look, x[:, 0:2], x[:, 1:3], y, on="npu")
    second.add(fill, y.copy(), y.copy(), x[5:60, 4:8], on="npu")
    seen = second.add(np.max, x[5:60, 4:8])
    with tg.Runtime(CPUExecutor(threads=2), NPUExecutor(latency=0.2)) as rt:
        early = rt.submit(first, repeat=2)
        assert passes.acquire(timeout=PATIENCE) and passes.acquire(timeout=PATIENCE)
        late = rt.submit(second)
        early.wait(PATIENCE)
        first_has_ended.set()
        assert late[seen] == 7
