"""Keeps a plan's placement once there is nothing more to find out, so that later runs decide nothing.

A placement settles in one of two ways. If the CPU is known to be best for every call by a margin that no queue could
make up, all of the plan goes there at once. Otherwise the decisions of a run are kept if every trial in it lost.
Long tasks that are spread over several sites never settle: deciding costs them nothing, and it evens out their luck.

A settled plan is placed afresh when a cost or a size has moved, when a kernel that it wanted to try has been built, and
when so much time has passed that looking again costs a hundredth of it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from taskgraph.costs.history import history_of
from taskgraph.costs.keys import Size
from taskgraph.costs.shapes import shapes, stand_in
from taskgraph.graph.op import Op
from taskgraph.graph.options import Options
from taskgraph.placement.calibration import RETRY_SHARE, Findings
from taskgraph.placement.choices import Assignment, Choices, Decision
from taskgraph.placement.learning import HANDOVER_SECONDS, Learner
from taskgraph.placement.prediction import Prediction, Predictor
from taskgraph.placement.sites import Candidates, Device, Host, Site
from taskgraph.planning.plan import Plan

MEASURE_ONE_IN = 16  # runs, of brief operators on the CPU
LONG_SECONDS = 5e-3
_NEVER_HELPS = 8  # a device this many times slower than the CPU adds too little to be worth a copy
_MOVED = 1.5  # the change in a cost that unsettles a plan
_MOST_KEPT = 16  # for different shapes of the inputs
_HOST_IS_BEST = "the CPU was known to be best for every task of the graph"


class _Class(NamedTuple):
    """Calls that cost the same."""

    op: Op
    size: Size
    options: Options
    candidates: Candidates
    tasks: list[int]


class _Case:
    """A plan, with inputs of certain shapes."""

    assignment: Assignment | None = None
    findings: Findings | None = None  # of its last run that had a choice
    costs: Any = None  # by class and candidate, when it settled
    seconds = clock = patience = 0.0  # of a run's calls; of all since it settled; until it is looked at again
    runs = revision = builds = reshapes = 0

    def __init__(self, classes: list[_Class] | None, is_fixed: bool) -> None:
        self.classes = classes  # None while some shape is unknown
        self.is_fixed = is_fixed  # the shapes follow from the graph's arrays and the inputs


class Settler:
    def __init__(self, learner: Learner, predictor: Predictor, host: Host, prefers_host: bool) -> None:
        """With `prefers_host`, it may settle on the CPU without a run."""
        self._learner, self._predictor, self._host, self._prefers_host = learner, predictor, host, prefers_host

    def assign(
        self, plan: Plan, choices: Choices, inputs: Mapping[str, Any], resident: bool
    ) -> tuple[Assignment | None, bool]:
        cases: dict[Any, _Case] = choices.cache.setdefault(_Case, {})
        key = (
            resident,
            *[(x.shape, x.dtype) if isinstance(x, np.ndarray) else None for x in map(inputs.get, plan.inputs)],
        )
        case, reshapes = cases.get(key), history_of(plan).revision
        if case is None or (not case.is_fixed and (case.reshapes != reshapes or case.classes is None)):
            if len(cases) >= _MOST_KEPT:
                cases.clear()
            case = cases[key] = _case_of(plan, choices, inputs)
            case.reshapes = reshapes
        if case.assignment is not None and not self._still_holds(case, choices):
            case.assignment = case.findings = None
        elif case.assignment is None and case.classes is not None:
            self._settle(case, choices, may_skip_run=self._prefers_host and not resident)
        if case.assignment is None:
            if case.findings is None or case.findings.is_complete:
                case.findings = Findings()
            choices.cache[Findings] = case.findings
            return None, True
        case.runs += 1
        is_long = case.seconds > LONG_SECONDS * len(choices.open)
        return case.assignment, is_long or not case.is_fixed or not case.runs % MEASURE_ONE_IN

    def _still_holds(self, case: _Case, choices: Choices) -> bool:
        assert case.classes is not None
        case.clock += case.seconds
        if choices.cache.pop(Assignment, None) or case.builds != self._learner.builds:
            return False
        if case.clock > case.patience:
            for kind in case.classes:
                self._predictor.record(kind.op, kind.size).spent += case.clock
            return False
        if case.revision != self._learner.model.revision:
            case.revision = self._learner.model.revision
            for before, now in zip(case.costs, self._predictions(case.classes), strict=True):
                for site, prediction in now.items():
                    old, new = before[site].run + HANDOVER_SECONDS, prediction.run + HANDOVER_SECONDS
                    if prediction.is_known and max(old / new, new / old) > _MOVED:
                        return False
        return True

    def _settle(self, case: _Case, choices: Choices, may_skip_run: bool) -> None:
        assert case.classes is not None
        revision, builds, costs = self._learner.model.revision, self._learner.builds, self._predictions(case.classes)
        findings, host = case.findings, self._host
        if not all(any(prediction.is_known for prediction in predictions.values()) for predictions in costs):
            return
        if any(self._awaits_retry(kind, predictions) for kind, predictions in zip(case.classes, costs, strict=True)):
            return
        best = [
            min(prediction.run for prediction in predictions.values() if prediction.is_known) for predictions in costs
        ]
        seconds = sum(least * len(kind.tasks) for least, kind in zip(best, case.classes, strict=True))
        if may_skip_run and len(choices.open) == len(choices.candidates) and all(map(self._host_is_best, costs)):
            decisions: dict[int, Decision] = {}
            for kind, predictions in zip(case.classes, costs, strict=True):
                named = [(site.name, prediction) for site, prediction in predictions.items()]
                decisions |= dict.fromkeys(kind.tasks, Decision(host.name, _HOST_IS_BEST, named))
            case.assignment = Assignment(dict.fromkeys(choices.open, host), decisions)
        elif findings is not None and findings.is_conclusive(choices.open):
            if seconds > LONG_SECONDS * len(choices.open) and len(set(findings.sites.values())) > 1:
                return
            case.assignment, builds = Assignment(findings.sites, findings.decisions), findings.builds
        else:
            return
        trials = sum(
            prediction.run
            for predictions in costs
            for prediction in predictions.values()
            if prediction.source == "measured"
        )
        case.patience = (trials + 2 * HANDOVER_SECONDS * len(choices.open)) / RETRY_SHARE
        case.costs, case.seconds, case.clock, case.revision, case.builds = costs, seconds, 0, revision, builds

    def _predictions(self, classes: list[_Class]) -> list[dict[Site, Prediction]]:
        return [{site: self._predictor.alone(*kind[:3], site) for site in kind.candidates} for kind in classes]

    def _awaits_retry(self, kind: _Class, predictions: dict[Site, Prediction]) -> bool:
        record, best = (
            self._predictor.record(kind.op, kind.size),
            min(q.run for q in predictions.values() if q.is_known),
        )
        losers = ((site, q.estimate) for site, q in predictions.items() if q.source == "measured" and q.run > best)
        return any(e and record.may_have_spiked(self._learner.keys(site)[1], e, record.runs + 1) for site, e in losers)

    def _host_is_best(self, predictions: dict[Site, Prediction]) -> bool:
        own = predictions.get(self._host)
        if own is None or not own.is_known:
            return False
        # OpenCL on a CPU has the workers' own cores, so it can't add to them.
        others = (
            (prediction, 1 if site.info.emulated else _NEVER_HELPS)
            for site, prediction in predictions.items()
            if isinstance(site, Device)
        )
        return own.run < HANDOVER_SECONDS or all(prediction.run > margin * own.run for prediction, margin in others)


def _case_of(plan: Plan, choices: Choices, inputs: Mapping[str, Any]) -> _Case:
    given = {task: shape for name, task in plan.inputs.items() if (shape := stand_in(inputs.get(name))) is not None}
    sizes = shapes(plan, given, {})[1]
    is_fixed = all(task in sizes for task in choices.open)
    if not is_fixed:
        history = history_of(plan)
        sizes = shapes(plan, history.values | given, history.sizes.copy())[1]
        if not all(task in sizes for task in choices.open):
            return _Case(None, is_fixed)
    classes: dict[Any, _Class] = {}
    for task in choices.open:
        kind = _Class(plan.op_tasks[task], sizes[task], plan.options(task), choices.candidates[task], [])
        key = kind.op, kind.size, repr(kind.options.cost), kind.candidates
        classes.setdefault(key, kind).tasks.append(task)
    return _Case(list(classes.values()), is_fixed)
