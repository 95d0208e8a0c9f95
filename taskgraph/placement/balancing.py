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
from taskgraph.graph.op import Op
from taskgraph.placement.backlog import SOONEST, Backlog, Ticket
from taskgraph.placement.catalogue import Catalogue
from taskgraph.placement.choices import Assignment, Choices, Decision
from taskgraph.placement.exploring import Budget, Findings
from taskgraph.placement.forecast import Forecast
from taskgraph.placement.learning import HANDOVER_SECONDS, Learner
from taskgraph.placement.placer import SMALL_BYTES, Placer
from taskgraph.placement.quoting import Quoter
from taskgraph.placement.ready import Data, Ready, Run
from taskgraph.placement.settling import Settler
from taskgraph.placement.sites import Candidates, Device, Host, Site
from taskgraph.planning import policies
from taskgraph.planning.costs.history import Size
from taskgraph.planning.costs.keys import size_of
from taskgraph.planning.plan import Plan

MOST_HELD = 128  # the rest wait in line, with no outputs allocated
_CAUTION = 1.25  # estimates are rough, so a task leaves its home only for a clear gain
_UNKNOWN_SECONDS = 1e-3  # how long a task is thought to occupy a site before it has been measured


class Balancer(Placer):
    def __init__(
        self, policy: str | policies.Policy, learner: Learner, catalogue: Catalogue, idle_workers: Callable[[], int]
    ) -> None:
        super().__init__(learner)
        self.held: dict[Ticket, None] = {}
        self._policy, self._catalogue, self._idle_workers = policy, catalogue, idle_workers
        self._quoter = Quoter(learner)
        self._settler = Settler(learner, self._quoter, catalogue.host, prefers_host=policy == "auto")
        self._budgets: dict[Run, Budget] = {}
        self._backlogs: dict[Site, Backlog] = {}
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
            self._forecast(choices).order(plan, self.learner, self._quoter.guess, self._policy)
        return assignment, is_timed

    def choose(self, work: Ready, data: Data) -> Literal["held"] | None:
        if len(self.held) >= MOST_HELD and all(self._backlog(site).is_supplied() for site in work.candidates):
            return None
        if len(self.held) >= 4 * MOST_HELD:
            return None
        self._withdraw(work)
        self._hold(self._ticket(work, data))
        return "held"

    def decisions(self, data: Data) -> Iterator[tuple[Ready, Site]]:
        if not self.held:
            return
        self._notice_endings()
        if self._news or (self._revision != self.learner.book.revision and self._decided > len(self.held)):
            self._reconsider(data)
        hungry = [(backlog.seconds(), next(self._numbers), backlog) for backlog in self._backlogs.values()]
        heapq.heapify(hungry)
        while hungry and self.held:  # the least busy first, so that an idle site has its chance before a home's second
            backlog = heapq.heappop(hungry)[2]
            if backlog.has_room() and (ticket := backlog.next_own() or self._stolen(backlog)) is not None:
                del self.held[ticket]
                self._backlogs[ticket.home].held_seconds -= ticket.quotes[ticket.home].occupies
                yield self._give(ticket, backlog.site), backlog.site
                heapq.heappush(hungry, (backlog.seconds(), next(self._numbers), backlog))
        if not self.held:
            for backlog in self._backlogs.values():
                backlog.clear_held()

    def measured(self, run: Run, op: Op, size: Size, site: Site, seconds: dict[int, float]) -> None:
        super().measured(run, op, size, site, seconds)
        backlog = self._backlog(site)
        backlog.typical += (next(iter(seconds.values())) - backlog.typical) / 4

    def ended(self, run: Run, task: int, site: Site, seconds: float) -> None:
        ticket = self._backlog(site).remove((run, task))
        if ticket is None:
            return
        record = ticket.record
        record.spent += seconds
        record.tried[self.learner.keys(site)[1]] = record.runs, record.spent
        if ticket.trial and (known := [q.run for s, q in ticket.quotes.items() if q.is_known and s is not site]):
            budget = self._budgets[run]
            budget.lost += max(seconds - min(known), 0)
            budget.findings.is_open |= seconds < _CAUTION * min(known)
        self._close_trial(ticket)

    def refused(self, run: Run, choices: Choices, task: int, device: Device, others: Candidates) -> None:
        ticket = self._backlog(device).remove((run, task))
        if ticket is not None:
            ticket.record.refused.add(self.learner.keys(device)[1])
            self.learner.book.revision += 1
            self._budgets[run].findings.is_open = True
            self._close_trial(ticket)
        elif others:
            choices.cache[Assignment] = "refused"
        super().refused(run, choices, task, device, others)

    def forget(self, run: Run | None) -> None:
        if run is None:
            self.held.clear()
            self._backlogs.clear()
            self._trials.clear()
            for budget in self._budgets.values():
                budget.findings.is_complete = budget.findings.is_open = True
            self._budgets.clear()
        elif run in self._budgets:
            for backlog in self._backlogs.values():
                for key in [key for key in backlog.given if key[0] is run]:
                    self._close_trial(backlog.remove(key))
            self._budgets.pop(run).findings.is_complete = True

    def _backlog(self, site: Site) -> Backlog:
        return self._backlogs.get(site) or self._backlogs.setdefault(site, Backlog(site))

    def _forecast(self, choices: Choices) -> Forecast:
        forecast: Forecast | None = choices.cache.get(Forecast)
        if forecast is None:
            sites: list[Site] = [self._catalogue.host, *self._catalogue.devices]
            forecast = choices.cache.setdefault(Forecast, Forecast(choices, sites))
        return forecast

    def _budget(self, work: Ready) -> Budget:
        """Of runs that overlap, the first is the one whose findings may settle the plan."""
        if work.run not in self._budgets:
            findings = work.choices.cache.pop(Findings, None)
            findings = Findings() if findings is None or findings.is_taken else findings
            findings.is_taken, findings.builds = True, self.learner.builds
            self._budgets[work.run] = Budget(findings)
        return self._budgets[work.run]

    def _ticket(self, work: Ready, data: Data) -> Ticket:
        run, task, budget = work.run, work.task, self._budget(work)
        size = self.learner.saw(run, task, work.op, work.arguments, work.value)
        record = self._quoter.record(work.op, size)
        record.seen_in(budget.number)
        forecast = self._forecast(work.choices)
        forecast.reshaped |= forecast.sizes.get(task) != size
        forecast.refresh(run.plan, self.learner, self._quoter.guess, budget.number, urgent=record.runs <= 3)
        quotes = self._quoter.quotes(work, size, record, forecast, data)
        for site, quote in quotes.items():
            if not quote.is_known and isinstance(site, Host):
                quotes[site] = quote._replace(occupies=max(quote.occupies, _UNKNOWN_SECONDS))

        known = [site for site, quote in quotes.items() if quote.is_known]
        hosts = [site for site in quotes if isinstance(site, Host)]
        home = min(known or hosts or quotes, key=lambda site: quotes[site].total)
        ticket = Ticket(work, quotes, record, home, (*work.rank[:3], -forecast.ranks[task], task))
        planned, start = forecast.orders.get(task, (None, 0))
        if planned in quotes:
            ticket.home = ticket.usual = planned
            ticket.order = (*work.rank[:2], False, start, task)
            ticket.reason = f"the policy {policies.name_of(self._policy)!r} planned it there"
        elif not known:
            ticket.trial, ticket.reason = (id(record), home) not in self._trials, "nothing had been measured yet"
            for site in quotes if ticket.trial and size[0] >= SMALL_BYTES else ():
                self._can_try(work, site, data)
            budget.findings.is_open = True
        else:
            self._consider_trial(ticket, work, budget, data)
        return ticket

    def _consider_trial(self, ticket: Ticket, work: Ready, budget: Budget, data: Data) -> None:
        home, record = ticket.home, ticket.record
        at_home, best = self._backlog(home), ticket.quotes[home]
        wait = at_home.seconds() + at_home.held_seconds if self._policy == "auto" else 0
        for site, quote in sorted(ticket.quotes.items(), key=lambda item: item[1].is_known):
            if site is home:
                continue
            least = quote.total
            if quote.is_known:
                device = self.learner.keys(site)[1]
                if quote.estimate is None or not record.deserves_retry(device, quote.estimate, best.run):
                    continue
                least -= quote.estimate.seconds
            if least + HANDOVER_SECONDS >= best.total + _relief(site, wait) / _CAUTION:
                continue
            if not self._can_try(work, site, data):  # the end of its build unsettles the plan
                continue
            estimate = partial(self.learner.estimate, work.op, size_of(work.op, work.arguments), site)
            budget.findings.hopes[id(record), site] = partial(_has_samples, estimate)
            if not ticket.trial and (id(record), site) not in self._trials and budget.allows():
                ticket.home, ticket.trial = site, True
                ticket.reason = "it was tried there, to measure it" + " again" * quote.is_known

    def _can_try(self, work: Ready, site: Site, data: Data) -> bool:
        return isinstance(site, Host) or site.info.simulated or data.is_built(work, site)

    def _hold(self, ticket: Ticket) -> None:
        home, quotes = self._backlog(ticket.home), ticket.quotes
        self.held[ticket] = None
        heapq.heappush(home.trials if ticket.trial and isinstance(ticket.home, Device) else home.own, ticket)
        home.held_seconds += quotes[ticket.home].occupies
        if ticket.trial:
            self._trials.add((id(ticket.record), ticket.home))
        for site, quote in quotes.items() if self._policy == "auto" or ticket.trial else ():
            if site is not ticket.home and quote.is_known:
                suits = quotes[ticket.home].occupies / max(quote.occupies, 1e-9)
                offers = self._backlog(site).offers
                heapq.heappush(offers, (-suits, -next(self._numbers), ticket))
                if len(offers) > 8 * MOST_HELD:
                    offers[:] = sorted(offer for offer in offers if offer[2].work is not None)

    def _stolen(self, thief: Backlog) -> Ticket | None:
        ticket = thief.next_offer()
        if ticket is None:
            return None
        if isinstance(thief.site, Host) and not thief.given and not self._idle_workers():  # busy with plain functions
            return None
        home = self._backlogs[ticket.home]
        wait = home.seconds() + home.held_seconds - ticket.quotes[ticket.home].occupies
        if ticket.trial:  # its quote at home is only a hope
            wait = home.seconds() - _CAUTION * ticket.quotes[thief.site].total if home.is_on_trial() else 0
        if wait <= 0 or not self._gains(ticket, thief.site, wait):
            return None
        ticket.reason = f"it was idle, and {ticket.home.name} had {1e3 * wait:.3g} ms of work waiting"
        if ticket.trial:
            self._trials.discard((id(ticket.record), ticket.home))
            ticket.trial = False
        return ticket

    def _gains(self, ticket: Ticket, site: Site, wait_at_home: float) -> bool:
        if isinstance(ticket.home, Host):  # its threads take tasks side by side
            wait_at_home -= ticket.quotes[ticket.home].run - ticket.quotes[ticket.home].occupies
        regret = ticket.quotes[site].total - ticket.quotes[ticket.home].total
        own_wait = self._backlog(site).seconds()
        return own_wait + _CAUTION * max(regret, 0) + HANDOVER_SECONDS < _relief(site, wait_at_home)

    def _give(self, ticket: Ticket, site: Site) -> Ready:
        work, ticket.work = ticket.work, None
        assert work is not None
        self._backlog(site).give((work.run, work.task), ticket)
        self._decided += 1
        quotes = [(other.name, quote) for other, quote in ticket.quotes.items()]
        work.run.decisions[work.task] = decision = Decision(site.name, ticket.reason, quotes)
        findings, usual = self._budget(work).findings, ticket.usual if ticket.trial else site
        findings.sites[work.task] = usual
        findings.decisions[work.task] = Decision(usual.name, SOONEST, quotes) if ticket.trial else decision
        return work

    def _withdraw(self, work: Ready) -> None:
        """A task comes again if it is retried, or if its batch was undone."""
        for site in work.candidates if work.task in work.run.decisions else ():
            self._close_trial(self._backlog(site).remove((work.run, work.task)))

    def _close_trial(self, ticket: Ticket | None) -> None:
        if ticket is not None and ticket.trial:
            self._trials.discard((id(ticket.record), ticket.home))
            self._news = True

    def _notice_endings(self) -> None:
        """Of tasks that failed or were skipped, which nobody reports."""
        for backlog in self._backlogs.values():
            for key in [key for key in backlog.given if key[0].progress[key[1]] < DONE]:
                self._close_trial(backlog.remove(key))

    def _reconsider(self, data: Data) -> None:
        tickets, self.held = sorted(self.held), {}
        self._news, self._revision, self._decided = False, self.learner.book.revision, 0
        for backlog in self._backlogs.values():
            backlog.clear_held()
        self._trials -= {(id(ticket.record), ticket.home) for ticket in tickets if ticket.trial}
        for ticket in tickets:
            assert ticket.work is not None
            self._hold(self._ticket(ticket.work, data))


def _relief(site: Site, wait: float) -> float:
    """How much of a task's wait at home it saves by going to `site`. OpenCL on a CPU only takes the workers' cores."""
    return 0 if isinstance(site, Device) and site.info.emulated else wait


def _has_samples(estimate: Callable[[], Any]) -> bool:
    return (found := estimate()) is not None and found.samples > 0
