"""A plain record of a finished run, live or simulated. Every view of a run is made from one:

    record = Record.of_plan(plan, spans, devices)
    Trace(record), Stats(record), write_report(record, path)

It holds only what was measured. When a task became ready, and how long it waited, follow from the graph (`Analysis`).
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from taskgraph.device.counters import DeviceCounters
from taskgraph.device.span import Span
from taskgraph.observe.analysis import WORK, Analysis
from taskgraph.observe.tasks import GraphRecord, Tasks

if TYPE_CHECKING:
    from taskgraph.planning.plan import Plan


class DeviceRecord(NamedTuple):
    name: str  # as "gpu:0"
    lanes: Sequence[str] = ()  # shown even if idle
    slots: int = 1  # how many tasks at once keep it fully busy
    simulated: bool = False
    description: str = ""
    streams: int | None = None  # None if it isn't the user's to set
    bandwidth: float | None = None  # of its link, in bytes a second

    @property
    def label(self) -> str:
        return f"{self.name} (simulated)" if self.simulated else self.name


@dataclass(frozen=True, eq=False, repr=False)
class Record:
    name: str
    graphs: Sequence[GraphRecord]  # the submitted one, then its continuations; `Span.task` counts through them all
    spans: list[Span]  # in order of start; of two that start together, the longer is first
    devices: Sequence[DeviceRecord]
    start_ns: int
    end_ns: int
    memory: Mapping[str, DeviceCounters] = field(default_factory=dict)  # by device
    traced: bool = True  # if not, there are no spans and no times
    cpu_ns: int | None = None  # the processor time that the whole process used meanwhile
    outcome: str = "done"  # or "failed" or "cancelled"
    errors: Sequence[BaseException] = ()
    sharing: Collection[int] = ()  # if it waited for a whole earlier run: the tasks that share written data with that

    @classmethod
    def of_plan(
        cls,
        plan: Plan,
        spans: Iterable[Span],
        devices: Iterable[DeviceRecord] = (),
        memory: Mapping[str, DeviceCounters] | None = None,
    ) -> Record:
        """A run of one graph that starts at time 0 and succeeds. A span with no `task` is matched by its name."""
        ordered = in_order(span if span.task >= 0 else _matched(plan, span) for span in spans)
        end_ns = max((span.end_ns for span in ordered), default=0)
        devices = with_devices_of(ordered, devices)
        return cls(plan.graph_name, [GraphRecord(plan)], ordered, devices, 0, end_ns, memory or {})

    @cached_property
    def tasks(self) -> Tasks:
        return Tasks(self.graphs)

    @cached_property
    def analysis(self) -> Analysis:
        return Analysis(self)


def in_order(spans: Iterable[Span]) -> list[Span]:
    return sorted(spans, key=lambda span: (span.start_ns, -span.end_ns, span.kind not in WORK))


def with_devices_of(spans: Iterable[Span], devices: Iterable[DeviceRecord]) -> list[DeviceRecord]:
    """`devices`, and any others that the spans name."""
    known = {device.name: device for device in devices}
    for span in spans:
        if span.device not in known:
            known[span.device] = DeviceRecord(span.device, simulated=bool(span.simulated))
    return list(known.values())


def _matched(plan: Plan, span: Span) -> Span:
    task = plan.table.find(span.name)
    return span if task is None or task >= plan.task_count else span._replace(task=task)
