"""When a task is given to a device in order to find out what it costs there.

The CPU is measured first. A device is tried only where it would win if its kernel took no time, so one behind a slow
link never is. It gets one trial at a time, and none for the rest of a run in which trials have lost more than
`ALLOWANCE` and a tenth of its time. A real driver builds the kernel in the background first.

A first time may have been a spike or a compilation, so a loser is tried again: soon, if its only time is recent and the
retry is cheap or that time looks like a device compiling; and after that whenever the loss is a small part of what the
winner has spent since. The CPU gets no such benefit of the doubt: it is the usual loser, and numba's time is left out.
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
    """What this process has done with calls of one operator and size. Devices go by their names in the book."""

    runs: int = 0
    last_run: int = 0
    spent: float = 0  # seconds
    tried: dict[str, tuple[int, float]] = field(default_factory=dict)  # `runs` and `spent` when it last ran there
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


def trial_history(model: CostModel, key: Hashable) -> TrialHistory:
    histories = _histories.setdefault(model, {})
    if key not in histories and len(histories) >= MAX_ENTRIES:
        histories.clear()
    return histories.get(key) or histories.setdefault(key, TrialHistory())


class Findings:
    """What one run decided, and whether it left anything to find out."""

    def __init__(self) -> None:
        self.sites: dict[int, Site] = {}  # in the order of the decisions. A trial counts at its usual site
        self.decisions: dict[int, Decision] = {}
        self.hopes: dict[Hashable, Callable[[], bool]] = {}  # sites worth a trial: whether each has had one
        self.is_taken = self.is_complete = False  # a run is filling it in; that run is over
        self.is_open = False  # a trial won, or a task was placed blind
        self.builds = 0  # the learner's count, as the run began

    def is_conclusive(self, tasks: Sequence[int]) -> bool:
        is_whole = self.is_complete and len(self.sites) == len(tasks)
        return is_whole and not self.is_open and all(was_tried() for was_tried in self.hopes.values())


class TrialBudget:
    """What trials have lost in one run."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.number = time.perf_counter_ns()  # grows with each new run, in any runtime
        self.lost = 0.0  # seconds

    def allows(self) -> bool:
        return not self.lost or self.lost < ALLOWANCE + 0.1 * ((time.perf_counter_ns() - self.number) / 1e9 - self.lost)
