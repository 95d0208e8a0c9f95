"""Graphs run in virtual time."""

from taskgraph.simulation.result import Simulation
from taskgraph.simulation.simulator import simulate

__all__ = ["Simulation", "simulate"]
