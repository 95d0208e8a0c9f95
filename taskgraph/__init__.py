"""Run a graph of tasks across CPUs, GPUs and accelerators."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from taskgraph import ops
from taskgraph.errors import Cancelled, CycleError, GraphError, RaceError, RunError, WorkerLost
from taskgraph.graph.graph import Graph
from taskgraph.graph.marks import accumulate, read, update, write
from taskgraph.graph.op import In, InOut, Out, op
from taskgraph.graph.task import Task

if TYPE_CHECKING:
    from taskgraph.device.machine import Machine
    from taskgraph.events.event import Event, EventType
    from taskgraph.events.options import EventOptions
    from taskgraph.events.recorder import record_event
    from taskgraph.formats.dask import dask_get
    from taskgraph.formats.networkx import from_networkx
    from taskgraph.formats.reading import load
    from taskgraph.observe.ranges import span
    from taskgraph.runtime.lifecycle import Run, Runtime, run
    from taskgraph.runtime.operators import execute, verify
    from taskgraph.scheduling.policies import add_policy
    from taskgraph.simulation import simulate
    from taskgraph.steps.operators import fuse, kernel

__version__ = "0.1.0"

__all__ = [
    "Cancelled",
    "CycleError",
    "Event",
    "EventOptions",
    "EventType",
    "Graph",
    "GraphError",
    "In",
    "InOut",
    "Machine",
    "Out",
    "RaceError",
    "Run",
    "RunError",
    "Runtime",
    "Task",
    "WorkerLost",
    "accumulate",
    "add_policy",
    "dask_get",
    "execute",
    "from_networkx",
    "fuse",
    "kernel",
    "load",
    "op",
    "ops",
    "read",
    "record_event",
    "run",
    "simulate",
    "span",
    "update",
    "verify",
    "write",
]

# Loaded on first use: a program pays only for what it uses, and one that only builds a graph does without numba.
_LAZY = {
    "Event": "events.event",
    "EventOptions": "events.options",
    "EventType": "events.event",
    "Machine": "device.machine",
    "Run": "runtime.lifecycle",
    "Runtime": "runtime.lifecycle",
    "add_policy": "scheduling.policies",
    "dask_get": "formats.dask",
    "execute": "runtime.operators",
    "from_networkx": "formats.networkx",
    "fuse": "steps.operators",
    "kernel": "steps.operators",
    "load": "formats.reading",
    "record_event": "events.recorder",
    "run": "runtime.lifecycle",
    "simulate": "simulation",
    "span": "observe.ranges",
    "verify": "runtime.operators",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
