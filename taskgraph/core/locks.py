"""Locks for what the GIL guards, on a build that may have none. On an ordinary build they compile to nothing.

No Python code runs under one, and no other lock is taken. So a holder never waits, not even for the collector, which
stops every attached thread: a thread may stay attached while it waits for the lock.
"""

from taskgraph.core.cpython import FREE_THREADED
from taskgraph.core.jit import inlined
from taskgraph.core.system import FOREVER, acquire_lock, release_lock


@inlined
def lock(handle: int) -> None:
    if FREE_THREADED:
        acquire_lock(handle, FOREVER, 0)


@inlined
def unlock(handle: int) -> None:
    if FREE_THREADED:
        release_lock(handle)
