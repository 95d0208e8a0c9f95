"""The entry points that only a runtime with devices needs, so that the others don't load them."""

from taskgraph.core import cpython, parking, queue
from taskgraph.core.atomics import ACQUIRE, RELAXED, RELEASE
from taskgraph.core.dependencies import ends_run, is_last_predecessor, send
from taskgraph.core.entry import QUEUE_CAPACITY
from taskgraph.core.event_writing import (
    announce,
    is_wanted,
    key_of,
    record_ready_with_gil,
    release_shared_ring,
    wait_for_shared_ring,
)
from taskgraph.core.jit import c_callback, compiled, entry
from taskgraph.core.lane import push_ready
from taskgraph.core.parking import Parker
from taskgraph.core.pointers import address_of, view
from taskgraph.core.python_tasks import release_operands
from taskgraph.core.ring import COMPUTE_FINISHED, TASK_READY, TASK_STARTED, next_slot
from taskgraph.core.scq import EMPTY
from taskgraph.core.state import DONE, POISONED, PYTHON, RUNNING, TO_LANE, TO_QUEUE, Pool, Run, item_of
from taskgraph.core.structs import Array, Int32, Struct
from taskgraph.core.system import now_ns

ENDED, WOKE_LANE = 1, 2
WRITEABLE = 0x400


class ArrayObject(Struct):
    """The start of `PyArrayObject`, which NumPy's ABI fixes. An address of one skips the object's header."""

    data: int
    ndim: Int32
    shape: Array[int]
    strides: Array[int]
    base: int
    dtype: int
    flags: Int32


@entry
def add_queue(pool: Pool, number: int) -> None:
    pool.device_queues[number] = queue.new_queue(QUEUE_CAPACITY)


@entry
def take_items(pool: Pool, queues: int, target: Array[int], most: int) -> int:
    """The oldest items of the first `queues` device queues."""
    count = 0
    for number in range(queues):
        while count < most:
            target[count] = queue.take(pool.device_queues[number])
            if target[count] == EMPTY:
                break
            count += 1
    return count


class Roster(Struct):
    """A segment's tasks in one run. Those that wait for others of the segment never pass through a queue."""

    tasks: Array[Int32]  # in the order that they are issued
    count: int
    inner_edges: Array[Int32]  # in that order: how many of a task's predecessors are in the segment
    number: int
    segment_of: Array[Int32]  # by task
    position_of: Array[Int32]  # by task


@entry
def is_ready(run: Run, roster: Roster) -> int:
    """1 if the tasks wait only for each other, or -1 if one of them is to be skipped as well; otherwise 0."""
    poisoned = 0
    for position in range(roster.count):
        word = run.progress[roster.tasks[position]].load(ACQUIRE)
        if word & ~POISONED != roster.inner_edges[position]:
            return 0
        poisoned |= word & POISONED
    return 1 if poisoned == 0 else -1


@compiled
def _record(pool: Pool, type: int, source: int, run: Run, task: int, duration_ns: int) -> None:
    wait_for_shared_ring(pool)
    event = next_slot(pool.shared_ring)
    event.type, event.source, event.run, event.task = type, source, key_of(run), task
    event.time_ns = now_ns()
    event.start_ns = event.time_ns - duration_ns
    event.payload_0, event.payload_1, event.payload_2 = 0, 0, 0
    announce(pool, pool.shared_ring)
    release_shared_ring(pool)


@compiled
def _mark_running(pool: Pool, run: Run, task: int, source: int) -> None:
    if run.progress[task].load(RELAXED) == 0 and run.program.kinds[task] >= PYTHON:
        run.progress[task].store(RUNNING, RELAXED)
        if is_wanted(pool, TASK_STARTED):
            _record(pool, TASK_STARTED, source, run, task, 0)


@entry
def start_tasks(pool: Pool, run: Run, roster: Roster, first: int, last: int, source: int) -> None:
    """These tasks have been issued. Each counts as running once its predecessors have finished."""
    for position in range(first, last):
        _mark_running(pool, run, roster.tasks[position], source)


@entry
def finish_tasks(
    pool: Pool, run: Run, roster: Roster, first: int, last: int, issued: int, source: int, durations: Array[int]
) -> int:
    """Finishes tasks as `finish_task` does, for the thread that serves the devices' queues, which needn't wake itself.

    `durations` has their nanoseconds, or is null. Returns ENDED if the run has ended, or WOKE_LANE if the caller must
    `announce`, or 0.
    """
    program, result = run.program, 0
    for position in range(first, last):
        task = roster.tasks[position]
        if program.kinds[task] >= PYTHON:
            if is_wanted(pool, COMPUTE_FINISHED):
                duration_ns = durations[position - first] if address_of(durations) != 0 else 0
                _record(pool, COMPUTE_FINISHED, source, run, task, duration_ns)
            release_operands(pool, run, program.call_of[task])
        run.progress[task].store(DONE, RELEASE)
        for edge in range(program.successor_bounds[task], program.successor_bounds[task + 1]):
            successor = program.successors[edge]
            if not is_last_predecessor(run, successor, DONE):
                continue
            if is_wanted(pool, TASK_READY):
                record_ready_with_gil(pool, run, successor)
            route = program.routes[successor]
            if roster.segment_of[successor] == roster.number:
                if roster.position_of[successor] < issued:
                    _mark_running(pool, run, successor, source)
            elif route >= TO_QUEUE:
                queue.put(pool.device_queues[route - TO_QUEUE], item_of(run, successor))
            elif route == TO_LANE:
                push_ready(pool.lane, run, successor)
                result = WOKE_LANE
            else:
                send(pool, route, item_of(run, successor))
    return ENDED if ends_run(run, last - first) else result


@entry
def describe_arrays(arrays: Array[int], count: int, words: Array[int], check: bool) -> bool:
    """Writes the address, dtype, writability, shape and strides of each NumPy array in a table of objects to `words`,
    which has room for 4 words an array and 2 an axis. With `check` it only says whether `words` still holds them."""
    at = 0
    for index in range(count):
        array = view(ArrayObject, arrays[index])
        for field in range(4 + 2 * array.ndim):
            if field < 2:
                word = array.ndim if field == 0 else array.data
            elif field < 4:
                word = array.dtype if field == 2 else array.flags & WRITEABLE
            else:
                word = array.shape[(field - 4) >> 1] if field & 1 == 0 else array.strides[(field - 4) >> 1]
            if check and words[at] != word:
                return False
            words[at] = word
            at += 1
    return True


@entry
def new_parker() -> int:
    return address_of(parking.new_parker())


@entry
def park(parker: Parker, microseconds: int) -> bool:
    thread_state = cpython.release_gil()
    was_woken = parking.park(parker, microseconds)
    cpython.take_gil(thread_state)
    return was_woken


@entry
def unpark(parker: Parker) -> None:
    parking.unpark(parker)


@c_callback
def unpark_callback(event: int, status: Int32, parker: int) -> None:
    parking.unpark(view(Parker, parker))
