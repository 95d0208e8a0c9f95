"""What the rest of a graph costs after each task, on a runtime's devices, with the costs and shapes known so far.

A task that is placed by its own cost alone never moves to a device whose upload only pays off over the following tasks.
So each prediction includes the time *ahead*: the least that the graph needs from the task's end on that site.

That table is computed in plain Python, so a run never waits for numba. It is computed again when costs or shapes have
changed, but in no more than a twentieth of the time, beyond a fixed allowance for a run that meets new calls.

A policy other than "auto" also gives a whole schedule. The thread that submits a run computes that, and computes it
again only once the costs have moved by a fifth.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from taskgraph.costs.history import history_of
from taskgraph.costs.keys import Size
from taskgraph.costs.shapes import shapes
from taskgraph.graph.op import Op
from taskgraph.placement.choices import Choices
from taskgraph.placement.learning import Learner
from taskgraph.placement.sites import Site
from taskgraph.planning.plan import Plan
from taskgraph.scheduling import policies
from taskgraph.scheduling.communication import Communication
from taskgraph.scheduling.cost_matrix import blank_costs, hint_for
from taskgraph.scheduling.policies.auto import ranks_and_lookahead
from taskgraph.scheduling.problem import Floats, Problem

Guess = Callable[[Op, Size, Any, Site], tuple[float, bool]]  # seconds, and whether they are known

_PATIENCE = 20  # after a refresh that took t, the next waits for 20 t
# A run's allowance, in tasks summed over its refreshes. A refresh for each task of a large graph would be quadratic.
_URGENT_ROWS = 1500
_UNKNOWN_SECONDS = 1e-3  # what a policy of the user's is told of a task that has no cost on any device


class Lookahead:
    """Lists are by task. It holds no reference to its plan, in whose cache it lives."""

    def __init__(self, choices: Choices, sites: Sequence[Site]) -> None:
        self._candidates, self.sites = choices.candidates, list(sites)
        self.columns = {site: column for column, site in enumerate(sites)}
        self.sizes: dict[int, Size] = {}
        self.ranks: list[float] = []
        self.ahead: list[list[float]] = []  # by task, then by `columns[site]`
        self.shares: list[float] = []  # the task's share of its inputs' copies, which other readers may split
        self.planned: dict[int, tuple[Site, float]] = {}  # the site and start in the policy's schedule
        self.reshaped = True  # some call's size differs from `sizes`
        self._revision = -1
        self._not_before = 0.0
        self._run = self._urgent_rows = 0
        self._planned_costs: Floats | None = None

    def refresh(self, plan: Plan, learner: Learner, guess: Guess, run: int, urgent: bool) -> None:
        """Updates `ranks`, `ahead` and `shares` if that is due. `run` is a number that grows with each run."""
        if run > self._run:
            self._run, self._urgent_rows = run, _URGENT_ROWS
        if not self.reshaped and self._revision == learner.model.revision:
            return
        began = time.perf_counter()
        if began < self._not_before and not (urgent and self._urgent_rows > 0):
            return
        self._urgent_rows -= plan.size
        self._revision = learner.model.revision
        if self.reshaped:
            self._flow, self.sizes = _flow_of(plan)
            self.reshaped, self.shares = False, _shares(self._flow)
        ranks, ahead = ranks_and_lookahead(
            self._problem(plan, learner, guess, self._flow, self.sizes, compiled=False)[0]
        )
        self.ranks, self.ahead = ranks.tolist(), ahead.tolist()
        self._not_before = began + _PATIENCE * (time.perf_counter() - began)

    def apply_policy(self, plan: Plan, learner: Learner, guess: Guess, policy: str | policies.Policy) -> None:
        """Updates `planned`. A built-in policy leaves out tasks with unmeasured costs, so that they get trials."""
        problem, unknown = self._problem(plan, learner, guess, *_flow_of(plan), compiled=True)
        costs = problem._costs
        if policy not in policies.BUILT_IN:
            known = np.where(unknown, math.inf, costs).min(axis=1, keepdims=True)
            np.copyto(costs, np.where(np.isinf(known), _UNKNOWN_SECONDS, known), where=unknown)
        now, then = np.where(np.isfinite(costs), costs, 0), self._planned_costs
        if then is not None and np.abs(now - then).sum() <= 0.2 * then.sum():
            return
        slots = policies.solve(policy, problem).slots
        devices, starts = slots["device"].tolist(), slots["start"].tolist()
        blind = unknown[np.arange(len(devices)), devices] & (policy in policies.BUILT_IN)
        self.planned = {task: (self.sites[devices[task]], starts[task]) for task in self._candidates if not blind[task]}
        self._planned_costs = None if blind.any() else now

    def _problem(
        self, plan: Plan, learner: Learner, guess: Guess, flow: Communication, sizes: dict[int, Size], compiled: bool
    ) -> tuple[Problem, Any]:
        """The problem, and a mask of the costs in it that are only guesses. Column 0 is the CPU."""
        machine = learner.machine(self.sites[1:])  # type: ignore[arg-type]
        costs = blank_costs(plan, machine)
        unknown = np.zeros(costs.shape, bool)
        costs[: plan.task_count, 1:] = math.inf
        for call, options in plan.call_options().items():
            costs[plan.table.tasks_of(call)[0], 0] = hint_for(options, "cpu") or 0
        for (task, kind), seconds in history_of(plan).measured(plan).items():
            if kind == "cpu":
                costs[task, 0] = seconds
        rows: dict[Any, tuple[list[float], list[bool]]] = {}
        tasks, chosen = list(self._candidates), []
        for task, candidates in self._candidates.items():
            op = plan.op_tasks[task]
            size, options = sizes.get(task) or learner.last_size.get(op.name, (1, ())), plan.options(task)
            key = op, size, id(options), candidates
            if key not in rows:
                guesses = [
                    guess(op, size, options, site) if site in candidates else (math.inf, True) for site in self.sites
                ]
                rows[key] = [seconds for seconds, _ in guesses], [not known for _, known in guesses]
            chosen.append(rows[key])
        costs[tasks], unknown[tasks] = [row[0] for row in chosen], [row[1] for row in chosen]
        return Problem(plan, machine, flow, costs, compiled), unknown


def _flow_of(plan: Plan) -> tuple[Communication, dict[int, Size]]:
    history = history_of(plan)
    values, sizes = shapes(plan, history.values.copy(), history.sizes.copy())
    return Communication(plan, values, host=True), sizes


def _shares(flow: Communication) -> list[float]:
    edges = flow.edges[flow.edges["item"] >= 0]
    whole = np.bincount(edges["after"], edges["nbytes"], flow.size)
    own = np.bincount(edges["after"], edges["nbytes"] / np.bincount(edges["item"])[edges["item"]], flow.size)
    return np.where(whole > 0, own / np.maximum(whole, 1), 1).tolist()  # type: ignore[no-any-return]
