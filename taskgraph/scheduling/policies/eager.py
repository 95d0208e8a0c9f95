"""Needs no costs. Tasks go in the order that they become ready, each to the lane that is free first; of lanes that are
free alike, to the one that can have its data soonest."""

import numpy as np

from taskgraph.scheduling.problem import Problem, Schedule


def eager(problem: Problem) -> Schedule:
    return problem._schedule(np.zeros(len(problem.costs)), eager=True)
