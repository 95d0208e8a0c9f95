"""A graph as plain values, and the other people's files that are read where they lie."""

import pytest

from tests.helpers import ROOT

SAMPLES = ROOT.parent / "shared" / "data"


def sample(name):
    if not (SAMPLES / name).exists():
        pytest.skip(f"there is no sample {name}")
    return SAMPLES / name


def costs(g):
    return dict(g.to_networkx().nodes(data="cost"))


def sizes(g):
    return {(before, after): nbytes for before, after, nbytes in g.to_networkx().edges(data="nbytes")}
