"""Keeps a plan's placement once there is nothing left to measure, so that later runs decide nothing.

Placing a task as it becomes ready costs hundreds of microseconds, which can be more than the task itself. So a
placement *settles*, for each set of input shapes, in one of two ways:

- The CPU is known to be best for every call, by a margin that no queueing could make up. The whole plan then goes
  there, even if it has never run.
- A run placed every task by known costs, and all its trials lost. That run's decisions are then kept.

Long tasks that are spread over several sites never settle: deciding is cheap beside them, and balances their load.

A settled plan is placed afresh when a cost or a size has moved, a device has refused a task, or a kernel that was
wanted for a trial has been built; and whenever it has run for a hundred times as long as placing it afresh would take.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from taskgraph.costs.history import history_of
from taskgraph.costs.keys import Size
from taskgraph.costs.shapes import shapes
from taskgraph.graph.op import Op
from taskgraph.graph.options import Options
from taskgraph.graph.stand_ins import stand_in
from taskgraph.placement.calibration import RETRY_SHARE, Findings
from taskgraph.placement.choices import Assignment, Choices, Decision
from taskgraph.placement.learning import HANDOVER_SECONDS, Learner
from taskgraph.placement.prediction import Prediction, Predictor
from taskgraph.placement.sites import Candidates, Device, Host, Site
from taskgraph.planning.plan import Plan

MEASURE_ONE_IN = 16  # a settled plan's brief operators on the CPU are timed in one run of this many
LONG_SECONDS = 5e-3  # a task that takes longer hardly notices being timed or placed
_NEVER_HELPS = 8  # a device this many times slower than the CPU adds too little to be worth a copy
_MOVED = 1.5  # the change in a cost that unsettles a plan
_MOST_KEPT = 16  # for different shapes of the inputs
_HOST_IS_BEST = "the CPU was known to be best for every task of the graph, counting the hand-over to a device"


class _CallClass(NamedTuple):
    """Tasks whose calls cost the same."""

    op: Op
    size: Size
    options: Options
    candidates: Candidates
    tasks: list[int]


class _PlanState:
    """How far a plan has settled, for inputs of certain shapes."""

    assignment: Assignment | None = None  # once it has settled
    findings: Findings | None = None  # of the last run that placed its tasks one by one
    costs: Any = None  # predictions by class and candidate, when it settled
    seconds = 0.0  # predicted for the calls of one run
    seconds_since = 0.0  # the same, summed over the runs since it settled
    review_after = 0.0  # the value of `seconds_since` at which it is placed afresh
    runs = 0
    revision = builds = reshapes = 0  # the counters of the cost model, the learner and the history, when last checked

    def __init__(self, classes: list[_CallClass] | None, is_fixed: bool) -> None:
        self.classes = classes  # None while some shape is unknown
        self.is_fixed = is_fixed  # the shapes follow from the graph's arrays and the inputs


class Settler:
    def __init__(self, learner: Learner, predictor: Predictor, host: Host, prefers_host: bool) -> None:
        """With `prefers_host`, a plan may settle on the CPU before its first run."""
        self._learner, self._predictor, self._host, self._prefers_host = learner, predictor, host, prefers_host

    def assign(
        self, plan: Plan, choices: Choices, inputs: Mapping[str, Any], resident: bool
    ) -> tuple[Assignment | None, bool]:
        """See `Placer.assign`."""
        states: dict[Any, _PlanState] = choices.cache.setdefault(_PlanState, {})
        key = (
            resident,
            *[(x.shape, x.dtype) if isinstance(x, np.ndarray) else None for x in map(inputs.get, plan.inputs)],
        )
        state, reshapes = states.get(key), history_of(plan).revision
        if state is None or (not state.is_fixed and (state.reshapes != reshapes or state.classes is None)):
            if len(states) >= _MOST_KEPT:
                states.clear()
            state = states[key] = _state_of(plan, choices, inputs)
            state.reshapes = reshapes
        if state.assignment is not None and not self._still_holds(state, choices):
            state.assignment = state.findings = None
        elif state.assignment is None and state.classes is not None:
            self._settle(state, choices, may_skip_run=self._prefers_host and not resident)
        if state.assignment is None:
            if state.findings is None or state.findings.is_complete:
                state.findings = Findings()
            choices.cache[Findings] = state.findings
            return None, True
        state.runs += 1
        is_long = state.seconds > LONG_SECONDS * len(choices.open)
        return state.assignment, is_long or not state.is_fixed or not state.runs % MEASURE_ONE_IN

    def _still_holds(self, state: _PlanState, choices: Choices) -> bool:
        assert state.classes is not None
        state.seconds_since += state.seconds
        if choices.was_refused or state.builds != self._learner.builds:
            choices.was_refused = False
            return False
        if state.seconds_since > state.review_after:
            for calls in state.classes:
                self._predictor.trial_history(calls.op, calls.size).spent += state.seconds_since
            return False
        if state.revision != self._learner.model.revision:
            state.revision = self._learner.model.revision
            for before, now in zip(state.costs, self._predictions(state.classes), strict=True):
                for site, each in now.items():
                    old, new = before[site].run + HANDOVER_SECONDS, each.run + HANDOVER_SECONDS
                    if each.is_known and max(old / new, new / old) > _MOVED:
                        return False
        return True

    def _settle(self, state: _PlanState, choices: Choices, may_skip_run: bool) -> None:
        assert state.classes is not None
        revision, builds, costs = self._learner.model.revision, self._learner.builds, self._predictions(state.classes)
        findings, host = state.findings, self._host
        if not all(any(each.is_known for each in by_site.values()) for by_site in costs):
            return
        if any(self._awaits_retry(calls, by_site) for calls, by_site in zip(state.classes, costs, strict=True)):
            return
        best = [min(each.run for each in by_site.values() if each.is_known) for by_site in costs]
        seconds = sum(least * len(calls.tasks) for least, calls in zip(best, state.classes, strict=True))
        if may_skip_run and len(choices.open) == len(choices.candidates) and all(map(self._host_is_best, costs)):
            decisions: dict[int, Decision] = {}
            for calls, by_site in zip(state.classes, costs, strict=True):
                named = [(site.name, each) for site, each in by_site.items()]
                decisions |= dict.fromkeys(calls.tasks, Decision(host.name, _HOST_IS_BEST, named))
            state.assignment = Assignment(dict.fromkeys(choices.open, host), decisions)
        elif findings is not None and findings.is_conclusive(choices.open):
            if seconds > LONG_SECONDS * len(choices.open) and len(set(findings.sites.values())) > 1:
                return
            state.assignment, builds = Assignment(findings.sites, findings.decisions), findings.builds
        else:
            return
        trials = sum(each.run for by_site in costs for each in by_site.values() if each.source == "measured")
        state.review_after = (trials + 2 * HANDOVER_SECONDS * len(choices.open)) / RETRY_SHARE
        state.costs, state.seconds, state.seconds_since = costs, seconds, 0
        state.revision, state.builds = revision, builds

    def _predictions(self, classes: list[_CallClass]) -> list[dict[Site, Prediction]]:
        return [{site: self._predictor.alone(*calls[:3], site) for site in calls.candidates} for calls in classes]

    def _awaits_retry(self, calls: _CallClass, by_site: dict[Site, Prediction]) -> bool:
        """Whether a site that lost with a single time is due a second try in the next run."""
        history = self._predictor.trial_history(calls.op, calls.size)
        best = min(each.run for each in by_site.values() if each.is_known)
        return any(
            history.may_have_spiked(self._learner.keys(site)[1], each.estimate, history.runs + 1)
            for site, each in by_site.items()
            if each.source == "measured" and each.run > best and each.estimate
        )

    def _host_is_best(self, by_site: dict[Site, Prediction]) -> bool:
        own = by_site.get(self._host)
        if own is None or not own.is_known:
            return False
        # OpenCL on a CPU has the workers' own cores, so it can't add to them.
        others = (
            (each, 1 if site.info.emulated else _NEVER_HELPS)
            for site, each in by_site.items()
            if isinstance(site, Device)
        )
        return own.run < HANDOVER_SECONDS or all(each.run > margin * own.run for each, margin in others)


def _state_of(plan: Plan, choices: Choices, inputs: Mapping[str, Any]) -> _PlanState:
    given = {task: shape for name, task in plan.inputs.items() if (shape := stand_in(inputs.get(name))) is not None}
    sizes = shapes(plan, given, {})[1]
    is_fixed = all(task in sizes for task in choices.open)
    if not is_fixed:
        history = history_of(plan)
        sizes = shapes(plan, history.values | given, history.sizes.copy())[1]
        if not all(task in sizes for task in choices.open):
            return _PlanState(None, is_fixed)
    classes: dict[Any, _CallClass] = {}
    for task in choices.open:
        calls = _CallClass(plan.op_tasks[task], sizes[task], plan.options(task), choices.candidates[task], [])
        key = calls.op, calls.size, repr(calls.options.cost), calls.candidates
        classes.setdefault(key, calls).tasks.append(task)
    return _PlanState(list(classes.values()), is_fixed)
