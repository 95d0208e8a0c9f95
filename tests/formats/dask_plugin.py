"""A pytest plugin that makes ours the scheduler for Dask's own tests: `-p tests.formats.dask_plugin`."""

import dask
import dask.threaded
import pytest

import taskgraph as tg

calls = 0


def counting_get(*args, **kwargs):
    global calls
    calls += 1
    return tg.dask_get(*args, **kwargs)


def pytest_addoption(parser):
    parser.addoption("--scheduler", choices=["taskgraph", "threads"], default="taskgraph")


@pytest.fixture(autouse=True)
def scheduler(request, monkeypatch):
    get = counting_get if request.config.getoption("scheduler") == "taskgraph" else dask.threaded.get
    monkeypatch.setitem(dask.base.named_schedulers, "sync", get)  # which Dask's `assert_eq` asks for by name
    with dask.config.set(scheduler=get):
        yield


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{calls} graphs ran on taskgraph")
