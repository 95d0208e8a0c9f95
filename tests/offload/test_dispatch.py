"""Placement, run-ahead, memory limits and failures, on simulated devices."""

import gc
import itertools
import random
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor, FPGAExecutor, NPUExecutor
from executors.opencl import Kernel
from taskgraph.device import DeviceError, Unsupported
from tests.programs import Program, take_away
from tests.sessions import Tiled

PATIENCE = 20
X = np.arange(-4, 4, dtype=np.float32)


def copier(hook=None, kinds=("npu",)):
    """An operator that copies, and whose device kernels call `hook` first."""

    @tg.op(out=lambda x: x)
    def copy(x: tg.In, out: tg.Out):
        out[...] = x

    def kernel(x, out):
        if hook is not None:
            hook()
        out[...] = x

    for kind in kinds:
        copy.register(kind, kernel)
    return copy


def throw():
    raise ValueError("broken kernel")


def failure(rt, g, **options):
    with pytest.raises(tg.RunError) as caught:
        rt.submit(g, **options).wait(PATIENCE)
    return caught.value


def single(fn, *args, **options):
    g = tg.Graph()
    return g, g.add(fn, *args, **options)


def places(run):
    return {span.name: span.device for span in run.trace.spans if span.kind == "compute"}


class Watched(NPUExecutor):
    def __init__(self, **options):
        super().__init__(**options)
        self.starts = self.live = 0
        self.launches = threading.Semaphore(0)

    def start(self, doorbell, timed):
        self.starts += 1
        super().start(doorbell, timed)

    def allocate(self, nbytes):
        self.live += 1
        return super().allocate(nbytes)

    def free(self, buffer):
        self.live -= 1
        super().free(buffer)

    def launch(self, kernel, arguments, after):
        job = super().launch(kernel, arguments, after)
        self.launches.release()
        return job

    def saw_launches(self, count):
        return all(self.launches.acquire(timeout=PATIENCE) for _ in range(count))


@pytest.mark.parametrize(
    ("fn", "on", "message"),
    [
        (tg.ops.relu, "tpu", "no kind of device called 'tpu'"),
        (tg.ops.relu, ("tpu", "cpu"), "no kind of device called 'tpu'"),
        (tg.ops.relu, "fpga", "no 'fpga'; it has cpu:0, npu:0"),
        (tg.ops.relu, "npu:1", "no 'npu:1'"),
        (np.sort, "npu", "plain function runs only on the CPU"),
        (copier(kinds=()), "npu", "copy has no implementation for 'npu'"),
    ],
)
def test_a_place_that_cannot_be_had_is_refused(fn, on, message):
    g, _ = single(fn, X, on=on, name="culprit")
    with tg.Runtime(NPUExecutor()) as rt, pytest.raises(tg.GraphError, match=f"culprit.*{message}"):
        rt.run(g)


def test_a_simulated_device_is_found_only_for_tasks_that_name_it():
    g, big = tg.Graph(), np.ones(1 << 16, np.float32)
    copy = copier(kinds=("fpga",))
    named = g.add(copy, big, on="fpga")
    free = [g.add(copy, named) for _ in range(10)]
    with tg.Runtime(trace=True) as rt:
        assert places(rt.run(g)) == {named.name: "fpga:0"} | {task.name: "cpu:0" for task in free}


def test_a_device_starts_when_first_needed_and_ends_empty():
    npu = Watched()
    with tg.Runtime(npu) as rt:
        rt.run(single(tg.ops.relu, X, on="cpu")[0])
        assert npu.starts == 0
        for seed in range(3):
            Program(seed, kinds=("npu", "cpu")).check(rt)
    assert (npu.starts, npu.live) == (1, 0)


def test_tasks_with_a_choice_use_every_device():
    g, big = tg.Graph(), np.ones(1 << 14, np.float32)
    tasks = [g.add(tg.ops.relu, big) for _ in range(100)]
    with tg.Runtime(CPUExecutor(threads=1), NPUExecutor(), FPGAExecutor(), trace=True) as rt:
        run = rt.run(g)
    assert set(places(run).values()) == {"cpu:0", "npu:0", "fpga:0"}
    assert all((run[task] == 1).all() for task in tasks)


class Fussy(NPUExecutor):
    def prepare(self, op, arguments):
        raise Unsupported("only on Tuesdays")


class Absent(NPUExecutor):
    def start(self, doorbell, timed):
        raise DeviceError("the card is missing")


@pytest.mark.parametrize(
    ("npu", "message"),
    [(Fussy(), "Tuesdays"), (Absent(), "missing"), (NPUExecutor(memory=63), "need 64 bytes on npu:0, which has 63")],
)
def test_a_refused_task_moves_on_or_says_why(npu, message):
    with tg.Runtime(npu, FPGAExecutor()) as rt:
        g, task = single(tg.ops.relu, X, on=("npu", "fpga"))
        assert_array_equal(rt.run(g)[task], np.maximum(X, 0))
        g = tg.Graph()
        for _ in range(3):
            g.add(tg.ops.relu, X, on="npu")
        errors = failure(rt, g, keep_going=True).exceptions
        assert len(set(map(id, errors))) == 3 and all(message in str(error) for error in errors)


@pytest.mark.parametrize("array", [np.ma.masked_less(X, 0), X.astype(object)])
def test_arrays_that_a_copy_would_change_are_refused(array):
    with tg.Runtime(NPUExecutor()) as rt:
        assert failure(rt, single(copier(), array, on="npu")[0]).subgroup(Unsupported)


def test_a_slow_build_holds_up_no_other_device():
    other_ran = threading.Event()

    class Slow(NPUExecutor):
        def prepare(self, op, arguments):
            assert other_ran.wait(PATIENCE)
            return super().prepare(op, arguments)

    g, task = single(copier(), X, on="npu")
    g.add(copier(other_ran.set, ["fpga"]), X, on="fpga")
    with tg.Runtime(Slow(), FPGAExecutor()) as rt:
        assert_array_equal(rt.run(g)[task], X)


def test_a_later_registration_is_used():
    copy, calls = copier(), []
    g, _ = single(copy, X, on="npu")
    with tg.Runtime(NPUExecutor()) as rt:
        rt.run(g)
        copy.register("npu", lambda x, out: calls.append(1))
        rt.run(g)
    assert calls == [1]


def test_dependent_kernels_are_enqueued_before_the_first_ends():
    npu, seen = Watched(), []
    g, value = single(copier(lambda: seen.append(npu.saw_launches(4))), X, on="npu")
    for _ in range(3):
        value = g.add(tg.ops.add, value, value, on="npu")
    with tg.Runtime(npu) as rt:
        assert_array_equal(rt.run(g)[value], 8 * X)
    assert seen == [True]


def test_copies_overlap_kernels():
    """Each kernel waits until the next task has been launched and the previous result is on the host."""
    npu, g, arrived = Watched(), tg.Graph(), threading.Event()
    first = g.add(copier(), X, on="npu")
    g.add(lambda x: arrived.set(), first)
    second = g.add(copier(lambda: arrived.wait(PATIENCE) or throw()), X + 1, on="npu", after=[first])
    with tg.Runtime(npu) as rt:
        assert_array_equal(rt.run(g)[second], X + 1)


def test_what_ran_ahead_of_a_failure_is_undone():
    """write_a   broken -> overwrite_a -> overwrite_a_again, all enqueued when `broken` raises."""
    npu, g, a = Watched(), tg.Graph(), np.zeros_like(X)
    g.add(tg.ops.add, X, X, a, on="npu")
    broken = g.add(copier(lambda: (npu.saw_launches(4), throw())), a, on="npu")
    skipped = [g.add(tg.ops.relu, broken, a, on="npu"), g.add(take_away, X, a, on="npu")]
    with tg.Runtime(npu) as rt:
        error = failure(rt, g, keep_going=True)
    assert [str(e) for e in error.exceptions] == ["broken kernel"]
    assert "npu:0" in " ".join(error.exceptions[0].__notes__)
    assert [error.run.state(task) for task in skipped] == ["skipped", "skipped"]
    assert_array_equal(a, 2 * X)
    assert npu.live == 0


def test_an_update_does_not_run_ahead_over_the_only_copy_of_finished_work():
    """write_a -> broken -> update_a, and a sibling whose launch shows that update_a has been considered."""
    npu, g, a = Watched(), tg.Graph(), np.zeros_like(X)
    g.add(tg.ops.add, X, X, a, on="npu")
    broken = g.add(copier(lambda: (npu.saw_launches(3), throw())), a, on="npu")
    g.add(take_away, broken, a, on="npu")
    g.add(tg.ops.relu, broken, on="npu")
    with tg.Runtime(npu) as rt:
        failure(rt, g)
    assert_array_equal(a, 2 * X)


@pytest.mark.parametrize("followers", [0, 2])
def test_an_update_that_fails_leaves_what_it_would_on_the_cpu(followers):
    @tg.op
    def half_done(y: tg.InOut):
        y[0] = 99
        throw()

    half_done.register("npu", half_done.reference)
    npu, g, a = Watched(), tg.Graph(), np.zeros_like(X)
    g.add(tg.ops.add, X, X, a, on="npu")
    g.add(half_done, a, on="npu")
    for _ in range(followers):
        g.add(take_away, X, a, on="npu")
    with tg.Runtime(npu) as rt:
        assert len(failure(rt, g, keep_going=True).exceptions) == 1
    assert_array_equal(a, [99, *2 * X[1:]])
    assert npu.live == 0


@pytest.mark.parametrize("ending", ["failure", "keep going", "cancel"])
def test_however_a_run_ends_the_host_holds_what_finished_tasks_wrote(ending):
    npu = Watched(memory=2048)
    with tg.Runtime(npu, FPGAExecutor()) as rt:
        for seed in range(40):
            program = (Tiled if seed % 2 else Program)(seed, kinds=("npu", "npu", "fpga", "cpu"))
            chooser = random.Random(seed)
            first, second = sorted(chooser.sample(range(len(program.tasks)), 2))
            submitted, runs = threading.Event(), []

            def cancel(submitted=submitted, runs=runs):
                assert submitted.wait(PATIENCE)
                runs[0].cancel()

            stop = copier(cancel if ending == "cancel" else throw)
            program.graph.edge(
                program.graph.add(stop, X, on="npu", after=[program.tasks[first]]), program.tasks[second]
            )
            program_before = [array.copy() for array in program.arrays]
            runs.append(rt.submit(program.graph, keep_going=ending == "keep going"))
            submitted.set()
            with pytest.raises((tg.RunError, tg.Cancelled)):
                runs[0].wait(PATIENCE)
            got, program.arrays = program.arrays, program_before
            done = {number for number, task in enumerate(program.tasks) if runs[0].state(task) == "done"}
            assert_array_equal(got, program.expected(done)[0], f"seed {seed}")
    assert npu.live == 0


def test_a_failed_kernel_is_retried():
    attempts = itertools.count()
    g, task = single(copier(lambda: next(attempts) == 2 or throw()), X, on="npu", retries=2)
    last = g.add(tg.ops.add, task, task, on="npu")
    with tg.Runtime(NPUExecutor()) as rt:
        assert_array_equal(rt.run(g)[last], 2 * X)


def test_a_resource_is_held_across_devices():
    g, lock = tg.Graph(), threading.Lock()

    def exclusive():
        assert lock.acquire(blocking=False)
        threading.Event().wait(0.001)
        lock.release()

    copy = copier(exclusive, ["npu", "fpga"])
    tasks = [g.add(copy, X, on=on, needs={"licence": 1}) for on in ("npu", "fpga") * 10]
    with tg.Runtime(NPUExecutor(), FPGAExecutor(), resources={"licence": 1}) as rt:
        run = rt.run(g)
    assert_array_equal([run[task] for task in tasks], [X] * 20)


@pytest.mark.parametrize("method", ["allocate", "upload", "launch", "download", "poll"])
@pytest.mark.parametrize("memory", [64, 1024])
def test_a_device_that_breaks_fails_the_run_and_not_the_runtime(method, memory):
    def broken(*args):
        raise DeviceError("unplugged")

    npu, g = NPUExecutor(memory=memory), tg.Graph()
    tasks = [g.add(tg.ops.relu, g.add(tg.ops.relu, X + i, on="npu"), on="npu") for i in range(3)]
    g.add(print, tasks[0])
    with tg.Runtime(npu) as rt:
        setattr(npu, method, broken)
        assert all("unplugged" in str(error) for error in failure(rt, g, keep_going=True).exceptions)
        delattr(npu, method)
        g, task = single(tg.ops.relu, X, on="npu")
        assert_array_equal(rt.submit(g).wait(PATIENCE)[task], np.maximum(X, 0))


def test_an_executor_that_breaks_its_contract_hangs_nothing():
    npu = NPUExecutor()
    with tg.Runtime(npu) as rt:
        npu.poll = lambda: None
        error = failure(rt, Program(0, kinds=("npu", "cpu")).graph, keep_going=True)
        assert all("was lost" in str(each) for each in error.exceptions)
        del npu.poll
        Program(1, kinds=("npu", "cpu")).check(rt)


@pytest.mark.parametrize("memory", [64, 1024])
def test_a_download_that_fails_is_never_taken_for_data(memory):
    class Mute(NPUExecutor):
        def download(self, source, target, after):
            return super().download(source, np.broadcast_to(target, target.shape), after)

    g, seen = tg.Graph(), []
    outputs = [g.add(tg.ops.relu, X + i, np.zeros_like(X), on="npu", name=f"writer {i}") for i in range(3)]
    g.add(seen.append, outputs[0])
    with tg.Runtime(Mute(memory=memory)) as rt:
        messages = [str(error) for error in failure(rt, g, keep_going=True).exceptions]
    assert not seen
    assert any("'writer 0' wrote could not be copied back from npu:0" in message for message in messages)


def test_ten_times_the_memory_goes_through():
    tiles, g = np.ones((40, 256), np.float32), tg.Graph()
    for _ in range(3):
        for tile, other in zip(tiles, tiles[::-1], strict=True):
            g.add(tg.ops.add, tile, other, tile, on="npu")
    expected = np.ones(40)
    for _, i in itertools.product(range(3), range(40)):
        expected[i] += expected[-1 - i]
    with tg.Runtime(NPUExecutor(memory=4096)) as rt:  # its `allocate` raises beyond the limit
        rt.run(g)
    assert_array_equal(tiles, np.broadcast_to(expected[:, None], tiles.shape))


def test_a_device_with_less_memory_than_it_claims_still_gets_through():
    class Boastful(NPUExecutor):
        def describe(self):
            return NPUExecutor().describe()

    with tg.Runtime(Boastful(memory=1024)) as rt:
        for seed in range(10):
            Program(seed, kinds=("npu", "cpu")).check(rt)


def test_an_uploaded_value_is_freed_after_its_last_use():
    g, references = tg.Graph(), []

    def load():
        array = X.copy()
        references.append(weakref.ref(array))
        return array

    used = g.add(tg.ops.relu, g.add(load), on="npu")
    gone = g.add(lambda _: references[0]() is None, g.add(tg.ops.relu, used, on="npu"))
    with tg.Runtime(NPUExecutor()) as rt:
        assert rt.run(g)[gone]


def test_a_kernel_that_does_not_fit_or_compile_says_why(opencl):
    copy = copier(kinds=())
    copy.register("gpu", Kernel("__kernel void f(__global const float *x, __global float *y) { y[0] = x[0]; }"))
    with tg.Runtime(opencl()) as rt:
        (error,) = failure(rt, single(copy, np.ones(1, np.int64), on="gpu")[0]).exceptions
        assert isinstance(error, Unsupported) and "int64" in str(error)

        g, big = tg.Graph(), np.arange(1 << 14)
        tasks = [g.add(copy, big, on=("gpu", "cpu")) for _ in range(4)]
        run = rt.run(g)
        assert_array_equal([run[task] for task in tasks], [big] * 4)

        copy.register("gpu", Kernel("__kernel void f(__global const float *x, __global float *y) { misspelt; }"))
        (error,) = failure(rt, single(copy, X, on="gpu")[0]).exceptions
        assert isinstance(error, DeviceError) and "misspelt" in str(error)


def test_a_runtime_that_is_dropped_closes_its_devices():
    closed = threading.Event()

    class Closing(NPUExecutor):
        def close(self):
            super().close()
            closed.set()

    g, _ = single(tg.ops.relu, X, on="npu")
    tg.Runtime(Closing()).run(g)
    for _ in range(10 * PATIENCE):  # a worker may hold the run for a moment after it has ended
        gc.collect()
        if closed.wait(0.1):
            break
    assert closed.is_set()
