import math

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from taskgraph import ops
from taskgraph.device import Unsupported
from tests.executors.opencl.rig import Rig
from tests.ops.calls import SHAPES, check, hard_to_round, numbers, operands

TOLERANCE = {"float16": 1e-3, "float32": 2e-6, "float64": 1e-14}


@pytest.fixture(params=TOLERANCE)
def dtype(request, device):
    if request.param == "float64" and not device.has_double:
        pytest.skip("the device has no float64")
    return request.param


@pytest.fixture(params=["as for a CPU", "as for a GPU"])
def either_tuning(request, device, monkeypatch):
    monkeypatch.setattr(device, "emulated", request.param == "as for a CPU")


def with_specials(array):
    array.flat[[0, array.size // 2, -1]] = np.nan, np.inf, -np.inf
    return array


def test_elementwise_operators_are_exact(rig, dtype):
    a, b = with_specials(numbers((7, 331), dtype)), numbers((7, 331), dtype, seed=1)
    assert_array_equal(rig.call(ops.add, a, b), a + b, strict=True)
    assert_array_equal(rig.call(ops.multiply, a, b), a * b, strict=True)
    assert_array_equal(rig.call(ops.relu, a), np.maximum(a, 0), strict=True)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1031,), ()),
        ((), (5, 3)),
        ((4, 5, 3), (3,)),
        ((4, 1), (1, 7)),
        ((2, 1, 3, 1, 1, 4), (5, 1, 1, 2, 4)),
        ((), ()),
        ((1, 1), (1,)),
        ((0, 3), (0, 3)),
        ((0,), ()),
    ],
)
def test_broadcasting(rig, left, right):
    a, b = numbers(left, "float32"), numbers(right, "float32", seed=1)
    assert_array_equal(rig.call(ops.add, a, b), np.asarray(a + b), strict=True)


@pytest.mark.parametrize(
    ("left", "right"), [("int64", "int64"), ("int8", "uint8"), ("bool", "bool"), ("int16", "float16")]
)
def test_integers_wrap_and_dtypes_promote_as_in_numpy(rig, left, right):
    a, b = numbers(300, left), numbers(300, right, seed=1)
    assert_array_equal(rig.call(ops.add, a, b), a + b, strict=True)
    assert_array_equal(rig.call(ops.multiply, a, b), a * b, strict=True)


def test_relu_of_integers(rig):
    x = numbers(300, "int64")
    assert_array_equal(rig.call(ops.relu, x), np.maximum(x, 0), strict=True)


def test_enhance(rig, dtype):
    image = with_specials(numbers((9, 131), dtype))
    assert_allclose(rig.call(ops.enhance, image), ops.enhance(image), atol=TOLERANCE[dtype], rtol=0)


def test_denoise(rig, dtype):
    for shape in [(1, 1), (2, 3), (1, 40), (40, 1), (13, 17, 3), (6, 8, 4), (3, 2, 19), (0, 4), (4, 0, 3)]:
        image = numbers(shape, dtype) / 16 + 0.5
        assert_allclose(rig.call(ops.denoise, image), ops.denoise(image), atol=TOLERANCE[dtype], rtol=0)


def test_denoise_spreads_what_is_not_finite_as_the_reference_does(rig, either_tuning):
    image = with_specials(numbers((16, 23, 3), "float32") / 4 + 0.5)
    with np.errstate(invalid="ignore"):
        expected = ops.denoise(image)
    assert 0 < np.isnan(expected).sum() < image.size / 4
    assert_allclose(rig.call(ops.denoise, image), expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize("op", [op for op in SHAPES if op is not ops.softmax], ids=lambda op: op.name)
def test_complex_numbers(rig, op):
    arrays = [(x + 1j * np.flip(x))[...] for x in operands(SHAPES[op][0 if op is ops.axpy else 2], "float32")]
    assert_allclose(rig.call(op, *arrays), op(*arrays), rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("other", [np.dtype(np.longdouble).name, ">f4"])
def test_other_dtypes_are_refused(rig, other):
    with pytest.raises(Unsupported, match=f"add can't run on .*doesn't take {other}"):
        rig.call(ops.add, np.ones(3, other), np.ones(3, other))


def test_float64_is_refused_where_the_device_lacks_it(rig, device, monkeypatch):
    monkeypatch.setattr(device, "has_double", False)
    with pytest.raises(Unsupported, match="no float64"):
        rig.call(ops.relu, np.ones(3))


@pytest.mark.parametrize("op", SHAPES, ids=lambda op: op.name)
def test_any_size(rig, op, either_tuning):
    for shapes in SHAPES[op]:
        arrays = operands(shapes, "float32")
        check(op, arrays, rig.call(op, *arrays))


@pytest.mark.parametrize("op", SHAPES, ids=lambda op: op.name)
def test_every_float(rig, op, dtype):
    arrays = operands(SHAPES[op][0 if op is ops.axpy else 2], dtype)
    check(op, arrays, rig.call(op, *arrays))


@pytest.mark.parametrize(
    ("op", "shapes", "dtype"),
    [
        (ops.sum, [(99,)], "int8"),
        (ops.dot, [(99,), (99,)], "int64"),
        (ops.matmul, [(3, 9), (9, 17)], "int8"),
        (ops.matmul, [(3, 2), (2, 17)], "bool"),
    ],
)
def test_sums_of_integers_are_exact(rig, op, shapes, dtype):
    arrays = operands(shapes, dtype)
    assert_array_equal(rig.call(op, *arrays), op(*arrays), strict=True)


def test_padding_spreads_no_infinity(rig, either_tuning):
    x, weights = with_specials(numbers((11, 19), "float32")), numbers((9, 8), "float32")
    for op, other in (ops.conv2d, weights), (ops.matmul, numbers((19, 5), "float32")):
        with np.errstate(invalid="ignore"):
            assert_allclose(rig.call(op, x[1:], other), op(x[1:], other), atol=1e-5)


def test_softmax_of_extremes(rig, either_tuning):
    x = np.float32([[1e4, 1e4, -1e4], [-np.inf, 0, 0], [np.nan, 0, 1], [np.inf, 0, 1], [-np.inf] * 3])
    assert_allclose(rig.call(ops.softmax, x), [[0.5, 0.5, 0], [0, 0.5, 0.5], *[[np.nan] * 3] * 3], rtol=1e-6)


def test_cast_rounds_as_numpy_does(rig, device):
    x = hard_to_round()
    if "Oclgrind" in device.name:
        x = x[::211]
    with np.errstate(over="ignore"):
        halves = x.astype(np.float16)
    assert_array_equal(rig.call(ops.cast, x, "float16"), halves, strict=True)
    assert_array_equal(rig.call(ops.cast, halves, "float32"), halves.astype(np.float32), strict=True)


@pytest.mark.parametrize(("source", "target"), [("float32", "int8"), ("int16", "float16"), ("float16", "bool")])
def test_cast_between_kinds(rig, source, target):
    x = numbers(99, source)
    x[0] = 0
    assert_array_equal(rig.call(ops.cast, x, target), x.astype(target), strict=True)


@pytest.mark.parametrize(("op", "dtype"), [(ops.sum, "float16"), (ops.dot, "float32")])
def test_a_long_sum_goes_in_pieces(rig, device, either_tuning, op, dtype):
    arrays = operands([(270_001 if device.emulated else 33_001,)] * (len(op.parameters) - 1), dtype)
    assert len(rig.prepare(op, *op.bind(op.arrange(arrays))[0]).stages) == 2
    check(op, arrays, rig.call(op, *arrays))


@pytest.mark.parametrize("limit", [1, 24])
def test_groups_keep_to_each_kernels_own_limit(opencl, device, monkeypatch, limit):
    """A card allows a kernel with many registers a smaller group than the device's largest."""
    ask, enqueue, groups = cl.Kernel.get_work_group_info, cl.enqueue_nd_range_kernel, []

    def limited(kernel, what, device):
        return limit if what == cl.kernel_work_group_info.WORK_GROUP_SIZE else ask(kernel, what, device)

    def recorded(queue, kernel, grid, group, *rest):
        groups.append(math.prod(group or [1]))
        return enqueue(queue, kernel, grid, group, *rest)

    monkeypatch.setattr(device, "emulated", False)
    monkeypatch.setattr(device, "_programs", {})
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", limited)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", recorded)
    x = numbers((19, 19), "float32")
    with Rig(opencl()) as rig:
        for op, *args in (ops.relu, x), (ops.matmul, x, x), (ops.conv2d, x, x[:3, :3]), (ops.softmax, x), (ops.sum, x):
            assert_allclose(rig.call(op, *args), op(*args), rtol=1e-4, atol=1e-4)
    assert max(groups) == min(limit, 16)
