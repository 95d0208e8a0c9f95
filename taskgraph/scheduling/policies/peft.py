"""Predict Earliest Finish Time (Arabnejad and Barbosa, 2014).

A table gives, for each task and device, the least time that the rest of the graph could take from there. Tasks go in
order of its mean, each to where its own end plus that time is least.
"""

from taskgraph.scheduling.problem import Problem, Schedule


def peft(problem: Problem) -> Schedule:
    ahead = problem.look_ahead()
    return problem.schedule(problem.mean_over_devices(ahead), ahead)
