"""Makes a segment's next batch: from a recording if one fits, and otherwise by binding and lowering its tasks.

A batch takes as many tasks as can be decided now. It stops before a task that needs an earlier one's contents on the
host, one that can't run here, and one for which the device has no room.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from taskgraph.device import Unsupported
from taskgraph.offload.issuing.residency import Residency
from taskgraph.offload.lowering.binding import VALUE, Binder, Call, contents_needed
from taskgraph.offload.lowering.coherence import Coherence
from taskgraph.offload.lowering.draft import NoRoom
from taskgraph.offload.lowering.fusion import fused_call
from taskgraph.offload.lowering.lower import Lowering
from taskgraph.offload.memory.directory import Directory
from taskgraph.offload.replay.recording import Instance, Recording, Recordings, TaskRecording
from taskgraph.offload.run import Execution
from taskgraph.offload.scheduling.builder import Builder, Signature
from taskgraph.offload.scheduling.cursor import MOST_TASKS, Cursor
from taskgraph.offload.segments import Segment
from taskgraph.placement.learning import Learner
from taskgraph.placement.sites import Device
from taskgraph.planning.fusion import Group

_MOST_FRESH_BYTES = 1 << 30  # that binding allocates for a batch. The pages stay untouched, but count against limits
_LEAST_STRIDE = 16  # tasks bound at once, however little room the device has
_MOST_FOR_PREFETCH = 64  # tasks. Beside a longer segment a fetch costs less than lowering it again does


class Unbuilt(Exception):
    """The batch needs kernels that haven't been built yet."""

    def __init__(self, kernels: dict[Signature, list[Any]]) -> None:
        self.kernels = kernels  # with the arguments to prepare each for


class Unloaded(Exception):
    """The first task needs a kernel that its reconfigurable device hasn't loaded."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel


class Refused(Exception):
    """This device can't run the first task, though another may."""

    def __init__(self, reason: BaseException) -> None:
        self.reason = reason


class Full(Exception):
    """The first task doesn't fit beside what the device holds."""

    def __init__(self, nbytes: int, next_use: Callable[..., Any]) -> None:
        self.nbytes, self.next_use = nbytes, next_use


class Batching:
    def __init__(self, directory: Directory, residency: Residency, learner: Learner) -> None:
        self._directory, self._residency, self._learner = directory, residency, learner
        self._epoch = object()

    def key(self, execution: Execution, segment: Segment, position: int, device: Device) -> tuple[Any, ...]:
        """All that a segment's recordings depend on, beside their guards. `_epoch` is new after a device is lost."""
        prefetched = self._residency.prefetched if execution.holds and len(segment.tasks) <= _MOST_FOR_PREFETCH else ()
        return position, device, execution.wanted, execution.repeats, self._epoch, prefetched

    def next_batch(self, cursor: Cursor, builder: Builder, minimal_memory: bool = False) -> tuple[Any, Instance]:
        """Raises one of this module's exceptions, or the error of the first task."""
        execution = cursor.run.execution
        key = self.key(execution, cursor.segment, cursor.position, cursor.device)
        recordings: Recordings | None = cursor.segment.recordings.get(key)
        if (
            recordings is not None
            and not minimal_memory
            and (found := recordings.find(self._directory, execution)) is not None
        ):
            return found
        binder = Binder(execution)
        try:
            tasks, is_reproducible = self._bind(cursor, binder, builder, 1 if minimal_memory else cursor.stride)
            lowering = self._lower(cursor, binder, tasks, minimal_memory, key[-1])
            try:
                recording = TaskRecording(lowering, list(binder.constants.values()), self._learner)
                instance = recording.first_instance()
            except BaseException:  # from a kernel's `grid` or `args`
                lowering.draft.abandon()
                raise
        finally:
            binder.unbind()
        for anchor in lowering.anchors[1:]:
            if anchor.kind == VALUE:
                self._learner.saw_value(execution.plan, anchor.task, execution.value(anchor.task))
        if is_reproducible and len(lowering.tasks) == len(tasks) and binder.repeatable and recording.repeatable:
            if len(cursor.segment.recordings) > _LEAST_STRIDE + len(cursor.segment.tasks):
                cursor.segment.recordings.clear()
            cursor.segment.recordings.setdefault(key, Recordings()).add(recording)
        return recording, instance

    def eviction(self, device: Device, nbytes: int, next_use: Callable[..., Any]) -> tuple[Any, Instance]:
        """A batch that frees this much, or all that there is."""
        self._directory.reap()
        coherence = Coherence(self._directory, next_use=next_use)
        coherence.evict(device, nbytes)
        recording = Recording(coherence)
        recording.device = device
        return recording, recording.first_instance()

    def _bind(self, cursor: Cursor, binder: Binder, builder: Builder, most: int) -> tuple[list[int], bool]:
        """Binds as many tasks as can go in one batch. Returns them, and whether a later run would take the same."""
        execution, device = cursor.run.execution, cursor.device
        task_count, errors, info = execution.plan.task_count, cursor.run.errors, device.info
        unbuilt: dict[Signature, list[Any]] = {}
        fitting: set[Signature] = set()
        count, is_reproducible = 0, most == MOST_TASKS
        ahead, groups = cursor.segment.tasks[cursor.position : cursor.position + most], execution.routing.groups
        for at, task in enumerate(ahead):
            if task < task_count:
                try:
                    may_stop = count and task not in binder.fused
                    if may_stop and (binder.fresh_bytes > _MOST_FRESH_BYTES or contents_needed(execution, task)):
                        break
                    if task in groups and task not in binder.fused:
                        _fuse(cursor, binder, builder, groups[task], ahead[at : at + len(groups[task])])
                    call = binder.fused[task] if task in binder.fused else binder.bind(task)
                    if call.signature not in fitting and _check_fits(call, device):
                        fitting.add(call.signature)
                    if (key := builder.lookup(call)) is None:
                        if info.reconfigurable and not device.executor.is_loaded(call.kernel):
                            raise Unloaded(call.kernel)
                    elif (device, key) in errors:
                        raise errors[device, key] if builder.opened else Refused(errors[device, key])
                    elif key not in unbuilt:
                        unbuilt[key] = call.outlines()
                except BaseException as error:
                    if count:  # it will be the first of the next batch, and be dealt with there
                        is_reproducible = False
                        break
                    if isinstance(error, Unsupported | _TooLarge):
                        raise Refused(MemoryError(*error.args) if type(error) is _TooLarge else error) from None
                    raise
                count = at + 1
        if unbuilt:
            raise Unbuilt(unbuilt)
        return list(ahead[:count]), is_reproducible

    def _lower(
        self, cursor: Cursor, binder: Binder, tasks: list[int], minimal_memory: bool, prefetched: Any
    ) -> Lowering:
        execution, device, wanted = cursor.run.execution, cursor.device, len(tasks)
        self._directory.reap()
        while True:
            calls = binder.to_issue(tasks)
            anchors = binder.anchors[
                : 1 + max([0, *[operand.view.anchor for call in calls for operand in call.operands]])
            ]
            lowering = Lowering(execution, tasks, calls, anchors, device, self._directory, minimal_memory)
            try:
                lowering.run(prefetched)
            except BaseException as error:
                lowering.draft.abandon()
                if not lowering.index and isinstance(error, NoRoom):
                    raise Full(_bytes_of(calls[0]), lowering.next_use) from None
                if not lowering.index:
                    raise
                tasks = tasks[: len(lowering.ends)]
            else:
                cursor.stride = min(
                    MOST_TASKS, max(_LEAST_STRIDE, 2 * (len(tasks) if len(tasks) < wanted else cursor.stride))
                )
                return lowering


def _fuse(cursor: Cursor, binder: Binder, builder: Builder, group: Group, following: Sequence[int]) -> None:
    """Leaves the tasks apart if anything stands in the way, so that whatever is wrong is met by the task at fault."""
    device = cursor.device
    with contextlib.suppress(Exception):
        if sorted(following) == list(group) and (call := fused_call(cursor.run.execution, binder, tuple(following))):
            _check_fits(call, device)
            key = builder.lookup(call)
            if key is None and device.info.reconfigurable and not device.executor.is_loaded(call.kernel):
                return
            if (device, key) not in cursor.run.errors:
                binder.fused |= dict.fromkeys(group, call)


class _TooLarge(Exception):
    """A call's own arrays don't fit in the device."""


def _check_fits(call: Call, device: Device) -> bool:
    """Raises if the call's own arrays are too much for the empty device. True if any call of its signature fits."""
    info = device.info
    sizes = [operand.view.frame.nbytes or 1 for operand in call.operands]
    if sum(sizes) <= (info.largest_buffer or info.memory):
        return True
    if _bytes_of(call) > info.memory:
        raise _TooLarge(f"its arrays need {_bytes_of(call):,} bytes on {device.name}, which has {info.memory:,}")
    if info.largest_buffer is not None and max(sizes) > info.largest_buffer:
        raise _TooLarge(
            f"one of its arrays has {max(sizes):,} bytes, and {device.name} allows {info.largest_buffer:,} in one"
        )
    return False


def _bytes_of(call: Call) -> int:
    """The memory that a call needs on an empty device, where only inputs can share a buffer."""
    frames = {(writes and position + 1, view.frame.layout): view.frame for position, view, _, writes in call.operands}
    return sum([frame.nbytes or 1 for frame in frames.values()])
