"""Measures a runtime's operators and copies as they run, and answers for what they will cost.

Every job on a device is measured, and every operator on the CPU in a graph that uses devices. Times go into the
process's book of costs, and, with the shapes that were seen, into the history of the graph.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from taskgraph.device import Job
from taskgraph.device.machine import Machine, Node
from taskgraph.graph.op import Op
from taskgraph.planning.costs.book import Estimate
from taskgraph.planning.costs.cache import shared_book
from taskgraph.planning.costs.compiling import seconds_of_work
from taskgraph.planning.costs.history import Size, history_of, stand_in
from taskgraph.planning.costs.keys import HOST, device_key, op_key, size_of
from taskgraph.runtime.coordination.merging import Deferred, note_kernel, note_link
from taskgraph.runtime.coordination.sites import Device, Host, Site

if TYPE_CHECKING:
    from taskgraph.runtime.coordination.work import Work
    from taskgraph.runtime.execution import Execution

ASSUMED_LATENCY, ASSUMED_BANDWIDTH = 10e-6, 10e9  # of a link that says nothing of itself: PCIe
HANDOVER_SECONDS = 100e-6  # for the coordinator to notice a result and pass it to another device


class Learner:
    """Any thread may call anything."""

    def __init__(self, host: Host) -> None:
        self.book = shared_book()
        self.last_size: dict[str, Size] = {}  # by the name of an operator
        self._host = host
        self._keys: dict[Site, tuple[str, str]] = {host: ("cpu", HOST)}
        self._lanes: dict[Device, set[str]] = {}  # those that have run a kernel
        self._link_free_ns: dict[tuple[Device, str], int] = {}
        self._nodes: dict[Site, tuple[int, Node]] = {}

    def keys(self, site: Site) -> tuple[str, str]:
        """Its kind, and its name in the book."""
        keys = self._keys.get(site)
        if keys is None:
            assert isinstance(site, Device)
            keys = self._keys[site] = site.info.kind, device_key(site.info)
        return keys

    def estimate(self, op: Op, size: Size, site: Site) -> Estimate | None:
        kind, device = self.keys(site)
        return self.book.estimate(op_key(op, kind, size[1]), device, size[0])

    def node(self, site: Site) -> Node:
        revision, node = self._nodes.get(site, (-1, None))
        if node is None or revision != self.book.revision:
            node = self._describe(site)
            self._nodes[site] = self.book.revision, node
        return node

    def machine(self, devices: Sequence[Device]) -> Machine:
        return Machine._of_runtime([self._describe(self._host), *map(self._describe, devices)])

    def saw(self, execution: Execution, task: int, op: Op, arguments: Sequence[Any], value: Any) -> Size:
        """Notes the shapes of a call that is bound and hasn't ended."""
        plan, size = execution.plan, size_of(op, arguments)
        history = history_of(plan)
        if history.sizes.get(task) != size:
            history.sizes[task] = self.last_size[op.name] = size
            for kind, _ in list(self._keys.values()):
                history.seconds.pop((task, kind), None)
            values = {source: execution.value(source) for source in plan.sources(task) if source not in plan.op_tasks}
            for source, made in (*values.items(), (task, value)):
                if (shape := stand_in(made)) is not None:
                    history.values[source] = shape
        return size

    def ran_on_host(
        self, execution: Execution, task: int, arguments: Sequence[Any], value: Any, start_ns: int, end_ns: int
    ) -> float:
        """For the worker that ran it."""
        seconds = seconds_of_work(start_ns, end_ns, threading.get_ident())
        self._ran(execution, task, arguments, value, self._host, seconds)
        return seconds

    def ran(self, work: Work, device: Device, job: Job) -> float:
        seconds = (job.end_ns - job.start_ns) / 1e9
        if device.info.simulated:  # its kernels are the host's functions
            seconds = seconds_of_work(job.start_ns - job.lag_ns(), job.end_ns)
        lanes = self._lanes.setdefault(device, set())
        if job.lane not in lanes:
            lanes.add(job.lane)
            self._nodes.pop(device, None)
        if work.arguments is not None and seconds >= 0:
            note_kernel(
                work, device, *self._ran(work.run.execution, work.task, work.arguments, work.value, device, seconds)
            )
        return seconds

    def copied(self, device: Device, direction: str, nbytes: int, job: Job) -> None:
        """A copy that shared the link with an earlier one says little of what it would take alone."""
        free_ns = self._link_free_ns.get((device, direction), 0)
        self._link_free_ns[device, direction] = max(free_ns, job.end_ns)
        if nbytes and free_ns <= job.start_ns < job.end_ns and not (isinstance(job, Deferred) and job.merged):
            revision = self.book.revision
            self.book.record(direction, self.keys(device)[1], nbytes, (job.end_ns - job.start_ns) / 1e9)
            if revision != self.book.revision:
                self.review_link(device)

    def assembled(self, work: Work, job: Job) -> None:
        """A simulation has no copies within a device, so it counts them as part of their task."""
        assembling = history_of(work.run.execution.plan).assembling
        assembling[work.task] = assembling.get(work.task, 0) + (job.end_ns - job.start_ns) / 1e9

    def review_link(self, device: Device) -> None:
        """For the coordinator."""
        node = self.node(device)
        note_link(device, node.latency, min(node.bandwidth_in, node.bandwidth_out))

    def _ran(
        self, execution: Execution, task: int, arguments: Sequence[Any], value: Any, site: Site, seconds: float
    ) -> tuple[int, float]:
        """Returns the call's bytes, and the estimate for such calls."""
        op, (kind, device) = execution.plan.op_tasks[task], self.keys(site)
        nbytes, dtypes = self.saw(execution, task, op, arguments, value)
        history = history_of(execution.plan)
        history.seconds[task, kind] = seconds + history.assembling.pop(task, 0)
        return nbytes, self.book.record(op_key(op, kind, dtypes), device, nbytes, seconds)

    def _describe(self, site: Site) -> Node:
        if isinstance(site, Host):
            return Node("cpu", 0, math.inf, math.inf, 0, site.threads, identity=HOST)
        info, key = site.info, self.keys(site)[1]
        latency = ASSUMED_LATENCY if info.latency is None else info.latency
        bandwidth = info.bandwidth or ASSUMED_BANDWIDTH
        (latency_in, bandwidth_in), (latency_out, bandwidth_out) = (
            self.book.link(direction, key, latency, bandwidth) for direction in ("h2d", "d2h")
        )
        if info.shares_memory:  # it borrows the host's arrays
            bandwidth_in = bandwidth_out = math.inf
        return Node(
            info.kind,
            int(site.name.partition(":")[2]),
            bandwidth_in,
            bandwidth_out,
            (latency_in + latency_out) / 2,
            lanes=max(1, min(len(self._lanes.get(site, ())), info.streams)),
            serial=info.streams == 1,
            overhead=HANDOVER_SECONDS,
            identity=key,
            implements=site.executor.implements,
        )
