"""Makes the `Record` of a run that a runtime has finished."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from taskgraph.core import state
from taskgraph.device import processes
from taskgraph.device.span import Span
from taskgraph.formats.text import message_of
from taskgraph.observe.record import DeviceRecord, Record, in_order, with_devices_of
from taskgraph.observe.tasks import GraphRecord
from taskgraph.runtime.admission.sharing import footprint_of_call
from taskgraph.runtime.execution import Execution
from taskgraph.runtime.run import STATES
from taskgraph.runtime.submission import Submission
from taskgraph.runtime.trace_log import TracedGraph

HOST = "cpu:0"
_LONGEST_ERROR = 1000


def worker_lane(worker: int) -> str:
    return f"worker {worker}"


def record_of(submission: Submission, execution: Execution) -> Record:
    log = submission.trace_log if submission.tracing else None
    entries = log.entries if log and log.entries else [execution.traced_graph()]
    spans = (
        in_order(_with_fused(submission, entries, chain(_worker_spans(submission), *submission.spans))) if log else []
    )
    start_ns, end_ns = (log.start_ns, log.end_ns) if log else (0, 0)
    if spans:  # a device's clock matches the host's only roughly, so a span may lie outside the run
        start_ns, end_ns = min(start_ns, spans[0].start_ns), max(end_ns, max(span.end_ns for span in spans))
    errors = [*submission.errors, *filter(None, [submission.interruption])]
    cancelled = submission.cancelled or submission.interruption is not None
    return Record(
        name=execution.plan.graph_name,
        graphs=[_graph(entry) for entry in entries],
        spans=spans,
        devices=with_devices_of(spans, _devices(submission, entries)),
        start_ns=start_ns,
        end_ns=end_ns,
        memory=dict(submission.device_use),
        traced=log is not None,
        cpu_ns=log.cpu_ns if log else None,
        outcome="cancelled" if cancelled else "failed" if errors else "done",
        errors=errors,
        sharing=_sharing(submission) if log else (),
    )


def _sharing(submission: Submission) -> set[int]:
    """The tasks whose data conflicts with that of the earlier runs that this run waited for."""
    plan, found = submission.plan, set[int]()
    for call in range(plan.call_count if submission.waited_for else 0):
        ours = footprint_of_call(plan, call, submission.inputs)
        if any(footprint.conflicts(theirs) for footprint in ours for theirs in submission.waited_for):
            found.update(plan.table.tasks_of(call))
    return found


def _worker_spans(submission: Submission) -> Iterator[Span]:
    lanes: dict[int, str] = {}
    for table, batches in submission.events:
        for events in batches:
            for first, task, worker, start_ns, end_ns in events[
                ["run", "task", "source", "start_ns", "time_ns"]
            ].tolist():
                lane = lanes.get(worker) or lanes.setdefault(worker, worker_lane(worker))
                yield Span(table.name(task), "compute", HOST, lane, start_ns, end_ns, task=first + task)


def _with_fused(submission: Submission, entries: Sequence[TracedGraph], spans: Iterable[Span]) -> Iterator[Span]:
    """Names each span's fused group. On a device only the last task has a kernel, so the others get an instant."""
    plans = {entry.first_task: entry.plan for entry in entries}
    groups: dict[int, tuple[list[int], tuple[str, ...]]] = {}
    for first, each in submission.fused:
        for group in each:
            tasks = [first + task for task in group]
            groups |= dict.fromkeys(tasks, (tasks, tuple(map(plans[first].name, group))))
    begun = set()
    for span in spans:
        if span.kind == "compute" and span.task in groups:
            tasks, names = groups[span.task]
            span = span._replace(fused=names)
            if span.device != HOST and span.task not in begun:
                begun.add(span.task)
                instant = span._replace(end_ns=span.start_ns)
                yield from (
                    instant._replace(name=name, task=task) for task, name in zip(tasks[:-1], names, strict=False)
                )
        yield span


def _graph(entry: TracedGraph) -> GraphRecord:
    plan = entry.plan
    kinds = np.asarray(entry.program.kinds)[: plan.task_count]
    retries = {task: min(failed, plan.options(task).retries) for task, failed in entry.attempts.items()}
    return GraphRecord(
        plan,
        states=[STATES.get(word, "pending") for word in entry.progress[: plan.task_count]],
        spawner=entry.spawner,
        python=set(np.flatnonzero(kinds >= state.PYTHON).tolist()).difference(plan.process_tasks),
        retries={task: count for task, count in retries.items() if count},
        errors={task: _describe(error) for task, error in entry.failures.items()},
    )


def _devices(submission: Submission, entries: Sequence[TracedGraph]) -> Iterator[DeviceRecord]:
    """The CPU, and every device that some task could have gone to."""
    threads = submission.pool.threads
    yield DeviceRecord(HOST, [worker_lane(worker) for worker in range(threads)], threads)
    if any(entry.plan.process_tasks for entry in entries):
        workers = submission.pool.processes.size
        yield DeviceRecord(processes.DEVICE, [worker_lane(worker) for worker in range(workers)], workers)
    choices = {entry.routing.choices for entry in entries if entry.routing is not None}
    allowed = {candidates for each in choices for candidates in each.candidates.values()}
    sites: dict[str, Any] = {site.name: site for candidates in allowed for site in candidates if site.name != HOST}
    for name, site in sorted(sites.items()):
        info = site.info
        description = f"{info.name}, OpenCL on a CPU" if info.emulated else info.name
        yield DeviceRecord(name, (), 1, info.simulated, description, info.streams, info.bandwidth)


def _describe(error: BaseException) -> str:
    message = message_of(error)
    return f"{type(error).__name__}: {message}"[:_LONGEST_ERROR] if message else type(error).__name__
