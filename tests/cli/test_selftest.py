"""`taskgraph devices --check`."""

import dataclasses
import re
import threading

import numpy as np
import pytest

from executors import DSPExecutor
from executors.opencl import Kernel
from taskgraph import ops
from taskgraph.cli import main, selftest
from taskgraph.device import registry
from taskgraph.testing import measurements
from taskgraph.testing.harness import Subject
from tests.helpers import PATIENCE


class Card(DSPExecutor):
    """Another distribution's real device."""

    def describe(self):
        return dataclasses.replace(super().describe(), simulated=False)


@pytest.fixture
def check(monkeypatch, capsys):
    """Checks the CPU and one kind of device, with few cases. Returns the exit status and what was printed."""

    def check(kind, executor=None):
        load = registry.load
        monkeypatch.setattr(registry, "kinds", lambda: ["cpu", kind, "npu"])
        monkeypatch.setattr(registry, "load", lambda name: executor if executor and name == kind else load(name))
        return main(["devices", "--check"]), capsys.readouterr().out

    monkeypatch.setattr(selftest, "_SHAPES", [(ops.relu, [(5, 3)])])
    monkeypatch.setattr(selftest, "CHECKS", ("kernels", "failures"))
    monkeypatch.setattr(measurements, "_LARGE_BYTES", 1 << 16)
    monkeypatch.setattr(measurements, "_LAUNCHES", 10)
    return check


def test_every_built_in_operator_has_a_case():
    assert sorted(op.name for op, _ in selftest._SHAPES) == ops.__all__
    for _, op, arguments in selftest._cases():
        op.bind(op.arrange(arguments))


def test_working_devices_pass_and_are_measured(opencl, check):
    status, out = check("gpu")
    assert status == 0, out
    lines = ["contract +2 of 2 passed", "operators +3 of 3", r"link +\S+ GB/s up", r"launch +\d+ us", r"overlap +\d+%"]
    assert re.search(r"gpu:0 \((real|OpenCL on CPU)\):.*" + ".*".join(lines), out, re.DOTALL)
    assert re.search(r"Every check passed on cpu:0(, gpu:\d)+\.", out)


def test_a_wrong_result_fails_and_names_its_device(opencl, check, monkeypatch):
    monkeypatch.setattr(ops.relu, "_implementations", {})
    ops.relu.register(
        "gpu", Kernel("__kernel void k(__global float *x, __global float *y) { y[get_global_id(0)] = 7; }")
    )
    status, out = check("gpu")
    assert status == 1
    assert "FAILED     relu of float32: AssertionError" in out
    labels = re.search(r"Checks failed on (.*)\.", out)[1].split(", ")
    assert re.findall(r"implementation 1 on (gpu:\d)", out) == labels


def test_a_broken_contract_fails(check):
    class Forgetful(Card):
        def upload(self, source, target, after):
            return super().upload(np.zeros_like(source), target, after)

    status, out = check("dsp", Forgetful)
    assert status == 1
    assert "FAILED     kernels: AssertionError: a + b is wrong" in out


def test_a_device_that_hangs_is_left(check, monkeypatch):
    released = threading.Event()

    class Stuck(Card):
        def start(self, doorbell, timed):
            released.wait(PATIENCE)
            super().start(doorbell, timed)

    conformance = selftest._SelfTest._conformance
    monkeypatch.setattr(
        selftest._SelfTest,
        "_conformance",
        lambda self: monkeypatch.setattr(selftest, "TIMEOUT", 0.1) or conformance(self),
    )
    status, out = check("dsp", Stuck)
    released.set()
    assert (status, out.count("FAILED"), "doesn't answer" in out) == (1, 1, True)


def test_flushed_denormals_are_reported(check):
    class Flushing(Card):
        def upload(self, source, target, after):
            return super().upload(np.where(np.abs(source) < 1e-38, 0, source), target, after)

    assert "denormals  kept" in check("dsp", Card)[1]
    status, out = check("dsp", Flushing)
    assert (status, "becomes zero" in out) == (0, True)


def test_no_link_is_measured_as_faster_than_its_model(monkeypatch):
    monkeypatch.setattr(measurements, "_LARGE_BYTES", 1 << 16)
    subject = Subject(lambda: DSPExecutor(bandwidth=1e7, latency=1e-3), None, None, PATIENCE)
    link = measurements.link(subject.start())
    subject.close()
    assert max(link.upload, link.download) <= 1e7
    assert link.latency >= 1e-3
