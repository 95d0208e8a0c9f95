"""The benchmark compares its two sides with each other. Here the kernels that they share are compared with NumPy."""

import numpy as np
import pytest

import taskgraph as tg
from benchmarks.harness import Bench, Missing, WrongResult, discovery
from benchmarks.harness.opencl import setups
from benchmarks.workloads import opencl_solvers as programs
from executors import opencl

pytestmark = pytest.mark.usefixtures("opencl")


@pytest.mark.parametrize(
    ("program", "sizes"),
    [
        (programs.FDTD, (16, 4, 3, 2)),
        (programs.Wave, (8, 4, 2)),
        (programs.ConjugateGradients, (3,)),
        (programs.Network, (4, 8, 2)),
    ],
)
def test_the_kernels_compute_what_their_references_do(program, sizes):
    with tg.Runtime(opencl.OpenCLExecutor()) as rt:
        on_device, on_cpu = (list(program(*sizes, on=on)(rt)) for on in ("gpu", "cpu"))
    assert np.abs(on_cpu[-1]).max() > 0.01
    for actual, expected in zip(on_device, on_cpu, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_missing_kernel_is_a_wrong_result(monkeypatch):
    add = tg.Graph.add
    monkeypatch.setattr(
        tg.Graph, "add", lambda g, fn, *args, **options: fn is programs.fill or add(g, fn, *args, **options)
    )
    (section,) = discovery.select(["solvers:wave"])
    with pytest.raises(WrongResult, match="taskgraph"):
        section.run(Bench("", "", quick=True))


def test_setup_chooses_by_label():
    assert {setup.in_place for setup in setups(Bench("", "", setup=", COPYING"))} == {False}
    bench = Bench("", "", setup="no such driver")
    assert not list(setups(bench))
    (figure,) = bench.comparisons[0].seconds.values()
    assert isinstance(figure, Missing)
    assert ", copying" in figure.reason
