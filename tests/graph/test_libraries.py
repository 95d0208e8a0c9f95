"""Other libraries' arrays. torch is too large to require, so its tests also run on a stand-in that has only DLPack."""

import operator

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from tests.helpers import cpu, edges, nothing, single


class Exported:
    """An array that shows its memory through DLPack alone."""

    def __init__(self, array):
        self._array = array

    def __getitem__(self, key):
        return type(self)(self._array[key])

    def __setitem__(self, key, value):
        self._array[key] = value

    def __array__(self, dtype=None, copy=None):
        return self._array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0


class Interfaced:
    __init__, __getitem__, __setitem__ = Exported.__init__, Exported.__getitem__, Exported.__setitem__
    shape = property(lambda self: self._array.shape)
    __array_interface__ = property(lambda self: self._array.__array_interface__)


@pytest.fixture(params=["DLPack", "array interface", "xarray", "torch"])
def wrap(request):
    """Makes the library's array over a NumPy array's memory."""
    if request.param == "torch":
        return pytest.importorskip("torch").from_numpy
    return {"DLPack": Exported, "array interface": Interfaced, "xarray": xr.DataArray}[request.param]


def are_ordered(first, second):
    g = tg.Graph()
    g.add(nothing, first)
    g.add(nothing, second)
    return bool(edges(g))


def fill(x, value=1, key=...):
    x[key] = value


def error_of(g, inputs=None, **options):
    with cpu(**options) as rt:
        run = rt.submit(g, inputs)
    return run.error and run.error.exceptions[0]


def test_views_are_compared_by_their_memory(wrap):
    x = wrap(a := np.zeros((4, 4)))
    assert are_ordered(tg.write(x[:2]), x)
    assert are_ordered(tg.write(x[:, 1]), {"in a container": x[2]})
    assert are_ordered(tg.write(x[0]), a.T)
    assert are_ordered(tg.write(x, at=0), x[:, 0])
    assert not are_ordered(tg.write(x, at=0), x[1:])
    assert not are_ordered(tg.write(x[:, :2]), x[:, 2:])
    assert not are_ordered(x[:2], x)


def test_datasets_and_tables_are_compared_by_their_variables_and_columns():
    data = xr.Dataset({"a": ("x", np.zeros(4)), "b": ("x", np.zeros(4))}, {"height": ("x", np.ones(4))})
    assert are_ordered(tg.write(data["a"]), data["a"])
    assert are_ordered(tg.write(data["a"].variable), data.isel(x=slice(2)))
    assert not are_ordered(tg.write(data["a"]), data["b"])
    a = np.zeros((4, 2))
    frame = pd.DataFrame(a, columns=["p", "q"], copy=False).assign(text=list("abcd"))
    assert are_ordered(tg.update(frame), frame["p"])
    assert are_ordered(tg.update(frame["p"].iloc[:2]), frame["p"])
    assert are_ordered(tg.write(a[0]), pd.DataFrame(a, copy=False))
    assert not are_ordered(tg.update(frame["p"]), frame["q"])


def test_lazy_arrays_are_not_computed_or_loaded(tmp_path):
    xr.Dataset({"a": ("x", np.zeros(4))}).to_zarr(tmp_path / "a", consolidated=False)
    stored = xr.open_zarr(tmp_path / "a", chunks=None, consolidated=False)
    failing = xr.DataArray(np.zeros(4)).chunk(2)
    failing.data = failing.data.map_blocks(lambda block: 1 / 0, meta=np.zeros(0))
    for lazy in stored, stored["a"], failing:
        assert are_ordered(tg.update(lazy), lazy)
    assert not stored["a"].variable._in_memory


def test_runs_and_inputs_are_compared_by_memory(wrap):
    x, g = wrap(np.zeros(4)), tg.Graph()
    g.add(nothing, tg.write(g.input("a")), g.input("b"))
    tg.run(g, {"a": x[:2], "b": x[2:]})
    with pytest.raises(tg.RaceError, match="shares memory"):
        tg.run(g, {"a": x[:2], "b": x[1:]})


@pytest.mark.parametrize("on", ["cpu", "npu", "gpu"])
def test_operators_use_them_in_place(wrap, on, request):
    device = request.getfixturevalue("opencl") if on == "gpu" else NPUExecutor
    a, g = np.arange(8, dtype=np.float32), tg.Graph()
    x, given, made = wrap(a), g.input("x"), g.add(lambda: wrap(np.ones(4, np.float32)))
    g.add(tg.ops.add, x[:4], 1, x[:4], on=on)
    g.add(fill, tg.write(x[4:]), 2)
    g.add(tg.ops.add, made, x[4:], made, on=on)
    g.add(tg.ops.add, given[:4], made, given[:4], on=on)
    g.add(tg.ops.add, given[:4], x[:4], given[4:], on=on)
    halved = g.add(tg.ops.add, given, 0.5, on=on)
    seen = g.add(lambda *arrays: [np.asarray(each).tolist() for each in arrays], x, given, made)
    with tg.Runtime(CPUExecutor(2), device(streams=2)) as rt:
        for turn in 1, 2, 3:
            run = rt.run(g, {"x": wrap(b := np.full(8, turn, np.float32))})
            first = np.arange(4) + turn
            assert_array_equal(b, [*[turn + 3] * 4, *(first + turn + 3)])
            assert run[seen] == [[*first, 2, 2, 2, 2], b.tolist(), [3] * 4]
            assert_array_equal(run[halved], b + 0.5, strict=True)
    assert_array_equal(tg.ops.add(x, x), 2 * a)


def test_check_sees_into_them(wrap):
    x = wrap(np.zeros(4))
    assert "isn't marked" in str(error_of(single(fill, x)[0], check=1))
    assert "unwritten" in str(error_of(single(fill, tg.write(x), 2, slice(2))[0], check=1))
    assert error_of(single(fill, tg.write(x), 3)[0], check=1) is None
    g, view = single(operator.getitem, x, slice(2))
    g.add(fill, tg.write(x))
    g.add(nothing, view)
    assert "or a view of it" in str(error_of(g, check=1))


def test_check_allows_new_memory_for_a_labelled_array():
    grid = xr.DataArray(np.zeros(4))
    assert error_of(single(setattr, tg.write(grid), "values", np.ones(4))[0], check=1) is None
    assert (grid == 1).all()


def test_tensors_that_numpy_cannot_view():
    torch = pytest.importorskip("torch")
    for tensor in (
        torch.zeros(4, requires_grad=True),
        torch.zeros(4, dtype=torch.bfloat16),
        (torch.zeros(4) * 1j).conj(),
    ):
        assert are_ordered(tg.write(tensor[:2]), tensor)
        assert not are_ordered(tg.write(tensor[:2]), tensor[2:])
        with pytest.raises(TypeError, match=r"requires grad|can't view"):
            tg.ops.add(tensor, tensor)
    for odd in torch.zeros(4).to_sparse(), torch.zeros(4, device="meta"):
        assert are_ordered(tg.update(odd), odd)


def written_through(value, *keys):
    g = tg.Graph()
    target = g.input("x")
    for key in keys:
        target = target[key]
    g.add(nothing, tg.update(target))
    return error_of(g, {"x": value})


def test_a_write_to_a_temporary_copy_is_refused(tmp_path):
    a = np.zeros(8)
    np.savez(tmp_path / "a.npz", a=a)
    with h5py.File(tmp_path / "a.h5", "w") as file, np.load(tmp_path / "a.npz") as archive:
        file["a"] = a
        for copy in [
            (a, [1, 5]),
            (a, a == 0, slice(2)),
            (a, 3),
            (xr.DataArray(a), [1, 5]),
            (archive, "a"),
            (bytearray(8), slice(2)),
            ([1, 2, 3], slice(2)),
        ]:
            assert "is a copy, so the write would be lost" in str(written_through(*copy)), copy
        for stored in (zarr.zeros(8, chunks=4), slice(4)), (file, "a", slice(4)):
            assert "at=key" in str(written_through(*stored))
        if int(pd.__version__.split(".")[0]) >= 3:  # which copies on write
            assert "is a copy" in str(written_through(pd.DataFrame({"a": a}), "a"))
        for view in [
            (a, slice(None, None, 2)),
            (a, slice(0)),
            (np.zeros(2, "i4, f4"), 0),
            (xr.Dataset({"a": ("x", a)}), "a"),
            ({"k": [a, a.copy()]}, "k", slice(1)),
            ({"k": [1, 2]}, "k"),
            ({"k": pd.DataFrame({"a": a})}, "k"),
            (file, "a"),
        ]:
            assert written_through(*view) is None, view
