"""The commands that make bytes valid where they are needed. This is the coherence protocol.

Missing bytes come by the cheapest way that is safe: from another buffer of the same device, from a device that this one
reaches, or from the host once any modified copy has come home. Only the bytes that are missing move, unless a replica
travels whole: one whose frame isn't ordered, one that borrows the host's memory, or one on an executor with no windows.

Nothing here changes the directory: replicas are copied into the draft's slots as they are first met. Only failures
(`recovery`) and the ends of runs (`residency`) change a replica's state without going through here.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any

from numpy.typing import NDArray

from taskgraph.device import DeviceArray, Patch
from taskgraph.device.commands import Copy, Download, HostArray, PeerCopy, Publish, Upload
from taskgraph.graph.regions import Region
from taskgraph.offload.lowering.draft import PIPELINE_TASKS, Draft, Node, NoRoom, Numbers, Slot
from taskgraph.offload.memory.directory import Directory, LastWriter, RegionMap, Replica
from taskgraph.offload.memory.frames import BYTE, HOST, Frame, Place, Rectangle, dense_place, is_dense, rectangles
from taskgraph.offload.memory.ranges import Ranges, covers, intersect, size, subtract, union
from taskgraph.placement.sites import Device

# When a replica will next be read, given the clock, its frame, and whether it is modified.
NextUse = Callable[[int, Frame, bool], tuple[int, int]]
Box = tuple[int, int, int]

_MOST_PIECES = 64  # of an upload. Beyond it, one large copy beats many small ones
_MOST_SHARED_SOURCES = 8
_EVICTION_SAMPLE = 48


class Coherence:
    def __init__(
        self, directory: Directory, groups: Sequence[int] = (0,), unseen: Container[int] = (), next_use: Any = None
    ) -> None:
        """`groups` is by anchor: the memory of different groups never overlaps. `unseen` anchors are new memory, which
        no replica can hold yet."""
        self.draft = Draft(directory.allocators)
        self.queries: dict[tuple[int, Region], None] = {}  # all that was asked of the directory, by anchor
        self.repeatable = True  # the commands depend on nothing but the answers
        self.evictions = self.spills = 0
        self.piecewise = True  # false to make each replica with one upload, which needs the least room
        self.undownloadable: Container[Replica] = ()  # replicas whose download has just failed
        self._directory, self._groups, self._unseen = directory, groups, unseen
        self._next_use: NextUse = next_use
        self._maps: defaultdict[int, RegionMap[Slot]] = defaultdict(RegionMap)
        self._adopted: dict[Replica, Slot] = {}

    def overlapping(self, frame: Frame, anchor: int) -> list[Slot]:
        """The replicas that overlap a frame, with those that were dropped."""
        if anchor not in self._unseen and (anchor, frame.region) not in self.queries:
            self.queries[anchor, frame.region] = None
            for replica in self._directory.overlapping(frame.region):
                self._adopt(replica, anchor)
        return self._maps[self._groups[anchor]].overlapping(frame.region)

    def has_replicas(self, anchor: int) -> bool:
        return anchor in self._maps

    def replicas_of(self, anchor: int) -> list[Slot]:
        return [slot for slots in self._maps[anchor].filed.values() for slot in slots]

    def create(self, device: Device, frame: Frame, anchor: int, root: NDArray[Any], for_kernel: bool) -> Slot:
        """A replica with no valid byte."""
        slot = self._with_block(self.draft.new_slot(device, frame, anchor, root), for_kernel)
        slot.divisible = frame.ordered and device.executor._window_alignment > 0
        self.draft.evictable[device][slot] = None
        self._file(slot, anchor)
        return slot

    def borrow(self, device: Device, frame: Frame, anchor: int, root: NDArray[Any], writable: bool) -> Slot | None:
        """A replica that is the host's own memory, or None if that isn't current or can't be used."""
        near = self.overlapping(frame, anchor)
        if any(slot.dirty for slot in near):
            return None
        block = self._directory.allocators[device].borrow(frame, root, writable)
        if block is None:
            return None
        slot = self.draft.new_slot(device, frame, anchor, root)
        self.draft.attach(slot, block)
        slot.valid, slot.writers = frame.ranges, _downloads(near)
        self._file(slot, anchor)
        return slot

    def scratch(self, device: Device, frame: Frame) -> Slot:
        """A buffer for the current task alone, which must `draft.free` it."""
        return self._with_block(self.draft.new_slot(device, frame), for_kernel=True)

    def fill(self, slot: Slot, frame: Frame, anchor: int) -> None:
        """Makes a replica valid under a frame."""
        missing = subtract(frame.ranges if slot.divisible else slot.frame.ranges, slot.valid)
        if not missing:
            return
        near, device, wanted = self.overlapping(frame, anchor), slot.device, missing
        if near == [slot]:
            self._upload(slot, missing, slot.last_download)
            slot.valid = union(slot.valid, missing)
            return
        for other in near if self.piecewise else ():
            if other.dirty and other.frame.matches(slot.frame) and self._reaches(slot, other, missing):
                self._copy_from_peer(other, slot, Rectangle(*_all_of(slot)))
                slot.valid = slot.frame.ranges
                return
        if self.piecewise and slot.frame.ordered and device.info.copies_within:
            sources = [other for other in near if other is not slot and other.valid and other.frame.ordered]
            shared = [other for other in sources if other.device is device and not other.dirty]
            for other in [other for other in sources if other.dirty] + shared[:_MOST_SHARED_SOURCES]:
                missing = subtract(missing, self._copy_what_it_has(other, slot, missing))
        if missing:
            for other in near:
                if other is not slot and other.dirty and (part := intersect(other.dirty, missing)):
                    self.download(other, part)
            if len(missing) > 2 * _MOST_PIECES and missing != wanted and not any(other.dirty for other in near):
                missing = wanted
            self._upload(slot, missing, _downloads(near))
        slot.valid = union(slot.valid, wanted)

    def fill_scratch(self, scratch: Slot, source: Slot, anchor: int) -> None:
        """Gathers the scratch buffer's frame from a replica that has all of it."""
        frame = scratch.frame
        if scratch.device.info.copies_within and (frame.ordered or frame.matches(source.frame)):
            self.copy(source, scratch, frame.ranges)
        else:
            self.write_back(frame, anchor)
            scratch.anchor = anchor
            self._upload(scratch, frame.ranges, _downloads(self.overlapping(frame, anchor)))

    def copy(self, source: Slot, target: Slot, ranges: Ranges) -> None:
        is_whole = source.frame.matches(target.frame) and ranges == target.frame.ranges
        for rectangle in [Rectangle(*_all_of(target))] if is_whole else rectangles(ranges, source.frame, target.frame):
            self._copy(source, rectangle.source, target, rectangle.target, rectangle.box)

    def write_back(self, frame: Frame, anchor: int = 0) -> None:
        for slot in self.overlapping(frame, anchor):
            if slot.dirty and (part := intersect(slot.dirty, frame.ranges)):
                self.download(slot, part)

    def download(self, slot: Slot, ranges: Ranges) -> None:
        """Copies some of a replica's modified bytes to the host."""
        if slot.replica in self.undownloadable:
            return
        draft, first = self.draft, len(self.draft.nodes)
        after = _downloads(
            [other for group in slot.groups for other in self._maps[group].overlapping(slot.frame.region)]
        )
        if not slot.divisible or ranges == slot.frame.ranges:
            ranges, host, whole = (
                slot.dirty,
                _host_array(slot),
                DeviceArray(draft.buffer(slot), *slot.frame.shape_and_dtype),
            )
            if slot.borrowed:
                draft.emit(Publish(whole, host), slot.device, "publish", 0, [slot], (), after)
            else:
                draft.emit(Download(whole, 0, host), slot.device, "d2h", slot.frame.nbytes, [slot], (), after)
        else:
            for rectangle in rectangles(ranges, slot.frame, HOST):
                self._transfer(slot, rectangle.source, rectangle.target, rectangle.box, after, upwards=False)
        for number in range(first, len(draft.nodes)):
            draft.nodes[number].slot = slot.number
        draft.nodes[-1].after += range(first, len(draft.nodes) - 1)  # the last piece stands for them all
        draft.note_change(slot, draft.nodes[-1])
        slot.dirty, slot.last_download = subtract(slot.dirty, ranges), slot.change

    def prepare_write(self, frame: Frame, anchor: int, backing: Slot | None) -> list[Slot]:
        """Writing a frame invalidates the other replicas there, which this returns. One that can't be invalidated in
        part would lose its modified bytes beside the frame, so those are downloaded first."""
        others = [slot for slot in self.overlapping(frame, anchor) if slot is not backing]
        for slot in others:
            if not slot.dirty or slot.frame.layout == frame.layout:
                continue
            if not (frame.exact and (slot.divisible or covers(frame.ranges, slot.dirty))):
                self.download(slot, intersect(slot.dirty, frame.ranges) or slot.dirty)
        return others

    def written(self, slot: Slot, frame: Frame, others: list[Slot], author: LastWriter) -> None:
        """The newest node has written a frame into a replica."""
        node = self.draft.nodes[-1]
        for other in others:
            if other.dirty and intersect(other.dirty, frame.ranges):
                self.draft.note_change(other, node)
            self.invalidate(other, frame)
        if not slot.valid:
            slot.valid = slot.dirty = frame.ranges
        elif not covers(slot.dirty, frame.ranges):
            slot.valid, slot.dirty = union(slot.valid, frame.ranges), union(slot.dirty, frame.ranges)
        slot.author = author

    def invalidate(self, slot: Slot, frame: Frame) -> None:
        if slot.replica in self.undownloadable:
            return
        slot.dirty = subtract(slot.dirty, frame.ranges)
        slot.valid = subtract(slot.valid, frame.ranges) if slot.divisible else ()
        if not slot.valid:
            self.draft.free(slot)

    def evict(self, device: Device, nbytes: int) -> None:
        """Frees at least this much, or all that there is, once the commands have ended."""
        while nbytes > 0 and (victim := self._victim(device, 0)) is not None:
            self._evict(victim)
            nbytes -= victim.frame.nbytes

    def drop(self, replica: Replica) -> None:
        if (slot := self._adopt(replica, 0)) is not None:
            self._evict(slot)

    def _adopt(self, replica: Replica, anchor: int) -> Slot | None:
        slot = self._adopted.get(replica)
        if slot is None:
            root = replica.root()
            if root is None:  # its array has just died
                self.repeatable = False
                return None
            slot = self._adopted[replica] = self.draft.new_slot(replica.device, replica.frame, anchor, root)
            slot.replica, (slot.valid, slot.dirty), slot.author = replica, replica.state, replica.author
            if replica.block is not None:
                replica.block.refcount += 1
                self.draft.attach(slot, replica.block)
            if slot.owns_block and not slot.borrowed:
                slot.divisible = replica.frame.ordered and replica.device.executor._window_alignment > 0
                self.draft.evictable[replica.device][slot] = None
        if self._groups[anchor] not in slot.groups:
            self.repeatable &= not slot.groups
            self._file(slot, anchor)
        return slot

    def _file(self, slot: Slot, anchor: int) -> None:
        slot.groups += (self._groups[anchor],)
        self._maps[self._groups[anchor]].add(slot.frame.region, slot)

    def _with_block(self, slot: Slot, for_kernel: bool) -> Slot:
        if not self.draft.find_block(slot, for_kernel):
            victim = self._victim(slot.device, slot.frame.nbytes)
            # A block of another size has to go back to the driver, which can't happen while the batch runs.
            if victim is None or victim.frame.nbytes != slot.frame.nbytes:
                raise NoRoom
            self._evict(victim)
            self.draft.find_block(slot, for_kernel)
        slot.used = self.draft.clock
        return slot

    def _victim(self, device: Device, nbytes: int) -> Slot | None:
        others = (replica for replica in self._directory.on[device] if replica not in self._adopted)
        for replica in [*itertools.islice(others, _EVICTION_SAMPLE)]:
            self._adopt(replica, 0)
            self.repeatable = False  # no guard looks for it
        clock = self.draft.clock

        def eviction_rank(slot: Slot) -> tuple[Any, ...]:
            next_use = self._next_use(clock, slot.frame, bool(slot.dirty))
            return clock - slot.used >= PIPELINE_TASKS, next_use, slot.frame.nbytes == nbytes, not slot.dirty

        ranked = sorted(self.draft.eviction_candidates(device, _EVICTION_SAMPLE), key=eviction_rank, reverse=True)
        passed_over = 0
        for slot in ranked:  # one of the right size wins, unless better ones could make the room between them
            if slot.frame.nbytes == nbytes:
                return slot
            passed_over += slot.frame.nbytes
            if passed_over >= nbytes:
                break
        return ranked[0] if ranked else None

    def _evict(self, slot: Slot) -> None:
        self.evictions += 1
        if slot.dirty:
            self.spills += 1
            self.download(slot, slot.dirty)
        slot.valid = ()
        self.draft.free(slot)

    def _upload(self, slot: Slot, ranges: Ranges, after: Numbers) -> None:
        if ranges == slot.frame.ranges:
            whole = DeviceArray(self.draft.buffer(slot), *slot.frame.shape_and_dtype)
            self.draft.emit(
                Upload(_host_array(slot), whole, 0), slot.device, "h2d", slot.frame.nbytes, (), [slot], after
            )
        else:
            for rectangle in rectangles(ranges, slot.frame, HOST):
                self._transfer(slot, rectangle.source, rectangle.target, rectangle.box, after, upwards=True)

    def _transfer(self, slot: Slot, place: Place, at: Place, box: Box, after: Numbers, upwards: bool) -> None:
        """Moves one box between a replica and the host, where it lies `at`. Transfers are dense on the device's side,
        so a box with gaps is staged there, or goes row by row if there is no room."""
        draft, device, (width, rows, slices) = self.draft, slot.device, box
        stage = slot
        if not (slot.divisible and is_dense(place, box)):
            stage = draft.new_slot(device, Frame.between(0, width * rows * slices))
            if not draft.find_block(stage, for_kernel=False):
                if not slot.divisible:
                    raise NoRoom
                for z, y in itertools.product(range(slices), range(rows)):
                    here, there = ((start + y * pitch + z * plane, width, width) for start, pitch, plane in (place, at))
                    self._transfer(slot, here, there, (width, 1, 1), after, upwards)
                return
        host = HostArray(slot.anchor, at[0], (slices, rows, width), (at[2], at[1], 1), BYTE, is_dense(at, box))
        array, offset = DeviceArray(draft.buffer(stage), host.shape, BYTE), place[0] if stage is slot else 0
        if upwards:
            draft.emit(Upload(host, array, offset), device, "h2d", array.size, (), [stage], after)
        if stage is not slot:
            ends = (stage, dense_place(box)), (slot, place)
            self._copy(*ends[not upwards], *ends[upwards], box)
        if not upwards:
            draft.emit(Download(array, offset, host), device, "d2h", array.size, [stage], (), after)
        if stage is not slot:
            draft.free(stage)

    def _copy(self, source: Slot, there: Place, target: Slot, here: Place, box: Box) -> Node:
        draft, nbytes = self.draft, box[0] * box[1] * box[2]
        command = Copy(Patch(draft.buffer(source), *there), Patch(draft.buffer(target), *here), box)
        return draft.emit(command, target.device, "local", nbytes, [source], [target])

    def _copy_what_it_has(self, source: Slot, target: Slot, missing: Ranges) -> Ranges:
        if source.device is target.device:
            if part := intersect(source.valid, missing):
                self.copy(source, target, part)
            return part
        part = intersect(source.dirty, missing)
        if not (part and source.divisible and target.divisible and target.device.reaches(source.device)):
            return ()
        source.used = self.draft.clock
        boxes = rectangles(part, source.frame, target.frame)
        return part if all(self._copy_from_peer(source, target, rectangle) for rectangle in boxes) else ()

    def _reaches(self, target: Slot, source: Slot, missing: Ranges) -> bool:
        """Whether one copy from another device can fill all of a replica."""
        is_whole = size(missing) == size(target.frame.ranges) and source.valid == source.frame.ranges
        return is_whole and target.device.reaches(source.device)

    def _copy_from_peer(self, source: Slot, target: Slot, rectangle: Rectangle) -> bool:
        """A copy between devices is dense on both sides, so a box with gaps is staged. False if there is no room."""
        draft, box = self.draft, rectangle.box
        out, into = (
            slot if is_dense(place, box) else draft.new_slot(slot.device, Frame.between(0, rectangle.nbytes))
            for slot, place in ((source, rectangle.source), (target, rectangle.target))
        )
        if not all(draft.find_block(stage, for_kernel=False) for stage in {out, into} - {source, target}):
            return False
        if out is not source:
            self._copy(source, rectangle.source, out, dense_place(box), box)
        form = target.frame.shape_and_dtype if rectangle.nbytes == target.frame.nbytes else ((rectangle.nbytes,), BYTE)
        command = PeerCopy(
            source.device.executor,
            DeviceArray(draft.buffer(out), *form),
            rectangle.source[0] if out is source else 0,
            DeviceArray(draft.buffer(into), *form),
            rectangle.target[0] if into is target else 0,
        )
        draft.emit(command, target.device, "d2d", rectangle.nbytes, [out], [into])
        if into is not target:
            self._copy(into, dense_place(box), target, rectangle.target, box)
        for stage in {out, into} - {source, target}:
            draft.free(stage)
        return True


def _downloads(slots: list[Slot]) -> Numbers:
    """The downloads that must end before the host's bytes under these replicas are used."""
    return tuple([number for slot in slots for number in slot.last_download])


def _host_array(slot: Slot) -> HostArray:
    return HostArray(slot.anchor, *slot.frame.layout, slot.frame.linear)


def _all_of(slot: Slot) -> tuple[Place, Place, Box]:
    box = slot.frame.nbytes, 1, 1
    return dense_place(box), dense_place(box), box
