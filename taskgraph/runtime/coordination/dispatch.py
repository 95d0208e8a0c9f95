"""Takes an operator's task from its queue to its end: bind, place, build, admit, launch, finish.

Each step either passes the task on or parks it, and a parked task starts again from the top, so no step relies on what
was true before it waited. A task that a device refuses goes to another of its candidates.

Run-ahead: a task whose unfinished predecessors are all launched on one device is taken up early, to be enqueued behind
them. The execution hears of it only once it has become ready. If anything is amiss before then it is just withdrawn,
and treated like any other task when it comes out of its queue.
"""

import heapq
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from taskgraph.device import Doorbell, Unsupported
from taskgraph.memory.directory import Directory
from taskgraph.runtime.coordination.admission import Admission, Verdict, check_fits
from taskgraph.runtime.coordination.binding import arrays_as_numbers, bind, check_portable
from taskgraph.runtime.coordination.builder import Builder
from taskgraph.runtime.coordination.gates import Gates
from taskgraph.runtime.coordination.keeping import Keeper
from taskgraph.runtime.coordination.merging import MOST_LAUNCHES, is_brief
from taskgraph.runtime.coordination.placement import Placement
from taskgraph.runtime.coordination.reconfiguration import Reconfiguration
from taskgraph.runtime.coordination.sites import Device, Host, Site
from taskgraph.runtime.coordination.throttle import Throttle
from taskgraph.runtime.coordination.traffic import Traffic
from taskgraph.runtime.coordination.work import Leaders, RunState, Work


class Dispatcher:
    def __init__(
        self, host: Host, placement: Placement, doorbell: Doorbell, post: Callable[[Callable[[], None]], None]
    ) -> None:
        self.directory = Directory()
        self.traffic = Traffic(self.directory)
        self.gates = Gates(self.directory, self.traffic)
        self.keeper = Keeper(self.directory, self.traffic)
        self.throttle = Throttle(host, self.gates.admit)
        self.builders: dict[Device, Builder] = {}
        self.undecided: dict[tuple[Site, ...], list[Work]] = {}  # a heap for each set of candidates
        self._admission = Admission(self.directory, self.traffic, self._resume, self._ended)
        self._reconfiguration = Reconfiguration(self.directory, self.traffic, self._resume)
        self._wanted: dict[Device, None] = {}  # the devices with tasks waiting
        self._host = host
        self._placement = placement
        placement.is_built = lambda work, device: self._builder(device).foresee(work)
        self._doorbell = doorbell
        self._post = post

    def arrive(self, run: RunState, task: int) -> None:
        """A task has come out of its queue."""
        route = run.route(task)
        if route is None:
            (self.throttle.hold if task in run.routing.loaders else self.gates.admit)(run, task)
            return
        run.leaders.pop(task, None)
        work = run.early.pop(task, None)
        if work is None:
            self._line_up(Work(run, task, route, ready=True))
            return
        work.ready = True
        if work.job is not None and work.device is not None and not work.doomed:
            run.execution.mark_running(task, work.device.name)
        if work.ended:
            self._settle(work)

    def advance(self) -> None:
        """Places and launches all that it can."""
        while self.undecided or self._placement.held:
            self._host.refresh()
            for candidates, line in list(self.undecided.items()):
                while line and self._place_first(line):
                    pass
                if not line:
                    del self.undecided[candidates]
            decided = False
            for work, site in self._placement.decisions(self.directory):
                self._assign(work, site)
                decided = True
            if not (decided and self.undecided):
                break
        for device in list(self._wanted):
            window = max(device.window, MOST_LAUNCHES) if device.brief else device.window
            while device.waiting and device.launches < window and self._launch_first(device):
                pass
            if not device.waiting:
                del self._wanted[device]
        if self._reconfiguration.switches and self._reconfiguration.advance():
            self._doorbell.ring()
        if self.throttle.held:
            self.throttle.advance()

    def close(self) -> None:
        """Closes every device that was opened, even if one of them raises."""
        for device in self._wanted:
            device.waiting.clear()
        with ExitStack() as stack:
            stack.callback(self._host.reset)
            for device, builder in self.builders.items():
                builder.close()
                stack.callback(device.reset)
                if builder.opened:
                    stack.callback(device.executor.close)
                    stack.callback(device.pool.trim, 0)

    def _line_up(self, work: Work) -> None:
        if len(work.candidates) > 1 and work.ready and work.device is None:
            heapq.heappush(self.undecided.setdefault(work.candidates, []), work)
        else:
            self._assign(work, work.device or work.candidates[0])

    def _assign(self, work: Work, site: Site) -> None:
        if isinstance(site, Host):
            work.forget()
            site.gated += 1
            self.gates.admit(work.run, work.task, partial(self._left_gate, work))
        else:
            work.device = site
            heapq.heappush(site.waiting, work)
            self._wanted[site] = None

    def _left_gate(self, work: Work, released: bool) -> None:
        self._host.gated -= 1
        if released and len(self._host.placed) < self._host.slots:
            self._host.placed.append((work.run.execution, work.task))

    def _place_first(self, line: list[Work]) -> bool:
        work = heapq.heappop(line)
        try:
            if self._is_bound(work) and _has_resources(work):
                site = self._placement.choose(work, self.directory)
                if site is None:
                    heapq.heappush(line, work)
                    return False
                if site != "held":
                    self._assign(work, site)
        except Exception as error:
            self._give_up(work, error)
        return True

    def _launch_first(self, device: Device) -> bool:
        work = heapq.heappop(device.waiting)
        try:
            if not (self._is_bound(work) and self._has_kernel(work, device)):
                return True
            if device.info.reconfigurable and self._reconfiguration.must_wait(work, device):
                verdict = self._reconfiguration.hold(work, device)
            else:
                has_room = device.launches < device.window or is_brief(work, device)
                verdict = self._admission.admit(work, device) if has_room else Verdict.FULL
        except Exception as error:
            if work.job is not None:  # it was launched, so the fault is in the books
                raise
            self._give_up(work, error)
            return True
        if verdict is Verdict.LAUNCHED:
            self._launched(work, device)
        elif verdict is Verdict.PARKED:
            device.parked += 1
        elif verdict is Verdict.WITHDRAWN:
            self._withdraw(work)
        else:
            heapq.heappush(device.waiting, work)
        return verdict is not Verdict.FULL

    def _is_bound(self, work: Work) -> bool:
        """Whether the task is to run and its operands are known. If not, it has been dealt with."""
        execution = work.run.execution
        if work.error is not None or execution.should_skip(work.task) or _has_failed_leader(work):
            self._give_up(work, work.error)
            return False
        if work.arguments is None:
            if not self._is_home(work, execution.indexed_arrays(work.task)):
                return False
            given = execution.arguments(work.task)
            if not self._is_home(work, arrays_as_numbers(work, given)):
                return False
            bind(work, given)
            self.directory.reap()
        return True

    def _is_home(self, work: Work, arrays: list[Any]) -> bool:
        """Whether arrays that the task's arguments are made from are valid on the host. If not, it waits for them."""
        if not arrays or self.traffic.fetch(arrays, partial(self._resume, work), (work.run, work.task)):
            return True
        if work.device is not None:
            work.device.parked += 1
        return False

    def _has_kernel(self, work: Work, device: Device) -> bool:
        """Whether the task can go on to admission on this device. If not, it has been dealt with."""
        unplaced = not work.ready and len(work.candidates) > 1
        if unplaced and not self._placement.follows(work, device, self.directory):
            self._withdraw(work)
            return False
        try:
            check_portable(work)
            check_fits(work, device)
            if self._builder(device).supply(work):
                return True
            device.parked += 1
        except (Unsupported, MemoryError) as refusal:
            self._move_on(work, refusal)
        return False

    def _builder(self, device: Device) -> Builder:
        if device not in self.builders:
            self.builders[device] = Builder(device.executor, device.name, self._doorbell, self._post, self._built)
            device.on_job = self._placement.measured
            self._placement.learner.review_link(device)
        return self.builders[device]

    def _built(self, work: Work, error: BaseException | None) -> None:
        assert work.device is not None
        if error is not None and not self.builders[work.device].opened:
            work.device.parked -= 1
            self._move_on(work, error)
        else:
            self._resume(work, error)

    def _resume(self, work: Work, error: BaseException | None) -> None:
        if work.device is not None:
            work.device.parked -= 1
        work.error = error
        self._line_up(work)

    def _move_on(self, work: Work, refusal: BaseException) -> None:
        """The task's device can't run it."""
        self._placement.refused(work)
        others = tuple(site for site in work.candidates if site is not work.device)
        if others and work.ready:
            work.candidates, work.device = others, None
            self._line_up(work)
        else:
            self._give_up(work, refusal)

    def _launched(self, work: Work, device: Device) -> None:
        run, execution = work.run, work.run.execution
        execution.set_value(work.last_task, work.value)
        if work.ready:
            execution.mark_running(work.task, device.name)
        for task, edges in work.route.followers.items():
            leaders = run.leaders.setdefault(task, Leaders())
            leaders.works[work] = None
            leaders.edges += edges
            route = run.route(task)
            assert route is not None  # followers are device tasks
            if leaders.edges != execution.waiting_on(task) or task in run.early or device not in route.candidates:
                continue
            if all(leader.device is device for leader in leaders.works):
                follower = run.early[task] = Work(run, task, route, ready=False)
                follower.leaders = list(leaders.works)
                self._assign(follower, device)

    def _ended(self, work: Work) -> None:
        if work.ready:
            self._settle(work)

    def _settle(self, work: Work) -> None:
        """The task is ready, and its launch has ended."""
        run, task, error = work.run, work.task, work.error
        for follower, edges in work.route.followers.items():
            leaders = run.leaders[follower]
            del leaders.works[work]
            leaders.edges -= edges
        work.forget()
        if error is None and not work.doomed:
            run.finish(work)
            return
        failed, work.doomed = not work.doomed, True  # so its followers are withdrawn
        run.execution.set_value(work.last_task, None)
        if failed and error is not None:
            self._fail(work, error)
        else:
            self._line_up(Work(run, task, work.route, ready=True))

    def _give_up(self, work: Work, error: BaseException | None) -> None:
        self._withdraw(work)
        if not work.ready:
            return
        if work.run.execution.should_skip(work.task):
            work.run.release(work.task)
        elif error is None:
            self._line_up(Work(work.run, work.task, work.route, ready=True))
        else:
            self._fail(work, error)

    def _fail(self, work: Work, error: BaseException) -> None:
        execution = work.run.execution
        if work.route.chain is not None:  # its tasks go one by one instead
            self._line_up(Work(work.run, work.task, work.run.routing.routes[work.task], ready=True))
        elif isinstance(error, Exception) and work.route.retries and execution.may_retry(work.task, error):
            self._line_up(Work(work.run, work.task, work.route, ready=True))
        else:
            work.run.fail(work.task, error, (work.device or self._host).name)

    def _withdraw(self, work: Work) -> None:
        work.forget()
        if not work.ready:
            del work.run.early[work.task]


def _has_resources(work: Work) -> bool:
    """Asked before a task is placed: those that waited at a site could fill it, and keep out the one they wait for."""
    return not work.route.contends or work.run.acquire(work.task)


def _has_failed_leader(work: Work) -> bool:
    return any(leader.doomed or (leader.ended and leader.error is not None) for leader in work.leaders)
