import random

import numpy as np
import pytest

from taskgraph.graph.overlap import RegionIndex
from taskgraph.graph.regions import Region
from tests.graph.views import random_base, random_view


@pytest.mark.parametrize("seed", range(20))
def test_searches_match_a_scan_under_churn(seed):
    rng = random.Random(seed)
    bases = [random_base(rng), np.zeros((40, 70), np.uint8)]
    index, members = RegionIndex(), []
    for step in range(500):
        region = Region.of(random_view(rng, rng.choice(bases), wild=seed % 2))
        assert sorted(index.overlapping(region)) == sorted(filter(region.overlaps, members))
        if members and rng.random() < (0.2 if step < 300 else 0.9):
            index.remove(members.pop(rng.randrange(len(members))))
        else:
            index.add(region)
            members += [] if region in members else [region]
        assert len(index) == len(members)


@pytest.mark.parametrize(
    "cut",
    [
        lambda a: [a[i : i + 4, j : j + 4] for i in range(0, 256, 4) for j in range(0, 256, 4)],
        lambda a: [a.reshape(16, -1)[:, j] for j in range(4096)],
        lambda a: list(a.reshape(4096, -1)),
    ],
    ids=["tiles", "columns", "rows"],
)
def test_a_search_compares_few_regions(cut, monkeypatch):
    views = cut(np.zeros((256, 256)))
    regions, index, compared = [Region.of(view) for view in views], RegionIndex(), []
    for region in regions:
        index.add(region)
    overlaps = Region.overlaps
    monkeypatch.setattr(Region, "overlaps", lambda a, b: compared.append(b) or overlaps(a, b))
    assert all(index.overlapping(region) == [region] for region in regions)
    assert len(compared) <= 10 * len(regions)


def test_a_column_finds_its_own_elements():
    a, index = np.zeros((20, 50)), RegionIndex()
    for i, j in np.ndindex(a.shape):
        index.add(Region.of(a[i, j, ...]))
    assert sorted(index.overlapping(Region.of(a[:, 7]))) == [Region.of(a[i, 7, ...]) for i in range(20)]
