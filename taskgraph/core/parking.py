"""Putting idle threads to sleep, and waking them without ever missing work.

A worker is *working*, *searching* or *sleeping*. Whoever publishes work calls `wake_one`, which does nothing if someone
is searching, because that searcher looks again before it stops searching:

    publisher                     searcher
    publish the work              prepare_to_sleep, or stop_searching
    fence                         fence
    is nobody searching? wake     is there work? get_up, or wake_one

The two fences make at least one side see the other. Go's and Tokio's schedulers count their searchers the same way.
"""

from taskgraph.core.atomics import ACQUIRE, RELAXED, SEQ_CST, fence
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.pointers import address_of, size_of, view
from taskgraph.core.structs import Array, Atomic, Isolated, Struct
from taskgraph.core.system import FOREVER, acquire_lock, allocate, free, free_lock, new_lock, release_lock


class Parker(Struct):
    """A wake-up that is kept until it is used. One thread may `park`; any may `unpark`."""

    lock: int  # held, except while a wake-up is waiting
    posted: Isolated  # keeps the lock from being released twice
    asleep: Atomic  # for `Idlers`: whoever clears this counts the thread as searching again


class Idlers(Struct):
    searching: Isolated
    sleeping: Isolated
    count: Atomic
    parkers: Array[Parker]


@compiled
def new_parker() -> Parker:
    parker = view(Parker, allocate(size_of(Parker)))
    parker.lock = new_lock()
    acquire_lock(parker.lock, FOREVER, 0)
    return parker


@compiled
def free_parker(parker: Parker) -> None:
    free_lock(parker.lock)
    free(address_of(parker))


@compiled
def park(parker: Parker, microseconds: int) -> bool:
    """May return early, so look for work afterwards. False if the time ran out."""
    if acquire_lock(parker.lock, microseconds, 0) == 0:
        return False
    parker.posted.exchange(0, SEQ_CST)
    return True


@compiled
def unpark(parker: Parker) -> None:
    if parker.posted.exchange(1, SEQ_CST) == 0:
        release_lock(parker.lock)


@inlined
def start_searching(idlers: Idlers) -> None:
    idlers.searching.fetch_add(1, SEQ_CST)


@inlined
def stop_searching(idlers: Idlers) -> None:
    """The caller must then look for more work, and `wake_one` if there is any."""
    idlers.searching.fetch_add(-1, SEQ_CST)
    fence(SEQ_CST)


@compiled
def prepare_to_sleep(idlers: Idlers, parker: Parker) -> None:
    """The caller must then look for work once more, `park` if there is none, and `get_up` either way."""
    idlers.sleeping.fetch_add(1, SEQ_CST)
    parker.asleep.store(1, SEQ_CST)
    stop_searching(idlers)


@compiled
def get_up(idlers: Idlers, parker: Parker) -> bool:
    """Counts a sleeper as searching again. The sleeper and its waker both call this; one of them succeeds."""
    if not parker.asleep.compare_exchange(1, 0, SEQ_CST):
        return False
    start_searching(idlers)
    idlers.sleeping.fetch_add(-1, SEQ_CST)
    return True


@inlined
def wake_one(idlers: Idlers) -> None:
    fence(SEQ_CST)
    if idlers.sleeping.load(RELAXED) > 0 and idlers.searching.load(RELAXED) <= 0:
        wake_first_sleeper(idlers)


@compiled
def wake_first_sleeper(idlers: Idlers) -> None:
    for index in range(idlers.count.load(ACQUIRE)):
        parker = idlers.parkers[index]
        if parker.asleep.load(SEQ_CST) == 1 and get_up(idlers, parker):
            unpark(parker)
            return
