"""Work that a Ctrl-C must not cut in half."""

import _thread
import threading
from collections.abc import Callable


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
