import pytest

from tests.executors.opencl.rig import Rig


@pytest.fixture(scope="module")
def rig(opencl):
    with Rig(opencl()) as started:
        yield started


@pytest.fixture
def device(opencl):
    """The default device, as every executor of it sees it."""
    from executors.opencl.device import choose_device

    return choose_device(None)


@pytest.fixture(params=["shared memory", "card"])
def either_link(request, device, monkeypatch):
    """Copies take the paths of a card, through pinned memory, even where the device is a CPU; and the other way."""
    monkeypatch.setattr(device, "shares_memory", request.param == "shared memory")
