"""The base of the simulated devices: real results in memory of their own, in at least the time that a model gives.

    executor   `SimulatedExecutor`, which turns each copy and launch into a job; owns the count of allocated bytes
    engines    the threads that play DMA engines and compute units; owns the jobs in flight
    link       when each copy ends, given the others on the same wire
    buffer     the device's memory
    profile    the figures that tell one device from another; `options` checks users' overrides

A new simulated device is a subclass with a `Profile`: `executors.dsp` is a complete example.
"""

from executors.dma.engines import Modelled
from executors.dma.executor import SimulatedExecutor
from executors.dma.profile import Profile, Workload

__all__ = ["Modelled", "Profile", "SimulatedExecutor", "Workload"]
