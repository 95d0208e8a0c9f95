"""`rt.futures()`."""

import asyncio
import contextvars
import gc
import operator
import random
import threading
import weakref
from concurrent import futures

import numpy as np
import pytest

import taskgraph as tg
from tests.helpers import PATIENCE, Gate, cpu, inc, same, script, single, throw, value


def test_it_is_a_standard_executor():
    with cpu() as rt, rt.futures() as pool:
        assert isinstance(pool, futures.Executor)
        assert pool.submit(int, "ff", base=16).result(PATIENCE) == 255
        assert pool.submit(dict, fn=1, on=2, name=3).result(PATIENCE) == {"fn": 1, "on": 2, "name": 3}
        assert list(pool.map(pow, range(500), [2] * 500)) == [x * x for x in range(500)]
        made = [pool.submit(inc, x) for x in range(100)]
        assert sorted(each.result() for each in futures.as_completed(made, PATIENCE)) == list(range(1, 101))
        error = KeyError("mine")
        assert pool.submit(throw, error).exception(PATIENCE) is error
        assert isinstance(pool.submit(throw, SystemExit(3)).exception(PATIENCE), SystemExit)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(inc, 1)


def test_its_futures_have_the_standard_ones_state_and_wake_every_waiter():
    gate = Gate()
    with cpu() as rt, futures.ThreadPoolExecutor(3) as waiters:
        future = rt.futures().submit(gate, 1)
        assert vars(future).keys() >= vars(futures.Future()).keys()
        results = [waiters.submit(future.result) for _ in range(3)]
        for timeout in (-1, 0, 0.01):
            with pytest.raises(TimeoutError):
                future.result(timeout)
        gate.open()
        assert [each.result(PATIENCE) for each in results] == [1, 1, 1]


def test_it_works_with_asyncio():
    async def main(pool):
        first = await asyncio.get_running_loop().run_in_executor(pool, inc, 1)
        return first, await asyncio.wrap_future(pool.submit(inc, first))

    with cpu() as rt:
        assert asyncio.run(main(rt.futures())) == (2, 3)


def test_calls_start_in_order_and_one_that_blocks_holds_back_no_other():
    gate, order = Gate(), []
    with cpu(2) as rt, rt.futures() as pool:
        blocked = pool.submit(gate)
        gate.reached()
        others = [pool.submit(order.append, x) for x in range(300)]
        assert futures.wait(others, PATIENCE).not_done == set()
        assert order == list(range(300)) and blocked.running()
        gate.open()


def test_a_future_stands_for_its_value_and_blocks_no_worker():
    gate = Gate()
    with cpu(2) as rt, rt.futures() as pool:
        first = pool.submit(gate, 5)
        shared, untouched = [first], [1, 2]
        later = pool.submit(lambda *a, **k: (a, k), first, [shared, shared], untouched, key={"x": (first, 0)})
        shared.append("too late")
        waiting = [pool.submit(inc, first) for _ in range(20)]
        assert pool.submit(inc, 0).result(PATIENCE) == 1
        gate.open()
        args, kwargs = later.result(PATIENCE)
        assert (args, kwargs) == ((5, [[5], [5]], [1, 2]), {"key": {"x": (5, 0)}})
        assert args[2] is untouched and args[1][0] is args[1][1]
        assert pool.submit(sum, waiting).result(PATIENCE) == 120


def test_other_futures_and_odd_containers_pass_as_they_are():
    foreign, circle, deep = futures.Future(), [], ()
    circle.append(circle)
    for _ in range(5000):
        deep = (deep,)
    with cpu() as rt, rt.futures() as pool:
        for argument in (foreign, circle, deep):
            assert pool.submit(same, argument).result(PATIENCE) is argument


@pytest.mark.parametrize("ending", ["value", "error", "cancel"])
def test_an_outcome_passes_down_a_long_chain(ending):
    gate, error = Gate(), ValueError("first")
    with cpu() as rt, rt.futures() as pool:
        head = last = pool.submit(lambda x: throw(error) if ending == "error" else x, pool.submit(gate, 0))
        for _ in range(3000):
            last = pool.submit(inc, last)
        if ending == "cancel":
            assert head.cancel()
        gate.open()
        assert futures.wait([last], PATIENCE).done
        if ending == "cancel":
            assert last.cancelled()
        else:
            assert (last.exception() or last.result()) == (3000 if ending == "value" else error)


def test_a_random_graph_of_futures_from_several_threads_matches_a_loop():
    def grow(seed):
        rng, made, expected = random.Random(seed), [pool.submit(same, 1)], [1]
        for _ in range(400):
            picks = rng.choices(range(len(made)), k=rng.randint(1, 3))
            made.append(pool.submit(lambda xs: sum(xs) % 1009 + 1, [made[i] for i in picks]))
            expected.append(sum(expected[i] for i in picks) % 1009 + 1)
        return [each.result(PATIENCE) for each in made] == expected

    with cpu(3) as rt, rt.futures() as pool, futures.ThreadPoolExecutor(4) as submitters:
        assert all(submitters.map(grow, range(4)))


def test_a_call_or_a_task_may_wait_for_a_future_on_one_thread():
    def fibonacci(n):
        return n if n < 2 else sum(each.result(PATIENCE) for each in [pool.submit(fibonacci, n - k) for k in (1, 2)])

    with cpu(1) as rt:
        pool = rt.futures()
        assert value(rt, fibonacci, 7) == 13


def test_only_a_call_that_has_not_started_can_be_cancelled():
    gate, calls = Gate(), []
    with cpu(1) as rt:
        pool = rt.futures()
        running, *queued = pool.submit(gate, 1), *(pool.submit(calls.append, x) for x in range(3))
        gate.reached()
        assert not running.cancel() and queued[0].cancel() and queued[0].cancel()
        assert futures.wait(queued[:1], 0).done
        pool.shutdown(wait=False, cancel_futures=True)
        gate.open()
        pool.shutdown()
        assert running.result(0) == 1 and all(each.cancelled() for each in queued) and calls == []
        assert value(rt, inc, 1) == 2


def test_closing_the_runtime_waits_for_calls_and_for_those_that_they_submit():
    before, ends = set(threading.enumerate()), []

    def count_down(n):
        if n:
            pool.submit(count_down, pool.submit(operator.sub, n, 1))
        else:
            ends.append(n)

    with cpu() as rt:
        pool = rt.futures()
        pool.submit(count_down, 300)
        rt.futures("asyncio").submit(asyncio.sleep, 0.01, 7).add_done_callback(lambda done: ends.append(done.result()))
    assert sorted(ends) == [0, 7] and set(threading.enumerate()) <= before
    for refused in (lambda: pool.submit(inc, 1), rt.futures):
        with pytest.raises(RuntimeError, match="closed"):
            refused()


def test_an_error_in_the_block_cancels_what_has_not_started():
    gate = Gate()
    with pytest.raises(KeyError), cpu(1) as rt:
        pool = rt.futures()
        running, queued = pool.submit(gate, 1), pool.submit(inc, 1)
        gate.reached()
        queued.add_done_callback(lambda _: gate.open())
        raise KeyError
    assert running.result(0) == 1 and queued.cancelled()


def test_a_call_cannot_wait_for_its_own_executor():
    with cpu() as rt:
        pool = rt.futures()
        assert "its own executor" in str(pool.submit(pool.shutdown).exception(PATIENCE))


def test_calls_go_where_on_says_and_executors_share_futures():
    x = np.array([-1, 2], np.float32)
    with tg.Runtime() as rt:
        host, npu = rt.futures(), rt.futures("npu")
        positive = npu.submit(tg.ops.relu, host.submit(np.negative, x))
        assert host.submit(np.sum, positive).result(PATIENCE) == 1
        assert "a plain function runs only on the CPU" in str(npu.submit(inc, 1).exception(PATIENCE))
        assert isinstance(host.submit(tg.ops.add, x, np.ones(3)).exception(PATIENCE), ValueError)
        with rt.resident(x):
            rt.run(single(tg.ops.add, x, x, x, on="npu")[0])
            assert host.submit(np.sum, x).result(PATIENCE) == 2
        with pytest.raises(tg.GraphError, match="on= takes"):
            rt.futures(3)


def test_a_cancel_stops_a_coroutine():
    gate = Gate()

    async def forever():
        gate.open()
        await asyncio.Event().wait()

    with cpu() as rt:
        future = rt.futures("asyncio").submit(forever)
        gate()
        assert future.cancel() and future.cancelled()


def test_a_call_sees_the_submitters_context_and_may_continue_as_a_graph():
    variable = contextvars.ContextVar("variable")
    variable.set(4)
    with cpu() as rt, rt.futures() as pool:
        assert pool.submit(lambda: tg.Graph().add(inc, variable.get())).result(PATIENCE) == 5
        with pytest.raises(TypeError, match="only in a Graph"):
            pool.submit(same, [tg.update(np.zeros(1))])


def test_arguments_and_values_are_freed_without_the_collector():
    gc.disable()
    try:
        with cpu() as rt:
            pool, array = rt.futures(), np.zeros(3)
            alive = weakref.ref(array)
            last = pool.submit(len, [pool.submit(same, array)])
            del array
            pool.shutdown()
            assert last.result(0) == 1
        assert alive() is None
    finally:
        gc.enable()


def test_exit_does_not_wait_for_queued_calls():
    source = """
        import asyncio, time
        import taskgraph as tg

        rt = tg.Runtime()
        pool = rt.futures()
        for _ in range(10_000):
            pool.submit(time.sleep, 0.1)
        rt.futures("asyncio").submit(asyncio.sleep, 1000)
        print("leaving")
    """
    assert script(source) == "leaving\n"


def test_calls_and_watched_tasks_may_run_in_processes():
    gate, g = Gate(), tg.Graph()
    kept = g.add(pow, 2, 5, on="process", keep=True)
    g.add(gate, g.add(abs, kept, on="process"))
    with tg.Runtime() as rt, rt.futures("process") as pool:
        assert pool.submit(lambda x: x + 1, pool.submit(pow, 2, 3)).result(PATIENCE) == 9
        assert isinstance(pool.submit(int, "x").exception(PATIENCE), ValueError)
        assert pool.submit(abs, rt.submit(g).future(kept)).result(PATIENCE) == 32
        gate.open()
