"""Arrays that stay on a device between runs, and copies that carry over into continuations."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from taskgraph.device import DeviceError
from taskgraph.offload.run import RunState
from tests.helpers import PATIENCE, throw, value
from tests.traffic import moved


def doubling(a, on):
    g = tg.Graph()
    g.add(tg.ops.add, a, a, a, on=on, name="add")
    return g


def ones(*shape):
    return np.ones(shape, np.float32)


def test_a_resident_array_is_uploaded_once_and_comes_home_at_the_end(rt, on):
    a = ones(100)
    g = doubling(a, on)
    with rt.resident(a):
        runs = [rt.run(g) for _ in range(10)]
        assert (a == 1).all()
    assert (a == 1024).all()
    assert (moved(runs, "h2d"), moved(runs, "d2h")) == (400, 0)
    a[...] = 3
    rt.run(g)
    assert (a == 6).all()


def test_views_of_a_resident_array_are_cut_from_it_on_the_device(rt, on):
    a = np.arange(64, dtype=np.float32).reshape(8, 8)
    with rt.resident(a):
        value(rt, tg.ops.relu, a, on=on)
        for view in (a[2:5], a[1:3, 4:], a[:, 3], a.reshape(-1)):
            g = tg.Graph()
            task = g.add(tg.ops.relu, view, on=on)
            run = rt.run(g)
            assert_array_equal(run[task], view)
            assert moved([run], "h2d") == 0


def test_what_lies_outside_a_resident_view_is_not_resident(rt, on):
    a = ones(100)
    with rt.resident(a[:50]):
        rt.run(doubling(a, on))
        assert (a[50:] == 2).all()
        a[50:] = 5
        rt.run(doubling(a, on))
    assert_array_equal(a, [4] * 50 + [10] * 50)


def test_fetch_and_changed(rt, on):
    a = ones(100)
    g = doubling(a, on)
    with rt.resident(a):
        rt.run(g)
        assert (rt.fetch(a) == 2).all()
        assert moved([rt.run(g)], "h2d") == 0
        a[:10] = 7  # the rest is stale, and must not win
        rt.changed(a[:10])
        rt.run(g)
    assert_array_equal(a, [14] * 10 + [8] * 90)


def test_cpu_only_graphs_see_and_change_resident_arrays(rt, on):
    a = ones(100)
    g, total = doubling(a, on), tg.Graph()
    summed = total.add(lambda held: held["a"].sum(), total.input("held"))
    with rt.resident(a):
        rt.run(g)
        assert rt.run(total, {"held": {"a": a}})[summed] == 200
        rt.run(g)
        value(rt, np.add, a, 1, tg.write(a))
        rt.run(g)
    assert (a == 10).all()


def test_a_task_that_runs_a_graph_on_its_resident_argument_sees_the_result_and_may_write_on(rt, on):
    def nesting(a):
        rt.run(doubling(a, on))
        a += 1

    def with_its_own_block(a):
        with rt.resident(a):
            runs = [rt.run(doubling(a, on)) for _ in range(3)]
            value(rt, nesting, tg.update(a))
        return moved(runs, "h2d")

    a = ones(100)
    with rt.resident(a):
        value(rt, nesting, tg.update(a))
        assert value(rt, tg.ops.sum, a, on=on) == 300
        assert value(rt, with_its_own_block, tg.update(a)) == 400
        rt.run(doubling(a, on))
    assert (a == 2 * (3 * 8 * 2 + 1)).all()


def test_blocks_nest(rt, on):
    a = ones(100)
    g = doubling(a, on)
    with rt.resident(a):
        with rt.resident(a):
            rt.run(g)
        assert (a == 2).all()
        assert moved([rt.run(g)], "h2d") == 0
    assert (a == 4).all()


def test_leaving_waits_for_the_runs_that_write(rt, on):
    a = ones(100)
    with rt.resident(a):
        runs = [rt.submit(doubling(a, on)) for _ in range(5)]
    assert (a == 32).all() and moved(runs, "h2d") == 400


def test_a_run_from_before_the_block_leaves_nothing_behind(rt, on):
    a, entered = ones(100), threading.Event()
    g = tg.Graph()
    g.add(lambda a: entered.wait(PATIENCE) and doubling(a, on)["add"], tg.update(a))
    seen = g.add(np.sum, a)
    run = rt.submit(g)
    with rt.resident(a):
        entered.set()
        assert run.wait(PATIENCE)[seen] == 200


def test_a_block_that_begins_while_a_run_is_prepared_is_seen(rt, on, monkeypatch):
    a, prepare = ones(100), rt._prepare
    block = rt.resident(a)

    def interrupted(*arguments):
        prepared = prepare(*arguments)
        monkeypatch.undo()
        block.__enter__()
        rt.run(doubling(a, on))
        return prepared

    monkeypatch.setattr(rt, "_prepare", interrupted)
    assert value(rt, np.sum, a) == 200
    block.__exit__(None, None, None)


def test_leaving_by_an_error_or_closing_still_writes_back(rt, on):
    a = ones(100)
    g = doubling(a, on)
    g.add(throw, ValueError(), after=[g["add"]])
    with pytest.raises(tg.RunError), rt.resident(a):
        rt.run(g)
    assert (a == 2).all()
    with rt.resident(a):
        rt.run(doubling(a, on))
        rt.close()
        assert (a == 4).all()


def test_resident_arrays_give_way_when_the_device_is_full(device, on):
    rows = ones(10, 100)
    with tg.Runtime(device(memory=1200)) as rt, rt.resident(rows):
        for row in [*rows, *rows]:
            rt.run(doubling(row, on))
    assert (rows == 4).all()


def test_only_arrays_can_be_resident(rt):
    with pytest.raises(TypeError, match=r"not a list; unpack it"), rt.resident([ones(1)]):
        pass
    with pytest.raises(TypeError, match=r"rt\.fetch takes NumPy arrays, not a Task"):
        rt.fetch(tg.Graph().add(int))


def test_a_resident_result_that_cannot_come_home_is_an_error():
    a, npu = ones(100), NPUExecutor()
    with tg.Runtime(npu) as rt, pytest.raises(DeviceError, match="'add' wrote could not be copied"), rt.resident(a):
        rt.run(doubling(a, "npu"))
        npu.download = lambda *arguments: throw(DeviceError("unplugged"))


def test_what_only_a_lost_device_held_is_listed_and_never_read():
    a, b, npu = ones(100), ones(7), NPUExecutor()
    with tg.Runtime(npu) as rt, rt.resident(a):
        rt.run(doubling(a, "npu"))
        npu.poll = lambda: None
        with pytest.raises(tg.RunError) as caught:
            rt.run(doubling(b, "npu"))
        del npu.poll
        assert any("shape (7,) that task 'add' wrote" in note and "lost" in note for note in caught.value.__notes__)
        with pytest.raises(DeviceError, match=r"shape \(100,\).*lost"):
            rt.fetch(a)
        with pytest.raises(tg.RunError):
            value(rt, np.sum, a)
        rt.changed(a)
        assert value(rt, np.sum, a) == 100


def test_a_loop_of_continuations_uploads_its_arguments_once(rt, on):
    def step(x, weights, turns):
        g = tg.Graph()
        y = g.add(tg.ops.add, x, weights, on=on)
        return g.add(step, y, weights, turns - 1) if turns > 1 else y

    g = tg.Graph()
    last = g.add(tg.ops.relu, g.add(step, ones(100), ones(100), 30), on=on)
    run = rt.run(g)
    assert (run[last] == 31).all()
    assert moved([run], "h2d") == 800


@pytest.mark.parametrize("tiles", [1, 4])
def test_a_loop_uploads_the_state_that_it_updates_only_when_the_host_changed_it(rt, on, tiles):
    def step(a, turns):
        if not turns:
            return None
        if turns == 5:
            a[0] = -0.0 if a[0] == 0 else 1  # equal as a number, and still a change
        g = tg.Graph()
        for tile in np.split(a, tiles):
            g.add(tg.ops.add, tile, tile, tile, on=on)
        return g.add(step, tg.update(a), turns - 1)

    a, g = np.arange(100, dtype=np.float32), tg.Graph()
    g.add(step, tg.update(a), 10)
    run = rt.run(g)
    assert_array_equal(a, 1024 * np.arange(100))
    assert np.signbit(a[0]) and moved([run], "h2d") == 400 + 400 // tiles


def test_state_is_not_carried_into_a_graph_that_writes_it_unseen(rt, on):
    def first(a):
        g = doubling(a, on)
        return g.add(second, tg.update(a))

    def second(a):
        g = tg.Graph()
        g.add(tg.ops.relu, ones(1), on=on)
        return g.add(np.ndarray.fill, tg.write(a), 5)

    a, g = ones(100), tg.Graph()
    g.add(first, tg.update(a))
    after = g.add(tg.ops.relu, a, on=on)
    assert (rt.run(g)[after] == 5).all()


def test_a_loop_on_a_resident_array_copies_nothing_and_holds_no_history(device, on):
    a, alive = ones(100), []

    def step(turns):
        if not turns:
            gc.collect()
            return alive.append(
                sum(type(thing) is RunState and thing.execution.pool is pool for thing in gc.get_objects())
            )
        g = doubling(a, on) if turns % 50 == 0 else tg.Graph()
        return g.add(step, turns - 1, after=[g.add(tg.ops.relu, a, on=on), *([g["add"]] if len(g) > 1 else [])])

    with tg.Runtime(CPUExecutor(threads=2), device(streams=2), trace=True) as rt, rt.resident(a):
        g, pool = tg.Graph(), rt._pool
        g.add(step, 200)
        run = rt.run(g)
    assert (a == 16).all() and moved([run], "h2d") == 400
    assert alive[0] < 20


def test_a_continuation_may_hand_back_a_resident_array(rt, on):
    a, g = ones(100), tg.Graph()
    total = g.add(np.sum, g.add(lambda: doubling(a, on)["add"]))
    with rt.resident(a):
        assert rt.run(g)[total] == 200


def test_a_copy_does_not_outlive_a_write_that_no_gate_sees(rt, on):
    def on_device(a):
        return tg.Graph().add(tg.ops.relu, a, on=on)

    g, a = tg.Graph(), ones(100)
    g.add(tg.ops.relu, ones(1), on=on)
    g.add(on_device, a)
    g.add(np.ndarray.fill, tg.write(a), 5)
    after = g.add(on_device, a)
    assert (rt.run(g)[after] == 5).all()


def test_blocks_may_come_and_go_while_another_thread_runs():
    a, turns = ones(100), 150
    g = tg.Graph()
    g.add(tg.ops.add, a, ones(100), a, on="npu")
    g.add(tg.ops.relu, a, on="npu")
    seen = tg.Graph()
    first = seen.add(np.max, a)
    with tg.Runtime(NPUExecutor()) as rt, ThreadPoolExecutor(1) as thread:
        counting = thread.submit(lambda: [rt.run(g) and rt.run(seen)[first] for _ in range(turns)])
        while not counting.done():
            with rt.resident(a):
                wait([counting], timeout=0.002)
    assert counting.result() == list(range(2, turns + 2))
