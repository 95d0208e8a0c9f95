"""The machine code, on real threads that outnumber the cores, with queues as small as their contracts allow."""

import ctypes
import os
import threading
from concurrent.futures import Future

import numba
import numpy as np
import pytest

import taskgraph as tg
from taskgraph.core import deque, entry, queue, ring, state
from taskgraph.core.atomics import ACQUIRE, SEQ_CST
from taskgraph.core.pointers import address_of, signature_of
from taskgraph.core.structs import Array, Atomic, Inline
from taskgraph.core.system import yield_processor
from tests.helpers import PATIENCE, cpu, inc

THREADS = max(8, 1 << (2 * (os.cpu_count() or 1) - 1).bit_length())  # a power of two, and at least twice the cores
ITEMS = 1 << 19
EMPTY = -1


def native(function):
    dispatcher = numba.njit(signature_of(function), nogil=True, _nrt=False)(function)
    (result,) = dispatcher.overloads.values()
    return lambda *args: result.entry_point(*args)  # addresses stand for pointers; `result` owns the machine code


def at_once(*calls):
    """Daemon threads, so that a hang in machine code fails the test instead of the interpreter's exit."""
    barrier, futures = threading.Barrier(len(calls)), [Future() for _ in calls]

    def run(future, function, *args):
        barrier.wait()
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    for future, call in zip(futures, calls, strict=True):
        threading.Thread(target=run, args=(future, *call), daemon=True).start()
    return [future.result(PATIENCE) for future in futures]


@native
def new_queue(capacity: int) -> int:
    return address_of(queue.new_queue(capacity))


@native
def new_deque(capacity: int) -> int:
    return address_of(deque.new_deque(capacity))


@native
def release(old_queue: queue.Queue, old_deque: deque.Deque) -> None:
    queue.free_queue(old_queue)
    if address_of(old_deque) != 0:
        deque.free_deque(old_deque)


@pytest.fixture(scope="module")
def put_and_take():
    @native
    def put_and_take(shared: queue.Queue, first: int, end: int, burst: int, taken: Array[int]) -> int:
        count = 0
        for start in range(first, end, burst):
            for item in range(start, start + burst):
                queue.put(shared, item)
            for _ in range(burst):
                taken[count] = queue.take(shared)
                count += taken[count] != EMPTY
            if start & 255 == 0:
                yield_processor()
        while first == end:  # the last caller drains
            taken[count] = queue.take(shared)
            if taken[count] == EMPTY:
                break
            count += 1
        return count

    return put_and_take


@pytest.mark.parametrize("burst", [1, 512], ids=["laps of one segment", "linking segments"])
def test_a_queue_hands_over_each_item_once(put_and_take, burst):
    shared, share = new_queue(THREADS), ITEMS // THREADS
    taken = [np.empty(ITEMS + 1, np.int64) for _ in range(THREADS + 1)]
    counts = at_once(
        *[(put_and_take, shared, n * share, (n + 1) * share, burst, taken[n].ctypes.data) for n in range(THREADS)]
    )
    counts.append(put_and_take(shared, 0, 0, 1, taken[-1].ctypes.data))
    taken = [items[:count] for items, count in zip(taken, counts, strict=True)]
    assert np.array_equal(np.sort(np.concatenate(taken)), np.arange(ITEMS))
    if queue.Queue.C.from_address(shared).next == 0:  # then it is strictly first in, first out
        for items in taken:
            by_producer = items[np.argsort(items // share, kind="stable")]
            assert np.all(np.diff(by_producer) > 0)
    else:
        assert burst > 1
    release(shared, 0)


def test_a_deque_hands_over_each_item_once():
    @native
    def own(shared: deque.Deque, done: Array[Atomic], taken: Array[int]) -> int:
        count = 0
        for item in range(ITEMS):
            deque.push(shared, item)
            if item & 1023 == 0:
                yield_processor()
            if item & 4095 > item >> 10:  # mostly a race for the last item, between ever longer bursts
                taken[count] = deque.pop(shared)
                count += taken[count] != EMPTY
        done[0].store(1, SEQ_CST)
        return count

    @native
    def rob(shared: deque.Deque, done: Array[Atomic], taken: Array[int]) -> int:
        count = misses = 0
        while count < ITEMS and (done[0].load(ACQUIRE) == 0 or deque.has_items(shared)):
            taken[count] = deque.steal(shared)
            if taken[count] != EMPTY:
                count += 1
            else:
                misses += 1
                if misses & 1023 == 0:
                    yield_processor()
        return count

    shared, done = new_deque(1), np.zeros(1, np.int64)
    taken = [np.empty(ITEMS + 1, np.int64) for _ in range(THREADS)]
    counts = at_once(*[(rob if n else own, shared, done.ctypes.data, taken[n].ctypes.data) for n in range(THREADS)])
    taken = [items[:count] for items, count in zip(taken, counts, strict=True)]
    assert np.array_equal(np.sort(np.concatenate(taken)), np.arange(ITEMS))
    assert all(np.all(np.diff(stolen) > 0) for stolen in taken[1:])
    release(0, shared)


def test_rings_of_two_slots_lose_and_tear_nothing():
    events = 1000

    @native
    def new_ring() -> int:
        return address_of(ring.new_ring(2))

    @native
    def pass_events(shared: ring.Ring, target: Inline[ring.Event]) -> None:
        """Writes if there is no target."""
        count = 0
        while count < events:
            before = count
            if address_of(target) != 0:
                count += ring.read_events(shared, address_of(target[count]), events - count)
            elif not ring.is_full(shared):
                event = ring.next_slot(shared)
                event.run, event.payload_2 = count, ~count
                ring.publish(shared)
                count += 1
            if count == before:
                yield_processor()

    pairs = [(new_ring(), np.zeros((events, 8), np.int64)) for _ in range(THREADS // 2)]
    at_once(*[(pass_events, shared, side) for shared, target in pairs for side in (0, target.ctypes.data)])
    for shared, target in pairs:
        assert np.array_equal(target[:, 1], np.arange(events))
        assert np.array_equal(target[:, 7], ~np.arange(events))
        ctypes.pythonapi.PyMem_RawFree(ctypes.c_void_p(shared))


@pytest.fixture
def tiny_queues(monkeypatch):
    """Pools get the smallest queues that are allowed for their threads, and deques of one item."""
    open_pool, add_worker, replaced = entry.open_pool, entry.add_worker, []

    def open_tiny_pool(address):
        open_pool(address)
        pool = state.Pool.C.from_address(address)
        lane = state.Lane.C.from_address(pool.lane)
        for owner, field in ((pool, "inbox"), (lane, "inbox"), (lane, "arrivals")):
            release(getattr(owner, field), 0)
            setattr(owner, field, new_queue(2 * THREADS))

    def add_tiny_worker(*args):
        address = add_worker(*args)
        worker = state.Worker.C.from_address(address)
        replaced.append(worker.deque)  # a thief may be looking at it
        worker.deque = new_deque(1)
        return address

    monkeypatch.setattr(entry, "open_pool", open_tiny_pool)
    monkeypatch.setattr(entry, "add_worker", add_tiny_worker)
    yield replaced
    for old in replaced:
        release(0, old)


def test_a_crowded_runtime_gives_right_answers(tiny_queues):
    @numba.njit
    def compiled_inc(x):
        return x + 1

    def submit_many(rt, width):
        g = tg.Graph()
        ends = []
        for number in range(width):  # each chain crosses between the two sides, through their queues
            task = g.add(compiled_inc, number)
            for function in (inc, compiled_inc, compiled_inc, inc):
                task = g.add(function, task)
            ends.append(task)
        total = g.add(lambda *values: sum(values), *ends)
        return {rt.run(g)[total] for _ in range(100)}

    widths = [1, 3, 8 * THREADS, 300]
    with cpu(THREADS) as rt:
        totals = at_once(*[(submit_many, rt, width) for width in widths])
    assert len(tiny_queues) == THREADS
    assert totals == [{sum(range(5, width + 5))} for width in widths]
