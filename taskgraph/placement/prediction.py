"""What a ready task would cost at each candidate: copying in its inputs, its call, and the rest of the graph."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from taskgraph.costs.keys import Size, op_key
from taskgraph.costs.model import Estimate, class_of
from taskgraph.graph.op import Op
from taskgraph.graph.options import Options
from taskgraph.placement.calibration import TrialHistory, trial_history_of
from taskgraph.placement.learning import Learner
from taskgraph.placement.lookahead import Lookahead
from taskgraph.placement.protocols import DataLocator, ReadyTask
from taskgraph.placement.sites import Device, Site
from taskgraph.scheduling.cost_matrix import hint_for

LAUNCH_SECONDS = 40e-6  # the coordinator's own work for a task on a device
_REFUSED_SECONDS = 1e6  # not infinite: the refusal may have been of one task alone


class Prediction(NamedTuple):
    """In seconds. Unless `source` is "measured" or "hinted", `run` is the least that it could be."""

    total: float  # the sum of the next three
    copies: float  # of the inputs that the site lacks
    run: float  # the call itself
    ahead: float  # the rest of the graph, from `Lookahead`
    occupies: float  # how long it delays the site's other tasks
    source: str  # of `run`: "measured", "hinted", "refused" or "unmeasured"
    estimate: Estimate | None  # from the cost model

    @property
    def is_known(self) -> bool:
        return self.source != "unmeasured"


class Predictor:
    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    def trial_history(self, op: Op, size: Size) -> TrialHistory:
        return trial_history_of(self._learner.model, (op_key(op, "cpu", size[1]), class_of(size[0])))

    def guess(self, op: Op, size: Size, options: Options, site: Site) -> tuple[float, bool]:
        seconds, source, _ = self._run(op, size, options, site, self.trial_history(op, size))
        return seconds, source != "unmeasured"

    def alone(self, op: Op, size: Size, options: Options, site: Site) -> Prediction:
        """A prediction of the call alone, with no copies and nothing after it."""
        run, source, estimate = self._run(op, size, options, site, self.trial_history(op, size))
        return Prediction(run, 0, run, 0, run, source, estimate)

    def predictions(
        self, ready: ReadyTask, size: Size, history: TrialHistory, lookahead: Lookahead, data: DataLocator
    ) -> dict[Site, Prediction]:
        learner, task = self._learner, ready.task
        options = ready.run.plan.options(task)
        inputs = []
        for array in ready.arrays(reads=True):
            holders, modified = data.locate(array)
            inputs.append((array.nbytes, holders, data.is_resident(ready, array), _download_seconds(modified, learner)))
        written = sum(array.nbytes for array in ready.arrays(reads=False))
        predictions = {}
        for site in ready.candidates:
            run, source, estimate = self._run(ready.op, size, options, site, history)
            node, down, up = learner.node(site), 0.0, 0.0
            for nbytes, holders, is_resident, download_seconds in inputs:
                if not isinstance(site, Device):
                    down += download_seconds
                elif site not in holders and not is_resident:
                    down += download_seconds
                    up += node.latency + nbytes / node.bandwidth_in
            copies = (down + up) * lookahead.shares[task] + (node.overhead if up else 0)
            occupies = run / node.lanes
            if isinstance(site, Device):
                out = written / node.bandwidth_out if up else 0  # if inputs go up, outputs tend to come down
                up *= lookahead.shares[task]
                occupies = occupies + up + out if node.serial else max(occupies, up, out)
            ahead = lookahead.ahead[task][lookahead.columns[site]]
            predictions[site] = Prediction(copies + run + ahead, copies, run, ahead, occupies, source, estimate)
        return predictions

    def _run(
        self, op: Op, size: Size, options: Options, site: Site, history: TrialHistory
    ) -> tuple[float, str, Estimate | None]:
        kind, device = self._learner.keys(site)
        estimate = self._learner.estimate(op, size, site)
        launch = LAUNCH_SECONDS if isinstance(site, Device) else 0
        if estimate is not None and estimate.samples:
            return estimate.seconds + launch, "measured", estimate
        if device in history.refused:
            return _REFUSED_SECONDS, "refused", None
        hint = hint_for(options, kind)
        # One number for every device says nothing of which is faster, so it stands only for the CPU.
        if hint is not None and (isinstance(options.cost, Mapping) or not launch):
            return hint + launch, "hinted", None
        return (estimate.at_least if estimate else 0) + launch, "unmeasured", None


def _download_seconds(modified: dict[Device, int], learner: Learner) -> float:
    """How long until the host's copy of an array is up to date."""
    seconds = 0.0
    for device, nbytes in modified.items():
        node = learner.node(device)
        seconds += node.overhead + node.latency + nbytes / node.bandwidth_out
    return seconds if math.isfinite(seconds) else _REFUSED_SECONDS
