"""The events that Python records for a runtime: runs, failures, copies, and remote tasks."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any

from taskgraph.core import event_entry, ring
from taskgraph.core.ring import NO_DEVICE, SLOT_BITS
from taskgraph.events.chunk import DIRECTIONS, RunLabel
from taskgraph.events.events import Events
from taskgraph.events.hub import Hub
from taskgraph.events.options import EventOptions
from taskgraph.runtime.execution import Execution
from taskgraph.runtime.workers.pool import WorkerPool

_SMALL_GRAPH = 64  # its names are worked out at once, so that unread events don't keep many such graphs alive
_NOTHING = (0, 0, 0, 0)


class EventEmitter:
    """Any thread may call any method."""

    def __init__(self, pool: WorkerPool, options: EventOptions, kinds: Sequence[str]) -> None:
        self._executions = pool.executions
        self.hub = Hub(pool.address, pool, pool.workers, options, self._describe)
        self.events = Events(self.hub, kinds)

    def began(self, execution: Execution) -> None:
        hub = self.hub
        if not hub.wanted or execution.struct.started:
            return
        if hub.congested:
            hub.relieve()
        if execution.continuation is None and not execution.submission.passes and hub.wanted >> ring.RUN_STARTED & 1:
            name = execution.plan.graph_name.encode(errors="backslashreplace")
            hub.write(ring.RUN_STARTED, NO_DEVICE, _key(execution), -1, *hub.fields_of(name))
        position = 0 if hub.wanted >> ring.TASK_READY & 1 and execution.plan.size else -1
        while position >= 0 and (position := event_entry.record_roots(hub.pool, execution.address, position)) >= 0:
            hub.relieve()

    def ended(self, execution: Execution) -> None:
        """Call before the execution gives up its slot, by which its events find their names."""
        hub, submission, key = self.hub, execution.submission, _key(execution)
        if not execution.plan.size:
            self.began(execution)
        if execution.continuation is None and hub.wanted >> ring.RUN_FINISHED & 1:
            stopped = submission.cancelled or submission.interruption is not None
            outcome = b"cancelled" if stopped else b"failed" if submission.errors else b"done"
            hub.write(ring.RUN_FINISHED, NO_DEVICE, key, -1, *hub.fields_of(outcome))
        with hub.lock:
            hub.forget(key)

    def readied(self, execution: Execution, tasks: Sequence[int]) -> None:
        """For ready tasks that go to a worker process, and so never pass through a worker thread."""
        for task in tasks if self.hub.wanted >> ring.TASK_READY & 1 and not execution.stopped else ():
            self._write(execution, task, ring.TASK_READY, ring.THE_CPU, *_NOTHING)

    def started(self, execution: Execution, task: int, device: str) -> None:
        if self.hub.wanted >> ring.TASK_STARTED & 1:
            self._write(execution, task, ring.TASK_STARTED, self.hub.source_of(device), *_NOTHING)

    def finished(self, execution: Execution, task: int, device: str, ns: int) -> None:
        """A task that no worker ran is about to ready its successors."""
        if self.hub.wanted >> ring.COMPUTE_FINISHED & 1:
            self._write(execution, task, ring.COMPUTE_FINISHED, self.hub.source_of(device), max(int(ns), 0), 0, 0, 0)

    def copied(self, execution: Execution, task: int, device: str, kind: str, ns: int, nbytes: int) -> None:
        fields = max(int(ns), 0), nbytes, DIRECTIONS.index(kind.encode()), 0
        self._write(execution, task, ring.COPY_DONE, self.hub.source_of(device), *fields)

    def is_listening(self) -> bool:
        return bool(self.hub.wanted)

    def interest(self, device: str) -> tuple[int, bool, bool]:
        """The device's number in events; whether anyone wants its times; and whether anyone wants its copies."""
        wanted = self.hub.wanted
        wants_copies = bool(wanted >> ring.COPY_DONE & 1)
        return self.hub.source_of(device), wants_copies or bool(wanted >> ring.COMPUTE_FINISHED & 1), wants_copies

    def failed(self, execution: Execution, task: int, error: BaseException, device: str | None) -> None:
        """`task` is -1 for a failure of no one task."""
        if self.hub.wanted >> ring.ERROR & 1:
            source = NO_DEVICE if device is None else self.hub.source_of(device)
            self._write(execution, task, ring.ERROR, source, *self.hub.fields_of(_summary(error)))

    def _write(self, execution: Execution, task: int, code: int, source: int, *fields: int) -> None:
        hub, key = self.hub, _key(execution)
        if hub.congested:
            hub.relieve()
        hub.write(code, source, key, task, *fields)

    def _describe(self, key: int) -> RunLabel | None:
        execution = self._executions.get(key & (1 << SLOT_BITS) - 1)
        return self._label(execution) if execution is not None and _key(execution) == key else None

    def _label(self, execution: Execution) -> RunLabel:
        plan = execution.plan
        name: Callable[[int], str] = plan.table.name
        if plan.task_count <= _SMALL_GRAPH:
            if self not in plan.cache:
                plan.cache[self] = [name(task) for task in range(plan.task_count)]
            name = plan.cache[self].__getitem__
        return RunLabel(self._run_of(execution), name)

    def _run_of(self, execution: Any) -> int:
        """The serial number of the submitted graph, which a continuation is part of."""
        while (parent := execution.parent) is not None:
            if (label := self.hub.labels.get(_key(parent))) is not None:
                return label.run
            execution = parent
        return int(execution.struct.serial)


def _key(execution: Execution) -> int:
    return int(execution.struct.serial << SLOT_BITS | execution.struct.slot)


def _summary(error: BaseException) -> bytes:
    try:
        text = "".join(traceback.format_exception_only(error)).rstrip()
    except Exception:  # a strange exception must not keep its run from ending
        text = type(error).__name__
    return text.encode(errors="backslashreplace")
