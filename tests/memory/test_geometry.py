"""Rectangles are checked by carrying them out, byte by byte, on dense copies."""

import random

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

from taskgraph.memory.geometry import meet, without
from taskgraph.memory.replica import has_gaps, layout_of


def random_view(base, chooser):
    shaped = base.reshape(chooser.choice([(4, 6, 8)] * 6 + [(24, 8), (192,), (8, 24)]))
    key = []
    for length in shaped.shape:
        start = chooser.randrange(length)
        part = slice(start, chooser.randint(start + 1, length), chooser.choice([1, 1, 1, 1, 1, 2]))
        key.append(chooser.choice([part, part, part, slice(None), start]))
    view = shaped[(*key, ...)]
    return view.T if chooser.random() < 0.15 else view


def patch(dense, place, size):
    (offset, row, plane), (width, rows, planes) = place, size
    assert row >= width and plane >= rows * row and plane % row == 0
    assert 0 <= offset <= dense.nbytes - (planes - 1) * plane - (rows - 1) * row - width
    return as_strided(dense.reshape(-1).view(np.uint8)[offset:], (planes, rows, width), (plane, row, 1))


def test_rectangles_fill_exactly_the_shared_elements():
    base, chooser, met = np.arange(192, dtype=np.int32), random.Random(0), 0
    for _ in range(3000):
        target, source = random_view(base, chooser), random_view(base, chooser)
        rects = meet(layout_of(target), layout_of(source))
        if rects is None:
            continue
        met += bool(rects)
        filled, boxed = np.full(target.shape, -1, np.int32), np.zeros(target.shape, bool)
        for rect in rects:
            patch(filled, rect.target, rect.size)[...] = patch(source.copy(), rect.source, rect.size)
            boxed[tuple(slice(*bounds) for bounds in rect.box)] = True
        assert_array_equal(filled, np.where(np.isin(target, source), target, -1))
        assert_array_equal(boxed, filled >= 0)
    assert met > 400


def test_views_that_share_parts_of_elements_have_no_rectangles():
    raw = np.zeros(64, np.uint8)
    assert meet(layout_of(raw[:32].view(np.int32)), layout_of(raw[2:34].view(np.int32))) is None
    assert meet(layout_of(raw.view(np.int32)), layout_of(raw.view(np.int16))) is None


def test_a_box_without_its_middle_is_a_frame():
    counts = np.zeros((5, 6), int)
    for box in without([((0, 5), (0, 6))], ((1, 4), (2, 5))):
        counts[tuple(slice(*bounds) for bounds in box)] += 1
    counts[1:4, 2:5] += 1
    assert (counts == 1).all()


def test_a_view_of_some_fields_has_gaps():
    records = np.zeros(3, "f4,f4,f4")
    assert has_gaps(records[["f0", "f2"]].dtype)
    assert not has_gaps(records.dtype) and not has_gaps(records["f0"].dtype)
