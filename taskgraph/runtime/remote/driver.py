"""The thread that drives a runtime's remote tasks, on a cluster and in worker processes.

Other threads post messages, and whoever has the *turn* handles them and steps each back end. That is usually the
driver's thread. A caller that would only wait for a short run takes the turn itself, since two hand-overs between
threads would cost more than the round trip to a process.
"""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from taskgraph.device import DeviceError
from taskgraph.signals import with_signals_deferred

_CALLERS_TURN_SECONDS = 0.002


class Backend(Protocol):
    """Only `ring` is for a thread that hasn't the turn."""

    @property
    def is_busy(self) -> bool:
        """Whether it has news coming that only its own `wait` sees. At most one back end ever has."""

    def step(self) -> float | None:
        """Does what is due, and returns the most seconds until the next step."""

    def wait(self, seconds: float, spins: bool) -> None: ...

    def ring(self) -> None:
        """Ends `wait`."""

    def give_up(self, fault: BaseException) -> None:
        """Fails its tasks, after an exception that it didn't expect."""

    def close(self) -> None: ...


class Driver:
    def __init__(self) -> None:
        self._backends: list[Backend] = []
        self._messages: deque[Callable[[], None]] = deque()
        self._turn = threading.Lock()
        self._calls: queue.SimpleQueue[None] = queue.SimpleQueue()  # for the thread; a finalizer may put one
        self._has_news = False  # since the last step began
        self._waiting_in: Backend | None = None
        self._will_wake = False  # the thread sleeps with a timeout
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="taskgraph remote", daemon=True)
        self._thread.start()

    def add(self, backend: Backend) -> None:
        self._backends = [*self._backends, backend]

    def post(self, message: Callable[[], None], is_over: Callable[[], bool] | None = None) -> None:
        """A caller that will wait until `is_over` may drive meanwhile."""
        if is_over is None or self._turn.locked():
            self._messages.append(message)
            self._call()
        else:
            with_signals_deferred(self._take_callers_turn, message, is_over)

    def wake(self) -> None:
        """Has the back ends stepped soon. It is cheap to repeat, but only for threads that no signal interrupts."""
        if not self._has_news:
            self._call()

    def _call(self) -> None:
        self._has_news = True
        self._calls.put(None)
        if (backend := self._waiting_in) is not None:
            backend.ring()

    def close(self, join: bool) -> None:
        """Once no run is in flight."""
        self._is_closed = True
        self._calls.put(None)
        if join:
            self._thread.join()

    def _take_callers_turn(self, message: Callable[[], None], is_over: Callable[[], bool]) -> None:
        self._messages.append(message)
        is_settled = False
        try:
            if self._turn.acquire(blocking=False):
                try:
                    self._drive(is_over, time.monotonic() + _CALLERS_TURN_SECONDS)
                    is_settled = self._will_wake and not any(backend.is_busy for backend in self._backends)
                except BaseException as fault:  # from an unusual signal's handler, say
                    self._give_up(fault)
                    raise
                finally:
                    self._turn.release()
        finally:
            if not is_settled:
                self._call()

    def _serve(self) -> None:
        patience = None
        while not self._is_closed:
            with contextlib.suppress(queue.Empty):
                self._calls.get(timeout=patience)
            with self._turn:
                while not self._calls.empty():
                    self._calls.get()
                try:
                    patience = self._drive(None, 0)
                except BaseException as fault:
                    self._give_up(fault)
                    patience = 0
                self._will_wake = patience is not None
        with self._turn:
            for backend in self._backends:
                backend.close()

    def _give_up(self, fault: BaseException) -> None:
        for backend in self._backends:
            backend.give_up(fault)

    def _drive(self, is_over: Callable[[], bool] | None, until: float) -> float | None:
        """Steps until no back end is busy, or a caller's turn is up. Returns the most seconds until the next step."""
        while True:
            self._has_news = False
            while self._messages:
                self._messages.popleft()()
            patience = busy = None
            for backend in self._backends:
                if (seconds := backend.step()) is not None:
                    patience = seconds if patience is None else min(patience, seconds)
                if backend.is_busy:
                    busy = backend
            if is_over is not None and (is_over() or time.monotonic() > until):
                return patience
            if busy is not None:
                self._waiting_in = busy
                try:
                    seconds = _CALLERS_TURN_SECONDS if is_over else patience or 0
                    busy.wait(0 if self._has_news else seconds, is_over is not None and not self._has_news)
                finally:
                    self._waiting_in = None
            elif not self._has_news:
                return patience


def caused(message: str, cause: BaseException) -> DeviceError:
    error = DeviceError(f"{message}: {cause if isinstance(cause, DeviceError) else repr(cause)}")
    error.__cause__ = cause
    return error
