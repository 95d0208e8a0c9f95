import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from taskgraph.access import Access


@tg.op(out=lambda x, factor: x)
def scale(x: tg.In, factor: np.float32 = 2, out: tg.Out = None):
    out[...] = x * factor


@tg.op
def repeat(total: tg.InOut, x: tg.In, times: np.int8):
    for _ in range(times):
        total += x


def test_a_call_runs_the_reference_and_returns_what_it_wrote():
    x, dest = np.arange(3.0), np.zeros(3)
    assert_array_equal(scale(x), [0, 2, 4])
    assert scale(x, out=dest, factor=3) is dest
    assert repeat(dest, x, 2) is dest
    assert_array_equal(dest, [0, 5, 10])


def test_several_outputs_give_a_tuple_and_none_gives_none():
    @tg.op(out=lambda x: (x, (len(x), np.int64)))
    def sort_rows(x: tg.In, values: tg.Out, lowest: tg.Out):
        values[...], lowest[...] = np.sort(x), x.argmin(axis=1)

    @tg.op(out=lambda x: x)
    def split(x: tg.In, fraction: tg.Out, whole: tg.Out):
        np.modf(x, fraction, whole)

    @tg.op
    def look(x: tg.In):
        pass

    values, lowest = sort_rows(np.array([[3.0, 1.0]]))
    assert (values.tolist(), lowest.tolist(), lowest.dtype) == ([[1, 3]], [1], np.int64)
    assert_array_equal(split(np.array([2.5])), [[0.5], [2]])
    assert look(values) is None


def test_annotations_written_as_text_are_understood_even_with_local_imports():
    @tg.op
    def f(a: "tg.In", b: "local.InOut", c: "Out | None", d: "numpy.int16", e: "Unknown[int]", g):  # noqa: F821
        pass

    assert f.accesses == (Access.READ, Access.UPDATE, Access.WRITE, None, None, None)
    x = np.zeros(1)
    assert [type(v) for v in f.bind((x, x, x, 1, 1, 1))[0][3:]] == [np.int16, int, int]


def test_scalars_take_their_annotated_type():
    @tg.op
    def f(a: np.float32, b: int, c: np.dtype, d: float | None, *, e: np.uint8 = 3):
        seen.extend([a, b, c, d, e])

    seen = []
    f(0.1, np.int8(2), "f2", None)
    assert seen == [np.float32(0.1), 2, np.float16, None, 3]
    assert [type(v) for v in seen] == [np.float32, int, np.dtypes.Float16DType, type(None), np.uint8]


def test_arrange_orders_arguments_without_looking_at_them():
    class Opaque:
        def __bool__(self):
            raise AssertionError

        __eq__ = __iter__ = __bool__

    x = Opaque()
    first, *rest = scale.arrange((), {"x": x})
    assert first is x and rest == [2, None]


X = np.zeros(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: scale(), tg.GraphError, r"scale\(x, factor, out\) is missing 'x'"),
        (lambda: scale(X, 1, X, X), tg.GraphError, "takes 3 arguments, not 4"),
        (lambda: scale(X, x=X), tg.GraphError, "got 'x' twice"),
        (lambda: scale(X, size=1), tg.GraphError, "no parameter 'size'"),
        (lambda: scale([1.0]), TypeError, "'x' must be a NumPy array, not list"),
        (lambda: scale(X, 1, [0, 0, 0]), TypeError, "'out' must be a NumPy array, not list"),
        (lambda: scale(X, X), TypeError, "'factor' got an array, but isn't annotated"),
        (lambda: scale(X, "2"), TypeError, "'factor': expected float32, got str"),
        (lambda: scale(X, None), TypeError, "expected float32, got NoneType"),
        (lambda: scale(X, 1, np.zeros(4)), ValueError, r"'out' must have shape \(3,\), not \(4,\)"),
        (lambda: scale(X, 1, np.zeros(3, "f4")), TypeError, "must have dtype float64, not float32"),
        (lambda: scale(X, 1, np.broadcast_to(X, 3)), tg.GraphError, "read-only"),
        (lambda: repeat(1.0, X, 1), TypeError, "'total' must be a NumPy array, not float"),
        (lambda: repeat(X, X, 1.5), TypeError, "expected int8, got float"),
        (lambda: repeat(X, X, np.int64(300)), OverflowError, "'times'.*300"),
        (lambda: tg.op(scale.reference)(X), tg.GraphError, "give @op an out= rule"),
        (lambda: tg.op(scale.reference)(X, 1, None), tg.GraphError, "give @op an out= rule"),
        (lambda: tg.op(scale.reference, out=lambda x, _: x.shape)(X), TypeError, r"array or \(shape, dtype\)"),
        (lambda: tg.op(scale.reference, out=lambda x, _: np.abs(x))(X), TypeError, "sees only the .shape and .dtype"),
        (lambda: tg.op(scale.reference, out=X), TypeError, "out= takes a function"),
        (lambda: tg.op(lambda x: None, out=lambda x: x), TypeError, "no parameter is annotated tg.Out"),
        (lambda: tg.op(lambda *x: None), TypeError, "fixed list of parameters"),
        (lambda: scale.register("gpu:0", print), ValueError, "kind of device"),
        (lambda: scale.register("gpu", "__kernel void f() {}"), TypeError, r"opencl.Kernel\(source\)"),
        (lambda: scale.register("cpu", object()), TypeError, "is a function"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_inputs_are_read_before_an_overlapping_output_is_written():
    @tg.op
    def copy(x: tg.In, out: tg.Out):
        passed.append(x)
        for i in range(len(x)):
            out[i] = x[i]

    a, passed = np.arange(4), []
    copy(a[:-1], a[1:])
    assert_array_equal(a, [0, 0, 1, 2])
    evens = a[::2]
    copy(evens, a[1::2])
    assert passed[-1] is evens, "interleaved views don't overlap, and need no copy"


def test_registrations_are_newest_first_and_counted():
    fresh = tg.op(scale.reference)
    fresh.register("gpu", min)
    fresh.register("gpu", max)
    assert (fresh.implementations("gpu"), fresh.implementations("npu"), fresh.revision) == ((max, min), (), 2)


def test_operators_pickle_by_name():
    assert pickle.loads(pickle.dumps(tg.ops.add)) is tg.ops.add
    assert (tg.ops.add.__name__, tg.ops.add.builtin, scale.builtin) == ("add", True, False)
