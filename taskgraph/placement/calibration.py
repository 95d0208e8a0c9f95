"""When to run a task on a device just to measure it there. Such a run is a *trial*.

A cost is known only once it has been measured, but a trial on a slow device delays the user's run. So:

- The CPU is measured first. A device is tried only if it would win with a kernel that took no time, which rules out a
  device behind a slow link. A real driver builds the kernel in the background beforehand.
- A device gets one trial at a time. Trials stop for the rest of a run once they have lost `ALLOWANCE` plus a tenth of
  the run's time.

One time may be a spike or a compilation, so a site that lost is tried again:

- in the second run of such calls, if it has a single time of at most 3 s;
- in the next run, if it is a device whose single time is within `COMPILE_SECONDS`. The CPU's times already leave out
  numba's compiling;
- whenever the expected loss is under `RETRY_SHARE` of the time that such calls have taken since its last try.

This module keeps the figures for those rules, and `CostPlacer._consider_trial` applies them.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from taskgraph.costs.keys import HOST
from taskgraph.costs.model import MAX_ENTRIES, CostModel, Estimate
from taskgraph.placement.choices import Decision
from taskgraph.placement.sites import Site

ALLOWANCE = 0.5  # seconds
RETRY_SHARE = 0.01
COMPILE_SECONDS = 0.15, 3.0  # a first call that takes about this long may well have compiled


@dataclass(slots=True)
class TrialHistory:
    """What this process has done with calls of one operator and size. Devices go by their keys in the cost model."""

    runs: int = 0  # that made such a call
    last_run: int = 0  # the latest of them, as `TrialBudget.number`
    spent: float = 0  # seconds, in all such calls
    tried: dict[str, tuple[int, float]] = field(default_factory=dict)  # (runs, spent) at a device's last call
    refused: set[str] = field(default_factory=set)

    def seen_in(self, run: int) -> None:
        self.runs += run > self.last_run
        self.last_run = max(run, self.last_run)

    def may_have_spiked(self, device: str, estimate: Estimate, run: int) -> bool:
        """Whether a device's only time deserves a second try in the `run`-th run of such calls."""
        tried_in, _ = self.tried.get(device, (run, 0))
        compiled = device != HOST and estimate.seconds >= COMPILE_SECONDS[0]
        return (
            estimate.samples == 1
            and tried_in < run
            and (run == 2 or compiled)
            and estimate.seconds <= COMPILE_SECONDS[1]
        )

    def deserves_retry(self, device: str, estimate: Estimate, best: float) -> bool:
        if self.may_have_spiked(device, estimate, self.runs):
            return True
        share, spent = RETRY_SHARE * (3 if estimate.samples == 1 else 1), self.tried.get(device, (0, 0))[1]
        return share * (self.spent - spent) > max(estimate.seconds - best, best / 2)


_histories: WeakKeyDictionary[CostModel, dict[Hashable, TrialHistory]] = WeakKeyDictionary()


def trial_history_of(model: CostModel, key: Hashable) -> TrialHistory:
    histories = _histories.setdefault(model, {})
    if key not in histories and len(histories) >= MAX_ENTRIES:
        histories.clear()
    return histories.get(key) or histories.setdefault(key, TrialHistory())


class Findings:
    """What one run decided, and whether it left anything to find out."""

    def __init__(self) -> None:
        self.sites: dict[int, Site] = {}  # by task, in order of release, as if there had been no trials
        self.decisions: dict[int, Decision] = {}
        self.wanted_trials: dict[Hashable, Callable[[], bool]] = {}  # each says whether it has been made
        self.is_taken = False  # by the run that fills this in
        self.is_complete = False  # that run is over
        self.is_open = False  # a trial won or came close, a device refused a task, or a task had no known cost
        self.builds = 0  # `Learner.builds` as the run began

    def is_conclusive(self, tasks: Sequence[int]) -> bool:
        is_whole = self.is_complete and len(self.sites) == len(tasks)
        return is_whole and not self.is_open and all(was_tried() for was_tried in self.wanted_trials.values())


class TrialBudget:
    """The time that trials have lost in one run."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.number = time.perf_counter_ns()  # the run's start, which also orders the runs of all runtimes
        self.lost = 0.0  # seconds

    def allows(self) -> bool:
        return not self.lost or self.lost < ALLOWANCE + 0.1 * ((time.perf_counter_ns() - self.number) / 1e9 - self.lost)
