import pytest

from tests.steps.backends import is_simulated, on_host, on_opencl


@pytest.fixture(scope="session")
def devices(opencl):
    """The code for a CPU and for a GPU on the best driver, and the code for a CPU on any other."""
    found = on_opencl()
    return [*found[:2], *found[2::2]]


@pytest.fixture
def backends(devices):
    """The host, and both kinds of code on the best driver."""
    return [on_host] * (not is_simulated(devices)) + devices[:2]
