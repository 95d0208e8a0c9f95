"""Run a graph of tasks across CPUs, GPUs and accelerators."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from taskgraph import ops
from taskgraph.errors import Cancelled, CycleError, GraphError, RaceError, RunError
from taskgraph.formats.networkx import from_networkx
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
    from taskgraph.formats.reading import load
    from taskgraph.observe.ranges import span
    from taskgraph.planning.policies import add_policy
    from taskgraph.runtime.operators import execute, verify
    from taskgraph.runtime.process import Run, Runtime, run
    from taskgraph.simulation import simulate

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
    "accumulate",
    "add_policy",
    "dask_get",
    "execute",
    "from_networkx",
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

# These load numba, which a program that only builds a graph can do without.
_LAZY = {
    "span": "observe.ranges",
    "execute": "runtime.operators",
    "verify": "runtime.operators",
    "Run": "runtime.process",
    "Runtime": "runtime.process",
    "run": "runtime.process",
}
_LAZY |= {"Event": "events.event", "EventType": "events.event", "EventOptions": "events.options"}
_LAZY |= {"record_event": "events.recorder", "dask_get": "formats.dask", "load": "formats.reading"}
_LAZY |= {"Machine": "device.machine", "add_policy": "planning.policies", "simulate": "simulation"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
