"""Lowering: from bound calls and the directory, to commands and the directory's next state. It issues nothing.

For each call in turn, every argument gets a *backing*, which is the replica that its view lies in. What the call reads
is made valid there. The kernel takes the backing itself, or a *window* (a sub-buffer) in it. Any other view, such as a
column, is gathered into a scratch buffer and scattered back, at the cost of its own bytes.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from taskgraph.device import DeviceArray, DeviceView
from taskgraph.device.commands import Launch
from taskgraph.graph.regions import Region
from taskgraph.offload.lowering.binding import FRESH, NUMBER, Call, Operand, View
from taskgraph.offload.lowering.coherence import Coherence
from taskgraph.offload.lowering.draft import Slot
from taskgraph.offload.lowering.hulls import is_merged, is_worth_holding, plan_hulls
from taskgraph.offload.lowering.lifetimes import Lifetimes
from taskgraph.offload.memory.directory import Directory, LastWriter
from taskgraph.offload.memory.frames import Frame
from taskgraph.offload.memory.holds import resident_cover
from taskgraph.offload.memory.ranges import covers, intersect, union
from taskgraph.offload.run import Execution
from taskgraph.placement.sites import Device

LEAST_BORROWED_BYTES = 128 << 10  # copying less costs less than making a buffer of it does
_NOTHING = Frame.between(0, 1)


class Lowering:
    """`run` raises `NoRoom` if the device fills up; `index` is then the call that didn't fit."""

    def __init__(
        self,
        execution: Execution,
        tasks: Sequence[int],
        calls: list[Call],
        anchors: list[Any],
        device: Device,
        directory: Directory,
        minimal_memory: bool = False,
    ) -> None:
        """With `minimal_memory`, every view gets a buffer of its own, straight from the host."""
        self.execution, self.tasks, self.calls, self.anchors, self.device = execution, tasks, calls, anchors, device
        self.lifetimes = lifetimes = Lifetimes(execution, tasks, calls, anchors)
        self.index = 0
        self.names: dict[int, str] = {}  # filled by the recording, for the authors that outlast the batch
        self.ends: list[int] = []  # by task: the node that finishes it
        self.launches: dict[int, tuple[int, Sequence[int]]] = {}  # by node: its call, and its arguments' positions
        self._shares = device.executor._window_alignment > 0 and not minimal_memory  # whether views may share a buffer
        self._hulls = self._plan_hulls() if self._shares else {}
        groups = [0 if number in lifetimes.fixed else number for number in range(len(anchors))]
        unseen = {number for number, anchor in enumerate(anchors) if groups[number] and anchor.kind in (FRESH, NUMBER)}
        self.next_use = partial(lifetimes.next_use, self._hulls)
        self.coherence = Coherence(directory, groups, unseen, self.next_use)
        self.coherence.piecewise = not minimal_memory
        self.draft = self.coherence.draft
        self._groups, self.fresh = groups, unseen
        self.on_host: set[int] = set()  # the tasks whose values are on the host as the batch ends, if anyone asks
        self._deferred: dict[Slot, None] = {}  # hulls whose results are downloaded together, as the batch ends
        # Each with the kernel's argument, and the `takes_views` that the argument suits.
        self._backings: dict[View, tuple[Slot, Any, bool]] = {}

    def run(self, prefetched: Sequence[Frame] = ()) -> None:
        """`prefetched` are resident views that the host has fetched twice, and is sent unasked."""
        draft, last = self.draft, dict[int, int]()
        predecessors, joined, joins = self.execution.routing.segments.predecessors, list[int](), list[int]()
        users = defaultdict[int, list[int]](list)  # by anchor: the nodes that complete the calls that take it
        for task in self.tasks:
            joined += [last[other] for other in predecessors[task] if other in last]
            joins += (task,)
            if task != self.calls[self.index].task:  # a join, or a task fused into a later one, ends with that
                continue
            draft.task, draft.clock = task, self.index
            end = self._lower(self.calls[self.index], joined)
            for ended in joins:
                last[ended] = end
                self.ends += (end,)
            for operand in self.calls[self.index].operands:
                users[operand.view.anchor] += (end,)
            for anchor in self.lifetimes.deaths.get(self.index, ()):
                self._free_private(anchor, users[anchor])
            self.index += 1
            joined, joins = [], []
        for slot in self._deferred:
            self._download_early(slot, slot.frame)
        for slot, frame in itertools.product(draft.slots if prefetched else (), prefetched):
            if slot.divisible and slot.author is not None and slot.author.names is self.names and not slot.anchor:
                self._download_early(slot, frame)
        for call in [call for call in self.calls if call.task == self.execution.wanted]:
            views = [operand.view for operand in call.operands if operand.position in call.op.value_positions]
            if not any(slot.dirty for view in views for slot in self.coherence.overlapping(view.frame, view.anchor)):
                self.on_host.add(call.task)
        for slot in draft.slots:  # a loan keeps its array alive, which a task's value must not be
            if slot.borrowed and slot.owns_block and slot.anchor and slot.replica is None:
                self._download_early(slot, slot.frame)
                self.coherence.invalidate(slot, slot.frame)

    def _lower(self, call: Call, after: list[int]) -> int:
        """Adds one call's copies and launch, after the nodes in `after`. Returns the node that completes the call."""
        coherence, draft, lifetimes = self.coherence, self.draft, self.lifetimes
        takes_views = getattr(call.kernel, "takes_views", False)
        arguments, backings, scratches = list(call.arguments), dict[int, Slot](), list[Slot]()
        reads, writes, results = list[Slot](), list[Slot](), list[tuple[View, Slot, Slot, bool]]()
        for operand in call.operands:
            position, view, is_read, _ = operand
            if is_read and view.frame.nbytes:
                slot, arguments[position] = self._backing(operand, takes_views, False)
                backings[position] = slot
                if not covers(slot.valid, view.frame.ranges):
                    coherence.fill(slot, self._read_together(view, slot), view.anchor)
        for operand in call.operands:
            position, view, is_read, is_written = operand
            frame, place = view.frame, backings.get(position)
            if is_written and frame.nbytes:
                goes_to_host = lifetimes.goes_to_host(self.index, position, view, self.device)
                if place is None:
                    place, arguments[position] = self._output_backing(
                        call, operand, backings, takes_views, goes_to_host
                    )
                backing = place
            elif place is not None and len(backings) > 1 and _meets(call, operand, backings, place, writes=True):
                arguments[position] = None  # an operator reads its inputs before it writes
            if place is None or arguments[position] is None:
                scratch = coherence.scratch(self.device, frame if frame.nbytes else _NOTHING)
                if is_read and place is not None:
                    coherence.fill_scratch(scratch, place, view.anchor)
                place, arguments[position] = scratch, DeviceArray(draft.buffer(scratch), *frame.shape_and_dtype)
                scratches += (scratch,)
            if is_written and frame.nbytes:
                writes += (place,)
                results += ((view, backing, place, goes_to_host),)
            else:
                reads += (place,)

        others: list[list[Slot]] = []
        for view, backing, place, _ in results:
            near = coherence.prepare_write(view.frame, view.anchor, backing)
            others += (near,)
            # The kernel waits for all that its scatters will, so that no other failure can strand its results.
            for slot in near:
                after += slot.last_download + (slot.writers + slot.change if slot.dirty else ())
            if place is not backing:
                after += backing.writers + backing.readers
        first = self._launch(call, arguments, reads, writes, scratches, after)
        for view, backing, place, _ in results:
            if place is not backing:
                previous = len(draft.nodes) - 1
                coherence.copy(place, backing, view.frame.ranges)
                draft.nodes[previous + 1].after += (previous,)
        end = len(draft.nodes) - 1
        for node in draft.nodes[first + 1 :]:
            node.continues, node.waits = True, False
        for (view, backing, _, _), near in zip(results, others, strict=True):
            if end > first:  # the task is undone as a whole
                draft.note_change(backing, draft.nodes[end])
                backing.writers = (end,)
            coherence.written(backing, view.frame, near, LastWriter(self.names, call.task, view.frame.layout))
        for scratch in scratches:
            draft.free(scratch)
        for view, backing, _, goes_to_host in results:
            if not goes_to_host or view.anchor in lifetimes.private:
                continue
            if view in self._hulls and call.task not in lifetimes.exits and is_merged(view.frame.nbytes, self.device):
                self._deferred[backing] = None
            else:
                self._download_early(backing, view.frame)
        return end

    def _launch(
        self, call: Call, arguments: list[Any], reads: list[Slot], writes: list[Slot], scratches: list[Slot], after: Any
    ) -> int:
        """A prepared kernel may be several `stages`, with `temporaries` between them. Returns the first node."""
        draft, first = self.draft, len(self.draft.nodes)
        stages = getattr(call.kernel, "stages", None)
        if stages is None:
            self.launches[first] = self.index, range(len(arguments))
            draft.emit(Launch(call.kernel, arguments), self.device, "compute", 0, reads, writes, after)
            return first
        for shape, dtype in call.kernel.temporaries:
            array = DeviceArray(None, tuple(shape), np.dtype(dtype))
            scratch = self.coherence.scratch(self.device, Frame.between(0, array.nbytes or 1))
            arguments.append(array._replace(buffer=draft.buffer(scratch)))
            scratches.append(scratch)
            writes.append(scratch)
        first = len(draft.nodes)
        for kernel, positions in stages:
            self.launches[len(draft.nodes)] = self.index, positions
            command = Launch(kernel, [arguments[position] for position in positions])
            draft.emit(command, self.device, "compute", 0, reads, writes, after)
        return first

    def _output_backing(
        self, call: Call, operand: Operand, backings: dict[int, Slot], takes_views: bool, goes_to_host: bool
    ) -> tuple[Slot, Any]:
        view = operand.view
        slot, argument = self._backing(operand, takes_views, goes_to_host)
        if slot.valid and _meets(call, operand, backings, slot, writes=False):
            is_shared = slot.borrowed or not slot.frame.matches(view.frame)
            if is_shared and view.frame.ordered and self.device.info.copies_within:
                return slot, None
            slot = self.coherence.create(self.device, view.frame, view.anchor, view.root, for_kernel=True)
            slot.whole, argument = True, DeviceArray(self.draft.buffer(slot), *view.frame.shape_and_dtype)
        return slot, argument

    def _backing(self, operand: Operand, takes_views: bool, goes_to_host: bool) -> tuple[Slot, Any]:
        """The replica that a view lies in, and the kernel's argument: None if the view must be gathered."""
        view, coherence = operand.view, self.coherence
        known = self._backings.get(view)
        if known and known[0].owns_block and known[2] == takes_views:
            known[0].used = self.index
            return known[:2]
        frame, device = view.frame, self.device
        hull = self._hulls.get(view)
        if hull is None and view.anchor in self.fresh and not coherence.has_replicas(view.anchor):
            slot = self._new_backing(operand, frame, [], takes_views, goes_to_host)
            slot.whole, argument = True, DeviceArray(self.draft.buffer(slot), *frame.shape_and_dtype)
            self._backings[view] = slot, argument, takes_views
            return slot, argument
        near = [slot for slot in coherence.overlapping(frame, view.anchor) if slot.owns_block and slot.device is device]
        if hull is not None and not _lies_in(frame, hull, takes_views):
            hull = None
        fitting = [
            slot
            for slot in near
            if (slot.frame.matches(frame) or (self._shares and _lies_in(frame, slot.frame, takes_views)))
            and (hull is None or slot.frame.contains(hull))
            and (slot.writable or not view.writable)
        ]
        if fitting:
            slot = max(fitting, key=lambda slot: slot.frame.nbytes) if len(fitting) > 1 else fitting[0]
        else:
            slot = self._new_backing(operand, hull or frame, near, takes_views, goes_to_host)
        slot.used, argument = self.index, None  # type: ignore[assignment]
        _, shape, strides, dtype = frame.layout
        offset = frame.layout[0] - slot.frame.region.start
        if slot.frame.matches(frame):
            slot.whole, argument = True, DeviceArray(self.draft.buffer(slot), shape, dtype)
        elif takes_views and _is_aligned(frame, slot.frame):
            argument = DeviceView(self.draft.buffer(slot), shape, dtype, offset, strides)  # type: ignore[assignment]
        elif frame.linear and not offset % device.executor._window_alignment:
            argument = DeviceArray(self.draft.buffer(slot, offset, frame.nbytes), shape, dtype)
        self._backings[view] = slot, argument, takes_views
        return slot, argument

    def _new_backing(
        self, operand: Operand, frame: Frame, near: list[Slot], takes_views: bool, goes_to_host: bool
    ) -> Slot:
        view, device, coherence = operand.view, self.device, self.coherence
        if near and self._shares and any(slot.frame.ordered or takes_views for slot in near):
            # Views that overlap, from batch to batch, end up in one buffer for their array
            whole = self._enclosing(view)
            used = frame.nbytes + sum([slot.frame.nbytes for slot in near])
            fits = whole.contains(frame) and _lies_in(view.frame, whole, takes_views)
            if fits and is_worth_holding(whole, used, device):
                return coherence.create(device, whole, view.anchor, view.root, for_kernel=False)
        if device.info.shares_memory and frame.linear and frame.nbytes >= LEAST_BORROWED_BYTES:
            is_fresh = view.anchor and self.anchors[view.anchor].kind == FRESH
            writable = view.writable if frame is view.frame else view.root.flags.writeable
            is_worth_it = (goes_to_host or not is_fresh) and (writable or not view.writable)
            if is_worth_it and (slot := coherence.borrow(device, frame, view.anchor, view.root, writable)):
                return slot
        return coherence.create(device, frame, view.anchor, view.root, for_kernel=not operand.reads)

    def _read_together(self, view: View, backing: Slot) -> Frame:
        """The view; or, behind a slow link, all that the batch reads of its hull."""
        hull = self._hulls.get(view)
        if hull is None or not (is_merged(view.frame.nbytes, self.device) and backing.frame.contains(hull)):
            return view.frame
        read = {x.view for call in self.calls for x in call.operands if x.reads and self._hulls.get(x.view) is hull}
        return hull._replace(ranges=reduce(union, sorted(other.frame.ranges for other in read)))

    def _enclosing(self, view: View) -> Frame:
        if self._groups[view.anchor]:
            region = Region.of(self.anchors[view.anchor].array)
        else:
            region = resident_cover(self.execution.holds, view.frame.region) or Region.of(view.root)
            region = region if Region.of(view.root).covers(region) else Region.of(view.root)
        return view.frame if region.steps else Frame.between(region.start, region.end)

    def _plan_hulls(self) -> dict[View, Frame]:
        flexible = {view: None for view in self.lifetimes.views if view.frame.ordered}
        if len(flexible) < len(self.lifetimes.views):
            takers = (call for call in self.calls if getattr(call.kernel, "takes_views", False))
            flexible |= {operand.view: None for call in takers for operand in call.operands if operand.view.frame.exact}
        hulls, holds = plan_hulls(flexible, self.device), self.execution.holds
        if holds:  # a hull that reaches beyond the resident array wouldn't stay on the device
            stays = {hull: resident_cover(holds, hull.region) for hull in set(hulls.values())}
            return {v: hull for v, hull in hulls.items() if stays[hull] or not resident_cover(holds, v.frame.region)}
        return hulls

    def _download_early(self, slot: Slot, frame: Frame) -> None:
        first = len(self.draft.nodes)
        if part := intersect(slot.dirty, frame.ranges):
            self.coherence.download(slot, part)
        for node in self.draft.nodes[first:]:
            node.needed = False

    def _free_private(self, anchor: int, users: list[int]) -> None:
        """Frees a private value's buffers after its last use, for later calls of the batch."""
        for slot in self.coherence.replicas_of(anchor):
            if anchor in self.lifetimes.kept:
                self._download_early(slot, slot.frame)
            if slot.replica is None:
                if slot.dirty:  # a task that took only a copy of it may yet fail, and need it again
                    slot.readers += tuple(users)
                slot.private = True
                self.draft.free(slot)


def _meets(call: Call, operand: Operand, backings: dict[int, Slot], slot: Slot, writes: bool) -> bool:
    """Whether another argument, one that is updated if `writes`, overlaps this one in the same replica."""
    for other in call.operands:
        is_beside = other is not operand and backings.get(other.position) is slot and (other.writes or not writes)
        if is_beside and other.view.frame.region.overlaps(operand.view.frame.region):
            return True
    return False


def _lies_in(frame: Frame, hull: Frame, takes_views: bool) -> bool:
    """Whether a kernel can be given `frame` from a replica of `hull`."""
    return hull.contains(frame) and (frame.ordered or (takes_views and frame.exact and _is_aligned(frame, hull)))


def _is_aligned(frame: Frame, hull: Frame) -> bool:
    address, _, strides, dtype = frame.layout
    return not any(distance % dtype.itemsize for distance in (address - hull.region.start, *strides))
