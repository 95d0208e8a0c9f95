"""Places tasks by their costs.

A ready task's *home* is the site where its copies, itself and the graph after it would take least, however busy that
site is; or the site that the policy's schedule gave it. It is held until its home has room, so the choice stays open.
Under `auto`, a site with room and nothing of its own takes the held task that suits it best, if that would then end
sooner than by waiting at home. So each device does what it is best at, and helps the others when it falls idle.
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

MOST_HELD = 128  # the rest wait in line, with no outputs allocated
_CAUTION = 1.25  # estimates are rough, so a task leaves its home only for a clear gain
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
        self._trials: set[tuple[int, Site]] = set()  # held or given: the id of a record, and the site
        self._numbers = itertools.count()
        self._news = False  # a trial has ended, so the held tasks' quotes are out of date
        self._revision = 0  # of the book, when they were made
        self._decided = 0  # tasks since then

    def assign(
        self, plan: Plan, choices: Choices, inputs: Mapping[str, Any], resident: bool
    ) -> tuple[Assignment | None, bool]:
        assignment, is_timed = self._settler.assign(plan, choices, inputs, resident)
        if assignment is None and self._policy != "auto":
            self._lookahead(choices).order(plan, self.learner, self._predictor.guess, self._policy)
        return assignment, is_timed

    def choose(self, work: ReadyTask, data: DataLocator) -> Literal["held"] | None:
        if len(self.held) >= MOST_HELD and all(self._queue(site).is_supplied() for site in work.candidates):
            return None
        if len(self.held) >= 4 * MOST_HELD:
            return None
        self._withdraw(work)
        self._hold(self._entry_for(work, data))
        return "held"

    def decisions(self, data: DataLocator) -> Iterator[tuple[ReadyTask, Site]]:
        if not self.held:
            return
        self._notice_endings()
        if self._news or (self._revision != self.learner.model.revision and self._decided > len(self.held)):
            self._reconsider(data)
        hungry = [(queue.seconds(), next(self._numbers), queue) for queue in self._queues.values()]
        heapq.heapify(hungry)
        while hungry and self.held:  # the least busy first, so that an idle site has its chance before a home's second
            queue = heapq.heappop(hungry)[2]
            if queue.has_room() and (entry := queue.next_own() or self._stolen(queue)) is not None:
                del self.held[entry]
                self._queues[entry.home].held_seconds -= entry.predictions[entry.home].occupies
                yield self._give(entry, queue.site), queue.site
                heapq.heappush(hungry, (queue.seconds(), next(self._numbers), queue))
        if not self.held:
            for queue in self._queues.values():
                queue.clear_held()

    def measured(self, run: Run, op: Op, size: Size, site: Site, seconds: dict[int, float]) -> None:
        super().measured(run, op, size, site, seconds)
        queue = self._queue(site)
        queue.typical += (next(iter(seconds.values())) - queue.typical) / 4

    def ended(self, run: Run, task: int, site: Site, seconds: float) -> None:
        entry = self._queue(site).remove((run, task))
        if entry is None:
            return
        record = entry.record
        record.spent += seconds
        record.tried[self.learner.keys(site)[1]] = record.runs, record.spent
        if entry.trial and (known := [q.run for s, q in entry.predictions.items() if q.is_known and s is not site]):
            budget = self._budgets[run]
            budget.lost += max(seconds - min(known), 0)
            budget.findings.is_open |= seconds < _CAUTION * min(known)
        self._close_trial(entry)

    def refused(self, run: Run, choices: Choices, task: int, device: Device, others: Candidates) -> None:
        entry = self._queue(device).remove((run, task))
        if entry is not None:
            entry.record.refused.add(self.learner.keys(device)[1])
            self.learner.model.revision += 1
            self._budgets[run].findings.is_open = True
            self._close_trial(entry)
        elif others:
            choices.cache[Assignment] = "refused"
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
                for key in [key for key in queue.given if key[0] is run]:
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

    def _budget(self, work: ReadyTask) -> TrialBudget:
        """Of runs that overlap, the first is the one whose findings may settle the plan."""
        if work.run not in self._budgets:
            findings = work.choices.cache.pop(Findings, None)
            findings = Findings() if findings is None or findings.is_taken else findings
            findings.is_taken, findings.builds = True, self.learner.builds
            self._budgets[work.run] = TrialBudget(findings)
        return self._budgets[work.run]

    def _entry_for(self, work: ReadyTask, data: DataLocator) -> QueuedTask:
        run, task, budget = work.run, work.task, self._budget(work)
        size = self.learner.saw(run, task, work.op, work.arguments, work.value)
        record = self._predictor.record(work.op, size)
        record.seen_in(budget.number)
        lookahead = self._lookahead(work.choices)
        lookahead.reshaped |= lookahead.sizes.get(task) != size
        lookahead.refresh(run.plan, self.learner, self._predictor.guess, budget.number, urgent=record.runs <= 3)
        predictions = self._predictor.predictions(work, size, record, lookahead, data)
        for site, prediction in predictions.items():
            if not prediction.is_known and isinstance(site, Host):
                predictions[site] = prediction._replace(occupies=max(prediction.occupies, _UNKNOWN_SECONDS))

        known = [site for site, prediction in predictions.items() if prediction.is_known]
        hosts = [site for site in predictions if isinstance(site, Host)]
        home = min(known or hosts or predictions, key=lambda site: predictions[site].total)
        entry = QueuedTask(work, predictions, record, home, (*work.rank[:3], -lookahead.ranks[task], task))
        planned, start = lookahead.orders.get(task, (None, 0))
        if planned in predictions:
            entry.home = entry.usual = planned
            entry.order = (*work.rank[:2], False, start, task)
            entry.reason = f"the policy {policies.name_of(self._policy)!r} planned it there"
        elif not known:
            entry.trial, entry.reason = (id(record), home) not in self._trials, "nothing had been measured yet"
            for site in predictions if entry.trial and size[0] >= SMALL_BYTES else ():
                self._can_try(work, site, data)
            budget.findings.is_open = True
        else:
            self._consider_trial(entry, work, budget, data)
        return entry

    def _consider_trial(self, entry: QueuedTask, work: ReadyTask, budget: TrialBudget, data: DataLocator) -> None:
        home, record = entry.home, entry.record
        at_home, best = self._queue(home), entry.predictions[home]
        wait = at_home.seconds() + at_home.held_seconds if self._policy == "auto" else 0
        for site, prediction in sorted(entry.predictions.items(), key=lambda item: item[1].is_known):
            if site is home:
                continue
            least = prediction.total
            if prediction.is_known:
                device = self.learner.keys(site)[1]
                if prediction.estimate is None or not record.deserves_retry(device, prediction.estimate, best.run):
                    continue
                least -= prediction.estimate.seconds
            if least + HANDOVER_SECONDS >= best.total + _relief(site, wait) / _CAUTION:
                continue
            if not self._can_try(work, site, data):  # the end of its build unsettles the plan
                continue
            estimate = partial(self.learner.estimate, work.op, size_of(work.op, work.arguments), site)
            budget.findings.hopes[id(record), site] = partial(_has_samples, estimate)
            if not entry.trial and (id(record), site) not in self._trials and budget.allows():
                entry.home, entry.trial = site, True
                entry.reason = "it was tried there, to measure it" + " again" * prediction.is_known

    def _can_try(self, work: ReadyTask, site: Site, data: DataLocator) -> bool:
        return isinstance(site, Host) or site.info.simulated or data.is_built(work, site)

    def _hold(self, entry: QueuedTask) -> None:
        home, predictions = self._queue(entry.home), entry.predictions
        self.held[entry] = None
        heapq.heappush(home.trials if entry.trial and isinstance(entry.home, Device) else home.own, entry)
        home.held_seconds += predictions[entry.home].occupies
        if entry.trial:
            self._trials.add((id(entry.record), entry.home))
        for site, prediction in predictions.items() if self._policy == "auto" or entry.trial else ():
            if site is not entry.home and prediction.is_known:
                suits = predictions[entry.home].occupies / max(prediction.occupies, 1e-9)
                offers = self._queue(site).offers
                heapq.heappush(offers, (-suits, -next(self._numbers), entry))
                if len(offers) > 8 * MOST_HELD:
                    offers[:] = sorted(offer for offer in offers if offer[2].work is not None)

    def _stolen(self, thief: SiteQueue) -> QueuedTask | None:
        entry = thief.next_offer()
        if entry is None:
            return None
        if isinstance(thief.site, Host) and not thief.given and not self._idle_workers():  # busy with plain functions
            return None
        home = self._queues[entry.home]
        wait = home.seconds() + home.held_seconds - entry.predictions[entry.home].occupies
        if entry.trial:  # its quote at home is only a hope
            wait = home.seconds() - _CAUTION * entry.predictions[thief.site].total if home.is_on_trial() else 0
        if wait <= 0 or not self._gains(entry, thief.site, wait):
            return None
        entry.reason = f"it was idle, and {entry.home.name} had {1e3 * wait:.3g} ms of work waiting"
        if entry.trial:
            self._trials.discard((id(entry.record), entry.home))
            entry.trial = False
        return entry

    def _gains(self, entry: QueuedTask, site: Site, wait_at_home: float) -> bool:
        if isinstance(entry.home, Host):  # its threads take tasks side by side
            wait_at_home -= entry.predictions[entry.home].run - entry.predictions[entry.home].occupies
        regret = entry.predictions[site].total - entry.predictions[entry.home].total
        own_wait = self._queue(site).seconds()
        return own_wait + _CAUTION * max(regret, 0) + HANDOVER_SECONDS < _relief(site, wait_at_home)

    def _give(self, entry: QueuedTask, site: Site) -> ReadyTask:
        work, entry.work = entry.work, None
        assert work is not None
        self._queue(site).give((work.run, work.task), entry)
        self._decided += 1
        predictions = [(other.name, prediction) for other, prediction in entry.predictions.items()]
        work.run.decisions[work.task] = decision = Decision(site.name, entry.reason, predictions)
        findings, usual = self._budget(work).findings, entry.usual if entry.trial else site
        findings.sites[work.task] = usual
        findings.decisions[work.task] = Decision(usual.name, SOONEST, predictions) if entry.trial else decision
        return work

    def _withdraw(self, work: ReadyTask) -> None:
        """A task comes again if it is retried, or if its batch was undone."""
        for site in work.candidates if work.task in work.run.decisions else ():
            self._close_trial(self._queue(site).remove((work.run, work.task)))

    def _close_trial(self, entry: QueuedTask | None) -> None:
        if entry is not None and entry.trial:
            self._trials.discard((id(entry.record), entry.home))
            self._news = True

    def _notice_endings(self) -> None:
        """Nobody reports a task that failed or was skipped, or that the host passed to a process or a cluster."""
        for site, queue in self._queues.items():
            highest = DONE if isinstance(site, Host) else DONE - 1
            for key in [key for key in queue.given if key[0].progress[key[1]] <= highest]:
                self._close_trial(queue.remove(key))

    def _reconsider(self, data: DataLocator) -> None:
        entries, self.held = sorted(self.held), {}
        self._news, self._revision, self._decided = False, self.learner.model.revision, 0
        for queue in self._queues.values():
            queue.clear_held()
        self._trials -= {(id(entry.record), entry.home) for entry in entries if entry.trial}
        for entry in entries:
            assert entry.work is not None
            self._hold(self._entry_for(entry.work, data))


def _relief(site: Site, wait: float) -> float:
    """How much of a task's wait at home it saves by going to `site`. OpenCL on a CPU only takes the workers' cores."""
    return 0 if isinstance(site, Device) and site.info.emulated else wait


def _has_samples(estimate: Callable[[], Any]) -> bool:
    return (found := estimate()) is not None and found.samples > 0
