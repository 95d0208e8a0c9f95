"""Events: how many a second, how soon they arrive, what tracing costs, and what a slow handler does to memory."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable

import numba
import numpy as np

import taskgraph as tg
from benchmarks.harness import WORKERS, Bench, Contender, Missing, Samples, WrongResult, expect_equal, section, timed
from benchmarks.peers import native
from benchmarks.workloads.compiled import Integers, Stamping, iterations_lasting, stamp
from benchmarks.workloads.shapes import edges_of, independent, wavefront
from executors import CPUExecutor

HEADER = "/usr/include/concurrentqueue/concurrentqueue.h"
BATCH = 8192
GAP_SECONDS = 500e-6  # between completions: long enough for whoever can fall asleep to do so
PATIENCE = 60


@numba.njit
def count_up(task: int, recorder: Integers, count: int) -> None:
    for number in range(count):
        tg.record_event(recorder, number)


def _recording(runtime: tg.Runtime, producers: int, each: int) -> tg.Graph:
    graph = tg.Graph("recording")
    graph.add_many(count_up, producers, runtime.events.recorder("number"), each)
    return graph


def _moved_by_taskgraph(runtime: tg.Runtime, producers: int, each: int) -> Contender:
    graph, reader = _recording(runtime, producers, each), runtime.events.reader("number")

    def move() -> int:
        run, left, total = runtime.submit(graph), producers * each, 0
        while left > 0 and (batch := reader.poll(BATCH, PATIENCE)):
            total += int(batch.words[:, 0].sum())
            left -= len(batch)
        run.wait()
        return total

    return timed(move, check=lambda total: expect_equal(total, producers * math.comb(each, 2)))


def _moved_by_peer(peer: native.Peer, nbytes: int, producers: int, each: int) -> float:
    seconds, total = peer.ask("move", nbytes, producers, each, BATCH).split()
    expect_equal(int(total), producers * math.comb(each, 2))
    return float(seconds)


@section
def throughput(bench: Bench) -> None:
    """Events recorded by compiled tasks and read in batches from Python, against moodycamel's queue in C++."""
    count = bench.size(2_000_000, quick=1000)
    bench.note(f"{count:,} events, one reader, batches of up to {BATCH:,}. Only taskgraph stamps each with the time")
    with contextlib.ExitStack() as stack:
        peer: native.Peer | Missing
        try:
            native.cache_folder().mkdir(parents=True, exist_ok=True)
            program = native.build("moodycamel", header=HEADER)
            peer = stack.enter_context(native.running(program))
        except native.NotInstalled:
            peer = Missing("it needs g++, and Debian's libconcurrentqueue-dev")
        for case, producers in {"one writer": 1, "two writers": 2}.items():
            each = count // producers
            with tg.Runtime(CPUExecutor(threads=producers)) as runtime:
                contenders: dict[str, Contender | Missing] = {
                    "taskgraph": _moved_by_taskgraph(runtime, producers, each)
                }
                for nbytes in (64, 8):
                    contenders[f"moodycamel, {nbytes}-byte items"] = (
                        peer
                        if isinstance(peer, Missing)
                        else functools.partial(_moved_by_peer, peer, nbytes, producers, each)
                    )
                result = bench.compare(case, contenders, count=count, unit="event")
            for name, bound in zip(list(contenders)[1:], (1, None), strict=True):  # an event is 64 bytes
                bench.ratio(f"{case}: speed over {name}", result.speedup("taskgraph", name), at_least=bound)


def _paced(count: int, iterations: int) -> tg.Graph:
    """Compiled tasks that end one after another. One more keeps the end of the run away from those that count."""
    graph, order = tg.Graph("paced"), np.arange(count)
    starts, before, stamps = (np.zeros(count + 2, np.int64) for _ in range(3))
    graph.add_many(stamp, count + 1, starts, before, tg.update(stamps), iterations, edges=(order, order + 1))
    return graph


def _to_reader(runtime: tg.Runtime, graph: tg.Graph, spin: float) -> list[int]:
    delays: list[int] = []
    with runtime.events.reader(tg.EventType.COMPUTE_FINISHED, spin=spin) as reader:
        run = runtime.submit(graph)
        while len(delays) < len(graph) and (batch := reader.poll(64, PATIENCE)):
            now = time.perf_counter_ns()
            delays += [now - event.time_ns for event in batch]
            del batch  # or freeing it would count towards the next
        run.wait()
    return delays[:-1]


def _to_handler(runtime: tg.Runtime, graph: tg.Graph) -> list[int]:
    delays: list[int] = []

    def handler(event: tg.Event) -> None:
        delays.append(time.perf_counter_ns() - event.time_ns)

    with runtime.events.subscribe(handler, tg.EventType.COMPUTE_FINISHED):
        runtime.run(graph)
    return delays[:-1]


def _to_waiting_thread(count: int) -> list[int]:
    """The thread that sets the event gives up the GIL at once, as a worker in compiled code has."""
    flags, times, delays = [threading.Event() for _ in range(count)], [0] * count, []

    def wait() -> None:
        for number, flag in enumerate(flags):
            flag.wait()
            delays.append(time.perf_counter_ns() - times[number])

    waiter = threading.Thread(target=wait)
    waiter.start()
    for number, flag in enumerate(flags):
        time.sleep(GAP_SECONDS)
        times[number] = time.perf_counter_ns()
        flag.set()
    waiter.join()
    return delays


@section
def latency(bench: Bench) -> None:
    """From the end of a compiled task until Python has its event, against waking a thread with `threading.Event`."""
    count = bench.size(300, quick=5)
    bench.note(f"{count} completions a round, {GAP_SECONDS * 1e6:g} us apart, on one worker")
    graph = _paced(count, iterations_lasting(GAP_SECONDS))
    with tg.Runtime(CPUExecutor(threads=1)) as runtime:
        ways: dict[str, Callable[[], list[int]]] = {
            "spinning reader": lambda: _to_reader(runtime, graph, math.inf),
            "parked reader": lambda: _to_reader(runtime, graph, 0),
            "Python handler": lambda: _to_handler(runtime, graph),
            "threading.Event": lambda: _to_waiting_thread(count),
        }
        tails: dict[str, list[float]] = {name: [] for name in ways}

        def median_of(name: str) -> float:
            delays = ways[name]()
            if len(delays) != count or min(delays) <= 0:
                raise WrongResult(f"{len(delays)} of {count} events came, the soonest after {min(delays)} ns")
            tails[name].append(float(np.percentile(delays, 99)) / 1e9)
            return float(np.median(delays)) / 1e9

        medians = bench.compare("median", {name: functools.partial(median_of, name) for name in ways}, unit="event")
    bench.compare("99th percentile", {name: iter(tails[name]).__next__ for name in ways}, unit="event")
    for name in list(ways)[:-1]:
        bound = 0.2 if name == "spinning reader" else None
        bench.ratio(f"{name}: median over threading.Event's", medians.speedup("threading.Event", name), at_most=bound)


@section
def tracing(bench: Bench) -> None:
    """Compiled tasks of 1 us, with a trace and without."""
    count = bench.size(65_536, quick=16)
    iterations = iterations_lasting(1e-6)
    bench.note(f"{count:,} tasks, {WORKERS} workers. The trace is recorded, and not turned into spans")
    with tg.Runtime(CPUExecutor(threads=WORKERS), trace=True) as on, tg.Runtime(CPUExecutor(threads=WORKERS)) as off:
        for shape in (independent, wavefront):
            work = Stamping(edges_of(shape, count), iterations)
            contenders = {"untraced": work.on(off), "traced": work.on(on)}
            result = bench.compare(shape.__name__, contenders, count=count, unit="task", rounds=15)
            bench.ratio(f"{shape.__name__}: time with a trace", result.speedup("untraced", "traced"), at_most=1.1)


@section
def slow_handler(bench: Bench) -> None:
    """A compiled task records far faster than a Python handler reads."""
    count = bench.size(1_000_000, quick=1000)
    peaks: list[float] = []
    with tg.Runtime(CPUExecutor(threads=1)) as runtime:
        graph = _recording(runtime, 1, count)

        def deliver() -> list[int]:
            seen = in_place = peak = 0

            def handler(event: tg.Event) -> None:
                nonlocal seen, in_place, peak
                in_place += event.payload[:8] == np.int64(seen).tobytes()
                seen += 1
                if seen % 1000 == 1:
                    peak = max(peak, subscription.pending)

            with runtime.events.subscribe(handler, "number") as subscription:
                runtime.run(graph)
            peaks.append(peak)
            return [seen, in_place]

        contender = timed(deliver, check=lambda counts: expect_equal(counts, [count, count]))
        bench.compare("all, in order", {"taskgraph": contender}, count=count, unit="event", rounds=2)
    bench.note(f"{count:,} events. At most {max(peaks):,} were unread, which is {max(peaks) * 64 / 2**20:.1f} MiB")
    bench.ratio("most events unread, over all", Samples(tuple(peak / count for peak in peaks)), at_most=0.1)
