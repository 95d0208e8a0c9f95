import multiprocessing
import os

import pytest

import taskgraph as tg
from executors import CPUExecutor, ProcessExecutor

collect_ignore_glob = [] if os.name == "posix" else ["*"]


@pytest.fixture(scope="module", autouse=True)
def start_method():
    """`TEST_START_METHOD=spawn pytest tests/executors/process` runs them all as on macOS."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(os.environ.get("TEST_START_METHOD"), force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture(scope="module")
def rt(start_method):
    with tg.Runtime(CPUExecutor(threads=2), ProcessExecutor(workers=2)) as runtime:
        yield runtime
