"""The lock-free queue that carries tasks to devices, against a mutex and deque in C++, and moodycamel's queue."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, Missing, expect_equal, section
from benchmarks.peers import launch
from benchmarks.peers.native import Peer
from taskgraph import core
from taskgraph.compiling import jit, sources_beside
from taskgraph.core.entry import QUEUE_CAPACITY
from taskgraph.core.pointers import address_of, view
from taskgraph.core.queue import Queue, free_queue, new_queue, put, take
from taskgraph.core.scq import EMPTY
from taskgraph.core.system import yield_processor

# A letter a thread: it puts, takes, or does both in turn.
CASES = {
    "one producer, one consumer": "pt",
    "two producers, two consumers": "pptt",
    "two threads, each putting then taking": "bb",
}
_compiled = partial(jit, sources=[Path(__file__), *sources_beside(core.__file__)], nogil=True)


@_compiled
def _new(capacity: int) -> int:
    return address_of(new_queue(capacity))


@_compiled
def _free(address: int) -> None:
    free_queue(view(Queue, address))


@_compiled
def _use(address: int, count: int, puts: bool, takes: bool) -> int:
    queue, total = view(Queue, address), 0
    for number in range(count):
        if puts:
            put(queue, number)
        if takes:
            item = take(queue)
            while item == EMPTY:
                yield_processor()
                item = take(queue)
            total += item
    return total


def _ours(roles: str, each: int) -> tuple[float, int]:
    address, starts = _new(QUEUE_CAPACITY), []
    ready = threading.Barrier(len(roles), action=lambda: starts.append(time.perf_counter()))

    def play(role: str) -> int:
        ready.wait()
        return _use(address, each, role != "t", role != "p")

    with ThreadPoolExecutor(len(roles)) as threads:
        total = sum(threads.map(play, roles))
        seconds = time.perf_counter() - starts[0]
    _free(address)
    return seconds, total


def _moved(peer: Peer | None, queue: str, roles: str, each: int) -> float:
    seconds, total = peer.ask(queue, roles, each).split() if peer else _ours(roles, each)
    expect_equal(int(total), (len(roles) - roles.count("t")) * math.comb(each, 2))
    return float(seconds)


@section
def throughput(bench: Bench) -> None:
    """Items through the device queue, one at a time, against a mutex and deque and moodycamel's queue in C++."""
    count = bench.size(1_000_000, quick=2000)
    bench.note(f"{count:,} items through a new queue. A thread that finds it empty yields, and tries again")
    with launch.peers(bench, "queues") as peers:
        peer = peers["queues"]
        for case, roles in CASES.items():
            each = count // (len(roles) - roles.count("t"))
            contenders = {"taskgraph": partial(_moved, None, "", roles, each)}
            for name, queue in {"a mutex and deque": "mutex", "moodycamel": "moodycamel"}.items():
                contenders[name] = peer if isinstance(peer, Missing) else partial(_moved, peer, queue, roles, each)
            result = bench.compare(case, contenders, count=count, unit="item")
            bench.ratio(f"{case}: speed over the mutex", result.speedup("taskgraph", "a mutex and deque"), at_least=1.4)
            bench.ratio(f"{case}: speed over moodycamel", result.speedup("taskgraph", "moodycamel"))
