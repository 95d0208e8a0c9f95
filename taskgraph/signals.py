"""Work that a Ctrl-C, or another signal's handler, must not cut in half."""

import _signal  # type: ignore[import-not-found]  # `signal` adds microseconds to each call, to look for an enum
import _thread
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

T = TypeVar("T")

# The signals with which programs are stopped, timed out or told things. Looking at all 64 would slow every short run.
_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK"
_USUAL_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]


def with_signals_deferred(work: Callable[..., T], *arguments: Any) -> T:
    """Calls `work` on this thread, and only afterwards the handlers of the signals that came meanwhile."""
    if threading.get_ident() != threading.main_thread().ident:
        return work(*arguments)
    handlers = {number: handler for number in _USUAL_SIGNALS if callable(handler := _signal.getsignal(number))}
    arrived: dict[int, Any] = {}
    is_working = True

    def defer(number: int, frame: Any) -> None:
        if is_working:
            arrived[number] = frame
        else:  # one handler may raise before the next has been put back
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, defer)
        return work(*arguments)
    finally:
        is_working = False
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        if arrived:
            with ExitStack() as calls:
                for number in reversed(list(arrived)):
                    calls.callback(handlers[number], number, arrived.pop(number))


def shielded(work: Callable[[], object]) -> None:
    """Calls `work` where no signal handler can raise. Afterwards `work` has ended, or will never start.

    `Thread.start` needs this: interrupted, it may raise RuntimeError from a lock of its own, and doesn't say whether
    the thread exists. Handlers run only on the main thread, so that thread hands the work to another and waits.
    Blocking the signal wouldn't do, since the system would deliver it to any other thread.
    """
    if threading.get_ident() != threading.main_thread().ident:
        work()
        return
    pending, errors = [work], list[BaseException]()
    working, ended = threading.Lock(), threading.Lock()
    ended.acquire()

    def call() -> None:
        try:
            with working:
                if pending:
                    pending.pop()()
        except BaseException as error:
            errors.append(error)
        finally:
            ended.release()

    try:
        _thread.start_new_thread(call, ())
        ended.acquire()
    finally:
        with working:
            pending.clear()
    if errors:
        raise errors.pop()
