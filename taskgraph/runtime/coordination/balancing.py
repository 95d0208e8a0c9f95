"""Places tasks by their costs.

A ready task's *home* is the site where its copies, itself and the graph after it would take least, however busy that
site is; or the site that the policy's schedule gave it. It is held until its home has room, so the choice stays open.
Under `auto`, a site with room and nothing of its own takes the held task that suits it best, if that would then end
sooner than by waiting at home. So each device does what it is best at, and helps the others when it falls idle.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal

from taskgraph.core.state import DONE
from taskgraph.memory.directory import Directory
from taskgraph.planning import policies
from taskgraph.runtime.coordination.backlog import Backlog, Ticket
from taskgraph.runtime.coordination.catalogue import Catalogue
from taskgraph.runtime.coordination.exploring import Budget
from taskgraph.runtime.coordination.forecast import Forecast, is_all_tiny
from taskgraph.runtime.coordination.learning import HANDOVER_SECONDS, Learner
from taskgraph.runtime.coordination.placement import SMALL_BYTES, Placement
from taskgraph.runtime.coordination.quoting import Quoter
from taskgraph.runtime.coordination.sites import Device, Host, Site
from taskgraph.runtime.coordination.work import Work

if TYPE_CHECKING:
    from taskgraph.planning.plan import Plan
    from taskgraph.runtime.coordination.routing import Routing
    from taskgraph.runtime.execution import Execution

MOST_HELD = 128  # the rest wait in line, with no outputs allocated
_MEASURE_ONE_IN = 32  # runs of tiny operators, whose times may depend on their data
_CAUTION = 1.25  # estimates are rough, so a task leaves its home only for a clear gain
_UNKNOWN_SECONDS = 1e-3  # how long a task is thought to occupy a site before it has been measured


class Balancer(Placement):
    def __init__(
        self, policy: str | policies.Policy, learner: Learner, catalogue: Catalogue, idle_workers: Callable[[], int]
    ) -> None:
        super().__init__(learner)
        self.held: dict[Ticket, None] = {}
        self._policy, self._catalogue, self._idle_workers = policy, catalogue, idle_workers
        self._quoter, self._budget = Quoter(learner), Budget()
        self._backlogs: dict[Site, Backlog] = {}
        self._trials: set[tuple[int, Site]] = set()  # held or given: the id of a record, and the site
        self._numbers, self._tiny_runs = itertools.count(), itertools.count(1)
        self._news = False  # a trial has ended, so the held tasks' quotes are out of date
        self._revision = 0  # of the book, when they were made
        self._decided = 0  # tasks since then

    def prepare(self, plan: Plan, routing: Routing) -> bool:
        if self._policy == "auto" and is_all_tiny(plan, routing, self.learner, self._catalogue.host):
            return next(self._tiny_runs) % _MEASURE_ONE_IN == 0
        if self._policy != "auto" and any(len(route.candidates) > 1 for route in routing.routes.values()):
            self._forecast(plan, routing).order(plan, self.learner, self._quoter.guess, self._policy)
        return True

    def choose(self, work: Work, directory: Directory) -> Literal["held"] | None:
        if len(self.held) >= MOST_HELD and all(self._backlog(site).is_supplied() for site in work.candidates):
            return None
        if len(self.held) >= 4 * MOST_HELD:
            return None
        self._withdraw(work)
        self._hold(self._ticket(work, directory))
        return "held"

    def follows(self, work: Work, device: Device, directory: Directory) -> bool:
        if (work.run.execution, work.task) in self._backlog(device).given:  # it has been waiting for a build
            return True
        ticket = self._ticket(work, directory)
        if ticket.home is not device or ticket.trial or not all(quote.is_known for quote in ticket.quotes.values()):
            return False
        if self._policy == "auto" and any(len(leader.route.followers) > 1 for leader in work.leaders):
            wait = self._backlog(device).seconds()  # of many that become ready together, some may be better elsewhere
            if any(self._gains(ticket, site, wait) for site in ticket.quotes if site is not device):
                return False
        self._give(ticket, device)
        return True

    def decisions(self, directory: Directory) -> Iterator[tuple[Work, Site]]:
        if not self.held:
            return
        self._notice_endings()
        if self._news or (self._revision != self.learner.book.revision and self._decided > len(self.held)):
            self._reconsider(directory)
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

    def ended(self, execution: Execution, task: int, site: Site, seconds: float) -> None:
        backlog = self._backlog(site)
        backlog.typical += (seconds - backlog.typical) / 4
        ticket = backlog.remove((execution, task))
        if ticket is None:
            return
        record = ticket.record
        record.spent += seconds
        record.tried[self.learner.keys(site)[1]] = record.runs, record.spent
        if ticket.trial and (known := [q.run for s, q in ticket.quotes.items() if q.is_known and s is not site]):
            self._budget.charge(execution, seconds - min(known))
        self._close_trial(ticket)

    def refused(self, work: Work) -> None:
        assert work.device is not None
        ticket = self._backlog(work.device).remove((work.run.execution, work.task))
        if ticket is not None:
            ticket.record.refused.add(self.learner.keys(work.device)[1])
            self.learner.book.revision += 1
            self._close_trial(ticket)
        if len(others := [site for site in work.candidates if site is not work.device]) == 1 and work.ready:
            work.run.execution.decisions[work.task] = others[0].name, f"{work.device.name} couldn't run it", ()

    def forget(self, execution: Execution | None) -> None:
        if execution is None:
            self.held.clear()
            self._backlogs.clear()
            self._trials.clear()
            self._budget.runs.clear()
        else:
            for backlog in self._backlogs.values():
                for key in [key for key in backlog.given if key[0] is execution]:
                    self._close_trial(backlog.remove(key))
            self._budget.runs.pop(execution, None)

    def _backlog(self, site: Site) -> Backlog:
        return self._backlogs.get(site) or self._backlogs.setdefault(site, Backlog(site))

    def _forecast(self, plan: Plan, routing: Routing) -> Forecast:
        forecast: Forecast | None = routing.programs.get(Forecast)
        if forecast is None:
            sites: list[Site] = [self._catalogue.host, *self._catalogue.devices]
            forecast = routing.programs.setdefault(Forecast, Forecast(routing, sites))
        return forecast

    def _ticket(self, work: Work, directory: Directory) -> Ticket:
        execution, task, route = work.run.execution, work.task, work.route
        size = self.learner.saw(execution, task, route.op, work.arguments or (), work.value)
        record = self._quoter.record(route.op, size)
        record.seen_in(run := self._budget.number_of(execution))
        forecast = self._forecast(execution.plan, execution.routing)
        forecast.reshaped |= forecast.sizes.get(task) != size
        forecast.refresh(execution.plan, self.learner, self._quoter.guess, run, urgent=record.runs <= 3)
        quotes = self._quoter.quotes(work, size, record, forecast, directory)
        for site, quote in quotes.items():
            if not quote.is_known and isinstance(site, Host):
                quotes[site] = quote._replace(occupies=max(quote.occupies, _UNKNOWN_SECONDS))

        known = [site for site, quote in quotes.items() if quote.is_known]
        hosts = [site for site in quotes if isinstance(site, Host)]
        home = min(known or hosts or quotes, key=lambda site: quotes[site].total)
        ticket = Ticket(work, quotes, record, home, (*work.rank[:-1], -forecast.ranks[task], task))
        planned, start = forecast.orders.get(task, (None, 0))
        if planned in quotes:
            ticket.home, ticket.order = planned, (*work.rank[:2], False, start, task)
            ticket.reason = f"the policy {policies.name_of(self._policy)!r} planned it there"
        elif not known:
            ticket.trial, ticket.reason = (id(record), home) not in self._trials, "nothing had been measured yet"
            for site in quotes if ticket.trial and size[0] >= SMALL_BYTES else ():
                self._can_try(work, site)
        elif self._budget.allows(execution):
            self._consider_trial(ticket, work)
        return ticket

    def _consider_trial(self, ticket: Ticket, work: Work) -> None:
        home, record = ticket.home, ticket.record
        at_home, best = self._backlog(home), ticket.quotes[home]
        wait = at_home.seconds() + at_home.held_seconds if self._policy == "auto" else 0
        for site, quote in sorted(ticket.quotes.items(), key=lambda item: item[1].is_known):
            if site is home or (id(record), site) in self._trials:
                continue
            least = quote.total
            if quote.is_known:
                device = self.learner.keys(site)[1]
                if quote.estimate is None or not record.deserves_retry(device, quote.estimate, best.run):
                    continue
                least -= quote.estimate.seconds
            if least + HANDOVER_SECONDS < best.total + wait / _CAUTION and self._can_try(work, site):
                ticket.home, ticket.trial = site, True
                ticket.reason = "it was tried there, to measure it" + " again" * quote.is_known
                return

    def _can_try(self, work: Work, site: Site) -> bool:
        return isinstance(site, Host) or site.info.simulated or self.is_built(work, site)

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
        return self._backlog(site).seconds() + _CAUTION * max(regret, 0) + HANDOVER_SECONDS < wait_at_home

    def _give(self, ticket: Ticket, site: Site) -> Work:
        work, ticket.work = ticket.work, None
        assert work is not None
        execution = work.run.execution
        self._backlog(site).give((execution, work.task), ticket)
        self._decided += 1
        quotes = [(other.name, quote) for other, quote in ticket.quotes.items()]
        execution.decisions[work.task] = site.name, ticket.reason, quotes
        return work

    def _withdraw(self, work: Work) -> None:
        """A task comes again if it is retried, or if it couldn't run ahead after all."""
        for site in work.route.candidates if work.task in work.run.execution.decisions else ():
            self._close_trial(self._backlog(site).remove((work.run.execution, work.task)))

    def _close_trial(self, ticket: Ticket | None) -> None:
        if ticket is not None and ticket.trial:
            self._trials.discard((id(ticket.record), ticket.home))
            self._news = True

    def _notice_endings(self) -> None:
        """Of tasks that failed or were skipped, which nobody reports."""
        for backlog in self._backlogs.values():
            for key in [key for key in backlog.given if key[0].progress[key[1]] < DONE]:
                self._close_trial(backlog.remove(key))

    def _reconsider(self, directory: Directory) -> None:
        tickets, self.held = sorted(self.held), {}
        self._news, self._revision, self._decided = False, self.learner.book.revision, 0
        for backlog in self._backlogs.values():
            backlog.clear_held()
        self._trials -= {(id(ticket.record), ticket.home) for ticket in tickets if ticket.trial}
        directory.reap()
        for ticket in tickets:
            assert ticket.work is not None
            self._hold(self._ticket(ticket.work, directory))
