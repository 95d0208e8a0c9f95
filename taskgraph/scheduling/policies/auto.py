"""The default policy: it weighs costs, the place of the data, and the critical path.

HEFT puts each task where it ends first, so a series of tasks never moves to a device if its first task alone would lose
by the upload. Here each task is also charged what the rest of the graph would take from that device, copies included,
as in PEFT. The series then moves whenever the whole of it gains.

A runtime uses only `ranks_and_lookahead`, and corrects its mistakes by stealing (`placement.cost_placer`). A simulation
has no idle device to react to, so `auto` tries five variants in advance and keeps the shortest schedule.
"""

import numpy as np

from taskgraph.scheduling.problem import Floats, Problem, Schedule


def ranks_and_lookahead(problem: Problem) -> tuple[Floats, Floats]:
    """Each task's upward rank, and the least time from its end on each device to the end of the graph."""
    return problem.upward_ranks(), problem.look_ahead(_with_uploads(problem))


def auto(problem: Problem) -> Schedule:
    ranks, ahead = ranks_and_lookahead(problem)
    as_added = -np.arange(len(ranks), dtype=np.float64)  # a program tends to add one item's tasks together
    homes = (_with_uploads(problem) + ahead).argmin(axis=1)
    tries = ((ranks, ahead), (ranks, None), (as_added, ahead), (problem.mean_over_devices(ahead), ahead))
    best = min((problem.schedule(*arguments) for arguments in tries), key=lambda schedule: schedule.makespan)
    at_home = problem._schedule(ranks, given=homes)
    return at_home if at_home.makespan < best.makespan else best


def _with_uploads(problem: Problem) -> Floats:
    """The costs, plus each task's share of bringing the host's own arrays."""
    edges, links = problem._edges, problem._links
    uploads = edges[edges["before"] == problem._flow.source]
    if not len(uploads):
        return problem.costs
    shares = uploads["nbytes"] / np.bincount(uploads["item"])[uploads["item"]]
    nbytes = np.bincount(uploads["after"], shares, len(problem.costs))
    per_byte = np.where(np.isfinite(problem.costs[problem._flow.source]), 0, links["per_byte_in"])
    return problem.costs + np.outer(nbytes, per_byte)
