"""`rt.events`: recording, subscribing and reading."""

import inspect
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from taskgraph.core import event_entry
from taskgraph.core.ring import USER_EVENTS
from taskgraph.events.backlog import BACKLOGS, Backlog
from taskgraph.events.event import AnyType, Event
from taskgraph.events.filters import Filter
from taskgraph.events.handlers import DELAYS, SPIN_SECONDS, Handlers, Subscription
from taskgraph.events.hub import NAP_SECONDS, Hub, handling
from taskgraph.events.options import positive
from taskgraph.events.reader import Reader
from taskgraph.events.recorder import new_recorder

Types: TypeAlias = AnyType | Iterable[AnyType] | None
Devices: TypeAlias = str | Iterable[str] | None

CAPACITY = 65_536
_HELD_PAYLOAD_BYTES = 1 << 20


class Events:
    """A runtime's events. Every method is for any thread, and for tasks and handlers too."""

    def __init__(self, hub: Hub, kinds: Sequence[str]) -> None:
        self._hub = hub
        self._kinds = kinds  # of the executors that the runtime was given
        self._handlers = Handlers(hub)
        self._closed = self._cancelling = False
        self._held_bytes = 0  # of payloads since `record` last emptied the rings, which bounds their memory
        self._reactions = 0  # events and runs that handlers have started; closing waits until this stops growing

    def subscribe(
        self,
        handler: Callable[[Event], object],
        types: Types = None,
        device: Devices = None,
        priority: str = "normal",
        *,
        overload: str = "block",
        capacity: int = CAPACITY,
    ) -> Subscription:
        """Calls `handler`, which may be `async def`, with each event from now on: one at a time, and in order.

        `overload` says what happens beyond `capacity` unread events: "block", "drop", "sample" or "merge".
        """
        if not callable(handler):
            raise TypeError(f"the handler must be a function that takes an event, not {handler!r}")
        if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
            raise TypeError(f"the handler {handler!r} has `yield`, so calling it would never run its body")
        if not isinstance(priority, str) or priority not in DELAYS:
            raise ValueError(f"priority must be 'high', 'normal' or 'low', not {priority!r}")
        wanted, backlog = self._filter(types, device), self._backlog(overload, capacity)
        subscription = Subscription(self._handlers, wanted, backlog, handler, priority)
        with self._hub.lock:
            self._check_open()
            self._handlers.add(subscription)
        return subscription

    def reader(
        self,
        types: Types = None,
        device: Devices = None,
        *,
        overload: str = "block",
        capacity: int = CAPACITY,
        spin: float = SPIN_SECONDS,
    ) -> Reader:
        """Keeps each event from now on for `poll`, which spins for `spin` seconds before it sleeps."""
        if not isinstance(spin, int | float) or not spin >= 0:
            raise ValueError(f"spin must be a number of seconds, 0 or more, not {spin!r}")
        reader = Reader(self._hub, self._filter(types, device), self._backlog(overload, capacity), spin)
        with self._hub.lock:
            self._check_open()
            self._hub.add(reader)
        return reader

    def record(self, type: AnyType, payload: bytes = b"") -> None:
        """Adds an event. Its type is any string, integer or member of an Enum."""
        hub = self._hub
        self._check_open()
        code = hub.codebook.codes.get(type) if type.__class__ is str else None
        if code is None:
            code = hub.codebook.code_of(type)
        if payload.__class__ is not bytes:
            try:
                payload = memoryview(payload).tobytes()
            except TypeError:
                raise TypeError(f"a payload is bytes, not a {payload.__class__.__name__}") from None
        if not hub.wanted & USER_EVENTS:
            return
        self._reactions += self._is_handling()
        self._held_bytes += len(payload)
        if hub.congested or self._held_bytes > _HELD_PAYLOAD_BYTES:
            self._held_bytes = 0
            hub.relieve()
        fields = hub.fields_of(payload)
        while not event_entry.record_user(hub.pool, code, *fields):
            hub.drain()

    def recorder(self, type: AnyType) -> NDArray[np.int64]:
        """What `tg.record_event` needs in order to record this type. Give it to an `@njit` task as an argument."""
        self._check_open()
        hub = self._hub
        return new_recorder(event_entry.record_natively, hub.pool, hub.codebook.code_of(type), hub.owner)

    def flush(self, timeout: float | None = None) -> None:
        """Waits until every handler has had the events recorded so far."""
        self._hub.check_process()
        if self._is_handling():
            raise RuntimeError("a handler can't wait for the handlers, since it is one of them")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with self._hub.lock:
            self._hub.collect()
            for subscription, goal in [(each, each._backlog.queued) for each in self._handlers.subscriptions]:
                while subscription._delivered + subscription._discarded < goal:
                    if (left := deadline - time.monotonic()) <= 0:
                        raise TimeoutError(f"the handler {subscription._handler!r} is still busy after {timeout} s")
                    self._hub.progress.wait(min(left, NAP_SECONDS))

    def _filter(self, types: Types, device: Devices) -> Filter:
        self._check_open()
        return Filter(self._hub.codebook, types, device, self._kinds)

    def _backlog(self, overload: str, capacity: int) -> Backlog:
        if not isinstance(overload, str) or overload not in BACKLOGS:
            raise ValueError(f"overload must be one of {', '.join(map(repr, BACKLOGS))}, not {overload!r}")
        return BACKLOGS[overload](positive("capacity", capacity), self._hub.ring_slots)

    def _check_open(self) -> None:
        self._hub.check_process()
        if self._closed:
            raise RuntimeError("this runtime is closed")

    # For the runtime.

    def _is_handling(self) -> bool:
        subscription = handling.get()
        return subscription is not None and subscription._hub is self._hub

    def _prepare_to_close(self, cancel: bool) -> None:
        if self._is_handling():
            raise RuntimeError("a handler can't close the runtime whose events it handles")
        self._cancelling |= cancel

    def _admits_handler(self) -> bool:
        """Whether this thread is one of our handlers, and so may start a run although the runtime is closing."""
        if self._cancelling or self._closed or self._hub.process != os.getpid() or not self._is_handling():
            return False
        self._reactions += 1
        return True

    def _settle(self, wait_for_runs: Callable[[], None]) -> None:
        """Waits for the runs, for the handlers, and for whatever those go on to start."""
        self.flush()  # a handler may have been submitting just as the runtime began to refuse
        reactions = None
        while reactions != self._reactions:
            reactions = self._reactions
            wait_for_runs()
            self.flush()
            if self._cancelling:
                return

    def _abandon(self) -> None:
        self._cancelling = True
        for subscription in list(self._handlers.subscriptions):
            subscription._abandoned = True

    def _close(self, join: bool) -> None:
        """Without `join` it takes no lock, so a finalizer may call it."""
        self._closed = True
        for sink in self._hub.sinks:
            if isinstance(sink, Reader):
                sink._closed = True
        self._handlers.stop(join)
