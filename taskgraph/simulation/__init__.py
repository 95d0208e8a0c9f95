"""`tg.simulate`: a graph on any machine, in virtual time.

There is no event loop here, and no task is called. `simulator` gathers the costs and has a policy from `scheduling`
make a static schedule. `result` presents that schedule as a run, with the same trace, figures and report.

So a new effect of the hardware is modelled in `scheduling.loops.list_scheduler`, and a new source of costs goes in
`simulator`.
"""

from taskgraph.simulation.result import Simulation
from taskgraph.simulation.simulator import simulate

__all__ = ["Simulation", "simulate"]
