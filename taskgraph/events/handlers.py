"""The threads that call handlers.

A subscription with events waits for a *turn*: one batch, or a short time if its handler is slow. It has one turn at a
time, which keeps its events in order, and any idle thread takes the next turn, so a slow handler strands nobody behind
it. Turns go by deadline. That is the time when the subscription began to wait, put off by a delay for its priority, so
a high one overtakes a low one, but not for ever.

One idle thread watches the rings, and runs what it finds itself, which saves waking another.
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
from taskgraph.events.batch import Piece
from taskgraph.events.event import Event
from taskgraph.events.hub import NAP_SECONDS, Hub, handling
from taskgraph.events.subscriber import Subscriber
from taskgraph.events.vocabulary import Filter

if TYPE_CHECKING:
    from taskgraph.events.loop import LoopThread

DELAYS = {"high": 0.0, "normal": 0.02, "low": 0.1}  # seconds
TURN_SECONDS = 0.002
SPIN_SECONDS = 50e-6

_at_work: set[Handlers] = set()


class Subscription(Subscriber):
    """From `rt.events.subscribe`."""

    def __init__(
        self, handlers: Handlers, wanted: Filter, backlog: Backlog, handler: Callable[[Event], object], priority: str
    ) -> None:
        super().__init__(handlers.hub, wanted, backlog)
        self._handlers = handlers
        self._handler = handler
        self._delay = DELAYS[priority]
        self._in_hand: deque[Event] = deque()  # for whoever has the turn
        self._busy = False  # it has a turn, or waits for one
        self._abandoned = False

    def close(self) -> None:
        """Waits until the handler has had the events recorded so far, and gives it no more.

        Called by the handler itself, it drops the rest instead. No handler ever waits here.
        """
        self._check_process()
        with self._hub.lock:
            self._handlers.end(self, abandon=handling.get() is self)
            try:
                while self._busy and handling.get() is None:
                    self._hub.progress.wait(NAP_SECONDS)
            except BaseException:  # Ctrl-C
                self._abandoned = True
                raise

    def _offer(self, piece: Piece, batch: int) -> None:
        super()._offer(piece, batch)
        if not self._busy and self._backlog.count:
            self._handlers.line_up(self)

    def _call(self, deadline: float) -> tuple[Event, Awaitable[object]] | None:
        """Goes through the events in hand. Stops at one whose handler has yet to be awaited, and returns it."""
        in_hand, handler, clock = self._in_hand, self._handler, time.perf_counter
        while in_hand and not self._abandoned:
            event = in_hand.popleft()
            try:
                result = handler(event)
                if result is not None and isinstance(result, Coroutine):  # not just any awaitable: a Run is one
                    return event, result
            except BaseException:
                self._complain(event)
            self._delivered += 1
            if clock() > deadline:
                break
        return None

    def _complain(self, event: Event) -> None:
        with contextlib.suppress(Exception):  # the log's own handlers are the user's code too
            logging.getLogger("taskgraph.events").exception("the handler %r failed on %r", self._handler, event)


class Handlers:
    """The threads run while there are subscriptions. The caller holds the hub's lock, except for `stop`."""

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.subscriptions: set[Subscription] = set()  # until they are closed and have had their last turn
        self._line: list[tuple[float, int, Subscription]] = []  # a heap of those that wait for a turn
        self._tickets = itertools.count()
        self._idle = 0  # subscriptions with no events
        self._work = threading.Condition(hub.lock)
        self._watched = False
        self._serving = 0  # threads
        self._threads: list[threading.Thread] = []  # those too that are just ending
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
        _at_work.add(self)

    def end(self, subscription: Subscription, abandon: bool) -> None:
        subscription._abandoned |= abandon
        if not subscription._closed:
            self.hub.remove(subscription)
            subscription._closed = True
            if not subscription._busy:
                self._idle -= 1
                self._forget(subscription)

    def line_up(self, subscription: Subscription) -> None:
        turn = time.perf_counter() + subscription._delay, next(self._tickets), subscription
        self._idle -= not subscription._busy  # no call from here to the push, so Ctrl-C can't leave it out of line
        subscription._busy = True
        heapq.heappush(self._line, turn)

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
                pieces = [] if subscription._in_hand else subscription._backlog.take(hub.options.batch_size)[0]
                hub.lock.release()
                try:
                    for piece in pieces:
                        subscription._in_hand += piece.decode(hub.vocabulary)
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
                _at_work.discard(self)

    def _next(self) -> Subscription | None:
        hub = self.hub
        while self.subscriptions:
            hub.collect()
            if self._line:
                subscription = heapq.heappop(self._line)[-1]
                if self._line and self._watched:
                    hub.stir()
                elif self._line or (self._idle and not self._watched):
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
            subscription._in_hand.clear()
            while backlog.take(backlog.capacity)[1]:
                pass
            subscription._discarded = backlog.queued - subscription._delivered
        if subscription._in_hand or backlog.count:
            self.line_up(subscription)
        else:
            subscription._busy = False
            if subscription._closed:
                self._forget(subscription)
            else:
                self._idle += 1
        if self.hub.congested:
            self.hub.reconsider()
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
                subscription._complain(unfinished[0])
            subscription._delivered += 1
            unfinished = subscription._call(deadline) if time.perf_counter() < deadline else None
        with self.hub.lock:
            self._end_turn(subscription)
            self._work.notify()
            self.hub.stir()


def _stop_all() -> None:
    """For runtimes that were dropped without being closed. A thread that wants the GIL during teardown crashes it."""
    for handlers in list(_at_work):
        if handlers._stopping:
            handlers.stop(join=True)


atexit.register(_stop_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_at_work.clear)
