"""Threads share a step's programs, so using one must not change it. CI runs these without the GIL too."""

import sys

import numba
import numpy as np
import pytest

import taskgraph as tg
from tests.helpers import cpu


def shifted_sums(x: tg.InOut, y: tg.InOut, n):
    """Each line reads what it writes, so it needs a temporary."""
    x[1:] += n * x[:-1]
    y[2:] += y[:-2]
    x[:-3] -= x[3:]


def leading_sums(x: tg.InOut, y: tg.InOut, n):
    for i in numba.prange(n):
        x[i] += y[i]


@pytest.fixture
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize(("decorator", "body"), [(tg.fuse, shifted_sums), (tg.kernel, leading_sums)])
def test_many_tasks_call_a_new_step_at_once(decorator, body, frequent_switches):
    expected = np.arange(40.0), np.arange(90.0)
    body(*expected, 3)
    with cpu(8) as rt:
        for _ in range(30):
            step, g = decorator(body), tg.Graph()
            pairs = [(np.arange(40.0), np.arange(90.0)) for _ in range(16)]
            for pair in pairs:
                g.add(step, *pair, 3, on="cpu")
            rt.run(g)
            np.testing.assert_equal(pairs, [expected] * len(pairs))


def test_a_devices_code_leaves_a_kernels_guards_alone():
    step, arguments = tg.kernel(leading_sums), (np.zeros(4), np.zeros(4), 3)
    guards = dict(step.step.program(arguments).guards)
    step.source("gpu", *arguments)
    assert guards and step.step.program(arguments).guards == guards
