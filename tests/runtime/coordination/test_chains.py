"""From a graph's second run, a chain of short OpenCL kernels is one launch, and nothing else about it changes."""

import gc
import itertools
import weakref

import numpy as np
import pytest

import taskgraph as tg
from executors import opencl as cl_kernels
from taskgraph import ops
from taskgraph.runtime.coordination import chains


@tg.op(out=lambda x, factor: x)
def scale(x: tg.In, factor: np.float32, out: tg.Out) -> None:
    out[...] = x * factor


@tg.op(out=lambda x: ((x.shape[0] * 2,), x.dtype))
def twice(x: tg.In, out: tg.Out) -> None:
    out[...] = np.tile(x, 2)


scale.register(
    "gpu",
    cl_kernels.Kernel("""__kernel void scale(__global const float *x, float factor, __global float *out) {
        out[get_global_id(0)] = x[get_global_id(0)] * factor; }"""),
)
twice.register(
    "gpu",
    cl_kernels.Kernel("""__kernel void twice(__global const float *x, __global float *out) {
        out[get_global_id(0)] = x[get_global_id(0) % (get_global_size(0) / 2)]; }"""),
)


@pytest.fixture(autouse=True)
def every_kernel_is_short(monkeypatch):
    monkeypatch.setattr(chains, "MOST_SECONDS", 1e6)


@pytest.fixture(params=[{}, {"streams": 2}], ids=["in place", "copying"])
def device(request, opencl):
    class Counting(opencl):
        launches = 0

        def launch(self, kernel, arguments, after):
            self.launches += 1
            return super().launch(kernel, arguments, after)

    return Counting(**request.param)


def launches_of(rt, device, g, inputs=None):
    device.launches = 0
    return rt.run(g, inputs), device.launches


def chain(g, value, length, **options):
    tasks = []
    for _ in range(length):
        tasks.append(value := g.add(ops.add, value, 1, on="gpu", **options))
    return tasks


def test_a_chain_is_one_launch_and_sees_the_hosts_changes(device):
    x, bias, out = np.arange(5, dtype=np.float32), np.ones(10, np.float32), np.zeros(20, np.float32)
    g = tg.Graph()
    tasks = chain(g, x, 3)
    for op, *rest in (scale, 2), (scale, -0.5), (twice,), (ops.add, bias), (ops.multiply, bias), (twice, out):
        tasks.append(g.add(op, tasks[-1], *rest, on="gpu"))
    total = g.add(np.sum, tasks[-1])
    with tg.Runtime(device) as rt:
        for expected_launches in 9, 1, 1:
            x += 1
            bias *= 2
            run, launches = launches_of(rt, device, g)
            expected = np.tile((np.tile(-(x + 3), 2) + bias) * bias, 2)
            np.testing.assert_array_equal(out, expected)
            assert (run[total], launches) == (expected.sum(), expected_launches)
            assert {run.state(task) for task in tasks} == {"done"}


def test_a_chain_ends_at_a_value_that_something_else_wants(device):
    g = tg.Graph()
    shared = chain(g, np.zeros(4, np.float32), 3)[-1]
    kept = g.add(ops.relu, chain(g, shared, 2)[-1], on="gpu", keep=True)
    left, right = chain(g, kept, 2)[-1], chain(g, shared, 4)[-1]
    product = g.add(ops.multiply, left, right, on="gpu")
    with tg.Runtime(device) as rt:
        rt.run(g)
        run, launches = launches_of(rt, device, g)
    assert (run[kept].tolist(), run[product].tolist(), launches) == ([5] * 4, [49] * 4, 5)


def test_inputs_of_another_shape_go_task_by_task(device):
    g = tg.Graph()
    last = chain(g, g.input("x"), 4)[-1]
    with tg.Runtime(device) as rt:
        for size, expected_launches in (3, 4), (3, 1), (7, 4), (3, 1):
            x = np.arange(2 * size, dtype=np.float32)[::-2]
            run, launches = launches_of(rt, device, g, {"x": x})
            assert (run[last].tolist(), launches) == ((x + 4).tolist(), expected_launches)
        with pytest.raises(tg.RunError) as failure:
            rt.run(g, {"x": "text"})
    assert [failure.value.run.state(name) for name in ("add#1", "add#2")] == ["failed", "skipped"]


def test_a_chain_may_overwrite_its_own_input(device):
    x = np.zeros(1 << 16, np.float32)
    g = tg.Graph()
    g.add(scale, g.add(ops.add, x, 1, on="gpu"), 2, x, on="gpu")
    with tg.Runtime(device) as rt:
        for _ in range(3):
            rt.run(g)
    assert set(x.tolist()) == {14}


def test_a_failure_in_a_chain_belongs_to_one_task(device, monkeypatch):
    import pyopencl as cl

    enqueue = cl.enqueue_nd_range_kernel

    def refusing(queue, kernel, *rest):
        if kernel.function_name == "scale":
            raise OSError("refused")
        return enqueue(queue, kernel, *rest)

    out = np.zeros(4, np.float32)
    g = tg.Graph()
    tasks = chain(g, np.zeros(4, np.float32), 2)
    tasks.append(g.add(scale, tasks[-1], 3, on="gpu"))
    tasks.append(g.add(ops.relu, tasks[-1], out, on="gpu"))
    with tg.Runtime(device) as rt:
        rt.run(g)
        out[:] = -1
        with monkeypatch.context() as patch, pytest.raises(tg.RunError) as failure:
            patch.setattr(cl, "enqueue_nd_range_kernel", refusing)
            rt.run(g)
        assert [failure.value.run.state(task) for task in tasks] == ["done", "done", "failed", "skipped"]
        assert out.tolist() == [-1] * 4
        assert (launches_of(rt, device, g)[1], out.tolist()) == (1, [6] * 4)


def test_a_kernel_that_fails_on_the_device_is_noticed_though_those_behind_it_end_well(device, monkeypatch):
    import pyopencl as cl

    enqueue, calls = cl.enqueue_nd_range_kernel, itertools.count()

    def losing_the_second(queue, *rest):
        if next(calls) != 1:
            return enqueue(queue, *rest)
        event = cl.UserEvent(queue.context)
        event.set_status(cl.status_code.OUT_OF_RESOURCES)
        return event

    g = tg.Graph()
    last = chain(g, np.zeros(4, np.float32), 4)[-1]
    with tg.Runtime(device) as rt:
        rt.run(g)
        monkeypatch.setattr(cl, "enqueue_nd_range_kernel", losing_the_second)
        run, launches = launches_of(rt, device, g)
    assert (run[last].tolist(), launches) == ([4] * 4, 1 + 4)


def test_a_chain_that_does_not_fit_goes_task_by_task(opencl):
    x = np.zeros(1024, np.float32)
    g = tg.Graph()
    last = chain(g, x, 4)[-1]
    with tg.Runtime(opencl(memory=2 * x.nbytes + 64)) as rt:
        for _ in range(2):
            run = rt.run(g)
            assert set(run[last].tolist()) == {4}


def test_a_trace_or_a_reader_still_sees_every_task(opencl):
    g = tg.Graph()
    chain(g, np.zeros(4, np.float32), 5)
    with tg.Runtime(opencl(), trace=True) as rt:
        rt.run(g)
        assert sum(span.kind == "compute" for span in rt.run(g).trace.spans) == 5
    with tg.Runtime(opencl()) as rt:
        rt.run(g)
        reader = rt.events.reader([tg.EventType.COMPUTE_FINISHED])
        rt.run(g)
        assert len(reader.poll(100, 10)) == 5


def test_long_kernels_are_not_chained(device, monkeypatch):
    monkeypatch.setattr(chains, "MOST_SECONDS", 0)
    g = tg.Graph()
    chain(g, np.zeros(4, np.float32), 3)
    with tg.Runtime(device) as rt:
        assert [launches_of(rt, device, g)[1] for _ in range(2)] == [3, 3]


def test_a_runtime_keeps_none_of_a_chains_arrays(device):
    x = np.zeros(4, np.float32)
    g = tg.Graph()
    chain(g, x, 3)
    watch = weakref.ref(x)
    with tg.Runtime(device) as rt:
        assert [launches_of(rt, device, g)[1] for _ in range(2)] == [3, 1]
        del g, x
        other = tg.Graph()
        chain(other, np.zeros(4, np.float32), 1)
        rt.run(other)
        gc.collect()
        assert watch() is None


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_of_chains_equal_a_plain_loop(device, seed):
    random = np.random.default_rng(seed)
    arrays = random.integers(-3, 4, (4, 8)).astype(np.float32)
    calls = []
    for count in range(60):
        op = [ops.add, ops.relu, scale][random.integers(3)]
        row = ("row", random.integers(4))
        first = ("task", count - 1 - (random.random() < 0.1) * random.integers(count)) if count % 12 else row
        rest = {ops.add: [row if random.random() < 0.3 else 1], ops.relu: [], scale: [-1]}[op]
        calls.append((op, first, *rest, *[("row", random.integers(4))] * (random.random() < 0.15)))

    def play(call, rows):
        values = []
        for op, *arguments in calls:
            found = {"row": rows, "task": values}
            values.append(call(op, *(found[a[0]][a[1]] if type(a) is tuple else a for a in arguments)))
        return values[-1]

    g, expected = tg.Graph(), arrays.copy()
    last = play(lambda op, *arguments: g.add(op, *arguments, on="gpu"), arrays)
    with tg.Runtime(device) as rt:
        for count in range(3):
            run, launches = launches_of(rt, device, g)
            np.testing.assert_array_equal(run[last], play(lambda op, *arguments: op(*arguments), expected))
            np.testing.assert_array_equal(arrays, expected)
            assert (launches < len(calls)) == (count > 0)


def test_a_kernel_registered_later_replaces_the_one_in_a_chain(device):
    @tg.op(out=lambda x: x)
    def step(x: tg.In, out: tg.Out) -> None:
        raise NotImplementedError

    source = """__kernel void step_by(__global const float *x, __global float *out) {
        out[get_global_id(0)] = x[get_global_id(0)] + %d; }"""
    g = tg.Graph()
    last = g.add(step, chain(g, np.zeros(4, np.float32), 1)[-1], on="gpu")
    with tg.Runtime(device) as rt:
        for amount in 1, 100:
            step.register("gpu", cl_kernels.Kernel(source % amount))
            assert [rt.run(g)[last][0] for _ in range(2)] == [1 + amount] * 2
        assert launches_of(rt, device, g)[1] == 1


def test_a_chains_shapes_all_follow_from_its_first_tasks(opencl):
    """The history keeps a shape until the bytes change, so after these runs it has some of each run's."""
    g = tg.Graph()
    last = chain(g, g.add(twice, chain(g, g.input("x"), 1)[-1], on="gpu"), 2)[-1]
    tall, wide = np.ones((6, 2), np.float32), np.ones((2, 6), np.float32)
    with tg.Runtime(opencl(), trace=True) as rt:
        for x in tall, wide:
            rt.run(g, {"x": x})
    with tg.Runtime(opencl()) as rt:
        for x in tall, wide:
            assert rt.run(g, {"x": x})[last].tolist() == [4] * 2 * len(x)
