"""The checks of what every executor must do. None needs more than 8 MiB on the device."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.device import DeviceInfo, Job, Unsupported
from taskgraph.graph.graph import Graph
from taskgraph.graph.marks import update
from taskgraph.runtime.runtime import Runtime
from taskgraph.testing.driver import Driver, Inapplicable, Subject, adding, require, require_equal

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
    driver = subject.start()
    bare = adding("", None)
    claimed = driver.executor.implements(bare)
    try:
        driver.prepare(numbers(4), bare)
    except Unsupported as reason:
        require(str(reason), "Unsupported was raised without a reason")
        require(not claimed, "implements() claims an operator for which there is no kernel")
    else:
        require(claimed, "prepare() didn't raise Unsupported for an operator that implements() denies")


def allocation(subject: Subject) -> None:
    driver = subject.start()
    executor, arrays = driver.executor, [numbers(1000, seed=seed) for seed in range(8)]
    for array, placed in [(array, driver.put(array)) for array in arrays]:
        require_equal(driver.get(placed), array, "two buffers share memory")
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
    driver = subject.start()
    roomy = driver.like(numbers(4 * LONG))  # buffers are pooled, so an array may be smaller than its buffer
    for dtype in ("?", "u1", "i8", "f2", "f4", "f8", "c8", ">i4", "M8[s]", "i2,f8"):
        for shape in ((), (0,), (3, 0), (1,), (7, 3, 5), (LONG + 1,)):
            source = np.asarray(numbers(*shape) % 7, int).astype(dtype)
            source.flags.writeable = False
            placed = roomy._replace(shape=shape, dtype=source.dtype)
            back = driver.get(placed, driver.upload(source, placed))
            require_equal(back, source, f"{dtype}{list(shape)} changed on its way to the device and back")


def views(subject: Subject) -> None:
    driver = subject.start()
    cuts: list[Any] = [
        np.s_[:],
        np.s_[1:, 2:-1, 3:-2],
        np.s_[2, :, 5:],
        np.s_[::2],
        np.s_[::-1, :, ::-3],
        np.s_[..., 4],
    ]
    for base in (numbers(4, 6, 40), numbers(5, 120, 200)):
        room = driver.like(base)
        for source in [*(base[cut] for cut in cuts), base.T, np.broadcast_to(base[0, 0], base.shape)]:
            placed = room._replace(shape=source.shape)
            dense = driver.get(placed, driver.upload(source, placed))
            require_equal(dense, source, f"a view with strides {source.strides} didn't arrive in C order")
        for cut in cuts:
            placed = room._replace(shape=base[cut].shape)
            upload = driver.upload(base[cut].copy(), placed)
            for whole in (np.zeros_like(base), np.zeros_like(base, order="F")):
                expected = whole.copy()
                expected[cut] = base[cut]
                driver.finish(driver.download(placed, whole[cut], upload))
                require_equal(whole, expected, f"a download to strides {whole[cut].strides} left the whole array wrong")


def kernels(subject: Subject) -> None:
    driver = subject.start()
    for shape in ((1,), (0,), (33, 7), (LONG + 1,)):
        x, y = numbers(*shape), numbers(*shape, seed=1)
        kernel, a, b, out = driver.prepare(x), driver.put(x), driver.put(y), driver.like(x)
        require_equal(driver.get(out, driver.launch(kernel, [a, b, out])), x + y, "a + b is wrong")
        require_equal(driver.get(out, driver.launch(kernel, [b, b, out])), y + y, "a second launch, b + b, is wrong")
        require_equal(driver.get(a), x, "a kernel changed its input")


def order(subject: Subject) -> None:
    _random_program(subject.start())


def times(subject: Subject) -> None:
    driver = subject.start(timed=True)
    began = time.perf_counter_ns()
    _random_program(driver)
    ended = time.perf_counter_ns()
    for job, after in driver.after.items():
        require(job.lane and isinstance(job.lane, str), "a job has no lane")
        require(began <= job.start_ns <= job.end_ns <= ended, "a job's times aren't those of time.perf_counter_ns")
        require(all(other.end_ns <= job.start_ns for other in after), "a job starts before one in its `after` ends")
    require(any(job.start_ns < job.end_ns for job in driver.after), "no job took any time")
    last: dict[str, int] = {}
    for job in sorted(driver.after, key=lambda job: (job.start_ns, job.end_ns)):
        lane = job.lane if driver.executor.describe().streams > 1 else "a device with streams=1"
        require(last.get(lane, 0) <= job.start_ns, f"two jobs overlap on {lane}")
        last[lane] = job.end_ns


def failures(subject: Subject) -> None:
    if subject.failing is None:
        raise Inapplicable("no failing= kernel was given")
    driver = subject.start()
    failing = adding(driver.executor.describe().kind, subject.failing)
    for x in (numbers(8), numbers(LONG)):
        good, bad, target = driver.prepare(x), driver.prepare(x, failing), np.zeros_like(x)
        a, b, c = driver.put(x), driver.put(x), driver.put(x)
        first = driver.launch(bad, [a, a, b])
        second = driver.launch(good, [b, b, c], first)
        third = driver.download(c, target, second)
        driver.wait(first, second, third, on_timer=True)
        late = driver.download(b, target, first)
        driver.wait(late, on_timer=True)
        require(isinstance(first.error, BaseException), "a kernel that failed has no error")
        require(second.error and third.error, "a job succeeded, though one in its `after` failed")
        require(late.error, "a job succeeded, though one in its `after` had already failed")
        require(not target.any(), "a download that failed changed the host's array")
        again = driver.launch(good, [a, a, b], driver.upload(x, a))
        require_equal(driver.get(b, again), x + x, "work after a failure is wrong")


def restart(subject: Subject) -> None:
    executor, x = subject.make(), numbers(LONG)
    for _ in range(2):
        driver, target = subject.start(executor), np.zeros_like(x)
        kernel, a, b = driver.prepare(x), driver.like(x), driver.like(x)
        job = driver.upload(x, a)
        for _ in range(8):
            job, a, b = driver.launch(kernel, [a, a, b], job), b, a
        driver.download(a, target, job)
        driver.close()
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


def _random_program(driver: Driver) -> None:
    """Uploads, sums and downloads over five buffers, ordered by nothing but `after`."""
    rng, hosts = np.random.default_rng(0), [numbers(LONG, seed=seed) for seed in range(5)]
    kernel, arrays, model = driver.prepare(hosts[0]), [driver.like(x) for x in hosts], list(hosts)
    users: list[list[Job]] = [[driver.upload(x, on)] for x, on in zip(hosts, arrays, strict=True)]  # writer, readers
    results = []
    for _ in range(90):
        a, b, c = rng.permutation(5)[:3]
        choice = rng.integers(3)
        if choice == 0:
            users[c], model[c] = [driver.upload(hosts[a], arrays[c], *users[c])], hosts[a]
        elif choice == 1:
            after = dict.fromkeys([users[a][0], users[b][0], *users[c]])
            job = driver.launch(kernel, [arrays[a], arrays[b], arrays[c]], *after)
            users[a].append(job)
            users[b].append(job)
            users[c], model[c] = [job], model[a] + model[b]
        else:
            results.append((np.zeros(LONG, np.float32), model[a]))
            users[a].append(driver.download(arrays[a], results[-1][0], users[a][0]))
        if rng.random() < 0.1:
            driver.poll()
    driver.finish(*driver.after)
    driver.poll()
    for actual, expected in results:
        require_equal(actual, expected, "a job didn't wait for its `after`")


CHECKS = (description, refusal, allocation, copies, views, kernels, order, times, failures, restart, graphs)
