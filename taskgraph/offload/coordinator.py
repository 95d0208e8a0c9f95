"""Who drives the scheduler: a thread of its own, or a caller that would otherwise only wait.

Driving means taking ready tasks and messages, starting and issuing batches, and collecting what has ended, until
nothing more can be done. One thread drives at a time, under a lock. It never waits for a build meanwhile, nor for a
device except as `inline` says. Other threads reach the scheduler only through `post`.

A short run is mostly hand-overs between threads, so the caller of `rt.run` or `rt.fetch` drives when it can, and waits
for the device itself. It does so only where every executor in use allows any thread. Signals are held back while it has
the lock, since an exception at an arbitrary point would lose track of the devices.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.core import entry
from taskgraph.core.doorbell import Doorbell
from taskgraph.offload.issuing.inline import play_once
from taskgraph.offload.lifecycle import Runs
from taskgraph.offload.run import Execution, copy_of, describe, device_error
from taskgraph.offload.scheduling.scheduler import Scheduler
from taskgraph.placement.placer import Placer
from taskgraph.placement.sites import Host
from taskgraph.signals import with_signals_deferred

POLL_SECONDS = 0.02  # some drivers never call back after a failure
HOST_POLL_SECONDS = 0.001  # workers don't ring when they have room for a task that waits to be placed
UNATTENDED_SECONDS = 0.005  # for jobs that a caller issued, and hasn't come back for
BRIEF_SECONDS = 0.002  # the coordinator's thread waits for a job this short, sooner than ask for a callback
_MOST_ROUNDS = 6  # in a turn
_ANSWER_POLL_SECONDS = 0.05  # for Ctrl-C, and in case the coordinator has closed meanwhile

Question = Literal["fetch", "changed", "release"]


class Queues(Protocol):
    """The devices' lock-free queues of ready tasks."""

    @property
    def doorbell(self) -> Doorbell: ...

    def take(self) -> list[tuple[Any, int]]: ...


class _Reply:
    """The answer to a request of `Residency`, which a thread waits for or a callback takes."""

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
    """In place of a job to wait for: the driving thread should take another turn at once."""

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
        self._runs = Runs(host, placer, self.scheduler)
        self._replies: set[_Reply] = set()
        self._lock = threading.Lock()
        self._lock_owner = 0  # the thread that has the lock
        self._turns = 0  # times that the lock has been taken
        self._caller_turns = 0  # turns by callers that may have left jobs in flight
        self._timer_is_armed = False  # the coordinator's thread will wake by itself
        self._needs_timer = False  # as of the last turn's end
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="taskgraph coordinator", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def is_driving(self) -> bool:
        return self._lock_owner == threading.get_ident()

    def post(self, message: Callable[[], None]) -> None:
        """Has the driving thread call `message`. For any thread."""
        self._messages.append(message)
        if self._lock_owner != threading.get_ident():
            self._doorbell.ring()

    def drive(self, execution: Execution | None, is_over: Callable[[], Any] | None) -> None:
        """For a caller that has queued work without ringing. It drives until `is_over`, or until only the coordinator's
        thread can go on. With no `is_over` it takes one turn, and must come back to wait."""
        try:
            while (
                (waiter := self._with_lock(self._run_until_idle, execution, True)) is not None
                and is_over
                and not is_over()
            ):
                _wait(waiter)
        except BaseException:
            self._doorbell.ring()
            raise
        if waiter is _UNFINISHED or (is_over is not None and self.scheduler.issuer.jobs and not is_over()):
            self._doorbell.ring()

    def play(self, execution: Execution, is_streamed: bool) -> bool:
        """Runs a graph that hasn't started from end to end, if it is a brief recording. Otherwise returns False."""
        return not self.scheduler.issuer.batches and self._with_lock(self._play, execution, is_streamed) is True

    def is_on_host(self, array: NDArray[Any]) -> bool:
        """Whether a view is known to need no fetch. With no lock, an answer counts only if no turn overlapped it."""
        turns = self._turns
        is_on_host = not (self._lock_owner or self._messages) and self.scheduler.residency.is_on_host(array)
        return is_on_host and not self._lock_owner and turns == self._turns

    def inherit(self, child: Execution, arrays: list[tuple[NDArray[Any], Access]]) -> None:
        self.post(lambda: self.scheduler.residency.inherit(self._runs.state_of(child), arrays))

    def ask(self, question: Question, subject: Any) -> None:
        """Has `Residency` do something, and waits until it has. A download can't be called back, and would overwrite
        what the caller writes later, so one Ctrl-C only takes effect afterwards."""
        reply = _Reply()
        message = partial(self._serve_request, reply, question, subject)
        try:
            self._messages.append(message)
            if self.is_driving:  # an abandoned block, which the garbage collector is closing
                self._doorbell.ring()
                return
            self.drive(None, reply.is_answered)
            self._wait_for(reply)
        except KeyboardInterrupt:
            self.post(message)  # in case it came before the first
            self._wait_for(reply)
            raise
        if reply.error is not None:
            raise reply.error

    def tell(self, question: Question, subject: Any, then: Callable[[BaseException | None], None]) -> None:
        """Like `ask`, with no wait."""
        self.post(partial(self._serve_request, _Reply(then), question, subject))

    def pause(self, execution: Execution, done: Callable[[], None]) -> None:
        self.post(partial(self._runs.pause, execution, done))

    def end(self, execution: Execution, done: Callable[[], None]) -> None:
        self.post(partial(self._runs.end, execution, done))

    def close(self, join: bool) -> None:
        """Lets the runs end, then closes the devices that were opened."""
        self._messages.append(self._close)
        self._doorbell.ring()
        if join and not self.is_driving and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve_request(self, reply: _Reply, question: Question, subject: Any) -> None:
        def answer(error: BaseException | None) -> None:
            self._replies.discard(reply)
            reply.answer(error)

        if not (reply in self._replies or reply.is_answered()):
            self._replies.add(reply)
            getattr(self.scheduler.residency, question)(subject, answer)

    def _wait_for(self, reply: _Reply) -> None:
        while not reply.is_answered() and self._thread.is_alive():
            reply.waking.acquire(timeout=_ANSWER_POLL_SECONDS)

    def _serve(self) -> None:
        caller_turns, has_rung = 0, True
        while True:
            with self._lock:
                self._lock_owner = threading.get_ident()
                self._turns += 1
                waiter = (
                    self._run_until_idle(None, is_caller=False)
                    if has_rung or caller_turns == self._caller_turns
                    else None
                )
                issuer = self.scheduler.issuer
                if self._closing and not (waiter or self._runs.active or self._messages or issuer.batches):
                    self.admits_callers = False
                    self.scheduler.close()
                    return
                timeout = HOST_POLL_SECONDS if self._needs_timer else POLL_SECONDS if issuer.jobs else None
                self._timer_is_armed = caller_turns != self._caller_turns
                if self._timer_is_armed:
                    timeout = min(timeout or UNATTENDED_SECONDS, UNATTENDED_SECONDS)
                caller_turns, self._lock_owner = self._caller_turns, 0
            if waiter is not None:
                _wait(waiter)
            has_rung = waiter is not None or self._doorbell.wait(timeout) or timeout == HOST_POLL_SECONDS
            del waiter

    def _with_lock(self, work: Callable[[Any, bool], Any], execution: Execution | None, option: bool) -> Any:
        """Calls `work` with the lock, on a caller's thread. If it can't, it wakes the coordinator's thread instead."""
        if self.admits_callers and not self.is_driving:
            return with_signals_deferred(self._take_turn, work, execution, option)
        self._doorbell.ring()
        return None

    def _take_turn(self, work: Callable[[Any, bool], Any], execution: Execution | None, option: bool) -> Any:
        if not self._lock.acquire(timeout=BRIEF_SECONDS):
            self._doorbell.ring()
            return None
        try:
            self._lock_owner = threading.get_ident()
            self._turns += 1
            return work(execution, option)
        finally:
            self._lock_owner = 0
            self._lock.release()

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
            self._messages.appendleft(lambda: scheduler.take_failed(self._runs.state_of(execution), played))
        if self._messages and self._run_until_idle(execution, is_caller=True) is not None:
            self._doorbell.ring()
        return played is not False

    def _run_until_idle(self, execution: Execution | None, is_caller: bool) -> Any:
        """One turn. Returns a job that this thread should wait for itself, `_UNFINISHED` if work remains, or None."""
        self._caller_turns += is_caller
        while True:
            try:
                self._set_attended(True)
                if not self._run_rounds(is_caller):
                    return _UNFINISHED
                self._needs_timer = self.scheduler.needs_timer
                waiter = self._leave_to_caller(execution) if is_caller else self._brief_waiter()
                if waiter is not None or is_caller or not self._set_attended(False) or not self.scheduler.issuer.poll():
                    return waiter
            except BaseException as error:
                self._reset_after_fault(error)
                if is_caller:
                    self._doorbell.ring()
                    if isinstance(error, Exception):
                        return None
                    raise

    def _set_attended(self, attended: bool) -> bool:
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
        elif scheduler.issuer.jobs and not self._timer_is_armed:
            self._timer_is_armed = True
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

    def _run_rounds(self, is_caller: bool) -> bool:
        """Returns whether no work is left. The rounds are limited so that a caller can take Ctrl-C during a loop."""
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
                self._runs.arrive(*arrivals.popleft())
            if not self._runs.active and not issuer.batches and not scheduler.write_back.waiting and not has_news:
                return True
            again = scheduler.advance()
            must_poll = issuer.wants_poll
            if not (again or must_poll or messages or (has_news and self._has_arrivals())):
                return True
        return False

    def _has_arrivals(self) -> bool:
        self._arrivals += self._queues.take()
        return bool(self._arrivals)

    def _close(self) -> None:
        """A runtime that is closed inside a `resident` block still brings its arrays home."""
        self._closing = True
        for hold in list(self.scheduler.residency.kept):
            self.scheduler.residency.release(hold, lambda error: None)

    def _reset_after_fault(self, error: BaseException) -> None:
        """A device faulted, an executor broke its contract, or this code has a bug. Nothing on a device can be trusted,
        so the runs in flight fail, rather than hang, and the devices are opened again for the next."""
        for action in (self._runs.list_losses, self.scheduler.close, partial(self._placer.forget, None)):
            with contextlib.suppress(BaseException):  # any of these may be what is broken
                action()
        self.scheduler = Scheduler(self._host, self._placer, self._doorbell, self.post)
        lost = device_error([f"all that the devices held was lost: {describe(error)}"], error)
        while self._replies:
            self._replies.pop().answer(copy_of(lost))
        self._runs.fail_all(lost, self.scheduler)


def _wait(waiter: Any) -> None:
    try:
        waiter.wait()
    except Exception:
        return  # polling reports the failure
