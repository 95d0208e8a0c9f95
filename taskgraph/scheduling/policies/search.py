"""Starts from the best schedule of the other policies, and improves it by simulated annealing.

The budget counts schedules tried, not seconds, so the same seed gives the same answer on any computer. By default it is
as many as place `PLACEMENTS` tasks and edges in all, up to `MOST_TRIES`. It stops early at the lower bound.
"""

import numpy as np

from taskgraph.graph.options import count
from taskgraph.scheduling.loops.annealing import DICE, anneal
from taskgraph.scheduling.policies import BUILT_IN, solve
from taskgraph.scheduling.problem import NO_PENALTIES, Problem, Schedule

PLACEMENTS = 4_000_000
MOST_TRIES = 20_000
_AT_ONCE = 50_000  # tries between two chances for Ctrl-C


def search(problem: Problem, budget: int | None = None, seed: int = 0) -> Schedule:
    rows = len(problem.costs)
    left = min(MOST_TRIES, PLACEMENTS // (rows + len(problem._edges))) if budget is None else count("budget", budget)
    random = np.random.default_rng(count("seed", seed))
    starts = (solve(name, problem) for name in BUILT_IN if name != "search")
    best: Schedule = min(starts, key=lambda schedule: schedule.makespan)
    bound = problem.lower_bound() * (1 + 1e-12)
    while left > 0 and best.makespan > bound:
        tries = min(left, _AT_ONCE, max(PLACEMENTS // rows, 8))
        left -= tries
        slots = best.slots.copy()
        scratch = slots.copy(), np.empty(rows), np.empty(rows, np.int64), NO_PENALTIES
        anneal(problem._model, problem._state(), scratch, slots, best.makespan, bound, random.random((tries, DICE)))
        found = problem._schedule(-slots["turn"].astype(np.float64), given=slots["device"])
        best = found if found.makespan < best.makespan else best
    return best
