"""Fixtures for what a machine may lack. A test skips without them, except that CI must have OpenCL and Graphviz."""

import os
import shutil
from pathlib import Path

import pytest


def missing(reason):
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"{reason} (required when CI=true)", pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def opencl():
    """Makes executors for a working OpenCL device, as in `opencl(streams=1)`."""
    from executors.opencl import INSTALL_HINT, OpenCLExecutor, discover

    if not discover():
        missing(f"no OpenCL device works. {INSTALL_HINT}")
    return OpenCLExecutor


@pytest.fixture(scope="session")
def dot_program():
    """The path of Graphviz's `dot`."""
    return shutil.which("dot") or missing("Graphviz's dot is not on PATH")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of third-party sample files, which lies beside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder


@pytest.fixture(scope="session", autouse=True)
def no_cached_costs():
    """For fixtures that outlive a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TASKGRAPH_CACHE_DIR", "")
        yield


@pytest.fixture(autouse=True)
def cost_cache(tmp_path_factory, monkeypatch):
    """Each test starts with no learned costs, in a folder that is made only if some are saved."""
    folder = tmp_path_factory.getbasetemp() / "costs" / os.urandom(6).hex()
    monkeypatch.setenv("TASKGRAPH_CACHE_DIR", str(folder))
    return folder
