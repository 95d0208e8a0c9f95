import pytest

from executors.opencl.lane import Lane
from executors.opencl.queues import Queues
from taskgraph.testing import check_executor
from tests.executors.opencl.recording import Recording


def test_nothing_ever_waits_for_an_unflushed_queue(opencl, either_link, monkeypatch):
    recording = Recording(monkeypatch)
    check_executor(opencl, checks=["order", "graphs", "copies_within", "copies_from_peer", "borrowing"])
    assert recording.faults == set()
    assert recording.waits_across_queues > 50
    assert set(recording.calls) >= {"write_buffer", "read_buffer", "copy_buffer_rect", "nd_range_kernel"}


def without_flushes(self, command, lane):
    return [earlier.event for earlier in command.after if earlier.event is not None] or None


@pytest.mark.parametrize(
    ("owner", "name", "mistake", "fault"),
    [
        (Queues, "wait_list", without_flushes, "a queue waits for an unflushed one"),
        (Lane, "flush", lambda lane: None, "the host may wait for an unflushed queue"),
    ],
)
def test_the_recording_finds_a_missing_flush(opencl, device, monkeypatch, owner, name, mistake, fault):
    if "Portable" not in device.name:
        pytest.skip("only PoCL is known to run commands that were never flushed")
    recording = Recording(monkeypatch)
    monkeypatch.setattr(owner, name, mistake)
    check_executor(opencl, checks="order")
    assert fault in recording.faults
