"""Who drives the scheduler: a thread of its own, or a caller that would otherwise only wait.

Driving means taking ready tasks and messages, starting and issuing batches, and collecting what has ended, until
nothing more can be done. One thread drives at a time, under a lock. It never waits for a build meanwhile, nor for a
device except as `inline` says. Other threads reach the scheduler only through `post`.

A short run is mostly hand-overs between threads, so the caller of `rt.run` or `rt.fetch` drives when it can, and waits
for the device itself. It does so only where every executor in use allows any thread. Ctrl-C is held back while it has
the lock, since an exception at an arbitrary point would lose track of the devices.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.core import entry
from taskgraph.core.doorbell import Doorbell
from taskgraph.device import DeviceError
from taskgraph.graph.regions import Region
from taskgraph.offload.issuing.inline import play_once
from taskgraph.offload.issuing.transfers import READ, WRITE, Failures, Request
from taskgraph.offload.memory.holds import Hold
from taskgraph.offload.run import Execution, RunState, copy_of, describe, device_error
from taskgraph.offload.scheduling.scheduler import Scheduler, dissolve
from taskgraph.placement.placer import Placer
from taskgraph.placement.sites import Host

POLL_SECONDS = 0.02  # some drivers never call back after a failure
HOST_POLL_SECONDS = 0.001  # workers don't ring when they have room for a task that waits to be placed
WATCH_SECONDS = 0.005  # for jobs that a caller issued, and hasn't come back for
BRIEF_SECONDS = 0.002  # the coordinator's thread waits for a job this short, sooner than ask for a callback
_MOST_ROUNDS = 6  # in a turn
_ANSWER_POLL_SECONDS = 0.05  # for Ctrl-C, and in case the coordinator has closed meanwhile

Question = Literal["fetch", "changed", "release"]


class Queues(Protocol):
    """The devices' lock-free queues of ready tasks."""

    @property
    def doorbell(self) -> Doorbell: ...

    def take(self) -> list[tuple[Any, int]]: ...


class _Asker:
    """A thread that waits for an answer, or a callback for it."""

    error: BaseException | None = None
    _answered = False

    def __init__(self, then: Callable[[BaseException | None], None] | None = None) -> None:
        self._then = then
        self.waking = threading.Lock()
        self.waking.acquire()

    def answer(self, error: BaseException | None) -> None:
        self.error, self._answered = error, True
        self.waking.release()
        if self._then is not None:
            self._then(error)

    def is_answered(self) -> bool:
        return self._answered


class _Unfinished:
    """In place of a job to wait for: the driver should take another turn at once."""

    def wait(self) -> None:
        pass


_UNFINISHED = _Unfinished()


class Coordinator:
    def __init__(self, queues: Queues, host: Host, placer: Placer) -> None:
        self.admits_callers = True  # until a run may use an executor that needs one thread
        self._queues, self._doorbell, self._host, self._placer = queues, queues.doorbell, host, placer
        self.scheduler = Scheduler(host, placer, self._doorbell, self.post)
        self._arrivals: deque[tuple[Execution, int]] = deque()
        self._messages: deque[Callable[[], None]] = deque()
        self._runs: dict[Execution, RunState] = {}
        self._numbers = itertools.count()
        self._askers: set[_Asker] = set()
        self._lock = threading.Lock()
        self._driver = 0  # the thread that has the lock
        self._main = threading.main_thread().ident
        self._interruptions: list[Any] = []
        self._turns = 0  # times that the lock has been taken
        self._visits = 0  # turns by callers that may have left jobs in flight
        self._is_watching = False  # the coordinator's thread will wake by itself
        self._needs_timer = False  # as of the last turn's end
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="taskgraph coordinator", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def is_driving(self) -> bool:
        return self._driver == threading.get_ident()

    def post(self, message: Callable[[], None]) -> None:
        """Has the driver call `message`. For any thread."""
        self._messages.append(message)
        if self._driver != threading.get_ident():
            self._doorbell.ring()

    def drive(self, execution: Execution | None, is_over: Callable[[], Any] | None) -> None:
        """For a caller that has queued work without ringing. It drives until `is_over`, or until only the coordinator's
        thread can go on. With no `is_over` it takes one turn, and must come back to wait."""
        try:
            while (waiter := self._visit(self._turn, execution, True)) is not None and is_over and not is_over():
                _wait(waiter)
        except BaseException:
            self._doorbell.ring()
            raise
        if waiter is _UNFINISHED or (is_over is not None and self.scheduler.issuer.jobs and not is_over()):
            self._doorbell.ring()

    def play(self, execution: Execution, is_streamed: bool) -> bool:
        """Runs a graph that hasn't started from end to end, if it is a brief recording. Otherwise returns False."""
        return not self.scheduler.issuer.batches and self._visit(self._play, execution, is_streamed) is True

    def is_on_host(self, array: NDArray[Any]) -> bool:
        """Whether a view is known to need no fetch. With no lock, an answer counts only if no turn overlapped it."""
        turns = self._turns
        is_on_host = not (self._driver or self._messages) and self.scheduler.residency.is_on_host(array)
        return is_on_host and not self._driver and turns == self._turns

    def inherit(self, child: Execution, arrays: list[tuple[NDArray[Any], Access]]) -> None:
        self.post(lambda: self.scheduler.residency.inherit(self._run_of(child), arrays))

    def ask(self, question: Question, subject: Any) -> None:
        """Has `Residency` do something, and waits until it has. A download can't be called back, and would overwrite
        what the caller writes later, so one Ctrl-C only takes effect afterwards."""
        asker = _Asker()
        message = partial(self._serve_asker, asker, question, subject)
        try:
            self._messages.append(message)
            if self.is_driving:  # an abandoned block, which the garbage collector is closing
                self._doorbell.ring()
                return
            self.drive(None, asker.is_answered)
            self._wait_for(asker)
        except KeyboardInterrupt:
            self.post(message)  # in case it came before the first
            self._wait_for(asker)
            raise
        if asker.error is not None:
            raise asker.error

    def tell(self, question: Question, subject: Any, then: Callable[[BaseException | None], None]) -> None:
        """Like `ask`, with no wait."""
        self.post(partial(self._serve_asker, _Asker(then), question, subject))

    def pause(self, execution: Execution, done: Callable[[], None]) -> None:
        """A pass of a loop has ended. `done` is called once the value that decides about the next is on the host."""
        self.post(partial(self._when_idle, execution, self._pause, done))

    def end(self, execution: Execution, done: Callable[[], None]) -> None:
        self.post(partial(self._when_idle, execution, self._end, done))

    def close(self, join: bool) -> None:
        """Lets the runs end, then closes the devices that were opened."""
        self._messages.append(self._close)
        self._doorbell.ring()
        if join and not self.is_driving and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve_asker(self, asker: _Asker, question: Question, subject: Any) -> None:
        def answer(error: BaseException | None) -> None:
            self._askers.discard(asker)
            asker.answer(error)

        if not (asker in self._askers or asker.is_answered()):
            self._askers.add(asker)
            getattr(self.scheduler.residency, question)(subject, answer)

    def _wait_for(self, asker: _Asker) -> None:
        while not asker.is_answered() and self._thread.is_alive():
            asker.waking.acquire(timeout=_ANSWER_POLL_SECONDS)

    def _serve(self) -> None:
        visits, has_rung = 0, True
        while True:
            with self._lock:
                self._driver = threading.get_ident()
                self._turns += 1
                waiter = self._turn(None, is_caller=False) if has_rung or visits == self._visits else None
                issuer = self.scheduler.issuer
                if self._closing and not (waiter or self._runs or self._messages or issuer.batches):
                    self.admits_callers = False
                    self.scheduler.close()
                    return
                timeout = HOST_POLL_SECONDS if self._needs_timer else POLL_SECONDS if issuer.jobs else None
                self._is_watching = visits != self._visits
                if self._is_watching:
                    timeout = min(timeout or WATCH_SECONDS, WATCH_SECONDS)
                visits, self._driver = self._visits, 0
            if waiter is not None:
                _wait(waiter)
            has_rung = waiter is not None or self._doorbell.wait(timeout) or timeout == HOST_POLL_SECONDS
            del waiter

    def _visit(self, work: Callable[[Any, bool], Any], execution: Execution | None, flag: bool) -> Any:
        """Does some work with the lock, on a caller's thread; or else wakes the coordinator's thread."""
        if not self.admits_callers or self._driver == (thread := threading.get_ident()):
            self._doorbell.ring()
            return None
        handler = _signal.getsignal(_signal.SIGINT) if thread == self._main else None
        if callable(handler):
            _signal.signal(_signal.SIGINT, self._interrupt)
        try:
            if not self._lock.acquire(timeout=BRIEF_SECONDS):
                self._doorbell.ring()
                return None
            try:
                self._driver = thread
                self._turns += 1
                return work(execution, flag)
            finally:
                self._driver = 0
                self._lock.release()
        finally:
            if callable(handler):
                _signal.signal(_signal.SIGINT, handler)
                if self._interruptions:
                    arguments, self._interruptions = self._interruptions[0], []
                    handler(*arguments)

    def _interrupt(self, *arguments: Any) -> None:
        self._interruptions.append(arguments)

    def _play(self, execution: Execution, is_streamed: bool) -> bool:
        scheduler, (segment, device) = self.scheduler, execution.routing.whole
        recordings = segment.recordings.get(scheduler.batching.key(execution, segment, 0, device))
        if recordings is None or scheduler.issuer.batches or self._messages or self._closing:
            return False
        for hold in execution.holds:
            if hold.lost:
                return False
        played = play_once(recordings, scheduler.directory, execution, is_streamed)
        if played is True:
            execution.end_as_done()
        elif played:
            execution.start(entry.DRIVEN)
            while taken := self._queues.take():
                self._arrivals += [arrival for arrival in taken if arrival[0] is not execution]
            self._messages.appendleft(lambda: scheduler.take_failed(self._run_of(execution), played))
        if self._messages and self._turn(execution, is_caller=True) is not None:
            self._doorbell.ring()
        return played is not False

    def _turn(self, execution: Execution | None, is_caller: bool) -> Any:
        """Drives until nothing more can be done. Returns what to wait for, if that is all that is needed."""
        self._visits += is_caller
        while True:
            try:
                self._attend(True)
                if not self._drive(is_caller):
                    return _UNFINISHED
                self._needs_timer = self.scheduler.needs_timer
                waiter = self._leave_to_caller(execution) if is_caller else self._brief_waiter()
                if waiter is not None or is_caller or not self._attend(False) or not self.scheduler.issuer.poll():
                    return waiter
            except BaseException as error:
                self._start_afresh(error)
                if is_caller:
                    self._doorbell.ring()
                    if isinstance(error, Exception):
                        return None
                    raise

    def _attend(self, attended: bool) -> bool:
        """Says whether a thread will wait for the executors' playbacks. Returns whether any executor makes them."""
        found = False
        for device in self.scheduler.builders:
            if (recorder := device.executor._recorder) is not None:
                recorder.attended, found = attended, True
        return found

    def _leave_to_caller(self, execution: Execution | None) -> Any:
        """Wakes the coordinator's thread for whatever no caller is going to wait for."""
        scheduler, waiter, is_neglected = self.scheduler, None, False
        for job, (batch, index) in scheduler.issuer.jobs.items():
            run = batch.run
            is_ours = execution is None if run is None else run.execution is execution
            if is_ours and batch.slices[index].tape is not None:
                waiter = waiter or job.waiter()  # type: ignore[attr-defined]
            elif run is None or not run.execution.is_attended:
                is_neglected = True
        if is_neglected or self._needs_timer or not self.admits_callers or self._closing:
            self._doorbell.ring()
        elif scheduler.issuer.jobs and not self._is_watching:
            self._is_watching = True
            self._doorbell.ring()
        return waiter

    def _brief_waiter(self) -> Any:
        jobs = self.scheduler.issuer.jobs
        if not jobs or self._needs_timer:
            return None
        slices = [batch.slices[index] for batch, index in jobs.values()]
        if sum([piece.seconds for piece in slices]) > BRIEF_SECONDS or any(piece.tape is None for piece in slices):
            return None
        return next(iter(jobs)).waiter()  # type: ignore[attr-defined]

    def _drive(self, is_caller: bool) -> bool:
        """False if there is more to do. A loop may never run out of work, and a caller must come up for Ctrl-C."""
        scheduler, arrivals, messages = self.scheduler, self._arrivals, self._messages
        issuer, must_poll = scheduler.issuer, True
        for _ in range(_MOST_ROUNDS):
            if is_caller and not self.admits_callers:
                return True
            if must_poll and issuer.jobs:
                issuer.poll()
            arrivals += self._queues.take()
            if is_caller and not self.admits_callers:  # it may just have taken a task for such an executor
                return True
            has_news = bool(messages or arrivals)
            while messages:  # after the taking, so that what was posted before a task was queued is seen before it
                messages.popleft()()
            while arrivals:
                execution, task = arrivals.popleft()
                run = self._runs.get(execution) or self._run_of(execution)
                run.owned.add(task)
                lost = run.lost or (_lost_operand(run, task) if run.has_losses else None)
                if lost is None:
                    scheduler.arrive(run, task)
                else:
                    self._abandon(run, task, lost)
            if not self._runs and not issuer.batches and not scheduler.transfers.waiting and not has_news:
                return True
            again = scheduler.advance()
            must_poll = issuer.wants_poll
            if not (again or must_poll or messages or (has_news and self._has_arrivals())):
                return True
        return False

    def _has_arrivals(self) -> bool:
        self._arrivals += self._queues.take()
        return bool(self._arrivals)

    def _run_of(self, execution: Execution) -> RunState:
        if execution not in self._runs:
            self._runs[execution] = RunState(execution, next(self._numbers))
        return self._runs[execution]

    def _close(self) -> None:
        """A runtime that is closed inside a `resident` block still brings its arrays home."""
        self._closing = True
        for hold in list(self.scheduler.residency.kept):
            self.scheduler.residency.release(hold, lambda error: None)

    def _when_idle(self, execution: Execution, then: Callable[[RunState], None], done: Callable[[], None]) -> None:
        run = self._runs.get(execution) or self._run_of(execution)
        run.done = done
        if run.batches:
            run.when_idle = partial(then, run)
        else:
            then(run)

    def _pause(self, run: RunState) -> None:
        def fetched(failures: Failures) -> None:
            for replica, error in failures.items():
                run.execution.report(device_error([f"{replica.loss}: {error}"], error))
            self._placer.forget(run.execution)
            run.begin_pass()
            done, run.done = run.done, None
            assert done is not None
            done()

        uses = [(array, READ) for array in run.execution.wanted_arrays()] if run.execution.wanted >= 0 else []
        # A CPU task may return the same buffer in the next pass, refilled with nobody to see.
        refillable = [(frame, WRITE) for root, frame in run.loaded if root() is not None]
        self.scheduler.transfers.request(Request([*uses, *refillable], fetched, run))

    def _end(self, run: RunState) -> None:
        self.scheduler.residency.write_back(run, partial(self._forget, run))

    def _forget(self, run: RunState) -> None:
        self._leave(run)  # first, so that if it raises the run is still there to be failed
        self._announce_end(run)

    def _leave(self, run: RunState) -> None:
        parent = run.execution.parent
        has_devices = parent is not None and parent.routing is not None and parent.routing.uses_queues
        self.scheduler.residency.leave(run, self._run_of(parent) if parent is not None and has_devices else None)
        self.scheduler.throttle.forget(run)
        self._placer.forget(run.execution)
        if self._host.placed:
            self._host.refresh()

    def _announce_end(self, run: RunState) -> None:
        done, run.done, run.when_idle = run.done, None, None
        del self._runs[run.execution]
        if done is not None:
            done()

    def _start_afresh(self, error: BaseException) -> None:
        """A device faulted, an executor broke its contract, or this code has a bug. Nothing on a device can be trusted,
        so the runs in flight fail, rather than hang, and the devices are opened again for the next."""
        for action in (self._list_losses, self.scheduler.close, partial(self._placer.forget, None)):
            with contextlib.suppress(BaseException):  # any of these may be what is broken
                action()
        self.scheduler = Scheduler(self._host, self._placer, self._doorbell, self.post)
        lost = device_error([f"all that the devices held was lost: {describe(error)}"], error)
        while self._askers:
            self._askers.pop().answer(copy_of(lost))
        for run in list(self._runs.values()):
            run.lost, run.batches = lost, 0
            run.execution.report(copy_of(lost))
            for segment in run.begun:
                if segment.number not in run.dissolved:
                    dissolve(run, segment)
            for task in list(run.owned):
                self._abandon(run, task, lost)
            if run.done is not None:
                with contextlib.suppress(Exception):
                    self._leave(run)
                self._announce_end(run)

    def _list_losses(self) -> None:
        """Tells runs and `resident` blocks what is lost: the modified replicas, and those being downloaded."""
        scheduler = self.scheduler
        scheduler.directory.reap()
        for replica in {*scheduler.directory.modified(), *scheduler.issuer.downloading()}:
            message = f"{replica.loss}, which was lost"
            holds: set[Hold] = {hold for run in self._runs.values() for hold in run.execution.holds}
            for run in replica.users:
                run.execution.note_spoiled(message)
            for hold in holds | {*scheduler.residency.kept}:
                if hold.live and hold.cover(replica.frame.region):
                    hold.lost.append((replica.frame.region, message))

    def _abandon(self, run: RunState, task: int, lost: BaseException) -> None:
        execution = run.execution
        run.owned.remove(task)
        if execution.has_ended(task):
            return
        if execution.should_skip(task) or task >= execution.plan.task_count or task in execution.routing.inputs:
            execution.release(task)
        else:
            execution.fail(task, copy_of(lost), self._host.name)


def _wait(waiter: Any) -> None:
    try:
        waiter.wait()
    except Exception:
        return  # polling reports the failure


def _lost_operand(run: RunState, task: int) -> BaseException | None:
    """A task must not take the host's stale bytes for a resident result that was lost with its device."""
    for hold in run.execution.holds:
        for region, message in hold.lost:
            if any(region.overlaps(Region.of(array)) for array, _ in run.execution.arrays(task)):
                return DeviceError(message)
    return None
