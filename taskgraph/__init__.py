"""Run a graph of tasks across CPUs, GPUs and accelerators."""

from taskgraph.errors import Cancelled, CycleError, GraphError, RaceError, RunError

__version__ = "0.1.0"

__all__ = [
    "Cancelled",
    "CycleError",
    "GraphError",
    "RaceError",
    "RunError",
]
