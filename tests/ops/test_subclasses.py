"""Operators give NumPy's answer for a subclass of ndarray, or name it in a refusal."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import taskgraph as tg
from taskgraph import ops

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass:PendingDeprecationWarning")


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.tag = getattr(source, "tag", None)


class Hours(np.ndarray):
    """Counts as a clock does."""

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **options):
        result = getattr(ufunc, method)(*map(np.asarray, inputs), **options) % 12
        if out is None:
            return result.view(Hours)
        np.asarray(out[0])[...] = result
        return out[0]


@tg.op(out=lambda x: ((x.shape[1],), x.dtype))
def column_means(x: tg.In, out: tg.Out):
    out[...] = x.mean(axis=0)


@pytest.fixture(params=["called", "as a task"])
def call(request):
    return (lambda op, *args: op(*args)) if request.param == "called" else tg.execute


def masked(rows, dtype):
    """What lies under the mask would swamp any result that it reached."""
    x = np.ma.array(np.random.default_rng(rows).uniform(-1, 1, (rows, 4)).astype(dtype), fill_value=-7)
    x[1], x[:, 2] = np.ma.masked, np.ma.masked
    x.data[x.mask] = np.finfo(dtype).max
    return x


def assert_same(got, want):
    assert type(got) is np.ma.MaskedArray
    assert_array_equal(np.ma.getmaskarray(got), np.ma.getmaskarray(want))
    assert_allclose(got.filled(0), np.ma.filled(want, 0), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("rows", [3, 2000])  # the larger would go to a compiled loop
def test_masks_are_kept(call, rows, dtype):
    x = masked(rows, dtype)
    wide = np.ma.array(x.filled(0).astype(float), mask=x.mask)
    row = np.ma.array(np.ones(4, dtype), mask=[1, 0, 0, 0])
    c, powers = np.clip(wide, 0, 1), np.exp(wide)
    for op, args, want in [
        (ops.add, (x, row), wide + row),
        (ops.multiply, (x, x), wide * wide),
        (ops.axpy, (2, x, row.data), 2 * wide + 1),
        (ops.axpy, (np.ma.array(dtype(2), mask=True), x.filled(0), x.filled(0)), np.ma.masked_all(x.shape)),
        (ops.relu, (x,), np.maximum(wide, 0)),
        (ops.cast, (x, np.float64), wide),
        (ops.enhance, (x,), c * (0.5 + c * (1.5 - c))),
        (ops.softmax, (x,), powers / powers.sum(axis=-1, keepdims=True)),
        (ops.sum, (x,), wide.sum()),
        (ops.sum, (x[1],), np.ma.masked),
        (ops.relu, (np.ma.masked,), np.ma.masked),
    ]:
        assert_same(call(op, *args), want)
    assert call(ops.relu, x).fill_value == -7


def test_an_operator_of_the_users_keeps_masks_too(call):
    x = masked(5, np.float64)
    assert_same(call(column_means, x), x.mean(axis=0))


def test_a_masked_output_that_is_passed_gets_the_results_mask(call):
    x, whole = masked(3, np.float32), np.ma.masked_all((4, 4), np.float32)
    call(ops.relu, x, whole[:3])
    assert_same(whole[:3], np.maximum(x, 0))
    call(ops.add, np.ones((4, 4), np.float32), 1, whole)
    assert_same(whole, np.full((4, 4), 2))
    with pytest.raises(TypeError, match="must be a MaskedArray too"):
        call(ops.relu, x, np.empty((3, 4), np.float32))


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (ops.dot, lambda x: (x[0], x[2])),
        (ops.matmul, lambda x: (x, x.T)),
        (ops.conv2d, lambda x: (x, x[:2, :2])),
        (ops.denoise, lambda x: (x,)),
    ],
)
def test_operators_that_mix_elements_refuse_only_masked_ones(call, op, arguments):
    x = masked(3, np.float32)
    with pytest.raises(TypeError, match=r"MaskedArray with masked elements.*filled"):
        call(op, *arguments(x))
    plain = x.filled(0.5)
    assert_same(call(op, *arguments(np.ma.array(plain, mask=False))), op(*arguments(plain)))


def test_a_registered_kernel_is_not_shown_the_data_under_a_mask(monkeypatch):
    monkeypatch.setattr(ops.sum, "_implementations", {})
    ops.sum.register("cpu", lambda x, out: out.fill(np.asarray(x).sum()))
    assert tg.execute(ops.sum, np.ma.array([1.0, 1e20], mask=[0, 1])) == 1


def test_a_matrix_is_worked_on_by_element_and_stays_a_matrix(call):
    plain = np.random.default_rng(0).uniform(0, 1, (3, 3))
    for op, count in [(ops.enhance, 1), (ops.softmax, 1), (ops.denoise, 1), (ops.multiply, 2), (ops.conv2d, 2)]:
        got = call(op, *[np.matrix(plain)] * count)
        assert type(got) is np.matrix
        assert_allclose(got, op(*[plain] * count))
    assert call(ops.sum, np.matrix(plain)).shape == ()
    assert call(ops.matmul, np.matrix(plain), np.ones((2, 3, 3))).shape == (2, 3, 3)


def test_attributes_pass_to_the_result_as_with_a_ufunc(call, tmp_path):
    x = np.ones(5000).view(Tagged)
    x.tag = "volts"
    got = call(ops.add, np.ones(5000), x)
    assert (type(got), got.tag, got[0]) == (Tagged, "volts", 2)
    mapped = np.memmap(tmp_path / "x", np.float32, "w+", shape=5000)
    assert type(call(ops.relu, mapped)) is type(np.maximum(mapped, 0)) is np.ndarray


def test_a_class_with_its_own_arithmetic_needs_an_output(call):
    x = np.full(5000, 7.0).view(Hours)
    for op, args in [(ops.add, (x, x)), (ops.relu, (np.ma.array(x),)), (column_means, (x[None],))]:
        with pytest.raises(TypeError, match=r"is a Hours.*pass the output"):
            call(op, *args)
    assert np.asarray(call(ops.add, x, x, np.empty_like(x)))[0] == np.asarray(x + x)[0] == 2


def test_a_mask_reaches_the_next_task_wherever_the_operator_could_have_run():
    g = tg.Graph()
    mean = g.add(np.mean, g.add(ops.relu, np.ma.array(np.float32([1, 1e20, 1]), mask=[0, 1, 0]), on=("npu", "cpu")))
    assert tg.run(g)[mean] == 1


def test_verify_compares_masks_and_not_what_is_under_them():
    @tg.op(out=lambda x: x)
    def copy(x: tg.In, out: tg.Out):
        out[...] = x

    def other_data_beneath(x, out):
        out[...] = np.ma.array(x.filled(9), mask=x.mask)

    def forgets_the_mask(x, out):
        out[...] = x.data

    x = masked(3, np.float32)
    copy.register("cpu", other_data_beneath)
    assert len(tg.verify(copy, x).passed) == 1
    copy.register("cpu", forgets_the_mask)
    with pytest.raises(AssertionError, match=r"forgets_the_mask.*out\.mask\[0, 2\]"):
        tg.verify(copy, x)
