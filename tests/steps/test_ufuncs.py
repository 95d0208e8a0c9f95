"""Every element-wise ufunc, on every pair of edge values. STEP_DTYPES=all tries each dtype on every backend."""

import os

import numpy as np
import pytest

import taskgraph as tg
from tests.steps.backends import on_host
from tests.steps.comparing import DTYPES, as_tuple, assert_same, check, edge_values

EVERYTHING = os.environ.get("STEP_DTYPES") == "all"
UFUNCS = sorted(
    {each for each in vars(np).values() if isinstance(each, np.ufunc) and each.signature is None} - {np.isnat},
    key=lambda ufunc: ufunc.__name__,
)


def operands(ufunc, a, b, exponents):
    if ufunc is np.power:  # NumPy refuses negative powers of integers
        return a, np.fmin(abs(b // 2), 9) if isinstance(b, np.ndarray) and b.dtype.kind == "i" else b
    return (a, exponents) if ufunc is np.ldexp else (a, b)[: ufunc.nin]


@pytest.mark.parametrize("dtype", DTYPES if EVERYTHING else ["int8", "float32", "complex64"], ids=str)
def test_every_ufunc_equals_numpy(dtype, devices):
    a, b = (each.ravel() for each in np.meshgrid(edge_values(dtype), edge_values(dtype)))
    arguments = a, b, np.resize(edge_values(np.int32), len(a))
    expected = []
    for ufunc in UFUNCS:
        try:
            with np.errstate(all="ignore"):
                results = as_tuple(ufunc(*operands(ufunc, *arguments)))
        except TypeError:
            continue
        # An integer that becomes a float takes the floats' code, and float_power is power in double precision.
        if EVERYTHING or (ufunc is not np.float_power and (a.dtype.kind in "fc" or results[0].dtype.kind != "f")):
            expected += [(ufunc, index, result) for index, result in enumerate(results)]
    assert len(expected) > 40
    for start in range(0, len(expected), 16):
        part = expected[start : start + 16]
        step = tg.fuse(
            lambda a, b, c, part=tuple(each[:2] for each in part): [
                as_tuple(f(*operands(f, a, b, c)))[k] for f, k in part
            ]
        )
        for backend in [on_host, *devices] if EVERYTHING else [on_host] * (a.dtype.kind != "c") + devices[:1]:
            for got, (ufunc, _, wanted) in zip(as_tuple(backend(step, *arguments)), part, strict=True):
                assert_same(got, wanted, f"{ufunc.__name__} on {backend.__name__}")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_hosts_own_elementary_functions_are_within_four_units_in_the_last_place(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    sizes = np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp - 1, 50_000))
    x = np.concatenate([sizes, -sizes, rng.uniform(-1, 3, 50_000), rng.uniform(-750, 750, 50_000)]).astype(dtype)
    step = tg.fuse(lambda x: (np.exp(x), np.expm1(x), np.log(x), np.log1p(x), np.tanh(x)))
    with np.errstate(all="ignore"):
        expected = [result.astype(dtype) for result in step(x.astype(np.longdouble))]
    for got, wanted in zip(on_host(step, x), expected, strict=True):
        assert_same(got, wanted, rtol=4 * info.eps, atol=info.smallest_subnormal)


def test_float16_is_converted_and_rounded_as_numpy_does(backends):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        ties = (halves.astype(np.float64) + np.roll(halves, 1)) / 2

    @tg.fuse
    def convert(half, tie):
        near = tie * (1 + 1e-12)  # through float32, this would be a tie too
        return half.astype(np.float32), tie.astype("f4").astype("f2"), near.astype("f2"), half * half + half

    check(backends, convert, halves, ties, rtol=0)


def test_python_integers_are_compared_exactly_whatever_the_dtype(backends):
    step = tg.fuse(lambda u, i, n: (u > -1, u == 2**64 - 1, i < 2**63, u >= i, u < n, i == 10**30))
    check(backends, step, edge_values("u8"), edge_values("i8")[::-1], -5)
