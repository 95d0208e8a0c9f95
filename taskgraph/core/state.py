"""What the workers share: a compiled `Program`, each `Run` of it, and the `Pool` that they belong to.

Tasks run on one of two sides. *Compiled* tasks need no GIL, and are spread by work stealing. All others go through
the *lane*, whose ready tasks are guarded by the GIL itself. Queues hold *items*: a run's slot and a task, in one word.

With the GIL off, Python tasks are spread by work stealing too. The lane then keeps only those whose order matters
(ranked runs, continuations and nested runs) and those that a thread other than a worker made ready.
"""

from taskgraph.core.cpython import Object
from taskgraph.core.deque import Deque
from taskgraph.core.jit import inlined
from taskgraph.core.parking import Idlers, Parker
from taskgraph.core.queue import Queue
from taskgraph.core.ring import Ring
from taskgraph.core.structs import Array, Atomic, Atomic32, Byte, Inline, Int32, Isolated, Struct

# Kinds of task. A join has no function; it only collects edges.
JOIN = 0
COMPILED = 1  # returns None
COMPILED_INT = 2
COMPILED_FLOAT = 3
COMPILED_BOOL = 4
LANE_JOIN = 5  # this and the kinds below belong to the lane. An input is one of these
PYTHON = 6  # a plain call of a function on its operands
MANAGED = 7  # the runtime makes the call, for operators, retries, resources and checks

# Where a ready task goes.
TO_WORKERS = 0
TO_LANE = 1
TO_QUEUE = 2  # plus the number of the device queue, counted from 0

# A task's `progress` word counts its unfinished predecessors until it starts, and then holds its state.
POISONED = 1 << 30  # set beside the count: a predecessor failed or was skipped
RUNNING = -1
DONE = -2
FAILED = -3
SKIPPED = -4
CANCELLED = -5

# A run's `end` word.
UNCLAIMED = 0
CLAIMED = 1  # by the run's caller, for as long as it spins
HANDED_OVER = 2  # the last task has finished, and that caller must end the run
REPORTED = 3  # the last task has finished, and a worker is calling `on_end`

ROOTS = (1 << 31) - 1  # in place of a task: the item stands for the run's roots that nobody has claimed
MAX_COMPILED_OPERANDS = 64
READER_SEATS = 32  # threads that can sleep at once until there are events


class Program(Struct):
    """Immutable, and shared by any number of runs. Arrays are by task unless they say otherwise."""

    successor_bounds: Array[Int32]
    successors: Array[Int32]
    call_of: Array[Int32]
    first_of_group: Array[Int32]  # by call; -1 unless the call is an add_many
    operand_bounds: Array[Int32]  # by call
    operands: Array[Int32]  # a task, or ~i for constant i
    kinds: Array[Byte]
    routes: Array[Byte]
    roots: Array[Int32]  # those for the workers, then those for the lane, then those for devices
    trampolines: Array[int]  # by call; these three are for compiled tasks
    machine_code: Array[int]  # by call
    constant_words: Array[int]  # by constant
    ranked: int  # whether tasks start in order of priority. Then all go through the lane
    priorities: Array[float]
    worker_roots_end: int
    lane_roots_end: int
    roots_end: int
    places: Array[Int32]  # null, or each task's place in an order that saves memory. It breaks ties of priority


class StopFlag(Struct):
    """Shared by a run and its continuations, so that none of them sees another stop before it has stopped itself."""

    raised: Atomic  # tasks that haven't started are cancelled


class Timing(Struct):
    start_ns: int
    end_ns: int  # 0 unless a worker has run the task
    worker: int


class Passes(Struct):
    """What a worker needs to start the next pass of a loop. Arrays are by task."""

    finished: Atomic
    most: Atomic  # the loop's length; or 0 if the runtime must see this pass end, as it must after a failure
    until: int  # the task whose value ends the loop, or -1
    size: int  # tasks and joins
    in_degrees: Array[Int32]
    value_count: int  # 0 if no value is a Python object
    uses: Array[Int32]  # as a pass starts


class Run(Struct):
    program: Program
    owner: Object  # the first argument of every hook
    progress: Array[Atomic32]
    uses: Array[Atomic32]  # consumers yet to finish, plus one if the value is kept
    values: Object  # a list
    scalars: Array[int]  # the results of compiled tasks
    context: Object  # each Python task runs in a copy
    slot: int
    serial: int
    timings: Inline[Timing]  # by task; null unless its tasks are timed
    stop: StopFlag
    depth: int  # how many running tasks it is part of, as a continuation or a nested run
    functions: Object  # a list, by call. Here, so that graphs of one shape can share a program
    constants: Object  # a list
    shuffle_seed: int  # if not 0, ties in a ranked run are broken at random
    is_watched: Atomic  # whether `watched` has been set, which may happen at any time
    watched: Array[Byte]  # by task: whether a future waits for it
    python_is_stolen: int  # whether the workers keep its Python tasks in their deques. Set as it starts
    passes: Passes  # null unless it is a loop
    started: Atomic
    end: Atomic
    # Whoever takes this count of tasks to 0 ends the pass. The others must not touch the run after subtracting.
    remaining: Isolated
    next_worker_root: int  # each cursor belongs to the thread that has taken that side's ROOTS item
    next_lane_root: int
    arrival: int  # the lane's `pushes` when a ranked run's roots came


class RankedItem(Struct):
    depth: int
    priority: float
    tiebreak: int
    item: int


class Lane(Struct):
    inbox: Queue  # tasks readied without the GIL
    arrivals: Queue  # the ROOTS items of runs
    is_parallel: Atomic  # whether the GIL is off, so that any number of workers may as well serve it
    backlog: Isolated  # whether the fields below hold work, for threads without the GIL
    servers: Atomic  # workers that hold the GIL, wait for it, or are in a task that released it
    is_monitored: Atomic  # whether a sleeping worker will wake by itself to look for a stall
    started: Isolated  # counts tasks, so that a stall shows

    # Guarded by the GIL, or by `lock` if FREE_THREADED.
    lock: int
    stack: Array[int]
    stack_size: int
    stack_capacity: int
    heap: Inline[RankedItem]
    heap_size: int
    heap_capacity: int
    pushes: int
    current_roots: int  # the arrival being served, or EMPTY


class Hooks(Struct):
    """Python objects that the workers need. Functions are called as `hook(run.owner, task, value)`."""

    call_managed: Object
    on_failure: Object
    on_continuation: Object  # the task returned a Task; it stays running until the runtime finishes it
    on_end: Object
    on_watched: Object  # a task that is `watched` has ended
    offer_gil: Object  # any Python function: entering one yields the GIL to a thread that has asked for it
    parked: Object  # from call_managed: the task didn't start, and will be released again
    task_type: Object
    item_type: Object
    none: Object
    false: Object
    numpy_false: Object


class Worker(Struct):
    index: int
    deque: Deque
    parker: Parker
    ring: Ring
    thread_state: int
    arguments: Array[Object]
    argument_capacity: int
    current_owner: Object  # of the Python task that it is running
    current_task: int
    looks: int  # counts its looks for work
    retired: Isolated
    observed_run: int  # as in an event, while it runs a task that was observed when it started; else 0
    observed_task: int
    observed_since: int
    stamp_ticks: int  # when the task last read the clock for an event of its own; 0 if it hasn't
    stamp_ns: int
    padding: Isolated  # the fields above change with every task, so they share no cache line with another worker's


class Pool(Struct):
    hooks: Hooks
    runs: Array[Run]  # by slot
    workers: Array[Worker]  # `idlers.count` of them
    idlers: Idlers
    inbox: Queue  # compiled tasks readied by threads that aren't on that side
    lane: Lane
    device_queues: Array[Queue]
    doorbell: Parker  # the coordinator's

    # For events.
    wanted: Atomic  # a bit for each type that has a subscriber
    congested: Atomic  # a subscriber is behind, so writers should call `relieve`
    relieve: Object  # called like a hook
    thread_key: int  # under which each worker's thread keeps its Worker
    shared_ring: Ring  # written under the GIL. It and the parkers exist once `rt.events` has been used
    shared_ring_lock: int  # and under this, if FREE_THREADED
    reader_parkers: Array[Parker]  # by seat
    sleeping_readers: Isolated  # a bit for each seat
    stirs: Isolated  # counts the times that readers were told to look again


@inlined
def item_of(run: Run, task: int) -> int:
    return run.slot << 32 | task


@inlined
def run_of(pool: Pool, item: int) -> Run:
    return pool.runs[item >> 32]


@inlined
def task_of(item: int) -> int:
    return item & ROOTS
