"""The entry points that only a runtime with devices needs, so that the others don't load them."""

from taskgraph.core import cpython, parking, queue
from taskgraph.core.atomics import RELEASE
from taskgraph.core.dependencies import ends_run
from taskgraph.core.entry import QUEUE_CAPACITY
from taskgraph.core.jit import c_callback, entry
from taskgraph.core.layout import Array, Int32
from taskgraph.core.parking import Parker
from taskgraph.core.pointers import address_of, view
from taskgraph.core.python_tasks import release_operands
from taskgraph.core.scq import EMPTY
from taskgraph.core.state import DONE, Pool, Run


@entry
def add_queue(pool: Pool, number: int) -> None:
    pool.device_queues[number] = queue.new_queue(QUEUE_CAPACITY)


@entry
def take_items(pool: Pool, number: int, target: Array[int], most: int) -> int:
    for count in range(most):
        target[count] = queue.take(pool.device_queues[number])
        if target[count] == EMPTY:
            return count
    return most


@entry
def finish_all_but_last(pool: Pool, run: Run, chain: Array[Int32], length: int) -> None:
    """Each of these tasks has only the next for a successor, so nobody is told, and nobody else counts in them."""
    release_operands(pool, run, run.program.call_of[chain[0]])
    for index in range(length - 1):
        run.progress[chain[index]].store(DONE, RELEASE)
    ends_run(run, length - 1)


@entry
def new_parker() -> int:
    return address_of(parking.new_parker())


@entry
def park(parker: Parker, microseconds: int) -> None:
    thread_state = cpython.release_gil()
    parking.park(parker, microseconds)
    cpython.take_gil(thread_state)


@entry
def unpark(parker: Parker) -> None:
    parking.unpark(parker)


@c_callback
def unpark_callback(event: int, status: Int32, parker: int) -> None:
    parking.unpark(view(Parker, parker))
