import random

import numpy as np
import pytest

from taskgraph.graph.bulk import distinct, first_equal_rows


@pytest.mark.parametrize("uses", [0, 5, 3000])
def test_objects_are_told_apart_by_identity_and_kept_in_order_of_first_use(uses):
    pool = [[], [], (1, 2), np.zeros(2), np.zeros(2), np.zeros((2, 2)), None, 1.5, "text", np.float32(1), np.array(1)]
    objects = [pool[index] for index in np.random.default_rng(0).integers(len(pool), size=uses)]
    found, places = distinct(objects)
    assert [id(each) for each in found] == list(dict.fromkeys(map(id, objects)))
    assert [id(found[place]) for place in places] == list(map(id, objects))


@pytest.mark.parametrize("count", [0, 1, 300, 5000])
def test_each_row_finds_the_first_that_equals_it(count):
    rng = random.Random(count)
    rows = [tuple(rng.choices([0, -1, 1 << 62, 7], k=rng.randrange(7))) for _ in range(count)]
    words, bounds = np.array([word for row in rows for word in row], np.int64), np.cumsum([0, *map(len, rows)])
    firsts = {}
    assert first_equal_rows(words, bounds).tolist() == [firsts.setdefault(row, at) for at, row in enumerate(rows)]
