"""The default: costs, the place of the data, and the critical path.

Each task is advised by what the rest of the graph would take from each device, with the copies on the way, so a chain
moves to a device when the whole of it gains, though its first task alone would lose. A runtime follows this advice and
corrects it as devices fall idle. In virtual time nothing is unforeseen, so the corrections are made in advance: the
advice is tried in a few orders, and with and without regard to who is busy, and the shortest schedule is kept.
"""

import numpy as np

from taskgraph.scheduling.problem import Floats, Problem, Schedule


def advice(problem: Problem) -> tuple[Floats, Floats]:
    """Ranks, and the time ahead of each task by device."""
    return problem.upward_ranks(), problem.look_ahead(_with_uploads(problem))


def auto(problem: Problem) -> Schedule:
    ranks, ahead = advice(problem)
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
