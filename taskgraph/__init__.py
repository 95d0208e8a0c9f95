"""Run a graph of tasks across CPUs, GPUs and accelerators."""

from taskgraph import ops
from taskgraph.errors import Cancelled, CycleError, GraphError, RaceError, RunError
from taskgraph.formats.networkx import from_networkx
from taskgraph.graph.graph import Graph
from taskgraph.graph.marks import accumulate, read, update, write
from taskgraph.graph.op import In, InOut, Out, op
from taskgraph.graph.task import Task

__version__ = "0.1.0"

__all__ = [
    "Cancelled",
    "CycleError",
    "Graph",
    "GraphError",
    "In",
    "InOut",
    "Out",
    "RaceError",
    "RunError",
    "Task",
    "accumulate",
    "from_networkx",
    "op",
    "ops",
    "read",
    "update",
    "write",
]
