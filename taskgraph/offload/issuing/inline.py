"""Plays a brief recording on the spot, while nothing else is in flight.

A run of five small kernels takes the device less time than a trip through the queues and the scheduler takes the host.
So when a whole graph is one recorded tape, the thread that would wait for it plays the tape itself, and waits inside
the driver. A loop's passes follow one another the same way, a slice at a time, with `until=` tested in compiled code.
The recording, its guards and the tape are those of any other run, and a failure is handed to the scheduler as a batch.
"""

from array import array
from typing import NamedTuple

from taskgraph.device import Job
from taskgraph.graph.regions import address_of
from taskgraph.offload.issuing.accounting import count_one_play, is_measured
from taskgraph.offload.memory.allocator import release
from taskgraph.offload.memory.directory import Directory
from taskgraph.offload.replay.guards import moved
from taskgraph.offload.replay.recording import Instance, Recordings, TaskRecording
from taskgraph.offload.replay.slices import SLICE_SECONDS
from taskgraph.offload.run import Execution

STREAM_SECONDS = 0.002  # a stream's longer items are left to overlap with one another

_ENQUEUE_SECONDS = 3e-6
_NEVER = array("q", [0])
_ONCE = array("q", [1, 0, 0, _NEVER.buffer_info()[0]])


class Played(NamedTuple):
    recording: TaskRecording
    instance: Instance
    passes: int  # that ended well
    failure: Job | None


def play_once(recordings: Recordings, directory: Directory, execution: Execution, is_streamed: bool) -> Played | bool:
    """True if the graph has run, and False if it can't be played here. Otherwise it has failed part of the way."""
    latest = recordings.kept[0]
    if not _suits(latest, execution, is_streamed) or (found := recordings.find(directory, execution)) is None:
        return False
    recording, instance = found
    holds, fits = execution.holds, recording is latest or _suits(recording, execution, is_streamed)
    for replica in instance.replicas:  # no run will keep these replicas, so each must be resident
        fits = fits and replica.hold in holds and replica.hold.live
    if not fits:
        release(instance.blocks)
        return False
    device = recording.device
    table = recording.tables(instance.blocks)[1][device]
    passes, failure = device.executor._recorder.run(recording.slices[0].tape, table, instance.shifts, _ONCE)
    if failure is not None:
        return Played(recording, instance, passes, failure)
    for at, slot in recording.changed:
        replica = instance.replicas[at]
        directory.set_state(
            replica, moved((slot.valid, slot.dirty), instance.shifts[slot.anchor]), slot.author or replica.author
        )
    for at, author in recording.rewritten:
        instance.replicas[at].author = author
    recording.plays += 1
    recording.set_values(execution, instance.arrays)
    count_one_play(execution, recording, directory)
    release(instance.blocks)
    return True


def play_passes(recording: TaskRecording, instance: Instance, execution: Execution) -> Played | None:
    """As many of a loop's passes as make a slice; or None if they must go one by one."""
    if not (recording.is_steady and not recording.evictions and _is_one_tape(recording, execution)):
        return None
    piece = recording.slices[0]
    most = int(min(execution.passes_left, SLICE_SECONDS / (piece.seconds + _ENQUEUE_SECONDS * len(recording.nodes))))
    flag = 0, 0
    if execution.wanted >= 0:
        value = execution.until_array()
        if value is None or value.size != 1 or value.dtype.kind not in "biu" or not recording.downloads_wanted:
            return None
        flag = address_of(value), value.itemsize
    if most < 2:
        return None
    loop, table = array("q", [most, *flag, execution.stop_address]), recording.tables(instance.blocks)[1][piece.device]
    return Played(recording, instance, *piece.device.executor._recorder.run(piece.tape, table, instance.shifts, loop))


def _suits(recording: TaskRecording, execution: Execution, is_streamed: bool) -> bool:
    if is_streamed and (recording.keeps_captured or recording.slices[0].seconds > STREAM_SECONDS):
        return False
    return recording.leaves_nothing and not recording.evictions and _is_one_tape(recording, execution)


def _is_one_tape(recording: TaskRecording, execution: Execution) -> bool:
    """Whether one brief tape runs the whole graph, and nobody wants its commands' times or events."""
    slices = recording.slices
    if len(slices) != 1 or slices[0].tape is None or slices[0].seconds > 2 * SLICE_SECONDS or recording.is_stale:
        return False
    return recording.is_whole and not is_measured(recording.plays + 1) and not execution.is_watched
