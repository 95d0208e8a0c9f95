"""Critical Path On a Processor (Topcuoglu, Hariri and Wu, 2002).

Tasks go in order of the longest path through them. Those on the critical path all go to the one device that runs it
fastest, and any other to where it would end first.
"""

import numpy as np

from taskgraph.scheduling.problem import Problem, Schedule


def cpop(problem: Problem) -> Schedule:
    upward = problem.upward_ranks()
    ranks = upward + problem.downward_ranks()
    path = np.array(_critical_path(problem, upward))
    path = path[np.isfinite(problem.costs[path]).sum(axis=1) > 1]  # a task with one possible device has no vote
    costs = problem.costs[path]
    able = np.isfinite(costs)
    # Where no device can run all of the path, the best of those that run most of it.
    device = np.lexsort((np.where(able, costs, 0).sum(axis=0), -able.sum(axis=0)))[0]
    given = np.full(len(ranks), -1)
    given[path[able[:, device]]] = device
    return problem._schedule(ranks, given=given)


def _critical_path(problem: Problem, upward: np.ndarray) -> list[int]:
    edges, tasks = problem._edges, problem._tasks
    onward = problem._mean_delays + upward[edges["after"]]
    order = np.lexsort((edges["after"], -onward, edges["before"]))  # each task's critical successor first
    successors, first, end = edges["after"][order].tolist(), tasks["first_out"].tolist(), tasks["end_out"].tolist()
    path = [int(np.where(tasks["first_in"] == tasks["end_in"], upward, -1).argmax())]
    while first[path[-1]] < end[path[-1]]:
        path.append(successors[first[path[-1]]])
    return path
