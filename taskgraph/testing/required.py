"""The checks of what every executor must do. None needs more than 8 MiB on the device."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.device import DeviceInfo, Job, Unsupported
from taskgraph.graph.graph import Graph
from taskgraph.graph.marks import update
from taskgraph.runtime.runtime import Runtime
from taskgraph.testing.harness import Harness, Inapplicable, Subject, adding, require, require_equal

LONG = 1 << 17  # float32 elements: long enough that a job that doesn't wait overtakes the one before it


def numbers(*shape: int, seed: int = 0) -> NDArray[np.float32]:
    """Small whole numbers, whose sums are exact on any device."""
    return np.random.default_rng(seed).integers(1, 100, shape).astype(np.float32)


def description(subject: Subject) -> None:
    executor = subject.make()
    info = executor.describe()
    require(isinstance(info, DeviceInfo), f"describe() returned {info!r}, not a DeviceInfo")
    require(info.kind and ":" not in info.kind and info.kind != "cpu", f"{info.kind!r} can't be a device's kind")
    require(info.name, "the device has no name")
    require(info.memory > 0 and info.streams > 0, "memory and streams must be above 0")
    require(info.largest_buffer is None or info.largest_buffer > 0, "largest_buffer must be None or above 0")
    subject.add(executor)
    subject.start(executor)
    require(executor.describe() == info, "describe() changed when the executor was started")


def refusal(subject: Subject) -> None:
    """An executor may run any operator's Python body; but `implements` and `prepare` must agree."""
    harness = subject.start()
    bare = adding("", None)
    claimed = harness.executor.implements(bare)
    try:
        harness.prepare(numbers(4), bare)
    except Unsupported as reason:
        require(str(reason), "Unsupported was raised without a reason")
        require(not claimed, "implements() claims an operator for which there is no kernel")
    else:
        require(claimed, "prepare() didn't raise Unsupported for an operator that implements() denies")


def allocation(subject: Subject) -> None:
    harness = subject.start()
    executor, arrays = harness.executor, [numbers(1000, seed=seed) for seed in range(8)]
    for array, placed in [(array, harness.put(array)) for array in arrays]:
        require_equal(harness.get(placed), array, "two buffers share memory")
        executor.free(placed.buffer)
    try:
        executor.allocate(1 << 60)
    except MemoryError:
        pass
    else:
        raise AssertionError("allocate() didn't raise MemoryError for an exbibyte")
    size = min(executor.describe().memory, executor.describe().largest_buffer or 4 << 20, 4 << 20)
    for _ in range(min(executor.describe().memory // size, 1024) + 2):  # more than there is, unless free() frees
        executor.free(executor.allocate(size))


def copies(subject: Subject) -> None:
    harness = subject.start()
    roomy = harness.like(numbers(4 * LONG))  # buffers are pooled, so an array may be smaller than its buffer
    for dtype in ("?", "u1", "i8", "f2", "f4", "f8", "c8", ">i4", "M8[s]", "i2,f8"):
        for shape in ((), (0,), (3, 0), (1,), (7, 3, 5), (LONG + 1,)):
            source = np.asarray(numbers(*shape) % 7, int).astype(dtype)
            source.flags.writeable = False
            placed = roomy._replace(shape=shape, dtype=source.dtype)
            back = harness.get(placed, harness.upload(source, placed))
            require_equal(back, source, f"{dtype}{list(shape)} changed on its way to the device and back")


def views(subject: Subject) -> None:
    harness = subject.start()
    cuts: list[Any] = [
        np.s_[:],
        np.s_[1:, 2:-1, 3:-2],
        np.s_[2, :, 5:],
        np.s_[::2],
        np.s_[::-1, :, ::-3],
        np.s_[..., 4],
    ]
    for base in (numbers(4, 6, 40), numbers(5, 120, 200)):
        room = harness.like(base)
        for source in [*(base[cut] for cut in cuts), base.T, np.broadcast_to(base[0, 0], base.shape)]:
            placed = room._replace(shape=source.shape)
            dense = harness.get(placed, harness.upload(source, placed))
            require_equal(dense, source, f"a view with strides {source.strides} didn't arrive in C order")
        for cut in cuts:
            placed = room._replace(shape=base[cut].shape)
            upload = harness.upload(base[cut].copy(), placed)
            for whole in (np.zeros_like(base), np.zeros_like(base, order="F")):
                expected = whole.copy()
                expected[cut] = base[cut]
                harness.finish(harness.download(placed, whole[cut], upload))
                require_equal(whole, expected, f"a download to strides {whole[cut].strides} left the whole array wrong")


def kernels(subject: Subject) -> None:
    harness = subject.start()
    for shape in ((1,), (0,), (33, 7), (LONG + 1,)):
        x, y = numbers(*shape), numbers(*shape, seed=1)
        kernel, a, b, out = harness.prepare(x), harness.put(x), harness.put(y), harness.like(x)
        require_equal(harness.get(out, harness.launch(kernel, [a, b, out])), x + y, "a + b is wrong")
        require_equal(harness.get(out, harness.launch(kernel, [b, b, out])), y + y, "a second launch, b + b, is wrong")
        require_equal(harness.get(a), x, "a kernel changed its input")


def order(subject: Subject) -> None:
    _random_program(subject.start())


def times(subject: Subject) -> None:
    harness = subject.start(timed=True)
    began = time.perf_counter_ns()
    _random_program(harness)
    ended = time.perf_counter_ns()
    for job, after in harness.after.items():
        require(job.lane and isinstance(job.lane, str), "a job has no lane")
        require(began <= job.start_ns <= job.end_ns <= ended, "a job's times aren't those of time.perf_counter_ns")
        require(all(other.end_ns <= job.start_ns for other in after), "a job starts before one in its `after` ends")
    require(any(job.start_ns < job.end_ns for job in harness.after), "no job took any time")
    last: dict[str, int] = {}
    for job in sorted(harness.after, key=lambda job: (job.start_ns, job.end_ns)):
        lane = job.lane if harness.executor.describe().streams > 1 else "a device with streams=1"
        require(last.get(lane, 0) <= job.start_ns, f"two jobs overlap on {lane}")
        last[lane] = job.end_ns


def failures(subject: Subject) -> None:
    if subject.failing is None:
        raise Inapplicable("no failing= kernel was given")
    harness = subject.start()
    failing = adding(harness.executor.describe().kind, subject.failing)
    for x in (numbers(8), numbers(LONG)):
        good, bad, target = harness.prepare(x), harness.prepare(x, failing), np.zeros_like(x)
        a, b, c = harness.put(x), harness.put(x), harness.put(x)
        first = harness.launch(bad, [a, a, b])
        second = harness.launch(good, [b, b, c], first)
        third = harness.download(c, target, second)
        harness.wait(first, second, third, on_timer=True)
        late = harness.download(b, target, first)
        harness.wait(late, on_timer=True)
        require(isinstance(first.error, BaseException), "a kernel that failed has no error")
        require(second.error and third.error, "a job succeeded, though one in its `after` failed")
        require(late.error, "a job succeeded, though one in its `after` had already failed")
        require(not target.any(), "a download that failed changed the host's array")
        again = harness.launch(good, [a, a, b], harness.upload(x, a))
        require_equal(harness.get(b, again), x + x, "work after a failure is wrong")


def restart(subject: Subject) -> None:
    executor, x = subject.make(), numbers(LONG)
    for _ in range(2):
        harness, target = subject.start(executor), np.zeros_like(x)
        kernel, a, b = harness.prepare(x), harness.like(x), harness.like(x)
        job = harness.upload(x, a)
        for _ in range(8):
            job, a, b = harness.launch(kernel, [a, a, b], job), b, a
        harness.download(a, target, job)
        harness.close()
        require_equal(target, 256 * x, "close() returned before the jobs in flight had ended")


def graphs(subject: Subject) -> None:
    """Tiles, a chain, a task on the host, and then the whole array; twice, to find a copy that outlives its run."""
    executor = subject.make()
    add, kind = subject.add(executor), executor.describe().kind
    x, y = numbers(64, 96), np.zeros((64, 96), np.float32)
    g = Graph()
    for tile in (np.s_[:32, :48], np.s_[:32, 48:], np.s_[32:]):
        g.add(add, g.add(add, x[tile], x[tile], on=kind), x[tile], y[tile], on=kind)
    g.add(np.ndarray.fill, update(y[5]), 1)
    total = g.add(add, y, x, on=kind)
    with Runtime(executor, trace=True) as runtime:
        for _ in range(2):
            x += 1
            expected = 3 * x
            expected[5] = 1
            run = runtime.submit(g).wait(subject.timeout)
            subject.steps += 1
            require_equal(y, expected, "an array that a graph wrote is wrong")
            require_equal(run[total], expected + x, "a task's value is wrong")


def _random_program(harness: Harness) -> None:
    """Uploads, sums and downloads over five buffers, ordered by nothing but `after`."""
    rng, hosts = np.random.default_rng(0), [numbers(LONG, seed=seed) for seed in range(5)]
    kernel, arrays, model = harness.prepare(hosts[0]), [harness.like(x) for x in hosts], list(hosts)
    users: list[list[Job]] = [[harness.upload(x, on)] for x, on in zip(hosts, arrays, strict=True)]  # writer, readers
    results = []
    for _ in range(90):
        a, b, c = rng.permutation(5)[:3]
        choice = rng.integers(3)
        if choice == 0:
            users[c], model[c] = [harness.upload(hosts[a], arrays[c], *users[c])], hosts[a]
        elif choice == 1:
            after = dict.fromkeys([users[a][0], users[b][0], *users[c]])
            job = harness.launch(kernel, [arrays[a], arrays[b], arrays[c]], *after)
            users[a].append(job)
            users[b].append(job)
            users[c], model[c] = [job], model[a] + model[b]
        else:
            results.append((np.zeros(LONG, np.float32), model[a]))
            users[a].append(harness.download(arrays[a], results[-1][0], users[a][0]))
        if rng.random() < 0.1:
            harness.poll()
    harness.finish(*harness.after)
    harness.poll()
    for actual, expected in results:
        require_equal(actual, expected, "a job didn't wait for its `after`")


CHECKS = (description, refusal, allocation, copies, views, kernels, order, times, failures, restart, graphs)
