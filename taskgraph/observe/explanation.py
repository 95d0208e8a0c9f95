"""`run.explain`: why a task ran where it did, and what it waited for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from taskgraph.device import processes
from taskgraph.device.cluster import prefers_cluster
from taskgraph.observe.analysis import COPIES, Analysis, Intervals

if TYPE_CHECKING:
    from taskgraph.observe.record import Record
    from taskgraph.runtime.execution import Execution


def explain(record: Record, execution: Execution, task: int) -> str:
    return "\n".join([*_where(record, execution, task), *_fused(execution, task), *_when(record, execution, task)])


def _where(record: Record, execution: Execution, task: int) -> Iterator[str]:
    plan = execution.plan
    name, state, on = plan.name(task), record.tasks.states[execution.first_task + task], plan.options(task).on
    if task in plan.inputs.values():
        yield f"{name!r} is an input."
        return
    if state not in ("done", "failed"):
        yield f"{name!r} was {state}, and never ran."
        return
    route = execution.routing.sites.get(task) if execution.routing is not None else None
    site = "cpu:0"
    predictions: Any = ()
    if task in getattr(execution, "decisions", ()):
        site, reason, predictions = execution.decisions[task]
    elif task in execution.program.awaited:
        site, reason = "asyncio:0", "its on= is 'asyncio'"
    elif task in getattr(execution, "kept_home", ()):
        reason = "it uses something that can't be copied back from a process"
    elif task in plan.process_tasks:
        site, reason = processes.DEVICE, f"its on= is {', '.join(map(repr, on or ()))}"
    elif route is None and execution.pool.cluster is not None and prefers_cluster(on):
        reason = "it writes to something that can't be copied back from the cluster"
    elif on is not None:
        reason = f"its on= is {', '.join(map(repr, on))}"
        site = site if route is None else route[0].name
    elif task in plan.op_tasks:
        reason = "no device that this runtime would choose implements it"
    else:
        reason = "a plain function runs only on the CPU"
    yield f"{name!r} {'ran' if state == 'done' else 'failed'} on {site}: {reason}."
    simulated = {device.name for device in record.devices if device.simulated}
    for other, cost in predictions:
        label = f"{other} (simulated)" if other in simulated else other
        if cost.source == "refused":
            yield f"  {label}: it has refused such a call"
        else:
            yield (
                f"  {label}: {'' if cost.is_known else 'at least '}{_time(cost.total)} to the end of the graph = "
                f"copies {_time(cost.copies)} + task {_time(cost.run)} ({cost.source}) "
                f"+ later tasks {_time(cost.ahead)}"
            )


def _fused(execution: Execution, task: int) -> Iterator[str]:
    groups = (group for first, each in execution.submission.fused if first == execution.first_task for group in each)
    if (group := next((group for group in groups if task in group), None)) is not None:
        others = ", ".join(repr(execution.plan.name(other)) for other in group if other != task)
        yield f"It was fused with {others}: one kernel ran, whose time is under {execution.plan.name(group[-1])!r}."


def _when(record: Record, execution: Execution, local: int) -> Iterator[str]:
    if not record.traced:
        yield "To see what it waited for, run it on a Runtime(trace=True)."
        return
    analysis, task = Analysis(record), execution.first_task + local  # in a loop's last pass
    predecessors = [execution.first_task + other for other in execution.plan.predecessors(local)]
    first = analysis.first[task]
    if first is None:
        return
    ready, cause = analysis.ready[task], analysis.released_by[task]
    if cause < 0:
        yield "It was ready from the start."
    else:
        yield f"It was ready at {_time((ready - record.start_ns) / 1e9)}, when {record.tasks.names[cause]!r} ended."

    def during_wait(kinds: tuple[str, ...], device: str | None, tasks: set[int] | None) -> int:
        spans = (s for s in record.spans if s.kind in kinds and s is not first and device in (None, s.device))
        starts, ends = Intervals.of(span for span in spans if tasks is None or span.task in tasks)
        covered, until = 0, ready
        for start, end in zip(starts.tolist(), ends.clip(max=first.start_ns).tolist(), strict=True):
            covered, until = covered + max(end - max(start, until), 0), max(until, end)
        return covered

    causes = {
        "its data was being copied": during_wait(COPIES, None, {task, *predecessors}),
        f"{first.device} ran other tasks": during_wait(("compute",), first.device, None),
    }
    yield f"It waited {_time(analysis.wait(task) / 1e9)}, and ran for {_time(analysis.duration[task] / 1e9)}."
    for what, nanoseconds in causes.items():
        if nanoseconds:
            yield f"  For {_time(nanoseconds / 1e9)} of that wait, {what}."
    if execution.plan.contends(local):
        turn = "its turn with data that it shares" if execution.plan.is_pipelined else "its turn to accumulate"
        yield f"  It also needed its resources, or {turn}."


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
