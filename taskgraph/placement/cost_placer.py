"""Places ready tasks by their predicted costs. It serves every policy but "eager".

Predictions are rough, so a site that is chosen early may turn out to be busy while another stands idle. Tasks are
therefore *held* here, and *released* to a site only when that site has room:

1. A ready task gets a *home*: the site where its copies, its call and the rest of the graph take least time, however
   busy that site is. Under a policy other than "auto", the home is the site in the policy's schedule.
2. A site with room takes its own held tasks: by priority, then the oldest run, then the longest remaining path.
3. Under "auto", a site with room and no task of its own steals the held task that it is relatively best at, if that
   task would then end clearly sooner than by waiting at home.

For example, ten tasks take 1 ms each on a GPU and 4 ms on the CPU, so the GPU is home to all ten. The last would wait
9 ms there, which is more than the 3 ms that it loses on the CPU, so an idle CPU steals it. Of three such tasks, the CPU
would steal none.

A *trial* sends a task away from its best site in order to measure another; `calibration` gives the rules.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

from taskgraph.core.state import DONE
from taskgraph.costs.keys import Size, size_of
from taskgraph.graph.op import Op
from taskgraph.placement.calibration import Findings, TrialBudget
from taskgraph.placement.catalogue import Catalogue
from taskgraph.placement.choices import Assignment, Choices, Decision
from taskgraph.placement.learning import HANDOVER_SECONDS, Learner
from taskgraph.placement.lookahead import Lookahead
from taskgraph.placement.placer import SMALL_BYTES, Placer
from taskgraph.placement.prediction import Predictor
from taskgraph.placement.protocols import DataLocator, ReadyTask, Run
from taskgraph.placement.queues import SOONEST, QueuedTask, SiteQueue
from taskgraph.placement.settling import Settler
from taskgraph.placement.sites import Candidates, Device, Host, Site
from taskgraph.planning.plan import Plan
from taskgraph.scheduling import policies

MOST_HELD = 128  # a held task has its outputs allocated, so further tasks stay with the scheduler
_MARGIN = 1.25  # estimates are rough, so a task leaves its home only for a clear gain
_UNKNOWN_SECONDS = 1e-3  # how long a task is thought to occupy a site before it has been measured


class CostPlacer(Placer):
    def __init__(
        self, policy: str | policies.Policy, learner: Learner, catalogue: Catalogue, idle_workers: Callable[[], int]
    ) -> None:
        super().__init__(learner)
        self.held: dict[QueuedTask, None] = {}
        self._policy, self._catalogue, self._idle_workers = policy, catalogue, idle_workers
        self._predictor = Predictor(learner)
        self._settler = Settler(learner, self._predictor, catalogue.host, prefers_host=policy == "auto")
        self._budgets: dict[Run, TrialBudget] = {}
        self._queues: dict[Site, SiteQueue] = {}
        self._trials: set[tuple[int, Site]] = set()  # held or released, as (id of the `TrialHistory`, site)
        self._tiebreak = itertools.count()
        self._trial_ended = False  # since the held tasks' predictions were made
        self._revision = 0  # of the cost model, when those predictions were made
        self._released_since = 0  # tasks. Predicting again waits until this exceeds the number held

    def assign(
        self, plan: Plan, choices: Choices, inputs: Mapping[str, Any], resident: bool
    ) -> tuple[Assignment | None, bool]:
        assignment, is_timed = self._settler.assign(plan, choices, inputs, resident)
        if assignment is None and self._policy != "auto":
            self._lookahead(choices).apply_policy(plan, self.learner, self._predictor.guess, self._policy)
        return assignment, is_timed

    def choose(self, ready: ReadyTask, data: DataLocator) -> Literal["held"] | None:
        if len(self.held) >= MOST_HELD and all(self._queue(site).has_held_work() for site in ready.candidates):
            return None
        if len(self.held) >= 4 * MOST_HELD:
            return None
        self._drop_earlier_attempt(ready)
        self._hold(self._entry_for(ready, data))
        return "held"

    def decisions(self, data: DataLocator) -> Iterator[tuple[ReadyTask, Site]]:
        if not self.held:
            return
        self._drop_unreported()
        if self._trial_ended or (
            self._revision != self.learner.model.revision and self._released_since > len(self.held)
        ):
            self._predict_again(data)
        by_load = [(queue.busy_seconds(), next(self._tiebreak), queue) for queue in self._queues.values()]
        heapq.heapify(by_load)
        while by_load and self.held:  # least busy first, so an idle site can steal before a home takes another
            queue = heapq.heappop(by_load)[2]
            if queue.has_room() and (entry := queue.next_own() or self._steal(queue)) is not None:
                del self.held[entry]
                self._queues[entry.home].held_seconds -= entry.predictions[entry.home].occupies
                yield self._release(entry, queue.site), queue.site
                heapq.heappush(by_load, (queue.busy_seconds(), next(self._tiebreak), queue))
        if not self.held:
            for queue in self._queues.values():
                queue.clear_held()

    def measured(self, run: Run, op: Op, size: Size, site: Site, seconds: dict[int, float]) -> None:
        super().measured(run, op, size, site, seconds)
        queue = self._queue(site)
        queue.typical_seconds += (next(iter(seconds.values())) - queue.typical_seconds) / 4

    def ended(self, run: Run, task: int, site: Site, seconds: float) -> None:
        entry = self._queue(site).remove((run, task))
        if entry is None:
            return
        history = entry.history
        history.spent += seconds
        history.tried[self.learner.keys(site)[1]] = history.runs, history.spent
        if entry.trial and (known := [q.run for s, q in entry.predictions.items() if q.is_known and s is not site]):
            budget = self._budgets[run]
            budget.lost += max(seconds - min(known), 0)
            budget.findings.is_open |= seconds < _MARGIN * min(known)
        self._close_trial(entry)

    def refused(self, run: Run, choices: Choices, task: int, device: Device, others: Candidates) -> None:
        entry = self._queue(device).remove((run, task))
        if entry is not None:
            entry.history.refused.add(self.learner.keys(device)[1])
            self.learner.model.revision += 1
            self._budgets[run].findings.is_open = True
            self._close_trial(entry)
        elif others:
            choices.was_refused = True
        super().refused(run, choices, task, device, others)

    def forget(self, run: Run | None) -> None:
        if run is None:
            self.held.clear()
            self._queues.clear()
            self._trials.clear()
            for budget in self._budgets.values():
                budget.findings.is_complete = budget.findings.is_open = True
            self._budgets.clear()
        elif run in self._budgets:
            for queue in self._queues.values():
                for key in [key for key in queue.released if key[0] is run]:
                    self._close_trial(queue.remove(key))
            self._budgets.pop(run).findings.is_complete = True

    def _queue(self, site: Site) -> SiteQueue:
        return self._queues.get(site) or self._queues.setdefault(site, SiteQueue(site))

    def _lookahead(self, choices: Choices) -> Lookahead:
        lookahead: Lookahead | None = choices.cache.get(Lookahead)
        if lookahead is None:
            sites: list[Site] = [self._catalogue.host, *self._catalogue.devices]
            lookahead = choices.cache.setdefault(Lookahead, Lookahead(choices, sites))
        return lookahead

    def _budget(self, ready: ReadyTask) -> TrialBudget:
        """The settler left a `Findings` in the cache, and the first of any overlapping runs takes it to fill in."""
        if ready.run not in self._budgets:
            findings = ready.choices.cache.pop(Findings, None)
            findings = Findings() if findings is None or findings.is_taken else findings
            findings.is_taken, findings.builds = True, self.learner.builds
            self._budgets[ready.run] = TrialBudget(findings)
        return self._budgets[ready.run]

    def _entry_for(self, ready: ReadyTask, data: DataLocator) -> QueuedTask:
        """Predicts a task's cost at each candidate, and picks its home."""
        run, task, budget = ready.run, ready.task, self._budget(ready)
        size = self.learner.saw(run, task, ready.op, ready.arguments, ready.value)
        history = self._predictor.trial_history(ready.op, size)
        history.seen_in(budget.number)
        lookahead = self._lookahead(ready.choices)
        lookahead.reshaped |= lookahead.sizes.get(task) != size
        lookahead.refresh(run.plan, self.learner, self._predictor.guess, budget.number, urgent=history.runs <= 3)
        predictions = self._predictor.predictions(ready, size, history, lookahead, data)
        for site, prediction in predictions.items():
            if not prediction.is_known and isinstance(site, Host):
                predictions[site] = prediction._replace(occupies=max(prediction.occupies, _UNKNOWN_SECONDS))

        known = [site for site, prediction in predictions.items() if prediction.is_known]
        hosts = [site for site in predictions if isinstance(site, Host)]
        home = min(known or hosts or predictions, key=lambda site: predictions[site].total)
        entry = QueuedTask(ready, predictions, history, home, (*ready.rank[:3], -lookahead.ranks[task], task))
        planned, start = lookahead.planned.get(task, (None, 0))
        if planned in predictions:
            entry.home = entry.home_without_trial = planned
            entry.order = (*ready.rank[:2], False, start, task)
            entry.reason = f"the policy {policies.name_of(self._policy)!r} planned it there"
        elif not known:
            entry.trial, entry.reason = (id(history), home) not in self._trials, "nothing had been measured yet"
            for site in predictions if entry.trial and size[0] >= SMALL_BYTES else ():
                self._can_try(ready, site, data)  # starts the builds that later trials will need
            budget.findings.is_open = True
        else:
            self._consider_trial(entry, ready, budget, data)
        return entry

    def _consider_trial(self, entry: QueuedTask, ready: ReadyTask, budget: TrialBudget, data: DataLocator) -> None:
        """Moves the task's home to a site that would win if the call itself took no time there, budget permitting."""
        home, history = entry.home, entry.history
        at_home, best = self._queue(home), entry.predictions[home]
        wait = at_home.busy_seconds() + at_home.held_seconds if self._policy == "auto" else 0
        for site, prediction in sorted(entry.predictions.items(), key=lambda item: item[1].is_known):
            if site is home:
                continue
            least = prediction.total
            if prediction.is_known:
                device = self.learner.keys(site)[1]
                if prediction.estimate is None or not history.deserves_retry(device, prediction.estimate, best.run):
                    continue
                least -= prediction.estimate.seconds
            if least + HANDOVER_SECONDS >= best.total + _wait_saved(site, wait) / _MARGIN:
                continue
            if not self._can_try(ready, site, data):  # its kernel is building, and the plan is placed afresh after
                continue
            estimate = partial(self.learner.estimate, ready.op, size_of(ready.op, ready.arguments), site)
            budget.findings.wanted_trials[id(history), site] = partial(_has_samples, estimate)
            if not entry.trial and (id(history), site) not in self._trials and budget.allows():
                entry.home, entry.trial = site, True
                entry.reason = "it was tried there, to measure it" + " again" * prediction.is_known

    def _can_try(self, ready: ReadyTask, site: Site, data: DataLocator) -> bool:
        return isinstance(site, Host) or site.info.simulated or data.is_built(ready, site)

    def _hold(self, entry: QueuedTask) -> None:
        home, predictions = self._queue(entry.home), entry.predictions
        self.held[entry] = None
        heapq.heappush(home.trials if entry.trial and isinstance(entry.home, Device) else home.own, entry)
        home.held_seconds += predictions[entry.home].occupies
        if entry.trial:
            self._trials.add((id(entry.history), entry.home))
        for site, prediction in predictions.items() if self._policy == "auto" or entry.trial else ():
            if site is not entry.home and prediction.is_known:
                speedup = predictions[entry.home].occupies / max(prediction.occupies, 1e-9)
                stealable = self._queue(site).stealable
                heapq.heappush(stealable, (-speedup, -next(self._tiebreak), entry))
                if len(stealable) > 8 * MOST_HELD:
                    stealable[:] = sorted(item for item in stealable if item[2].ready is not None)

    def _steal(self, thief: SiteQueue) -> QueuedTask | None:
        entry = thief.next_stealable()
        if entry is None:
            return None
        if isinstance(thief.site, Host) and not thief.released and not self._idle_workers():
            return None  # the workers only look idle: they are running tasks that never came here
        home = self._queues[entry.home]
        wait = home.busy_seconds() + home.held_seconds - entry.predictions[entry.home].occupies
        if entry.trial:  # its cost at home is unmeasured, so only a trial ahead of it counts as a wait
            wait = home.busy_seconds() - _MARGIN * entry.predictions[thief.site].total if home.is_on_trial() else 0
        if wait <= 0 or not self._steal_pays(entry, thief.site, wait):
            return None
        entry.reason = f"it was idle, and {entry.home.name} had {1e3 * wait:.3g} ms of work waiting"
        if entry.trial:
            self._trials.discard((id(entry.history), entry.home))
            entry.trial = False
        return entry

    def _steal_pays(self, entry: QueuedTask, site: Site, wait_at_home: float) -> bool:
        if isinstance(entry.home, Host):  # the CPU's threads take tasks side by side
            wait_at_home -= entry.predictions[entry.home].run - entry.predictions[entry.home].occupies
        extra = entry.predictions[site].total - entry.predictions[entry.home].total
        own_wait = self._queue(site).busy_seconds()
        return own_wait + _MARGIN * max(extra, 0) + HANDOVER_SECONDS < _wait_saved(site, wait_at_home)

    def _release(self, entry: QueuedTask, site: Site) -> ReadyTask:
        ready, entry.ready = entry.ready, None
        assert ready is not None
        self._queue(site).release((ready.run, ready.task), entry)
        self._released_since += 1
        predictions = [(other.name, prediction) for other, prediction in entry.predictions.items()]
        ready.run.decisions[ready.task] = decision = Decision(site.name, entry.reason, predictions)
        findings, kept = self._budget(ready).findings, entry.home_without_trial if entry.trial else site
        findings.sites[ready.task] = kept
        findings.decisions[ready.task] = Decision(kept.name, SOONEST, predictions) if entry.trial else decision
        return ready

    def _drop_earlier_attempt(self, ready: ReadyTask) -> None:
        """A task comes again if it is retried, or if its batch was undone."""
        for site in ready.candidates if ready.task in ready.run.decisions else ():
            self._close_trial(self._queue(site).remove((ready.run, ready.task)))

    def _close_trial(self, entry: QueuedTask | None) -> None:
        if entry is not None and entry.trial:
            self._trials.discard((id(entry.history), entry.home))
            self._trial_ended = True

    def _drop_unreported(self) -> None:
        """Nobody reports a task that failed or was skipped, or that the host passed to a process or a cluster."""
        for site, queue in self._queues.items():
            highest = DONE if isinstance(site, Host) else DONE - 1
            for key in [key for key in queue.released if key[0].progress[key[1]] <= highest]:
                self._close_trial(queue.remove(key))

    def _predict_again(self, data: DataLocator) -> None:
        entries, self.held = sorted(self.held), {}
        self._trial_ended, self._revision, self._released_since = False, self.learner.model.revision, 0
        for queue in self._queues.values():
            queue.clear_held()
        self._trials -= {(id(entry.history), entry.home) for entry in entries if entry.trial}
        for entry in entries:
            assert entry.ready is not None
            self._hold(self._entry_for(entry.ready, data))


def _wait_saved(site: Site, wait: float) -> float:
    """How much of its wait at home a task saves at `site`. Zero for OpenCL on a CPU, which shares the cores."""
    return 0 if isinstance(site, Device) and site.info.emulated else wait


def _has_samples(estimate: Callable[[], Any]) -> bool:
    return (found := estimate()) is not None and found.samples > 0
