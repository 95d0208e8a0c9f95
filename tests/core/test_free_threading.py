"""The core as it is built for a free-threaded CPython, where being in Python keeps no other thread out."""

from dataclasses import replace

from tests.core import test_worker as ordinary
from tests.core.checks import Check, each_bug, each_check
from tests.core.model_pool import ModelPool
from tests.core.test_worker import late_arrival, retiring, scenario


def last_uses(core, execution):
    """Three consumers of one value finish at once."""
    state, heap, dropped, finishing = core.state, core.machine.heap, [], []
    core.cpython.incref = lambda value: None
    core.cpython.set_list_item = lambda values, task, value: dropped.append(len(finishing))
    run = heap.new(state.Run, program=heap.new(state.Program, operand_bounds=[0, 1], operands=[0]))
    run.uses = heap.allocate(4)
    run.uses[0].value = 3
    pool = heap.new(state.Pool, hooks=heap.new(state.Hooks))

    def finish():
        finishing.append(None)
        core.python_tasks.release_operands(pool, run, 0)

    execution.together(None, a=finish, b=finish, c=finish)
    assert dropped == [3], f"leaked or freed early: dropped with {dropped} consumers finished"


def shared_ring(core, execution):
    """Two threads that are no workers announce a task each, in a ring of one slot, which either may have to empty."""
    state, heap, code, read = core.state, core.machine.heap, core.event_writing, []
    program = heap.new(state.Program, kinds=[state.PYTHON] * 2, routes=[state.TO_LANE] * 2)
    run = heap.new(state.Run, program=program, progress=heap.allocate(8), stop=heap.new(state.StopFlag))
    pool = heap.new(state.Pool, hooks=heap.new(state.Hooks), shared_ring=core.ring.new_ring(1))
    pool.shared_ring_lock, reading = core.system.new_lock(), core.system.new_lock()
    target = heap.typed(core.structs.Inline[core.ring.Event], heap.allocate(core.ring.Event.SIZE))

    def empty_the_ring(*_):
        core.locks.lock(reading)
        if core.ring.read_events(pool.shared_ring, target, 1):
            read.append(target[0].task)
        core.locks.unlock(reading)

    code.notify = empty_the_ring
    announcers = {f"t{task}": lambda task=task: code.record_ready_with_gil(pool, run, task) for task in (0, 1)}
    execution.together(None, **announcers)
    empty_the_ring()
    assert sorted(read) == [0, 1], f"lost or doubled: read {read}"


def retiring_beside_a_blocked_server(core, execution):
    """A worker readies c and retires, while b blocks the lane's other server and the third worker sleeps."""
    pool = ModelPool(core, execution, 3, meeting="bc")
    call, work = core.python_tasks._run_python, pool.prepare("b a>c")

    def call_and_retire(native, worker, run, task, kind):
        if work.names[task] == "a":
            execution.wait(lambda: pool.present and pool.struct.idlers.sleeping.value == 1)
            core.entry.retire(worker)
        return call(native, worker, run, task, kind)

    core.python_tasks._run_python = call_and_retire
    execution.explore()
    pool.submit(work, first=True)
    pool.wait(work)
    execution.explore(False)
    pool.close()


def free(scenario, **bounds):
    return Check(scenario, build="free", **bounds)


values = free(last_uses, preemptions=4)
events = free(shared_ring, preemptions=2)
python_meets_sleep = free(scenario(1, "a", asleep=False), preemptions=1, samples=100)
stolen_roots = free(scenario(2, "a b", meeting="ab"), preemptions=1)
stolen_successors = free(scenario(2, "a>b>D a>c>D", meeting="bc"), preemptions=1, samples=30)
python_behind_python = free(late_arrival("a", "b"), preemptions=1)
finished_elsewhere = free(scenario(1, "a", leaving="a"), preemptions=1)
readied_elsewhere = free(scenario(2, "x>a>b a>c", meeting="bc", leaving="a"), samples=60)
shared_lane = free(scenario(2, "a>c b>d", meeting="ab", first=True), preemptions=1, samples=30)
lane_meets_sleep = free(scenario(2, "a b", meeting="ab", first=True, asleep=False), samples=100, buffered=True)
retiring_with_a_deque = free(retiring("a>b c"), samples=100)
retiring_from_the_lane = free(retiring_beside_a_blocked_server, samples=60)
crowd = replace(ordinary.crowd, build="free", samples=40)
buffered_crowd = replace(ordinary.buffered_crowd, build="free", samples=20)
crowd_with_the_gil_on = replace(ordinary.crowd, build="free with gil", samples=30)
watched_lane_with_the_gil_on = replace(ordinary.watched_lane, build="free with gil", samples=40)


@each_check(globals())
def test_with_no_gil(case):
    case.holds()


LAST_USE = "    if FREE_THREADED:\n        return uses"
TAKING = "    lock(pool.lane.lock)\n    item = _next_ready(pool, fair_turn)\n"
CLAIM = "    lock(pool.shared_ring_lock)\n    if not is_full(pool.shared_ring):\n"
LATE_CLAIM = "    has_room = not is_full(pool.shared_ring)\n    lock(pool.shared_ring_lock)\n    if has_room:\n"
PUSHING = "    lock(lane.lock)\n    _push_ready(lane, run, task)\n"
DAMAGE = "lost|doubled|deadlock|livelock|freed|bounds|too early|null pointer"


@each_bug(
    uses_are_not_atomic=(values, "python_tasks", LAST_USE, LAST_USE.replace("FREE_THREADED", "False"), "leaked"),
    looks_for_room_before_locking=(events, "event_writing", CLAIM, LATE_CLAIM, "lost"),
    takes_without_the_lock=(shared_lane, "lane", TAKING, "".join(reversed(TAKING.splitlines(True))), DAMAGE),
    pushes_without_the_lock=(shared_lane, "lane", PUSHING, "".join(reversed(PUSHING.splitlines(True))), DAMAGE),
    touches_a_run_that_may_be_gone=(finished_elsewhere, "compiled_tasks", "if finished == 0:", "if False:", DAMAGE),
    hides_the_backlog=(
        retiring_from_the_lane,
        "lane",
        "    if FREE_THREADED:\n        _publish_backlog(lane)\n",
        "",
        DAMAGE,
    ),
)
def test_a_seeded_bug_is_caught(case, bug):
    case.catches(*bug)
