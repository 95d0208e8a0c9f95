"""Puts the directory right after a batch has stopped early, for a failure or a cancel.

The directory assumed that every command would end well. Those that did stand. The rest never ran, or failed, and no
command that follows one of them has run, so undoing them is only bookkeeping: each knows what was modified before it.
Batches that were waiting for such a command haven't begun, and are undone whole, to be lowered again.

A failed kernel may have written part of its outputs. If those held an earlier task's results, what it left is kept, as
on the CPU. Otherwise the host's bytes are still the truth.
"""

from collections.abc import Iterable

from taskgraph.core.state import DONE
from taskgraph.offload.issuing.batch import Batch
from taskgraph.offload.memory.directory import Directory, LastWriter
from taskgraph.offload.memory.ranges import Ranges, shifted
from taskgraph.offload.replay.recording import TaskRecording


def recover(halted: Batch, in_flight: Iterable[Batch], directory: Directory) -> list[Batch]:
    """Returns the halted batch, and after it those that are revoked."""
    undone = {halted: None}
    for batch in in_flight:
        if any(other in undone and not other.ended[node] for other, node in batch.waits):
            undone[batch], batch.revoked = None, True
    for batch in reversed(undone):
        _undo(batch, directory)
    return list(undone)


def _undo(batch: Batch, directory: Directory) -> None:
    recording, instance, ended = batch.recording, batch.instance, batch.ended
    before: dict[int, tuple[Ranges, LastWriter | None]] = {}  # by slot
    for slot in recording.slots:
        if slot.private and not all(ended[node] for node in slot.writers + slot.readers):
            before[slot.number] = slot.dirty, slot.author  # it was to die, but some of its users haven't run
    for number in reversed(range(len(ended))):
        for slot_number, dirty, author in reversed(recording.nodes[number].undo) if not ended[number] else ():
            before[slot_number] = dirty, author
    if isinstance(recording, TaskRecording) and batch.run is not None:
        execution = batch.run.execution
        for task in recording.tasks:
            if task < execution.plan.task_count and execution.progress[task] != DONE:
                execution.values[task] = None
        recording.materialize(
            execution, instance, [task for task in recording.tasks if execution.progress[task] == DONE]
        )

    replicas = {slot.number: replica for replica, slot in batch.replicas.items()}
    for number, (dirty, author) in before.items():
        slot, replica = recording.slots[number], replicas.get(number)
        if replica is None and dirty:
            replica = batch.make_replica(slot, directory)
        if replica is None or replica not in directory.listed:
            continue
        dirty = shifted(dirty, instance.shifts[slot.anchor])
        if dirty and replica.block is None:
            directory.give_block(replica, instance.blocks[slot.block])
        directory.set_state(replica, (replica.frame.ranges if dirty and not slot.divisible else dirty, dirty), author)
        batch.dropped.append(replica)
        for other in directory.overlapping(replica.frame.region) if dirty else ():
            if other is not replica:  # it may have been filled on the assumption that the host was up to date
                directory.forget_shared(other)
                batch.dropped.append(other)
