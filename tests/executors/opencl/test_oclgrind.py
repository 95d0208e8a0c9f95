"""Oclgrind simulates a device, and logs stray accesses, races and uninitialised values. It exits with 0 regardless."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import missing

HERE = Path(__file__).parent

OVERRUN = """
import numpy as np
from executors import opencl
from taskgraph import ops
from tests.executors.opencl.rig import Rig

ops.relu.register("gpu", opencl.Kernel("__kernel void k(__global float *x, __global float *out) { out[4] = x[0]; }"))
with Rig(opencl.OpenCLExecutor()) as rig:
    rig.call(ops.relu, np.ones(4, np.float32))
"""


@pytest.fixture
def findings(tmp_path):
    oclgrind = shutil.which("oclgrind") or missing("oclgrind is not installed")

    def run(*arguments):
        log = tmp_path / "log"
        # Its check for uninitialised values doesn't know some of the instructions in optimised code.
        checks = ["--data-races", "--uninitialized", "--build-options", "-cl-opt-disable"]
        command = [oclgrind, *checks, "--log", log, sys.executable, *arguments]
        done = subprocess.run(command, cwd=HERE.parents[2], capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stdout + done.stderr
        return log.read_text()

    return run


def test_a_write_out_of_bounds_is_found(findings):
    assert "Invalid write" in findings("-c", OVERRUN)


def test_the_built_in_kernels_are_clean(findings):
    assert findings("-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "test_builtin.py") == ""


def test_rectangular_copies_stay_in_bounds(findings):
    check = "assert check_executor(OpenCLExecutor, checks='copies_within') == {'copies_within': 'passed'}"
    imports = "from executors import OpenCLExecutor; from taskgraph.testing import check_executor"
    assert findings("-c", f"{imports}; {check}") == ""
