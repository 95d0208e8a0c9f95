import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from taskgraph import ops


@pytest.mark.parametrize(("op", "ufunc"), [(ops.add, np.add), (ops.multiply, np.multiply)])
def test_arithmetic_has_numpys_shapes_and_types(op, ufunc):
    arrays = [np.full(shape, 3, dtype) for shape in [(), (2, 1), (1, 0)] for dtype in ["?", "i1", "f2", ">f4", "c8"]]
    for a, b in itertools.product(arrays, [*arrays, 2, 0.5, np.float64(2)]):
        assert_array_equal(op(a, b), ufunc(a, b), strict=True)
        assert_array_equal(op(b, a), ufunc(b, a), strict=True)


def test_relu_keeps_dtype_and_nan():
    assert_array_equal(ops.relu(np.float16([-1, 2, np.nan])), np.float16([0, 2, np.nan]), strict=True)
    assert_array_equal(ops.relu(np.int8(-3)), np.array(0, np.int8), strict=True)


def test_enhance_is_an_s_curve():
    assert_array_equal(ops.enhance(np.array([-1, 0, 0.25, 0.5, 0.75, 1, 9])), [0, 0, 13 / 64, 0.5, 51 / 64, 1, 1])
    assert ops.enhance(np.array(0.5)).shape == ()


def test_denoise_computes_its_formula():
    image = np.random.default_rng(0).random((4, 3, 2)) / 2
    expected = np.empty_like(image)
    for (y, x, channel), c in np.ndenumerate(image):
        offsets = list(itertools.product(range(-2, 3), repeat=2))
        values = [image[min(max(y + dy, 0), 3), min(max(x + dx, 0), 2), channel] for dy, dx in offsets]
        weights = [
            math.exp(-(dy**2 + dx**2) / 4.5 - (v - c) ** 2 / 0.02) for (dy, dx), v in zip(offsets, values, strict=True)
        ]
        expected[y, x, channel] = np.average(values, weights=weights)
    assert_allclose(ops.denoise(image, image), expected, rtol=1e-12)


def test_denoise_removes_noise_and_keeps_an_edge():
    clean = np.tile(np.repeat([0.2, 0.8], 16), (64, 1))
    noisy = clean + np.random.default_rng(0).normal(0, 0.03, clean.shape)
    error = ops.denoise(noisy) - clean
    assert error.std() < 0.012
    assert np.abs(error[:, 15:17]).max() < 0.05


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.add(np.zeros(2), np.zeros(3)), ValueError, r"(?s)broadcast.*add\(<float64 array of shape \(2,\)>"),
        (lambda: ops.add(np.array(["a"]), 1), TypeError, "arrays of numbers"),
        (lambda: ops.relu(np.array(["a"])), TypeError, "array of numbers"),
        (lambda: ops.denoise(np.zeros(5)), ValueError, r"\(height, width\)"),
        (lambda: ops.denoise(np.zeros((5, 5), np.uint8)), TypeError, "float image.*uint8"),
        (lambda: ops.enhance(np.zeros(5, np.uint8)), TypeError, "float image.*uint8"),
    ],
)
def test_unsuitable_arrays_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
