"""Functions that enqueue their own work."""

import threading

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors.opencl import Routine
from taskgraph.device import DeviceError, Unsupported
from taskgraph.testing import check_executor
from tests.executors.opencl.rig import Rig
from tests.helpers import PATIENCE

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def operator(*routines):
    @tg.op(out=lambda x, count: x)
    def duplicate(x: tg.In, count: int, out: tg.Out):
        out[...] = x

    for routine in routines:
        duplicate.register("gpu", routine)
    return duplicate


def copy(queue, x, count, out):
    cl.enqueue_copy(queue, out.data, x.data, byte_count=x.nbytes)


@pytest.mark.parametrize("streams", [1, 2])
def test_a_routine_conforms_as_a_kernel_does(opencl, device, streams):
    source = """__kernel void add(__global const float *a, __global const float *b, __global float *out) {
        out[get_global_id(0)] = a[get_global_id(0)] + b[get_global_id(0)];
    }"""
    kernel = cl.Kernel(device.build(source).handle, "add")

    def add(queue, a, b, out):
        if out.size:
            kernel(queue, (out.size,), None, a.data, b.data, out.data)

    checks = ["kernels", "order", "times", "restart", "graphs"]
    outcomes = check_executor(lambda: opencl(streams=streams), add=Routine(add), checks=checks)
    assert set(outcomes.values()) == {"passed"}


def test_it_gets_arrays_and_scalars_and_may_wait_for_the_device(opencl):
    seen = []
    op = operator(Routine(lambda queue, x, count, out: (seen.append((x.get(), count)), copy(queue, x, count, out))))
    g = tg.Graph()
    y = g.add(tg.ops.relu, g.add(op, g.add(tg.ops.add, X, X, on="gpu"), 7, on="gpu"), on="gpu")
    with tg.Runtime(opencl()) as rt:
        assert_array_equal(rt.run(g)[y], X + X)
    ((x, count),) = seen
    assert_array_equal(x, X + X, strict=True)
    assert count == 7


def test_a_slow_routine_holds_up_no_other_work(opencl):
    compiled = threading.Event()
    op = operator(Routine(lambda *arguments: compiled.wait(PATIENCE)))
    with Rig(opencl(streams=1)) as rig:
        slow = rig.executor.launch(rig.prepare(op, X, 1, X), [rig.like(X), 1, rig.like(X)], ())
        assert_array_equal(rig.call(tg.ops.add, X, X), X + X)
        assert slow not in rig.ended
        compiled.set()
        rig.wait(slow)


def test_one_that_raises_fails_only_when_its_work_has_left_the_queue(opencl, device):
    gate, kept = cl.UserEvent(device.context), []

    def half_done(queue, *arguments):
        kept.append(cl.enqueue_barrier(queue, [gate]))
        raise ZeroDivisionError

    op = operator(Routine(half_done))
    with Rig(opencl()) as rig:
        try:
            job = rig.executor.launch(rig.prepare(op, X, 1, X), [rig.like(X), 1, rig.like(X)], ())
            while job.event is None and job not in rig.ended:
                rig.doorbell.wait(0.01)
                rig.ended += rig.executor.poll()
            assert not rig.ended
        finally:
            gate.set_status(0)
        rig.wait(job)
    assert isinstance(job.error, ZeroDivisionError)


def test_accepts_chooses_among_routines(rig):
    floats = Routine(copy, accepts=lambda x, count, out: x.dtype == np.float32)
    with pytest.raises(Unsupported, match=r"<opencl.Routine copy> doesn't accept int8\[3, 4\]"):
        rig.call(operator(floats), X.astype(np.int8), 1)
    never = Routine(lambda *arguments: 1 / 0, accepts=lambda x, count, out: x.ndim == 1)
    assert_array_equal(rig.call(operator(floats, never), X, 1), X)


def test_a_routine_is_never_called_with_numbers_that_it_would_not_accept():
    calls = []
    routine = Routine(lambda queue, count: calls.append(count), accepts=lambda count: count == 1)
    routine.function(None, 1)
    with pytest.raises(ValueError, match="must not depend on a number's value"):
        routine.function(None, 2)
    assert calls == [1]


def test_mistakes_are_named(rig):
    with pytest.raises(TypeError, match="needs a function"):
        Routine("gemm")
    with pytest.raises(TypeError, match="accepts must be a function"):
        Routine(copy, accepts=np.dtype("f4"))
    with pytest.raises(Unsupported, match=r"or an opencl\.Routine"):
        rig.call(operator(copy), X, 1)


def test_a_routine_can_use_the_buffers_of_the_users_context(opencl, device):
    context = cl.Context([device.handle])
    table = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.arange(4, dtype=np.float32))

    @tg.op
    def look_up(out: tg.Out):
        raise NotImplementedError

    look_up.register("gpu", Routine(lambda queue, out: cl.enqueue_copy(queue, out.data, table)))
    g, out = tg.Graph(), np.zeros(4, np.float32)
    g.add(tg.ops.add, g.add(look_up, out, on="gpu"), out, out, on="gpu")
    with tg.Runtime(opencl(context=context)) as rt:
        rt.run(g)
    assert out.tolist() == [0, 2, 4, 6]
    with pytest.raises(TypeError, match="context must be a pyopencl"):
        opencl(context=device.handle)
    with pytest.raises(DeviceError, match="the context has no device 3"):
        opencl(3, context=context)
