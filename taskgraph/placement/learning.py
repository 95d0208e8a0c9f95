"""Measures a runtime's operators and copies as they run, and describes its devices by those measurements.

Only a graph that may use a device is measured: in its first runs, and in a sample of the rest. Times go into the
process's `CostModel`. They also go, with the shapes that were seen, into the plan's `History`.
"""

import math
import threading
from collections.abc import Sequence
from typing import Any

from taskgraph.costs.compile_time import seconds_of_work
from taskgraph.costs.history import history_of
from taskgraph.costs.keys import HOST, Size, device_key, op_key, size_of
from taskgraph.costs.model import KEPT, Estimate, class_of
from taskgraph.costs.storage import shared_model
from taskgraph.device.machine import Machine, Node
from taskgraph.graph.op import Op
from taskgraph.graph.stand_ins import stand_in
from taskgraph.placement.protocols import Run
from taskgraph.placement.sites import Device, Host, Site
from taskgraph.planning.plan import Plan

ASSUMED_LATENCY, ASSUMED_BANDWIDTH = 10e-6, 10e9  # of a link that says nothing of itself: PCIe
HANDOVER_SECONDS = 100e-6  # for the coordinator to notice a result and pass it to another device


class Learner:
    """Any thread may call anything."""

    def __init__(self, host: Host) -> None:
        self.model = shared_model()
        self.last_size: dict[str, Size] = {}  # by the name of an operator
        self.builds = 0  # counts the kernels that have been built for trials
        self._host = host
        self._keys: dict[Site, tuple[str, str]] = {host: ("cpu", HOST)}
        self._lanes: dict[Device, set[str]] = {}  # each device's lanes that have run a kernel
        self._link_free_ns: dict[tuple[Device, str], int] = {}
        self._nodes: dict[Site, tuple[int, Node]] = {}

    def keys(self, site: Site) -> tuple[str, str]:
        """The site's kind, and its key in the cost model."""
        keys = self._keys.get(site)
        if keys is None:
            assert isinstance(site, Device)
            keys = self._keys[site] = site.info.kind, device_key(site.info)
        return keys

    def estimate(self, op: Op, size: Size, site: Site) -> Estimate | None:
        kind, device = self.keys(site)
        return self.model.estimate(op_key(op, kind, size[1]), device, size[0])

    def node(self, site: Site) -> Node:
        revision, node = self._nodes.get(site, (-1, None))
        if node is None or revision != self.model.revision:
            node = self._describe(site)
            self._nodes[site] = self.model.revision, node
        return node

    def machine(self, devices: Sequence[Device]) -> Machine:
        return Machine._of_runtime([self._describe(self._host), *map(self._describe, devices)])

    def saw(self, run: Run, task: int, op: Op, arguments: Sequence[Any], value: Any) -> Size:
        """Notes the shapes of a call that is bound and hasn't ended."""
        plan, size = run.plan, size_of(op, arguments)
        if history_of(plan).sizes.get(task) != size:
            self._resized(plan, op, size, [task])
            for source in plan.sources(task):
                if source not in plan.op_tasks:
                    self.saw_value(plan, source, run.value(source))
            self.saw_value(plan, task, value)
        return size

    def saw_value(self, plan: Plan, task: int, value: Any) -> None:
        if (shape := stand_in(value)) is not None:
            history_of(plan).values[task] = shape

    def saw_lane(self, device: Device, lane: str) -> None:
        """Notes that a lane has run a kernel. A device is taken to run as many at once as it has such lanes."""
        lanes = self._lanes.setdefault(device, set())
        if lane not in lanes:
            lanes.add(lane)
            self._nodes.pop(device, None)

    def note_build(self) -> None:
        self.builds += 1

    def ran_on_host(
        self, run: Run, task: int, arguments: Sequence[Any], value: Any, start_ns: int, end_ns: int
    ) -> float:
        """Records a call on the CPU, and returns its seconds. Only the worker that made the call may call this."""
        op, seconds = run.plan.op_tasks[task], {task: seconds_of_work(start_ns, end_ns, threading.get_ident())}
        self.ran(run.plan, op, self.saw(run, task, op, arguments, value), self._host, seconds)
        return seconds[task]

    def ran(self, plan: Plan, op: Op, size: Size, site: Site, seconds: dict[int, float]) -> None:
        """Records calls of one operator and size. `seconds` is by task."""
        (kind, device), history = self.keys(site), history_of(plan)
        sizes = history.sizes
        if resized := [task for task in seconds if task not in sizes or sizes[task] != size]:
            self._resized(plan, op, size, resized)
        history.seconds.update({(task, kind): each for task, each in seconds.items()})
        for each in list(seconds.values())[-KEPT:]:
            self.model.record(op_key(op, kind, size[1]), device, size[0], each)

    def copied(self, device: Device, direction: str, nbytes: int, start_ns: int, end_ns: int) -> None:
        """Records a copy, unless it overlapped an earlier one on the link, which would have slowed it."""
        free_ns = self._link_free_ns.get((device, direction), 0)
        self._link_free_ns[device, direction] = max(free_ns, end_ns)
        if nbytes and free_ns <= start_ns < end_ns:
            self.model.record(direction, self.keys(device)[1], nbytes, (end_ns - start_ns) / 1e9)

    def _resized(self, plan: Plan, op: Op, size: Size, tasks: list[int]) -> None:
        """Notes the tasks' new size, and forgets the times that they took at the old one."""
        history = history_of(plan)
        for task in history.sizes.keys() & tasks:
            history.revision += abs(class_of(history.sizes[task][0]) - class_of(size[0])) > 1
            for kind, _ in list(self._keys.values()):
                history.seconds.pop((task, kind), None)
        history.sizes.update(dict.fromkeys(tasks, size))
        self.last_size[op.name] = size

    def _describe(self, site: Site) -> Node:
        if isinstance(site, Host):
            return Node("cpu", 0, math.inf, math.inf, 0, site.threads, identity=HOST)
        info, key = site.info, self.keys(site)[1]
        latency = ASSUMED_LATENCY if info.latency is None else info.latency
        bandwidth = info.bandwidth or ASSUMED_BANDWIDTH
        (latency_in, bandwidth_in), (latency_out, bandwidth_out) = (
            self.model.link(direction, key, latency, bandwidth) for direction in ("h2d", "d2h")
        )
        if info.shares_memory:  # such a device uses the host's arrays in place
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
