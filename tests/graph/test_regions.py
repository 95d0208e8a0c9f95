import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from taskgraph.graph.regions import Region
from tests.graph.views import random_base, random_view, touched


@pytest.mark.parametrize("seed", range(30))
def test_answers_match_the_sets_of_bytes(seed):
    rng = random.Random(seed)
    base = random_base(rng)
    views = [random_view(rng, base) for _ in range(60)]
    cases = [(Region.of(view), touched(view)) for view in views]
    for a, a_bytes in cases:
        assert a.nbytes == len(a_bytes) if a.is_nested else a.nbytes >= len(a_bytes)
        for b, b_bytes in cases:
            assert a.overlaps(b) == bool(a_bytes & b_bytes), (a, b)
            assert not a.covers(b) or a_bytes >= b_bytes, (a, b)
            assert a != b or a_bytes == b_bytes


def test_the_same_bytes_are_one_region():
    a = np.zeros((6, 8), np.float32)
    forms = [a.T, a[::-1, ::-1], a.ravel(), a.view(np.uint8), a[None], np.broadcast_to(a, (3, 6, 8))]
    forms += [np.frombuffer(a.data), np.from_dlpack(a), np.ma.array(a), sliding_window_view(a, (2, 3))]
    assert {Region.of(form) for form in forms} == {Region.of(a)}


def test_covers_recognises_ordinary_nesting():
    a = np.zeros((16, 16))
    tile = a[4:12, 4:12]
    for inner in tile[1:3, 2:], tile[0], tile[:, 7], tile[::2, ::3], tile.diagonal(), tile[:0]:
        assert Region.of(tile).covers(Region.of(inner))
    assert Region.of(a.ravel()[::2]).covers(Region.of(a.ravel()[2::4]))


def test_large_interleaved_views_are_apart():
    a = np.empty(6_000_000, np.uint8)
    assert not Region.of(a[::2]).overlaps(Region.of(a[1::2]))
    assert not Region.of(a[::4]).overlaps(Region.of(a[1::6]))
    assert Region.of(a[::1009]).overlaps(Region.of(a[1::1013]))


def test_fields_of_a_record_array_are_apart():
    a = np.zeros(10, [("x", "f4"), ("y", "f8")])
    assert not Region.of(a["x"]).overlaps(Region.of(a["y"]))
    assert Region.of(a["y"]).overlaps(Region.of(a[3:4]))


def test_a_problem_too_hard_is_an_overlap():
    a = np.empty(1, np.int8)
    x = Region.of(as_strided(a, (1049, 1049, 1049), (36674, 61119, 85569)))
    y = Region.of(as_strided(a, (1049, 1049), (12223, 12224)))
    y = y._replace(start=y.start + 64023025, end=y.end + 64023025)
    assert x.overlaps(y) and y.overlaps(x)


def test_only_arrays_have_regions():
    with pytest.raises(TypeError, match="not float64"):
        Region.of(np.float64(1))
