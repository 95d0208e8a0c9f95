"""The CPU's numerical kernels, at sizes that take their compiled paths."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from executors import CPUExecutor
from taskgraph import ops
from tests.ops.calls import FLOATS, SHAPES, check, hard_to_round, numbers, operands

LARGE = {
    ops.add: [[(70_001,), (70_001,)], [(5001,), ()], [(3, 1), (5001,)]],
    ops.multiply: [[(7, 5001), (7, 5001)]],
    ops.axpy: [[(), (70_001,), (70_001,)], [(5001,), (5001,), ()]],
    ops.sum: [[(1_100_003,)], [(71, 73)]],
    ops.dot: [[(70_001,), (70_001,)]],
    ops.softmax: [[(5001, 1)], [(3, 201, 10)], [(2, 70_001)]],
    ops.matmul: [[(71, 73), (73, 75)]],
    ops.conv2d: [[(71, 73), (3, 5)], [(2, 8, 60, 90), (5, 8, 3, 3)], [(70, 4, 12, 12), (4, 4, 3, 3)]],
}


def on_cpu(op, *args):
    arguments, value = op.bind(op.arrange(args))
    CPUExecutor().kernel(op, arguments)(*arguments)
    return value


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", LARGE, ids=lambda op: op.name)
def test_any_size(op, dtype):
    for shapes in LARGE[op] + SHAPES.get(op, []):
        arrays = operands(shapes, dtype)
        check(op, arrays, on_cpu(op, *arrays))


VIEWS = [lambda a: a[:72], lambda a: a[1:73], lambda a: a[72:], lambda a: a[:72].T, lambda a: a[::-2]]
CALLS = {
    "add": (ops.add, lambda x, y: (x, y)),
    "relu": (ops.relu, lambda x, y: (x,)),
    "axpy": (ops.axpy, lambda x, y: (x[0, 0, ...], x, y)),
    "cast": (ops.cast, lambda x, y: (x, x.dtype)),
    "softmax": (ops.softmax, lambda x, y: (x,)),
    "matmul": (ops.matmul, lambda x, y: (x, y)),
    "conv2d": (ops.conv2d, lambda x, y: (x, y[:1, :1])),
}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", CALLS)
def test_any_strides_and_overlap(name, dtype):
    op, pick = CALLS[name]
    start = numbers((144, 72), dtype)
    for first, second, target in itertools.product(VIEWS, VIEWS[:3], VIEWS):
        got, direct, expected = start.copy(), start.copy(), start.copy()
        target(expected)[...] = op(*pick(first(start).copy(), second(start).copy()))
        on_cpu(op, *pick(first(got), second(got)), target(got))
        op(*pick(first(direct), second(direct)), target(direct))
        for result in got, direct:
            assert np.allclose(result.astype("f4"), expected.astype("f4"), rtol=np.finfo(dtype).eps, atol=1e-4)


def test_cast_rounds_as_numpy_does():
    x = hard_to_round()
    with np.errstate(over="ignore"):
        halves = x.astype(np.float16)
    assert on_cpu(ops.cast, x, "float16").tobytes() == halves.tobytes()
    assert_array_equal(on_cpu(ops.cast, halves, "float32"), halves.astype(np.float32), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_softmax_of_extremes(dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    slope = np.linspace(0, 1.1 * np.log(tiny), 5000, dtype=dtype)
    x = np.tile(slope, (7, 1))
    x[1] -= 10
    x[2:6, 7] = -np.inf, np.inf, np.nan, -np.nan
    x[6] = -np.inf
    got = on_cpu(ops.softmax, x)
    assert_allclose(got, ops.softmax(x), rtol=8 * np.finfo(dtype).eps, atol=tiny)
    assert np.isnan(got).all(axis=1).tolist() == [False] * 3 + [True] * 4
