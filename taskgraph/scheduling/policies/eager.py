"""The policy that needs no costs.

Tasks go in the order that they become ready, each to the lane that is free first. A tie goes to the lane that can have
the task's data soonest.
"""

import numpy as np

from taskgraph.scheduling.problem import Problem, Schedule


def eager(problem: Problem) -> Schedule:
    return problem._schedule(np.zeros(len(problem.costs)), eager=True)
