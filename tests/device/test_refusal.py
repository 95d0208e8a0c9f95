"""Implementations of a type that their device can't use."""

import numpy as np
import pytest

import taskgraph as tg
from executors import DSPExecutor, npu
from executors.opencl import Kernel
from tests.helpers import value

X = np.float32([1, 2])


def doubling(kind, implementation):
    @tg.op(out=lambda x: x)
    def double(x: tg.In, out: tg.Out):
        out[...] = 2 * x

    double.register(kind, implementation)
    return double


def in_python(x, out):
    out[...] = 2 * x


@pytest.mark.parametrize(
    ("kind", "implementation", "message"),
    [
        ("gpu", in_python, "the function in_python registered for 'gpu'.* an opencl.Kernel or an opencl.Routine"),
        ("gpu", npu.Kernel(in_python), "<NPU kernel in_python> registered for 'gpu'"),
        ("npu", Kernel(""), "<opencl.Kernel> registered for 'npu'.* an npu.Kernel or a Python callable"),
        ("fpga", npu.Kernel(in_python), "registered for 'fpga'.* a Python callable"),
    ],
)
def test_it_is_refused_before_any_task_starts_unless_the_cpu_is_allowed(request, kind, implementation, message):
    if kind == "gpu":
        request.getfixturevalue("opencl")
    double, g, started = doubling(kind, implementation), tg.Graph(), []
    g.add(double, X, on=kind, after=[g.add(started.append, 1)])
    with tg.Runtime() as rt:
        with pytest.raises(tg.GraphError, match=message):
            rt.run(g)
        assert not started
        assert value(rt, double, X, on=(kind, "cpu")).tolist() == [2, 4]


def test_an_older_implementation_or_the_built_in_one_still_serves(monkeypatch):
    double = doubling("dsp", in_python)
    monkeypatch.setattr(tg.ops.relu, "_implementations", {})
    for op in (double, tg.ops.relu):
        op.register("dsp", Kernel(""))
    with tg.Runtime(DSPExecutor()) as rt:
        assert value(rt, double, X, on="dsp").tolist() == [2, 4]
        assert value(rt, tg.ops.relu, -X, on="dsp").tolist() == [0, 0]


def test_verify_says_why_it_skipped(opencl):
    with pytest.raises(ValueError, match=r"takes an opencl\.Kernel"):
        tg.verify(doubling("gpu", in_python), X)
