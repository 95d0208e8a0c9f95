"""Run a graph of tasks across CPUs, GPUs and accelerators."""

from taskgraph import ops
from taskgraph.errors import Cancelled, CycleError, GraphError, RaceError, RunError
from taskgraph.graph.op import In, InOut, Out, op

__version__ = "0.1.0"

__all__ = [
    "Cancelled",
    "CycleError",
    "GraphError",
    "In",
    "InOut",
    "Out",
    "RaceError",
    "RunError",
    "op",
    "ops",
]
