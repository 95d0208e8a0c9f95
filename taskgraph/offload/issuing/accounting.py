"""Tells the rest of the runtime what the commands did: figures, spans, events, and measured costs.

Totals come from the recording, so they cost nothing a command. Times are read only for a batch that is *timed*: when
someone is watching, and for a recording's first few runs and a sample of the later ones.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from taskgraph.core.state import DONE
from taskgraph.costs.compile_time import seconds_of_work
from taskgraph.device import Job
from taskgraph.device.counters import DeviceCounters
from taskgraph.device.span import Span
from taskgraph.offload.issuing.batch import Batch
from taskgraph.offload.memory.directory import Directory
from taskgraph.offload.replay.recording import TaskRecording
from taskgraph.offload.replay.slices import Slice
from taskgraph.offload.run import Execution
from taskgraph.placement.placer import Placer
from taskgraph.placement.sites import Device

MEASURE_ONE_IN = 256
_FIRST_MEASURED = 2
_MOST_COPIES_MEASURED = 32  # in a batch


class Accounting:
    def __init__(self, directory: Directory, placer: Placer) -> None:
        self._directory, self._placer, self._learner = directory, placer, placer.learner

    def began(self, batch: Batch) -> None:
        recording = batch.recording
        recording.plays += 1
        if batch.run is None:
            return
        execution = batch.run.execution
        for device in recording.devices:
            use, used = _use(execution, device), self._directory.allocators[device].used
            if used > use.peak:
                use.peak = used
            if execution.tracing:
                self._sample(use, used)
            batch.timed = batch.timed or execution.observers(device.name)[1]
        batch.measured = is_measured(recording.plays) or batch.was_chosen  # the placer waits to hear of such a task
        if batch.timed or batch.measured:
            batch.timed, batch.times = True, np.zeros((len(recording.nodes), 3), np.int64)

    def observe(self, batch: Batch, piece: Slice, last: int, job: Any, finish: Callable[[int], None]) -> None:
        """The nodes of a timed slice, up to `last`, have ended well. `finish` ends their tasks, given the address of
        their durations. It is called between the uploads' events and the downloads', to keep them in causal order."""
        assert batch.run is not None
        execution, recording, device = batch.run.execution, batch.recording, piece.device
        times = batch.times[piece.first : last]
        if piece.tape is not None:
            times[:, :2] = job.times[: len(times)]
            times[:, 2] = times[:, 1] - times[:, 0]
        elif device.info.simulated:  # its kernels are the host's functions, which may have been compiling
            times[0] = job.start_ns, job.end_ns, 1e9 * seconds_of_work(job.start_ns - job.lag_ns(), job.end_ns)
        else:
            times[0] = job.start_ns, job.end_ns, job.end_ns - job.start_ns
        if piece.tasks:
            self._learner.saw_lane(device, job.lane)
        if execution.tracing:
            execution.add_spans(_Spans(batch, piece, times, job))
        copies = [
            (node, _task_of(batch, node)[0], end - start)
            for node, (start, end, _) in zip(recording.nodes[piece.first : last], times.tolist(), strict=True)
            if node.nbytes
        ] if recording.traffic and execution.observers(device.name)[2] else []  # fmt: skip
        durations = None
        if piece.tasks and isinstance(recording, TaskRecording):
            nodes = recording.kernel_nodes[piece.tasks.start : piece.tasks.stop]
            durations = np.maximum(batch.times[nodes[:, 1], 1] - batch.times[nodes[:, 0], 0], 0)
        for is_download in (False, True):
            for node, task, nanoseconds in copies:
                if (node.kind == "d2h") == is_download:
                    execution.copy_ended(task, device.name, _shown(node.kind), nanoseconds, node.nbytes)
            if durations is not None and not is_download:
                finish(durations.ctypes.data)

    def ended(self, batch: Batch) -> None:
        if batch.run is None or batch.revoked:
            return
        execution, recording, passes = batch.run.execution, batch.recording, batch.passes - batch.halted
        traffic = [(device, kind, count * passes, nbytes * passes) for device, kind, count, nbytes in recording.traffic]
        if batch.halted:
            done = (node for node, ended in zip(recording.nodes, batch.ended, strict=True) if ended and node.nbytes)
            traffic += [(node.device, node.kind, 1, node.nbytes) for node in done]
        for device, kind, count, nbytes in traffic:
            use = _use(execution, device)
            use.copies[kind] += count
            use.copied_bytes[kind] += nbytes
        if recording.fused:
            groups = recording.fused.values()
            execution.note_fused([x for x in groups if execution.progress[x[-1]] == DONE] if batch.halted else groups)
        if recording.evictions:
            use = _use(execution, recording.device)
            use.evictions += recording.evictions
            use.spills += recording.spills
        for device in recording.devices if execution.tracing else ():
            self._sample(_use(execution, device), self._directory.allocators[device].used)
        if batch.measured:
            self._learn(batch, execution)

    def _learn(self, batch: Batch, execution: Execution) -> None:
        recording, times = batch.recording, batch.times
        links = [(at, node) for at, node in enumerate(recording.nodes) if node.kind in ("h2d", "d2h")]
        for at, node in links[:_MOST_COPIES_MEASURED]:
            if batch.ended[at]:
                self._learner.copied(node.device, node.kind, node.nbytes, *times[at, :2].tolist())
        if not isinstance(recording, TaskRecording):
            return
        spent = np.concatenate(([0], np.cumsum(times[:, 2]))) / 1e9
        first, last = recording.kernel_nodes.T
        seconds, has_ended = (spent[last + 1] - spent[first]).tolist(), np.frombuffer(batch.ended, bool)[last].tolist()
        for op, size, _, places in recording.classes.values():
            measured = {recording.tasks[place]: seconds[place] for place in places if has_ended[place]}
            if measured:
                self._placer.measured(execution, op, size, recording.device, measured)
        if not batch.halted and any(piece.tape is not None for piece in batch.slices):
            recording.seconds = (times[:, 2] / 1e9).tolist()
            recording.is_stale = True

    def _sample(self, use: DeviceCounters, used: int) -> None:
        if not (use.samples and use.samples[-1][1] == used):
            use.samples.append((time.perf_counter_ns(), used))


def is_measured(play: int) -> bool:
    return play <= _FIRST_MEASURED or not play % MEASURE_ONE_IN


def count_one_play(execution: Execution, recording: TaskRecording, directory: Directory) -> None:
    """The figures of a run that was one recording, played once."""
    device = recording.device
    use = execution.device_use[device.name] = DeviceCounters(device.info.memory, directory.allocators[device].used)
    for _, kind, count, nbytes in recording.traffic:
        use.copies[kind], use.copied_bytes[kind] = count, nbytes
    if recording.fused:
        execution.note_fused(recording.fused.values())


def _use(execution: Execution, device: Device) -> DeviceCounters:
    use = execution.device_use.get(device.name)
    if use is None:
        use = execution.device_use[device.name] = DeviceCounters(device.info.memory)
    return use


class _Spans:
    """One slice's spans, which are made only when a trace is looked at."""

    def __init__(self, batch: Batch, piece: Slice, times: Any, job: Job) -> None:
        assert batch.run is not None
        execution = batch.run.execution
        self._nodes = batch.recording.nodes[piece.first : piece.first + len(times)]
        self._tasks = None if batch.segment else [_task_of(batch, node) for node in self._nodes]
        self._times, self._lane, self._pipes = times, job.lane, job.pipes()
        self._table, self._first_task = execution.plan.table, execution.first_task

    def __iter__(self) -> Iterator[Span]:
        for at, (node, (start, end, _)) in enumerate(zip(self._nodes, self._times.tolist(), strict=True)):
            if node.kind != "publish":
                task, name = self._tasks[at] if self._tasks else (node.task, self._table.name(node.task))
                place = _shown(node.kind), node.device.name, self._lane, start, end, node.nbytes
                yield (
                    span := Span(name, *place, node.device.info.simulated, self._first_task + task if task >= 0 else -1)
                )
                for lane, start_ns, end_ns in self._pipes:
                    yield span._replace(kind="pipe", lane=lane, start_ns=start_ns, end_ns=end_ns)


def _task_of(batch: Batch, node: Any) -> tuple[int, str]:
    """The task that a command is shown under. A download by itself goes under the task that wrote the data."""
    assert batch.run is not None
    plan, task = batch.run.execution.plan, node.task if batch.segment else batch.task
    author = batch.authors.get(node.slot)
    if author is not None:
        name = author.names[author.task]
        is_ours = author.task < plan.task_count and plan.name(author.task) == name
        if is_ours or task < 0:
            return author.task if is_ours else -1, name
    return task, plan.name(task) if task >= 0 else plan.graph_name


def _shown(kind: str) -> str:
    return "d2d" if kind == "local" else kind
