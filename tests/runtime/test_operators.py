"""`tg.execute` and `tg.verify`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import NPUExecutor
from executors.opencl import Kernel
from tests.ops.calls import numbers


@pytest.fixture
def double():
    @tg.op(out=lambda x: x)
    def double(x: tg.In, out: tg.Out):
        out[...] = 2 * x

    return double


def off_by(factor):
    return lambda x, out: np.copyto(out, 2 * x * factor)


def doubling(statement="out[i] = 2 * x[i]", ctype="float"):
    head = f"__kernel void k(__global {ctype} *x, __global {ctype} *out)"
    return Kernel(f"{head} {{ size_t i = get_global_id(0); {statement}; }}")


def test_execute_takes_a_name_or_an_operator(double):
    x, out = np.float32([-1, 2]), np.empty(2, np.float32)
    assert_array_equal(tg.execute("relu", x, on="npu"), [0, 2])
    assert_array_equal(tg.execute("double", x), [-2, 4])
    assert tg.execute(tg.ops.axpy, 2, x, y=x, out=out, on=["npu", "cpu"]) is out
    assert_array_equal(out, [-3, 6])


def test_execute_raises_errors_bare(double):
    with pytest.raises(ValueError, match="3 columns against 2 rows"):
        tg.execute("matmul", np.ones((2, 3)), np.ones((2, 3)), on="npu")
    with pytest.raises(LookupError, match=r"no operator called 'rleu'.*relu"):
        tg.execute("rleu", np.ones(3))
    with pytest.raises(TypeError, match=r"@tg\.op"):
        tg.execute(np.sum, np.ones(3))
    with pytest.raises(tg.GraphError, match="no implementation for 'npu'"):
        tg.execute(double, np.ones(3), on="npu")


def test_a_built_in_is_verified_on_every_device(opencl):
    report = tg.verify("sum", np.linspace(-1, 1, 10_001, dtype=np.float32))  # which cancels to nothing
    assert {label.split()[4] for label in report.passed} >= {"cpu", "gpu:0", "npu:0", "fpga:0"}


@pytest.mark.parametrize("kind", ["cpu", "npu"])
def test_the_worst_element_is_named_even_in_an_older_implementation(double, kind):
    def nearly(x, out):
        out[...] = 2 * x
        out[0, 1] += 0.5
        out[1, 2] += 1

    double.register(kind, nearly)
    double.register(kind, off_by(1))
    with pytest.raises(AssertionError) as caught:
        tg.verify(double, np.ones((2, 3), np.float32))
    _, line = str(caught.value).splitlines()
    assert line.startswith(f"implementation 1 (nearly) on {kind}")
    assert "out[1, 2], is 3.0 against 2.0: off by 1, with 4e-05 allowed; 2 of 6 elements are wrong" in line


@pytest.mark.parametrize(("dtype", "rounding"), [("float16", 1e-3), ("float32", 5e-6), ("float64", 5e-13)])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_tolerance_follows_the_dtype_and_the_size_of_the_results(double, dtype, rounding, scale):
    x = numbers(100, dtype) * scale
    double.register("cpu", off_by(1 + rounding))
    assert "the worst element" in str(tg.verify(double, x))
    with pytest.raises(AssertionError):
        tg.verify(double, x, rtol=0)
    double.register("cpu", off_by(1 + 10 * rounding))
    with pytest.raises(AssertionError, match="implementation 2"):
        tg.verify(double, x)
    assert len(tg.verify(double, x, atol=100 * rounding * scale).passed) == 2


@pytest.mark.parametrize(
    ("x", "wrong"), [(np.nan, 0), (1.0, np.nan), (np.inf, -np.inf), (np.inf, 1e308), (2**60, 2**61 + 1)]
)
def test_what_has_no_rounding_must_match_exactly(double, x, wrong):
    double.register("cpu", off_by(1))
    assert "identical" in str(tg.verify(double, x))
    double.register("cpu", lambda x, out: out.fill(wrong))
    with pytest.raises(AssertionError, match="1 of 1 elements"):
        tg.verify(double, x)


def test_the_callers_arrays_are_left_alone():
    @tg.op
    def step(x: tg.In, state: tg.InOut, out: tg.Out):
        state += x
        out[...] = state

    step.register("cpu", step.reference)
    step.register("npu", step.reference)
    arrays = np.arange(12.0).reshape(4, 3)
    assert len(tg.verify(step, *arrays.T, executors=[NPUExecutor()]).passed) == 2
    assert_array_equal(arrays, np.arange(12.0).reshape(4, 3))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("if (i < 4) out[i] = 2 * x[i]", r"out\[4\].*1 may never have been written"),
        ("out[i] = x[i] *= 2", r"changed x\[1\], which is an input"),
    ],
)
def test_a_kernel_that_misses_an_element_or_writes_an_input(opencl, double, statement, message):
    double.register("gpu", doubling())
    double.register("gpu", doubling(statement))
    with pytest.raises(AssertionError, match=message):
        tg.verify(double, np.arange(5, dtype=np.float32))


def test_nothing_passes_unseen(opencl, double):
    x = np.arange(5, dtype=np.float32)
    with pytest.raises(ValueError, match="only its reference"):
        tg.verify(double, x)
    double.register("gpu", doubling(ctype="int"))
    with pytest.raises(ValueError, match=r"(?s)no implementation could be run.*float32"):
        tg.verify(double, x)
    double.register("cpu", off_by(1))
    with pytest.warns(RuntimeWarning, match="wasn't verified on gpu"):
        tg.verify(double, x)
    double.register("gpu", doubling())
    assert "implementation 1 on gpu:0" in tg.verify(double, x).skipped
    double.register("gup", doubling())
    with pytest.warns(RuntimeWarning, match="no kind of device called 'gup'"):
        tg.verify(double, x)


def test_an_implementations_error_says_whose_it_is(double):
    double.register("npu", lambda x, out: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="implementation 1"):
        tg.verify(double, np.ones(3))


@pytest.mark.parametrize("options", [{"rtol": np.nan}, {"atol": np.inf}, {"rtol": -1}, {"atol": "1"}])
def test_a_tolerance_that_means_nothing_is_refused(options):
    with pytest.raises(ValueError, match="finite number"):
        tg.verify("relu", np.ones(3), **options)


def test_verify_judges_a_record_field_by_field():
    particle = np.dtype([("id", "i4"), ("at", "f4", 2), ("more", [("mass", "f8")])])

    def verified(fault):
        @tg.op(out=lambda p: p)
        def copy(p: tg.In, out: tg.Out):
            out[...] = p

        def faulty(p, out):
            for field in "id", "at", "more":
                out[field] = p[field] if fault(field) is not None else out[field]
            out["id"] += fault("id") or 0
            out["at"] *= 1 + (fault("at") or 0)

        copy.register("cpu", faulty)
        return tg.verify(copy, np.array([(1, (np.nan, 2), (0,)), (2, (3, 4), (0,))], particle), rtol=1e-2, atol=0)

    assert "the worst element, out['at']" in str(verified({"id": 0, "at": 1e-3, "more": 0}.get))
    for faults, message in [
        ({"id": 0, "at": 0.1, "more": 0}, r"out\['at'\]\[\d, \d\].*3 of 4 elements are wrong"),
        ({"id": 1, "at": 0, "more": 0}, r"out\['id'\]\[0\].*2 of 2"),  # also beside a NaN
        ({"id": 0, "at": 0}, r"out\['more'\]\['mass'\].*never have been written"),  # though it should be zero
    ]:
        with pytest.raises(AssertionError, match=message):
            verified(faults.get)
