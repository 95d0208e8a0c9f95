"""A recording: lowered commands, with all that is needed to issue them in any run that passes their guards.

Every batch comes from a recording, the first run's too. A recording owns no device memory. Each run takes blocks for it
from the allocator, which keeps the last run's spare, so runs in flight together each have their own and `memory=` needs
no special case.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.costs.keys import size_of
from taskgraph.graph.arguments import pick
from taskgraph.graph.regions import address_of
from taskgraph.offload.lowering.binding import FRESH, NUMBER, Call
from taskgraph.offload.lowering.coherence import Coherence
from taskgraph.offload.lowering.draft import Slot
from taskgraph.offload.lowering.lower import Lowering
from taskgraph.offload.memory.allocator import Block, release
from taskgraph.offload.memory.directory import Directory, LastWriter, Replica
from taskgraph.offload.memory.frames import root_of
from taskgraph.offload.memory.holds import resident_cover
from taskgraph.offload.replay.guards import ArgumentGuards, ReplicaGuard
from taskgraph.offload.replay.slices import SLICE_SECONDS, UNKNOWN_SECONDS, Slice, boundaries, make_slices
from taskgraph.offload.run import Execution
from taskgraph.placement.learning import Learner
from taskgraph.placement.sites import Device

_COPY_SECONDS_PER_BYTE = 2e-10
_NO_SHIFT = array("q", [0])


class Instance(NamedTuple):
    """What one run brings to a recording."""

    arrays: list[Any]  # by anchor; None for 0, and for private values that need no host array
    shifts: "array[int]"  # by anchor
    numbers: dict[int, Any]  # by task: the arguments of calls that take the run's numbers
    replicas: list[Replica]  # of the recording's `live_in`
    roots: list[Any]  # the arrays that those are downloaded to, alive
    blocks: list[Block]  # each is held once


class Recording:
    """Transfers alone, as for a gate or a fetch. `TaskRecording` has kernels too."""

    device: Device  # that runs its tasks, or that it makes room on
    tasks: Sequence[int] = ()
    ends: Sequence[int] = ()  # by task: the node that finishes it
    fused: Mapping[int, tuple[int, ...]] = {}  # the tasks of each fused call, by the last of them

    def __init__(self, coherence: Coherence, movable: Iterable[int] = ()) -> None:
        draft = coherence.draft
        self.nodes, self.slots, self.buffers = draft.nodes, draft.slots, list(draft.buffers)
        self.evictions, self.spills = coherence.evictions, coherence.spills
        self.live_in = [slot for slot in draft.slots if slot.replica is not None]
        self.changed: list[tuple[int, Slot]] = []  # by place in `live_in`
        self.rewritten: list[tuple[int, LastWriter | None]] = []  # replicas that change only their author
        for at, slot in enumerate(self.live_in):
            assert slot.replica is not None
            if slot.author is slot.replica.author:
                slot.author = None  # whoever it is in a later run
            if (slot.valid, slot.dirty) != slot.replica.state:
                self.changed.append((at, slot))
            elif slot.author is not None:
                self.rewritten.append((at, slot.author))
        lasting = [slot for slot in draft.slots if slot.root is not None and slot.replica is None and not slot.private]
        self.created = [slot for slot in lasting if slot.valid or slot.last_download]
        self.has_downloads = any(slot.last_download for slot in (*self.live_in, *self.created))
        self._replicas = ReplicaGuard(list(coherence.queries), self.live_in, set(movable))
        self.repeatable = coherence.repeatable and self._replicas.is_possible
        places = {slot: at for at, slot in enumerate(self.live_in)}
        self._sources = [(slot, places.get(slot, -1)) for slot in draft.first_owners]  # of the blocks
        self._downloaded = [at for at, slot in enumerate(self.live_in) if slot.last_download]
        self.devices = list({slot.device: None for slot in draft.slots} | {node.device: None for node in self.nodes})
        traffic, counts = Counter[Any](), Counter[Any]()
        for node in self.nodes:
            if node.nbytes:
                traffic[node.device, node.kind] += node.nbytes
                counts[node.device, node.kind] += 1
        self.traffic = [(device, kind, counts[device, kind], nbytes) for (device, kind), nbytes in traffic.items()]
        self.seconds = [node.nbytes * _COPY_SECONDS_PER_BYTE for node in self.nodes]  # expected
        self.slices: list[Slice] = []
        self.is_stale = False  # `seconds` have been measured since the slices were cut
        self.plays = 0
        self._tables: tuple[list[Block], Any] = [], None  # the last run's blocks are only a cache key
        self._awaited: Any = ()
        self._taped: list[bool] = []
        self._first = Instance(
            [None],
            _NO_SHIFT,
            {},
            [slot.replica for slot in self.live_in if slot.replica],
            [slot.root for slot in self.slots],
            draft.blocks,
        )

    def __str__(self) -> str:
        return "\n".join(f"{number:3} {node}" for number, node in enumerate(self.nodes))

    def first_instance(self, variable: Iterable[int] = ()) -> Instance:
        """Call once, straight after lowering. The nodes in `variable` take a run's numbers, so they can't be taped."""
        self._taped = [
            (recorder := node.device.executor._recorder) is not None and recorder.takes(node.command)
            for node in self.nodes
        ]
        for number in variable:
            self._taped[number] = False
        self.reslice()
        instance = self._first
        del self._first
        for slot in self.slots:  # a recording keeps no run's arrays alive
            if slot.anchor or slot.replica is not None:
                slot.replica = slot.root = None
        return instance

    def reslice(self) -> None:
        """Makes the slices, unless those that it has still suit `seconds`."""
        self.is_stale = False
        bounds = boundaries(self.nodes, self.seconds, self._taped, self._awaited)
        if self.slices:
            for piece in self.slices:
                piece.seconds = sum(self.seconds[piece.first : piece.last])
            longest = max([piece.seconds for piece in self.slices if len(piece.tasks) > 1], default=0)
            if longest < 2 * SLICE_SECONDS and 2 * (len(bounds) - 1) > len(self.slices):
                return
        self.slices = make_slices(self.nodes, bounds, self.seconds, self._taped, self.ends)

    def instance(self, directory: Directory, execution: Any = None) -> Instance | None:
        """None if a guard fails, or if there is no room."""
        return self._complete(directory, [None], _NO_SHIFT, {})

    def tables(self, blocks: list[Block]) -> tuple[list[Any], dict[Any, Any]]:
        """The commands' buffers; and, by device, the same as its recorder takes them."""
        if blocks != self._tables[0] or self._tables[1] is None:
            owners = [self._sources[block][0].device for block, _, _ in self.buffers]
            buffers = [
                device.executor._window(blocks[block].buffer, offset, nbytes) if nbytes else blocks[block].buffer
                for device, (block, offset, nbytes) in zip(owners, self.buffers, strict=True)
            ]
            taped = {
                device: recorder.table(
                    [x if owner is device else None for x, owner in zip(buffers, owners, strict=True)]
                )
                for device in self.devices
                if (recorder := device.executor._recorder) is not None
            }
            self._tables = blocks, (buffers, taped)
        return self._tables[1]  # type: ignore[no-any-return]

    def root(self, slot: Slot, arrays: list[Any]) -> NDArray[Any]:
        """The host array behind a slot that the batch creates."""
        return root_of(arrays[slot.anchor]) if slot.anchor else slot.root  # type: ignore[return-value]

    def _complete(self, directory: Directory, arrays: list[Any], shifts: Any, numbers: Any) -> Instance | None:
        directory.reap()
        replicas = self._replicas.check(directory, shifts)
        if replicas is None:
            return None
        roots = [replicas[at].root() for at in self._downloaded]
        if roots and any(root is None for root in roots):
            return None
        blocks: list[Any] = []
        try:
            for slot, at in self._sources:
                if at >= 0:
                    block: Any = replicas[at].block
                    block.refcount += 1
                elif slot.borrowed:
                    frame, root = slot.frame.moved(shifts[slot.anchor]), self.root(slot, arrays)
                    block = directory.allocators[slot.device].borrow(frame, root, slot.writable)
                    if block is None:
                        raise MemoryError
                else:
                    block = directory.allocators[slot.device].take(slot.frame.nbytes or 1)
                blocks.append(block)
        except Exception:  # lowering meets it again, and makes room or fails the right task
            release(blocks)
            return None
        return Instance(arrays, shifts, numbers, replicas, roots, blocks)


class TaskRecording(Recording):
    def __init__(self, lowering: Lowering, constants: Sequence[NDArray[Any]], learner: Learner) -> None:
        lifetimes, anchors, plan = lowering.lifetimes, lowering.anchors, lowering.execution.plan
        super().__init__(lowering.coherence, set(range(1, len(anchors))) - lifetimes.fixed)
        self.tasks, self.ends, self.device = lowering.tasks, lowering.ends, lowering.device
        self.names, self._awaited = lowering.names, lifetimes.exits
        for slot in (*self.live_in, *self.created):
            if slot.author is not None and slot.author.names is self.names:
                self.names[slot.author.task] = plan.name(slot.author.task)
        execution, captured = lowering.execution, [slot for slot in self.created if not slot.anchor]
        self.is_whole = len(self.tasks) + len(plan.inputs) == plan.size
        self.keeps_captured = bool(captured)
        # A steady recording leaves the directory as it found it, so a loop can play it again at once.
        self.is_steady = not self.changed and all(slot.anchor in lowering.fresh for slot in self.created)
        stays = [s for s in self.created if s.dirty or resident_cover(execution.holds, s.frame.region)]
        # With no new replica that would outlast its run, the recording can be played without a batch.
        self.leaves_nothing = not stays and all(slot.valid for _, slot in self.changed)
        self.downloads_wanted = execution.wanted in lowering.on_host
        self.guards = ArgumentGuards(lowering, constants)
        self._first = self._first._replace(
            arrays=[anchor and anchor.array for anchor in anchors], shifts=_NO_SHIFT * len(anchors)
        )
        self._note_values(lowering)
        self._note_kernels(lowering, learner)

    def _note_values(self, lowering: Lowering) -> None:
        """Works out which host arrays a later run must allocate, and how the tasks' values are made from them."""
        lifetimes, anchors, calls = lowering.lifetimes, lowering.anchors, lowering.calls
        self._given = [anchor.array if anchor and anchor.kind == NUMBER else None for anchor in anchors]
        self._fresh = {
            number: (anchor.array.shape, anchor.array.dtype, anchor.address)
            for number, anchor in enumerate(anchors)
            if number and anchor.kind == FRESH
        }
        on_host = {slot.anchor for slot in self.slots if slot.last_download or slot.borrowed} | lifetimes.kept
        self._allocated = [number for number in self._fresh if number not in lifetimes.private or number in on_host]
        self._values = {call.task: _value_recipe(call) for call in calls}
        visible = [(call.task, call.value, self._values[call.task]) for call in lifetimes.visible]
        varying = {task for task, _, parts in visible for anchor, _ in parts if anchor}
        self._fixed_values = [(task, value) for task, value, _ in visible if task not in varying]
        self._run_values = [(task, parts) for task, _, parts in visible if task in varying]

    def _note_kernels(self, lowering: Lowering, learner: Learner) -> None:
        """Works out which launches are each task's, and groups the calls that cost the same."""
        calls = lowering.calls
        self.positions = {
            node: positions for node, (call, positions) in lowering.launches.items() if calls[call].rebinds
        }
        places = {task: place for place, task in enumerate(self.tasks)}
        self.kernel_nodes = np.zeros((len(self.tasks), 2), np.int64)  # by task: its first and last launch
        self.classes: dict[Any, tuple[Any, Any, float, list[int]]] = {}  # by signature: op, size, seconds and places
        bounds: dict[int, list[int]] = {}
        for node, (index, _) in lowering.launches.items():
            call = calls[index]
            known = self.classes.get(call.signature)
            if known is None:
                size = size_of(call.op, call.arguments)
                estimate = learner.estimate(call.op, size, self.device)
                seconds = estimate.seconds if estimate and estimate.samples else UNKNOWN_SECONDS
                known = self.classes[call.signature] = call.op, size, seconds, []
            if call.task in bounds:
                bounds[call.task][1] = node
            else:
                bounds[call.task], self.seconds[node] = [node, node], known[2]
                known[3].extend(() if call.members else (places[call.task],))  # a fused call's time is no task's cost
        self.fused = {call.task: tuple([each.task for each in call.members]) for call in calls if call.members}
        bounds |= {task: bounds[last] for last, group in self.fused.items() for task in group}
        self.kernel_nodes[[places[task] for task in bounds]] = list(bounds.values())

    def first_instance(self, variable: Iterable[int] = ()) -> Instance:
        return super().first_instance(self.positions)

    def instance(self, directory: Directory, execution: Any = None) -> Instance | None:
        arrays, shifts, numbers = self._given.copy(), _NO_SHIFT * len(self._given), dict[int, Any]()
        if not self.guards.check(execution, arrays, shifts, numbers):
            return None
        if self._allocated:
            self._allocate(self._allocated, arrays, shifts)
        return self._complete(directory, arrays, shifts, numbers)

    def set_values(self, execution: Execution, arrays: list[Any]) -> None:
        """Sets the values of the tasks that something outside the batch may look at."""
        values = execution.values
        for task, value in self._fixed_values:
            values[task] = value
        for task, parts in self._run_values:
            values[task] = _value(parts, arrays)

    def materialize(self, execution: Execution, instance: Instance, finished: Iterable[int]) -> None:
        """After a failure, gives the private values host arrays, since their other users now run apart."""
        self._allocate([n for n in self._fresh if instance.arrays[n] is None], instance.arrays, instance.shifts)
        for task in self._values:
            self.names[task] = execution.plan.name(task)
        for task in finished:
            if task in self._values and execution.uses[task] > 0:
                execution.values[task] = _value(self._values[task], instance.arrays)

    def _allocate(self, numbers: list[int], arrays: list[Any], shifts: Any) -> None:
        for number in numbers:
            shape, dtype, address = self._fresh[number]
            arrays[number] = made = np.empty(shape, dtype)
            shifts[number] = address_of(made) - address


def _value_recipe(call: Call) -> list[tuple[int, Any]]:
    """For each array of a call's value: its anchor and keys, or 0 and the captured array itself."""
    return [call.origins[at] if call.origins[at][0] else (0, call.arguments[at]) for at in call.op.value_positions]


def _value(parts: list[tuple[int, Any]], arrays: list[Any]) -> Any:
    found = [(pick(arrays[anchor], rest) if rest else arrays[anchor]) if anchor else rest for anchor, rest in parts]
    return found[0] if len(found) == 1 else tuple(found) or None


class Recordings:
    """The few recordings of one piece of work, the most lately used first."""

    MOST = 8

    def __init__(self) -> None:
        self.kept: list[Any] = []

    def find(self, directory: Directory, execution: Execution | None = None) -> tuple[Any, Instance] | None:
        kept = self.kept
        for recording in kept:
            instance = recording.instance(directory, execution)
            if instance is not None:
                if recording is not kept[0]:
                    kept.remove(recording)
                    kept.insert(0, recording)
                return recording, instance
        return None

    def add(self, recording: Recording) -> None:
        self.kept = [recording, *self.kept[: self.MOST - 1]]
