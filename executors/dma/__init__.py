"""The base of the simulated devices: real results in memory of their own, in at least the time that a model gives."""

from executors.dma.engines import Modelled
from executors.dma.executor import SimulatedExecutor
from executors.dma.profile import Profile, Workload

__all__ = ["Modelled", "Profile", "SimulatedExecutor", "Workload"]
