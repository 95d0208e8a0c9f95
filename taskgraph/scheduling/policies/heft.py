"""Heterogeneous Earliest Finish Time (Topcuoglu, Hariri and Wu, 2002).

Tasks go in order of the longest path still ahead of them, each to where it would end first.
"""

from taskgraph.scheduling.problem import Problem, Schedule


def heft(problem: Problem) -> Schedule:
    return problem.schedule(problem.upward_ranks())
