import pytest

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from taskgraph.offload.replay.recording import Recordings


@pytest.fixture(params=["npu", "gpu"])
def on(request):
    return request.param


@pytest.fixture
def device(request, on):
    """The class of executor for `on`."""
    return NPUExecutor if on == "npu" else request.getfixturevalue("opencl")


@pytest.fixture
def rt(device):
    """With `streams=`, so that a device that shares the host's memory copies all the same."""
    with tg.Runtime(CPUExecutor(threads=2), device(streams=2), trace=True) as runtime:
        yield runtime


@pytest.fixture
def replays(monkeypatch):
    """The number of tasks in each batch that was issued from a kept recording."""
    found, find = [], Recordings.find

    def counting(self, *arguments):
        result = find(self, *arguments)
        if result is not None and result[0].tasks:
            found.append(len(result[0].tasks))
        return result

    monkeypatch.setattr(Recordings, "find", counting)
    return found
