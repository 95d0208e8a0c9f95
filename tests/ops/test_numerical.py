"""The numerical operators' references, their refusals, and their use on every kind of device."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import taskgraph as tg
from executors import FPGAExecutor, NPUExecutor
from executors.opencl import Kernel
from taskgraph import ops
from tests.helpers import value
from tests.ops.calls import FLOATS, SHAPES, check, numbers, operands


@pytest.fixture(scope="module", params=["cpu", "gpu", "npu", "fpga"])
def site(request):
    """A kind of device, and a runtime that has one and really copies to it."""
    kind = request.param
    if kind == "gpu":
        devices = [request.getfixturevalue("opencl")(streams=2)]
    else:
        devices = [{"npu": NPUExecutor, "fpga": FPGAExecutor}.get(kind, NPUExecutor)()]
    with tg.Runtime(*devices, trace=True) as rt:
        yield kind, rt


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", SHAPES, ids=lambda op: op.name)
def test_the_references(op, dtype):
    for shapes in SHAPES[op]:
        arrays = operands(shapes, dtype)
        check(op, arrays, op(*arrays))


def test_relu_and_softmax_take_complex_numbers_as_numpy_does(site):
    on, rt = site
    z = (numbers((2, 2100), "float32") + 1j * numbers((2100,), "float32")).astype(np.complex64)
    assert_array_equal(value(rt, ops.relu, z, on=on), np.maximum(z, 0), strict=True)
    assert_allclose(value(rt, ops.softmax, z, on=on), np.exp(z) / np.exp(z).sum(1, keepdims=True), rtol=1e-3)


def test_conv2d_neither_flips_nor_pads():
    assert_array_equal(ops.conv2d(np.arange(6).reshape(2, 3), np.array([[1, 10]])), [[10, 21], [43, 54]])


def test_integer_sums_widen():
    for dtype in "bool", "int8", "uint8":
        x = np.ones(300, dtype)
        assert_array_equal(ops.sum(x), np.sum(x), strict=True)


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        (ops.axpy, [(), (3,), (4,)], "broadcast"),
        (ops.dot, [(3,), (4,)], "vectors of one length"),
        (ops.dot, [(3, 3), (3, 3)], "use matmul"),
        (ops.softmax, [()], "at least one axis"),
        (ops.matmul, [(2, 3), (4, 2)], "3 columns against 4 rows"),
        (ops.matmul, [(2, 3, 3), (4, 3, 3)], "broadcast"),
        (ops.matmul, [(), (3,)], "use multiply"),
        (ops.conv2d, [(3, 5, 5), (3, 3)], "got shapes"),
        (ops.conv2d, [(3, 5, 5), (1, 2, 3, 3)], "3 channels"),
        (ops.conv2d, [(5, 2), (3, 3)], "doesn't fit"),
        (ops.conv2d, [(5, 5), (0, 3)], "doesn't fit"),
    ],
)
def test_wrong_shapes_are_refused(op, shapes, message):
    with pytest.raises(ValueError, match=message):
        op(*operands(shapes, "float32"))


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        (ops.softmax, [np.arange(3)], "floats"),
        (ops.sum, [np.array(["a"])], "numbers"),
        (ops.cast, [np.ones(3), "U4"], "numbers"),
        (ops.cast, [np.ones(3, complex), float], "imaginary"),
        (ops.cast, [np.ones(3), "float16", np.ones(3)], "must have dtype float16"),
    ],
)
def test_wrong_dtypes_are_refused(op, args, message):
    with pytest.raises(TypeError, match=message):
        op(*args)


def test_every_operator_runs_on_every_device(site):
    on, rt = site
    for op, calls in SHAPES.items():
        for shapes in calls:
            arrays = operands(shapes, "float32")
            check(op, arrays, value(rt, op, *arrays, on=on))


def test_float16_accumulates_in_float32(site):
    on, rt = site
    ones = np.ones(5000, np.float16)  # a float16 sum would stop at 2048
    assert value(rt, ops.sum, ones, on=on) == 5000
    assert value(rt, ops.dot, ones, ones, on=on) == 5000
    assert_array_equal(value(rt, ops.matmul, ones.reshape(1, -1), np.ones((5000, 2), "f2"), on=on), [[5000, 5000]])
    assert_array_equal(value(rt, ops.conv2d, ones.reshape(50, 100), ones.reshape(50, 100), on=on), [[5000]])
    assert_allclose(value(rt, ops.softmax, ones, on=on), 1 / 5000, rtol=1e-3)


def test_a_long_sum_stays_accurate(site):
    on, rt = site
    x = np.full(3_000_001, 0.1, np.float32)
    assert_allclose(value(rt, ops.sum, x, on=on), x.sum(dtype=np.float64), rtol=2e-6)


def test_a_scalar_made_by_another_task(site):
    on, rt = site
    x, y = operands([(100,), (100,)], "float32")
    g = tg.Graph()
    alphas = [
        (g.add(ops.dot, x, y, on=on), x @ y),
        (g.add(ops.sum, x, on=on), x.sum()),
        (g.add(ops.sum, x, on="cpu"), x.sum()),
        (g.add(float, g.add(ops.sum, y, on=on)), y.sum()),
        (g.add(np.negative, g.add(ops.sum, y, on=on)), -y.sum()),
        (g.add(ops.add, x, y, on=on)[3], x[3] + y[3]),
    ]
    results = [(g.add(ops.axpy, task, x, y, on=on), alpha * x + y) for task, alpha in alphas]
    run = rt.run(g)
    for task, expected in results:
        assert_allclose(run[task], expected, atol=1e-4, strict=True)


def copied(run):
    return [sum(span.nbytes for span in run.trace.spans if span.kind == kind) for kind in ("h2d", "d2h")]


@pytest.mark.parametrize("site", ["gpu", "npu", "fpga"], indirect=True)
def test_a_total_stays_on_its_device(site):
    on, rt = site
    x, y = operands([(100,), (100,)], "float32")
    g = tg.Graph()
    g.add(ops.axpy, g.add(ops.dot, x, y, on=on), x, y, on=on)
    assert copied(rt.run(g)) == [x.nbytes + y.nbytes, y.nbytes]


@pytest.mark.parametrize("site", ["gpu", "npu", "fpga"], indirect=True)
def test_float16_copies_move_half_the_bytes(site):
    on, rt = site
    x = numbers(10_000, "float32")
    for dtype, nbytes in ("float32", x.nbytes), ("float16", x.nbytes // 2):
        g = tg.Graph()
        active = g.add(ops.relu, g.add(ops.cast, x, dtype, on="cpu"), on=on)
        back = g.add(ops.cast, active, "float32", on="cpu")
        run = rt.run(g)
        assert copied(run) == [nbytes, nbytes]
        assert_array_equal(run[back], np.maximum(x, 0).astype(dtype).astype("float32"), strict=True)


@tg.op(out=lambda x, factor: x)
def scale(x: tg.In, factor: np.float32, out: tg.Out):
    out[...] = factor * x


SCALE = """__kernel void scale(__global const float *x, float factor, __global float *out) {
    out[get_global_id(0)] = factor * x[get_global_id(0)];
}"""
scale.register("gpu", Kernel(SCALE))
scale.register("npu", scale.reference)
scale.register("fpga", scale.reference)


def test_a_total_can_be_passed_as_a_number(site):
    on, rt = site
    x, total = np.float32([1, 2, 3]), np.zeros((), np.float32)
    g = tg.Graph()
    first = g.add(scale, x, g.add(ops.sum, x, on=on), on=on)
    g.add(ops.sum, first, total, on=on)
    second = g.add(scale, x, total, on=on)
    g.add(ops.dot, x, x, total, on=on)
    assert_array_equal(rt.run(g)[second], [36, 72, 108])
    assert total == 14
