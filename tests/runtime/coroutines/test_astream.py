"""`rt.astream`."""

import asyncio
import contextlib
import itertools
import queue

import numpy as np
import pytest

import taskgraph as tg
from tests.helpers import PATIENCE, cpu


def streamed(consume, function=lambda x: asyncio.sleep(0, 10 // x)):
    """Calls `consume(rt, g, task)` in a loop, for a graph that awaits `function(x)`."""
    g = tg.Graph()
    task = g.add(function, g.input("x"), on="asyncio")

    async def main():
        async with asyncio.timeout(PATIENCE), cpu() as rt:
            return await consume(rt, g, task)

    return asyncio.run(main())


def items(values):
    return ({"x": x} for x in values)


async def slowly(source):
    for item in source:
        await asyncio.sleep(0)
        yield item


@pytest.mark.parametrize("kind", ["plain", "asynchronous", "live"])
def test_results_come_in_order_and_then_the_sources_error(kind):
    read, results = [], []

    def source():
        for item in items(range(1, 11)):
            read.append(item)
            assert len(read) <= len(results) + 3
            yield item
        raise KeyError("source")

    async def consume(rt, g, task):
        async for run in rt.astream(
            g, slowly(source()) if kind == "asynchronous" else source(), 3, live=kind == "live"
        ):
            results.append(run[task])

    with pytest.raises(KeyError, match="source"):
        streamed(consume)
    assert results == [10 // x for x in range(1, 11)]


@pytest.mark.parametrize("live", [False, True])
def test_a_source_that_waits_holds_back_no_result(live):
    async def consume(rt, g, task):
        inbox = queue.SimpleQueue() if live else asyncio.Queue()

        async def waiting():
            while item := await inbox.get():
                yield item

        inbox.put_nowait({"x": 5})
        async for run in rt.astream(g, iter(inbox.get, None) if live else waiting(), live=live):
            inbox.put_nowait(None)
            result = run[task]
        return result

    assert streamed(consume) == 2


def test_a_failed_run_ends_the_stream_unless_it_keeps_going():
    async def consume(rt, g, task):
        with pytest.raises(tg.RunError):
            await anext(rt.astream(g, items([0, 1])))
        return [run.error is None async for run in rt.astream(g, items([1, 0, 2]), keep_going=True)]

    assert streamed(consume) == [True, False, True]


def test_unordered_runs_come_as_they_end():
    events = [asyncio.Event() for _ in range(3)]

    async def consume(rt, g, task):
        events[2].set()
        order = []
        async for run in rt.astream(g, items(range(3)), ordered=False):
            order.append(run.inputs["x"])
            events[order[-1] - 1].set()
        return order

    assert streamed(consume, lambda x: events[x].wait()) == [2, 1, 0]


def test_leaving_cancels_the_runs_in_flight():
    async def consume(rt, g, task):
        async with contextlib.aclosing(rt.astream(g, slowly(items(itertools.count())))) as runs:
            await anext(runs)
        assert not rt._active_runs.all()
        async for run in rt.astream(g, items(itertools.count())):
            return run.inputs

    assert streamed(consume, lambda x: asyncio.sleep(1000 * x)) == {"x": 0}


def test_pipelined_items_overlap_and_their_state_comes_home():
    total, seen, barrier, g = np.zeros(1, np.float32), [], asyncio.Barrier(2), tg.Graph()

    async def meet(x):
        await barrier.wait()
        return np.full(1, x, np.float32)

    async def note(seen, x):
        seen.append(await asyncio.sleep(0, x[0]))

    x = g.add(meet, g.input("x"), on="asyncio")
    g.add(note, tg.update(seen), x, on="asyncio")
    g.add(tg.ops.add, total, x, total, on="npu")

    async def main():
        async with asyncio.timeout(PATIENCE), tg.Runtime() as rt:
            assert len([run async for run in rt.astream(g, slowly(items(range(6))), pipelined=True)]) == 6
            assert seen == list(range(6)) and total == 15

    asyncio.run(main())


def test_bad_arguments_are_refused_at_once():
    with cpu() as rt:
        for source, depth in ((3, 4), ({"x": 1}, 4), ([], 0)):
            with pytest.raises((TypeError, ValueError)):
                rt.astream(tg.Graph(), source, depth)
