import pytest

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor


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
