"""The threads that call handlers.

A few threads serve any number of subscriptions, so a slow handler must not hold up the others. A subscription with
events therefore waits for a *turn*, which lasts for one batch or `TURN_SECONDS`, whichever ends first. Any idle thread
takes the next turn. A subscription has one turn at a time, which keeps its events in order.

Turns go by deadline: the time when the subscription began to wait, plus the delay for its priority. So a "high"
subscription overtakes a "low" one that has waited for less than 0.1 s, but can't starve it.

One idle thread watches the rings, and takes the first turn that results, which saves waking another thread.
"""

from __future__ import annotations

import atexit
import contextlib
import heapq
import itertools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any

from taskgraph.events.backlog import Backlog
from taskgraph.events.chunk import Chunk
from taskgraph.events.event import Event
from taskgraph.events.filters import Filter
from taskgraph.events.hub import NAP_SECONDS, Hub, handling
from taskgraph.events.subscriber import Subscriber

if TYPE_CHECKING:
    from taskgraph.events.loop import LoopThread

DELAYS = {"high": 0.0, "normal": 0.02, "low": 0.1}  # seconds
TURN_SECONDS = 0.002
SPIN_SECONDS = 50e-6

_running: set[Handlers] = set()


class Subscription(Subscriber):
    """From `rt.events.subscribe`."""

    def __init__(
        self, handlers: Handlers, wanted: Filter, backlog: Backlog, handler: Callable[[Event], object], priority: str
    ) -> None:
        super().__init__(handlers.hub, wanted, backlog)
        self._handlers = handlers
        self._handler = handler
        self._delay = DELAYS[priority]
        self._undelivered: deque[Event] = deque()  # decoded; only the thread with the turn touches it
        self._busy = False  # it has a turn, or waits for one
        self._abandoned = False

    def close(self) -> None:
        """Waits until the handler has had the events recorded so far, and gives it no more.

        Called by the handler itself, it drops the rest instead. No handler ever waits here.
        """
        self._hub.check_process()
        with self._hub.lock:
            self._handlers.end(self, abandon=handling.get() is self)
            try:
                while self._busy and handling.get() is None:
                    self._hub.progress.wait(NAP_SECONDS)
            except BaseException:  # Ctrl-C
                self._abandoned = True
                raise

    def _offer(self, chunk: Chunk, serial: int) -> None:
        super()._offer(chunk, serial)
        if not self._busy and self._backlog.count:
            self._handlers.queue_turn(self)

    def _call(self, deadline: float) -> tuple[Event, Awaitable[object]] | None:
        """Calls the handler on `_undelivered`. If it returns a coroutine, stops and returns that with its event."""
        undelivered, handler, clock = self._undelivered, self._handler, time.perf_counter
        while undelivered and not self._abandoned:
            event = undelivered.popleft()
            try:
                result = handler(event)
                if result is not None and isinstance(result, Coroutine):  # not just any awaitable: a Run is one
                    return event, result
            except BaseException:
                self._log_failure(event)
            self._delivered += 1
            if clock() > deadline:
                break
        return None

    def _log_failure(self, event: Event) -> None:
        with contextlib.suppress(Exception):  # the log's own handlers are the user's code too
            logging.getLogger("taskgraph.events").exception("the handler %r failed on %r", self._handler, event)


class Handlers:
    """The threads run while there are subscriptions. The caller holds the hub's lock, except for `stop`."""

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.subscriptions: set[Subscription] = set()  # until they are closed and have had their last turn
        self._turns: list[tuple[float, int, Subscription]] = []  # a heap of those that wait for a turn
        self._tiebreak = itertools.count()
        self._idle = 0  # subscriptions with no events
        self._work = threading.Condition(hub.lock)
        self._watched = False  # a thread is waiting on the rings
        self._serving = 0  # threads in `_serve`
        self._threads: list[threading.Thread] = []  # including those that are just ending
        self._loop: LoopThread | None = None
        self._stopping = False

    def add(self, subscription: Subscription) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        while self._serving < self.hub.options.handler_threads:
            self._start_thread(self._serve, f"taskgraph handler {self._serving}")
            self._serving += 1
        self.hub.add(subscription)
        self.subscriptions.add(subscription)
        self._idle += 1
        self._work.notify()
        _running.add(self)

    def end(self, subscription: Subscription, abandon: bool) -> None:
        subscription._abandoned |= abandon
        if not subscription._closed:
            self.hub.remove(subscription)
            subscription._closed = True
            if not subscription._busy:
                self._idle -= 1
                self._forget(subscription)

    def queue_turn(self, subscription: Subscription) -> None:
        turn = time.perf_counter() + subscription._delay, next(self._tiebreak), subscription
        self._idle -= not subscription._busy  # no call from here to the push, so Ctrl-C can't land between
        subscription._busy = True
        heapq.heappush(self._turns, turn)

    def stop(self, join: bool) -> None:
        """The threads deliver what there is, and end. Without `join` it takes no lock, so a finalizer may call it."""
        self._stopping = True
        self.hub.stir()
        for thread in self._threads if join else ():
            thread.join()

    def _start_thread(self, target: Callable[[], None], name: str) -> None:
        def pinned() -> None:
            if cpus := self.hub.options.affinity:
                with contextlib.suppress(OSError):  # the process may have lost those CPUs since
                    os.sched_setaffinity(0, cpus)
            target()

        thread = threading.Thread(target=pinned, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _forget(self, subscription: Subscription) -> None:
        self.subscriptions.remove(subscription)
        self._work.notify_all()
        self.hub.stir()

    def _serve(self) -> None:
        hub = self.hub
        with hub.lock:
            while (subscription := self._next()) is not None:
                chunks = [] if subscription._undelivered else subscription._backlog.take(hub.options.batch_size)[0]
                hub.lock.release()
                try:
                    for chunk in chunks:
                        subscription._undelivered += chunk.decode(hub.codebook)
                    handling.set(subscription)
                    unfinished = subscription._call(time.perf_counter() + TURN_SECONDS)
                    handling.set(None)
                finally:
                    hub.lock.acquire()
                if unfinished is None:
                    self._end_turn(subscription)
                else:
                    self._event_loop().start(self._finish_turn(subscription, *unfinished))
            self._serving -= 1
            if not self._serving and self._loop is not None:
                self._loop.stop()
                self._loop = None
            if not self._serving:
                _running.discard(self)

    def _next(self) -> Subscription | None:
        hub = self.hub
        while self.subscriptions:
            hub.collect()
            if self._turns:
                subscription = heapq.heappop(self._turns)[-1]
                if self._turns and self._watched:
                    hub.stir()
                elif self._turns or (self._idle and not self._watched):
                    self._work.notify()
                return subscription
            stirs = hub.native.stirs
            if self._stopping and self._idle:
                for subscription in list(self.subscriptions):
                    self.end(subscription, abandon=False)
            elif self._watched or not self._idle:
                self._work.wait()
            else:
                self._watched = True
                hub.lock.release()
                try:
                    hub.wait(stirs, SPIN_SECONDS, NAP_SECONDS)
                finally:
                    hub.lock.acquire()
                    self._watched = False
        return None

    def _end_turn(self, subscription: Subscription) -> None:
        backlog = subscription._backlog
        if subscription._abandoned:
            subscription._undelivered.clear()
            while backlog.take(backlog.capacity)[1]:
                pass
            subscription._discarded = backlog.queued - subscription._delivered
        if subscription._undelivered or backlog.count:
            self.queue_turn(subscription)
        else:
            subscription._busy = False
            if subscription._closed:
                self._forget(subscription)
            else:
                self._idle += 1
        if self.hub.congested:
            self.hub.update_congestion()
        if not subscription._busy or not self.hub.congested:
            self.hub.progress.notify_all()

    def _event_loop(self) -> LoopThread:
        if self._loop is None:
            from taskgraph.events.loop import LoopThread

            self._loop = LoopThread()
            self._start_thread(self._loop.run, "taskgraph async handlers")
        return self._loop

    async def _finish_turn(self, subscription: Subscription, event: Event, result: Awaitable[Any]) -> None:
        handling.set(subscription)
        deadline = time.perf_counter() + TURN_SECONDS
        unfinished: tuple[Event, Awaitable[object]] | None = event, result
        while unfinished is not None:
            try:
                await unfinished[1]
            except BaseException:
                subscription._log_failure(unfinished[0])
            subscription._delivered += 1
            unfinished = subscription._call(deadline) if time.perf_counter() < deadline else None
        with self.hub.lock:
            self._end_turn(subscription)
            self._work.notify()
            self.hub.stir()


def _stop_all() -> None:
    """For runtimes that were dropped without being closed. A thread that wants the GIL during teardown crashes it."""
    for handlers in list(_running):
        if handlers._stopping:
            handlers.stop(join=True)


atexit.register(_stop_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
