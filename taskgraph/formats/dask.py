"""Running Dask's graphs: `x.compute(scheduler=tg.dask_get)`.

Tasks are added in the order that Dask itself would choose, and the workers also prefer consumers to new roots, so
chunks are dropped as early as under its threaded scheduler. Dask's scheduler state is kept only when a callback reads
it.
"""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping
from typing import Any

from taskgraph.device import registry
from taskgraph.errors import RunError
from taskgraph.formats import dask_slots
from taskgraph.formats.dask_tasks import DaskTask, Nodes, in_dependency_order
from taskgraph.graph.graph import Graph
from taskgraph.graph.task import Task
from taskgraph.runtime.lifecycle import Run, Runtime, default_runtime


def dask_get(
    graph: Any,
    keys: Any,
    *,
    runtime: Runtime | None = None,
    on_run: Callable[[Run], object] | None = None,
    num_workers: int | None = None,
    callbacks: Iterable[Any] | None = None,
    cache: MutableMapping[Hashable, Any] | None = None,
    **options_of_other_schedulers: Any,
) -> Any:
    """A Dask scheduler. It runs on `runtime`, else on `num_workers` threads, else on the default runtime.

    `on_run` is given each `Run` once it has ended, for its trace or report.
    """
    from dask import config  # an optional dependency
    from dask._task_spec import convert_legacy_graph
    from dask.callbacks import local_callbacks
    from dask.core import flatten
    from dask.local import nested_get
    from dask.order import order

    if not isinstance(runtime, Runtime | None):
        raise TypeError(f"runtime must be a tg.Runtime, not a {type(runtime).__name__}")
    if not (on_run is None or callable(on_run)):
        raise TypeError(f"on_run must be a function that takes a Run, not a {type(on_run).__name__}")
    run_graph = _runner(runtime, num_workers, config.get("num_workers", None))
    nodes = convert_legacy_graph(graph if isinstance(graph, Mapping) else graph.__dask_graph__())
    wanted = set(flatten(keys)) if isinstance(keys, list) else {keys}
    cache = config.get("cache", None) if cache is None else cache
    with local_callbacks(callbacks) as active, contextlib.ExitStack() as stack:
        if active or cache is not None:
            from taskgraph.formats.dask_callbacks import SchedulerState

            state = stack.enter_context(SchedulerState(nodes, wanted, list(active), cache).running())
            tasks, run = _run(run_graph, state.nodes, wanted, state.order_of, state.task_for, on_run)
        else:
            tasks, run = _run(run_graph, nodes, wanted, order(nodes), DaskTask, on_run)
    return nested_get(keys, {key: run[tasks[key]] for key in wanted})


def _runner(runtime: Runtime | None, num_workers: int | None, configured: int | None) -> Callable[[Graph], Run]:
    if runtime is None and (outer := dask_slots.current.get()):
        slots, depth = outer
        if slots.is_held() and num_workers in (None, slots.count):
            return functools.partial(_run_nested, slots, depth)
    if runtime is None:
        threads = num_workers or configured
        runtime = _runtime_with(threads, 0, os.getpid()) if threads else default_runtime()
    return functools.partial(_run_outermost, runtime)


def _run_outermost(runtime: Runtime, graph: Graph) -> Run:
    context = contextvars.copy_context()
    context.run(dask_slots.current.set, (dask_slots.WorkerSlots(runtime._pool.threads), 0))
    return context.run(runtime.run, graph)


def _run_nested(slots: dask_slots.WorkerSlots, depth: int, graph: Graph) -> Run:
    """Runs the graph of a task at `depth`. It waits on an event, since `Run.wait` would add a spare worker."""
    context, ended = contextvars.copy_context(), threading.Event()
    context.run(dask_slots.current.set, (slots, depth + 1))
    slots.release()
    try:
        run = context.run(_runtime_with(slots.count, depth + 1, os.getpid()).submit, graph)
        run._submission.when_ended(ended.set)
        ended.wait()
    finally:
        slots.acquire(depth)
    return run.wait()


@functools.lru_cache(maxsize=8)
def _runtime_with(threads: int, depth: int, process: int) -> Runtime:
    return Runtime(registry.load("cpu")(threads=threads))


def _run(
    run_graph: Callable[[Graph], Run],
    nodes: Nodes,
    wanted: set[Hashable],
    order_of: Mapping[Hashable, int],
    task_for: Callable[[Hashable, Any], Callable[..., Any]],
    on_run: Callable[[Run], object] | None,
) -> tuple[dict[Hashable, Task], Run]:
    graph = Graph("dask")
    graph._table.has_good_order = True  # ours counts values, and would take a halo's thin edges for whole chunks
    add_and_keep: Callable[..., Task] = functools.partial(graph.add, keep=True)
    tasks: dict[Hashable, Task] = {}
    for key in in_dependency_order(nodes, sorted(_needed(nodes, wanted), key=order_of.__getitem__, reverse=True)):
        node = nodes[key]
        add = add_and_keep if key in wanted else graph.add  # which is quicker with no keyword
        tasks[key] = add(task_for(key, node), *map(tasks.__getitem__, node.dependencies))

    try:
        run = run_graph(graph)
    except RunError as failure:
        run = failure.run
    except BaseException as interruption:
        _as_raised(interruption)
        raise
    if on_run is not None:
        on_run(run)
    if isinstance(run.error, RunError):
        raise _as_raised(run.error.exceptions[0])
    return {key: tasks[key] for key in wanted}, run


def _needed(nodes: Nodes, wanted: set[Hashable]) -> set[Hashable]:
    needed, pending = set(wanted), list(wanted)
    for key in wanted:
        if key not in nodes:
            raise KeyError(key)
    while pending:
        key = pending.pop()
        for dependency in nodes[key].dependencies:
            if dependency not in needed:
                if dependency not in nodes:
                    raise ValueError(f"Missing dependency {dependency!r} of {key!r}")
                needed.add(dependency)
                pending.append(dependency)
    return needed


def _as_raised(error: BaseException) -> BaseException:
    """The error without taskgraph's note, which names a task that the user never added."""
    with contextlib.suppress(AttributeError):
        error.__notes__[:] = [note for note in error.__notes__ if __file__ not in note]
        if not error.__notes__:
            del error.__notes__
    return error
