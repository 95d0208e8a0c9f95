import json
import os

import numpy as np
import pytest

from benchmarks.workloads.paced import paced
from taskgraph.costs import model as cost_model
from taskgraph.costs import storage
from taskgraph.costs.keys import op_key
from taskgraph.costs.model import CostModel
from taskgraph.costs.storage import StoredCostModel, shared_model
from tests.helpers import script


def test_spikes_are_outvoted_and_a_lasting_change_is_followed():
    model, estimates = CostModel(), []
    for seconds in (9, 1, 1, 7, 1, 3, 3, 3):
        model.record("op", "gpu", 1000, seconds)
        estimates.append(model.estimate("op", "gpu", 1000).seconds)
    assert estimates == [9, 1, 1, 1, 1, 1, 3, 3]


def test_other_sizes_are_scaled_nearby_and_only_bounded_far_away():
    model = CostModel()
    model.record("op", "gpu", 1000, 1)
    assert model.estimate("op", "gpu", 2000) == (2, 1, 2)
    assert model.estimate("op", "gpu", 100_000) == (100, 0, 1)
    model.record("op", "gpu", 101_000, 3)
    assert model.estimate("op", "gpu", 26_000).seconds == 1.5
    assert model.estimate("op", "npu", 1000) is None


def test_a_link_is_fitted_to_its_copies():
    model = CostModel()
    assert model.link("h2d", "gpu", 5, 6) == (5, 6)
    for size in (100, 10_000_000):
        model.record("h2d", "gpu", size, 1e-4 + size / 1e9)
    assert model.link("h2d", "gpu", 5, 6) == pytest.approx((1e-4, 1e9))


def test_the_book_is_bounded(monkeypatch):
    monkeypatch.setattr(cost_model, "MAX_ENTRIES", 2)
    model = CostModel()
    for what in "abac":
        model.record(what, "cpu", 1, 1)
    assert list(model.entries) == [("a", "cpu"), ("c", "cpu")]


def test_a_key_tells_implementations_and_dtypes_apart_and_is_the_same_in_another_process():
    def key(seconds, dtype="f4"):
        return op_key(paced("op", cpu=1.0, npu=seconds), "npu", (np.dtype(dtype),))

    assert len({key(1.0), key(1.0), key(2.0), key(1.0, "f2")}) == 3
    assert key(1.0) + "\n" == script("""
        import numpy as np
        from benchmarks.workloads.paced import paced
        from taskgraph.costs.keys import op_key
        print(op_key(paced("op", cpu=1.0, npu=1.0), "npu", (np.dtype("f4"),)))
    """)


def test_saves_merge_with_those_of_others(tmp_path):
    path = tmp_path / "new" / "costs.json"
    first, second = StoredCostModel(path), StoredCostModel(path)
    for model, what in ((first, "a"), (second, "b")):
        model.record(what, "cpu", 10, 2)
        model.save()
    assert [StoredCostModel(path).estimate(what, "cpu", 10).seconds for what in "ab"] == [2, 2]
    assert json.loads(path.read_text())["version"] == 1


def test_a_save_that_fails_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full(*paths):
        raise OSError("no space left")

    model = StoredCostModel(tmp_path / "costs.json")
    model.record("a", "cpu", 10, 2)
    model.save()
    before = model.path.read_bytes()
    monkeypatch.setattr(os, "replace", full)
    model.record("b", "cpu", 10, 2)
    model.save()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def stored(size, seconds, version=1):
    costs = [{"what": "a", "device": "cpu", "sizes": [{"bytes": size, "seconds": seconds}]}]
    return json.dumps({"format": storage.FORMAT, "version": version, "costs": costs}).encode()


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\x00", b"[]", b"[" * 9000, stored(1, [1], 2), stored(0, [1]), stored(1, []), stored(1, [np.nan])],
    ids=range(8),
)
def test_a_corrupt_file_is_ignored_with_a_warning_and_replaced(tmp_path, content):
    path = tmp_path / "costs.json"
    path.write_bytes(content)
    with pytest.warns(RuntimeWarning, match="ignoring the learned costs"):
        model = StoredCostModel(path)
    assert not model.entries
    model.record("b", "cpu", 10, 2)
    model.save()
    assert list(StoredCostModel(path).entries) == [("b", "cpu")]


def test_the_environment_names_the_folder_or_turns_the_cache_off(cost_cache, monkeypatch):
    assert shared_model().path.parent == cost_cache
    monkeypatch.setenv("TASKGRAPH_CACHE_DIR", "")
    assert shared_model().path is None
