"""A batch: one recording being issued for one run.

Starting a batch moves the directory to the state that its commands will leave, so later batches are lowered as if it
had ended. A later batch that meets one of its replicas waits for just the commands that concern that replica.
"""

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

from taskgraph.device import Job
from taskgraph.offload.lowering.draft import READS, WRITES, Slot
from taskgraph.offload.memory.allocator import release
from taskgraph.offload.memory.directory import Directory, LastWriter, Replica
from taskgraph.offload.replay.guards import moved
from taskgraph.offload.replay.recording import Instance, Recording
from taskgraph.offload.run import RunState
from taskgraph.offload.segments import Segment


class Batch:
    segment: Segment | None = None  # that its tasks are part of
    position = 0  # of its first task there
    task = -1  # that its transfers are for, if it has no tasks
    authors: Mapping[int, LastWriter | None] = MappingProxyType({})  # by slot: those of what the transfers bring home
    stoppable = True  # it ends early if its run is stopped
    was_chosen = False  # its one task was placed here in this run
    timed = measured = False  # its times are read; they count as costs
    times: Any = None  # by node, if it is timed: start, end, and the nanoseconds that count as its cost
    halted = False  # no more is issued, after a failure or a cancel
    revoked = False  # none of it was issued, since a batch that it built on was halted
    passes = 1  # how many times its commands are played
    issued = 0  # how many slices have been

    def __init__(
        self, recording: Recording, instance: Instance, run: RunState | None, rank: Any, then: Callable[["Batch"], None]
    ) -> None:
        self.recording, self.instance, self.run, self.rank, self.then = recording, instance, run, rank, then
        if recording.is_stale:
            recording.reslice()
        self.slices = recording.slices
        self.ended = bytearray(len(recording.nodes))  # by node: whether it has ended well
        self.jobs: dict[int, Job] = {}  # in flight, by slice
        self.failures: dict[int, BaseException] = {}  # by node; not those that only followed a failure
        self.waits: list[tuple[Batch, int]] = []  # the nodes of other batches that must end before it starts
        self.replicas: dict[Replica, Slot] = dict(zip(instance.replicas, recording.live_in, strict=True))
        self.dropped: list[Replica] = []  # replicas that stay listed only while a batch uses them

    def __lt__(self, other: "Batch") -> bool:
        return self.rank < other.rank  # type: ignore[no-any-return]

    def follow(self, earlier: Iterable["Batch"]) -> None:
        for other in earlier:
            for replica in self.replicas.keys() & other.replicas.keys():
                mode, theirs = self.replicas[replica].mode, other.replicas[replica]
                nodes = theirs.last_download + (theirs.writers + theirs.change if mode >= READS else ())
                for node in nodes + theirs.readers if mode == WRITES else nodes:
                    if not other.ended[node]:
                        self.waits.append((other, node))

    def is_downloading(self, replica: Replica) -> bool:
        slot = self.replicas.get(replica)
        return slot is not None and not all(self.ended[node] for node in slot.last_download)

    def enter(self, directory: Directory) -> None:
        """Applies the recording's next state."""
        recording, (_, shifts, _, replicas, _, _) = self.recording, self.instance
        for at, slot in recording.changed:
            replica, state = replicas[at], moved((slot.valid, slot.dirty), shifts[slot.anchor])
            directory.set_state(replica, state, slot.author or replica.author)
            if not slot.valid:
                self.dropped.append(replica)
        for at, author in recording.rewritten:
            replicas[at].author = author
        for slot in recording.created:
            replica = self.make_replica(slot, directory)
            if slot.valid:
                directory.give_block(replica, self.instance.blocks[slot.block])
                directory.set_state(replica, moved((slot.valid, slot.dirty), shifts[slot.anchor]), slot.author)
            else:
                self.dropped.append(replica)

    def make_replica(self, slot: Slot, directory: Directory) -> Replica:
        shift = self.instance.shifts[slot.anchor]
        replica = Replica(slot.device, slot.frame.moved(shift) if shift else slot.frame)
        directory.add(replica, self.recording.root(slot, self.instance.arrays))
        self.replicas[replica] = slot
        return replica

    def leave(self, directory: Directory, others: Iterable["Batch"]) -> None:
        """Gives up the batch's blocks, once none of its jobs is in flight. A dropped replica stays listed until the
        last batch that uses it has left."""
        for replica in self.dropped:
            successor = next((other for other in others if replica in other.replicas), None)
            if successor is not None:
                successor.dropped.append(replica)
            elif replica.block is None:
                directory.remove(replica)
        release(self.instance.blocks)
