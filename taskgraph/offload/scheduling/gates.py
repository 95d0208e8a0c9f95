"""Hands CPU tasks to the workers once their arrays are valid on the host.

A gate downloads even what its task will overwrite, since the task may yet be cancelled, or fail half-way.
"""

from collections.abc import Callable
from functools import partial

from taskgraph.offload.issuing.write_back import READ, WRITE, Failures, Request, WriteBack
from taskgraph.offload.run import RunState, unshared

Then = Callable[[bool], None] | None  # called as a task leaves its gate, with whether it is to run now


def admit(write_back: WriteBack, run: RunState, task: int, then: Then = None) -> None:
    execution = run.execution
    try:
        if execution.should_skip(task):
            _leave(run, task, then, {})
            return
        # A turn to accumulate must be taken here: on a worker, a device could take one between this gate and the task.
        if execution.plan.contends(task) and not execution.acquire(task):
            run.owned.remove(task)  # it will come out of its queue again
            if then is not None:
                then(False)
            return
        uses = [(array, WRITE if access.writes else READ) for array, access in execution.arrays(task)]
    except Exception as error:
        _leave(run, task, then, {None: error})  # type: ignore[dict-item]
    else:
        write_back.request(Request(uses, partial(_leave, run, task, then), run, task))


def _leave(run: RunState, task: int, then: Then, failures: Failures) -> None:
    execution, skips = run.execution, run.execution.should_skip(task)
    run.owned.remove(task)
    if not (skips or failures) and execution.plan.scalar_tasks:
        execution.unwrap_scalars(execution.plan.sources(task), [array for array, _ in execution.arrays(task)])
    if skips or not failures:
        execution.release(task)
    else:
        execution.fail(task, unshared(next(iter(failures.values()))), "cpu:0")
    if then is not None:
        then(not (skips or failures))
