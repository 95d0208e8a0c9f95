import numpy as np
import pytest

from taskgraph.graph.distinct import distinct


@pytest.mark.parametrize("uses", [0, 5, 1000])
def test_objects_are_told_apart_by_identity_and_kept_in_order_of_first_use(uses):
    pool = [[], [], (1, 2), np.zeros(2), np.zeros(2), np.zeros((2, 2)), None, 1.5, "text", np.float32(1), np.array(1)]
    objects = [pool[index] for index in np.random.default_rng(0).integers(len(pool), size=uses)]
    found, places = distinct(objects)
    assert [id(each) for each in found] == list(dict.fromkeys(map(id, objects)))
    assert [id(found[place]) for place in places] == list(map(id, objects))
