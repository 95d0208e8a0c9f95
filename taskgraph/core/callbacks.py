"""The ways from a worker into Python, other than running a task."""

from taskgraph.core import cpython
from taskgraph.core.atomics import SEQ_CST
from taskgraph.core.cpython import NULL, Object
from taskgraph.core.dependencies import wake_for_lane
from taskgraph.core.jit import compiled
from taskgraph.core.lane import lane_has_work, publish_backlog
from taskgraph.core.state import Pool, Run, Worker
from taskgraph.core.system import stack_words


@compiled
def enter_python(pool: Pool, worker: Worker) -> None:
    pool.lane.servers.fetch_add(1, SEQ_CST)
    cpython.take_gil(worker.thread_state)


@compiled
def leave_python(pool: Pool, worker: Worker) -> None:
    publish_backlog(pool.lane)
    worker.thread_state = cpython.release_gil()
    if pool.lane.servers.fetch_add(-1, SEQ_CST) == 1 and lane_has_work(pool.lane):
        wake_for_lane(pool)


@compiled
def call_hook(hook: Object, owner: Object, task: int, value: Object) -> Object:
    arguments = stack_words(3)
    arguments[0], arguments[1], arguments[2] = owner, cpython.new_int(task), value
    result = cpython.call(hook, arguments, 3, NULL)
    cpython.decref(arguments[1])
    return result


@compiled
def notify(hook: Object, owner: Object, task: int, value: Object) -> None:
    """Calls a hook that returns nothing. It has nobody to raise to."""
    result = call_hook(hook, owner, task, value)
    if result == NULL:
        cpython.report_unraisable(hook)
    cpython.decref(result)


@compiled
def report_failure(pool: Pool, run: Run, task: int) -> None:
    """Hands the current exception to the runtime."""
    error = cpython.take_exception()
    notify(pool.hooks.on_failure, run.owner, task, error)
    cpython.decref(error)
