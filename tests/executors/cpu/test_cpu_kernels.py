import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import taskgraph as tg
from executors import CPUExecutor
from executors.cpu.kernels.support import compiled

OPS = [tg.ops.denoise, tg.ops.enhance, tg.ops.relu]
TOLERANCE = {2: 1e-3, 4: 1e-6, 8: 1e-14}  # by item size


def on_cpu(op, *args):
    arguments, value = op.bind(op.arrange(args))
    CPUExecutor().kernel(op, arguments)(*arguments)
    return value


def noise(shape, dtype="f4"):
    return np.random.default_rng(0).normal(0.5, 0.4, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4"])
@pytest.mark.parametrize("op", OPS, ids=repr)
def test_any_shape_matches_the_reference(op, dtype):
    for shape in [(0, 4), (4, 4, 0), (1, 1), (1, 9), (9, 1), (2, 2, 7), (67, 71), (150, 301, 3)]:
        x = noise(shape, dtype)
        assert_allclose(on_cpu(op, x), op(x), rtol=0, atol=TOLERANCE[x.itemsize], strict=True)


VIEWS = {
    "whole": lambda a: a[:200],
    "shifted": lambda a: a[1:201],
    "apart": lambda a: a[200:],
    "transposed": lambda a: a[:200].T,
    "reversed": lambda a: a[199::-1, ::-1],
    "strided": lambda a: a[::2],
}


@pytest.mark.parametrize("op", OPS, ids=repr)
def test_any_strides_and_overlap_match_the_reference(op):
    for source in VIEWS.values():
        for target in VIEWS.values():
            got, expected = noise((400, 200)), noise((400, 200))
            target(expected)[...] = op(source(expected).copy())
            on_cpu(op, source(got), target(got))
            assert_allclose(got, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("op", OPS, ids=repr)
def test_nan_and_infinity_spread_as_in_the_reference(op):
    x = noise((70, 70))
    x[0, 0], x[20, 20], x[40, 69], x[60, 5] = np.nan, np.inf, -np.inf, 1e30
    x.flags.writeable = False
    with np.errstate(all="ignore"):
        assert_allclose(on_cpu(op, x), op(x), rtol=1e-6, atol=1e-6)


def test_the_newest_registration_wins_and_sees_inputs_unchanged():
    @tg.op
    def copy(x: tg.In, out: tg.Out):
        raise AssertionError("the reference ran")

    def forwards(x, out):
        for i in range(len(x)):
            out[i] = x[i]

    copy.register("cpu", copy.reference)
    copy.register("cpu", forwards)
    a = np.arange(4)
    on_cpu(copy, a[:-1], a[1:])
    assert_array_equal(a, [0, 0, 1, 2])


def test_a_users_operator_named_like_a_built_in_keeps_its_own_body():
    @tg.op(out=lambda image: image)
    def enhance(image: tg.In, out: tg.Out):
        out[...] = 7

    assert_array_equal(on_cpu(enhance, noise(3)), [7, 7, 7])


def test_a_function_with_nowhere_to_cache_still_compiles():
    scope = {}
    exec("def double(x): return 2 * x", scope)
    assert compiled(scope["double"])(4) == 8
