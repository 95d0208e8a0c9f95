"""Marks with `at=`: regions of arrays, and of zarr's and h5py's stores."""

import random
import threading

import h5py
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from taskgraph.graph.stores import grid_of
from tests.helpers import PATIENCE, Gate, cpu, edges, nothing

s_ = np.s_


@pytest.fixture(params=["zarr", "sharded zarr", "h5py"])
def open_store(request, tmp_path):
    """Returns a new handle each time, to one 16 x 16 store that is written in squares of 4."""
    if request.param == "h5py":
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("a", (16, 16), "i8", chunks=(4, 4))
            yield lambda: file["a"]
        return
    layout = {"chunks": (4, 4)} if request.param == "zarr" else {"chunks": (2, 2), "shards": (4, 4)}
    zarr.create_array(tmp_path / "a", shape=(16, 16), dtype="i8", **layout)
    yield lambda: zarr.open_array(tmp_path / "a")


def are_ordered(first, second):
    g = tg.Graph()
    g.add(nothing, first)
    g.add(nothing, second)
    return bool(edges(g))


def add_one(x, key):
    x[key] = x[key] + 1


def random_key(rng, side):
    def along():
        start = rng.randrange(side)
        return rng.choice([start, start - side, slice(start, start + rng.randint(1, 6)), slice(start, None, 2)])

    return rng.choice([along(), (along(), along()), (along(), along()), (..., along())])


@pytest.mark.parametrize(
    ("first", "second", "ordered"),
    [
        (s_[:4, :4], s_[:4, 4:8], False),
        (s_[:3, :4], s_[4:, :4], False),
        (s_[:2], s_[2:4], True),  # one chunk
        (s_[:5], s_[7], True),
        (s_[-1], s_[12], True),
        (s_[-1], s_[11], False),
        (s_[..., 0], s_[:, 4:], False),
        (s_[[0, 9], :4], s_[9, 4:], False),
        (s_[[0, 9], :4], s_[9, 3], True),
        (np.ones((16, 16), bool), s_[9, 9], True),
        (s_[40:50], s_[40:50], True),  # a task may make the store larger first
    ],
)
def test_a_stores_regions_widen_to_chunks(open_store, first, second, ordered):
    assert are_ordered(tg.write(open_store(), at=first), tg.read(open_store(), at=second)) == ordered
    assert not are_ordered(tg.read(open_store(), at=first), tg.read(open_store(), at=second))


def test_a_region_meets_its_whole_store_and_no_other(open_store):
    assert are_ordered(tg.write(open_store(), at=s_[:4]), open_store())
    assert are_ordered(tg.update(open_store()), [open_store()])
    assert not are_ordered(tg.write(open_store(), at=s_[:4]), zarr.zeros((16, 16), chunks=4))


def test_regions_of_arrays_and_unchunked_stores_are_exact(tmp_path):
    a = np.zeros((8, 8))
    assert not are_ordered(tg.write(a, at=s_[:, ::2]), a[:, 1::2])
    assert are_ordered(tg.write(a, at=3), a.T[0])
    assert are_ordered(tg.write(a, at=[0, 1]), a[7])  # a list may be any rows
    with h5py.File(tmp_path / "a.h5", "w") as file:
        vast = file.create_dataset("vast", (1 << 20, 1 << 20), "u1")
        plain = file.create_dataset("plain", (8, 8), "u1")
        assert not are_ordered(tg.write(plain, at=s_[:3]), tg.write(plain, at=s_[3:]))
        assert not are_ordered(tg.write(vast, at=s_[:, :4096]), tg.write(vast, at=s_[:, 4096:]))
        assert are_ordered(tg.write(vast, at=s_[-1, -1]), tg.write(vast, at=s_[:, 4096:]))


def test_many_tiles_with_halos_wait_for_their_neighbours_only():
    z, g = zarr.zeros((64, 64), chunks=4), tg.Graph()
    corners = [(i, j) for i in range(0, 64, 4) for j in range(0, 64, 4)]
    writers = {(i, j): g.add(nothing, tg.write(z, at=s_[i : i + 4, j : j + 4])) for i, j in corners}
    reader = g.add(nothing, tg.read(z, at=s_[7:13, 7:13]))
    assert edges(g) == {(writers[i, j], reader) for i in (4, 8, 12) for j in (4, 8, 12)}


@pytest.mark.parametrize("as_input", [False, True])
def test_random_updates_of_a_store_equal_a_loop(open_store, as_input):
    rng, expected, g = random.Random(1), np.zeros((16, 16), int), tg.Graph()
    for _ in range(40):
        key = random_key(rng, 16)
        g.add(add_one, tg.update(g.input("z") if as_input else open_store(), at=key), key)
        add_one(expected, key)
    with cpu(4) as rt:
        rt.run(g, {"z": open_store()} if as_input else {})
    assert_array_equal(open_store()[...], expected)


def test_keys_that_are_apart_share_only_the_chunks_that_both_lock():
    rng, grid = random.Random(2), grid_of(zarr.zeros((14, 14), chunks=(4, 3)))
    chunk_of = np.arange(14)[:, None] // 4 * 5 + np.arange(14) // 3
    cells, shared = np.arange(196).reshape(14, 14), 0
    for _ in range(2000):
        a, b = random_key(rng, 14), random_key(rng, 14)
        common = set(np.ravel(chunk_of[a])) & set(np.ravel(chunk_of[b]))
        assert not common or grid.extent(a).region.overlaps(grid.extent(b).region)
        if common and not np.intersect1d(cells[a], cells[b]).size:
            shared += 1
            assert set(grid.shared_chunks(a)) & set(grid.shared_chunks(b))
    assert shared > 100


def test_tasks_in_different_chunks_of_an_input_run_together():
    both, g = threading.Barrier(2), tg.Graph()
    for key in s_[:3], s_[5:]:
        g.add(lambda z: both.wait(PATIENCE), tg.write(g.input("z"), at=key))
    with cpu() as rt:
        assert rt.run(g, {"z": zarr.zeros(8, chunks=4)}).error is None


def test_runs_wait_for_each_other_only_where_their_chunks_meet():
    z, gate = zarr.zeros(8, chunks=4), Gate()
    graphs = [tg.Graph() for _ in range(3)]
    graphs[0].add(gate, tg.update(z, at=s_[:2]))
    graphs[1].add(add_one, tg.update(z, at=s_[4:]), s_[4:])
    graphs[2].add(add_one, tg.update(z, at=s_[2:4]), s_[2:4])
    with cpu() as rt:
        _, apart, behind = map(rt.submit, graphs)
        apart.wait(PATIENCE)
        assert not behind.done()
        gate.open()
    assert z[:].tolist() == [0, 0, 1, 1, 1, 1, 1, 1]


def test_a_region_survives_include_and_a_large_graph():
    a, inner, g = np.zeros(300), tg.Graph(), tg.Graph()
    for i in range(300):
        inner.add(add_one, tg.update(a, at=i), i)
    g.include(inner)
    assert not edges(g)
    tg.run(g)
    assert (a == 1).all()


@tg.op
def bump(x: tg.InOut, start: int):
    x[start : start + 4] += 1


bump.register("npu", bump.reference)


def test_regions_on_the_cpu_and_on_a_device_equal_a_loop():
    a, g = np.zeros(16, np.float32), tg.Graph()
    for turn in range(12):
        key = s_[turn % 4 * 4 : turn % 4 * 4 + 4]
        g.add(bump, tg.update(a, at=key), key.start, on="npu")
        g.add(add_one, tg.update(a, at=s_[12 - key.start : 16 - key.start]), s_[12 - key.start : 16 - key.start])
        g.add(tg.ops.add, a[key], 1, a[key], on="npu")
    with tg.Runtime(CPUExecutor(2), NPUExecutor(streams=2)) as rt:
        rt.run(g)
    assert (a == 9).all()


def test_check_finds_a_write_outside_the_region():
    def fill(x, key):
        x[key] = 1

    def run(key):
        g = tg.Graph()
        g.add(fill, tg.write(a := np.zeros(8), at=s_[:4]), key)
        g.add(fill, tg.write(a, at=s_[6:]), s_[6:])
        with cpu(check=1) as rt:
            return rt.submit(g)

    assert run(s_[:4]).error is None
    assert "outside the at=" in str(run(s_[:5]).error.exceptions[0])
    assert "unwritten" in str(run(s_[:3]).error.exceptions[0])


def test_bad_regions_are_refused():
    a, g = np.zeros(8), tg.Graph()
    with pytest.raises(tg.GraphError, match="a list has none"):
        g.add(nothing, tg.write([a], at=0))
    with pytest.raises(tg.GraphError, match="has 2 indices"):
        g.add(nothing, tg.write(a, at=s_[0, 0]))
    with pytest.raises(tg.GraphError, match="float"):
        g.add(nothing, tg.write(a, at=1.5))
    with pytest.raises(tg.GraphError, match=r"annotate it tg\.InOut"):
        g.add(tg.ops.add, a, a, tg.write(a, at=0))
    assert not len(g)
    with pytest.raises(TypeError, match="can't be used as a key"):
        g.add(nothing, tg.write(a, at=g.input("i")))
