"""Running Dask's graphs: `x.compute(scheduler=tg.dask_get)`.

Tasks are added in the order that Dask itself would choose, and the workers also prefer consumers to new roots, so
chunks are dropped as early as under its threaded scheduler. Its own bookkeeping is kept only when a callback reads it.
"""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from taskgraph.device import registry
from taskgraph.errors import RunError
from taskgraph.formats import dask_seats
from taskgraph.graph.graph import Graph
from taskgraph.graph.task import Task
from taskgraph.runtime.lifecycle import Run, Runtime, default_runtime

Nodes = Mapping[Hashable, Any]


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
            from taskgraph.formats.dask_callbacks import Books

            books = stack.enter_context(Books(nodes, wanted, list(active), cache).kept())
            tasks, run = _run(run_graph, books.nodes, wanted, books.places, books.step, on_run)
        else:
            tasks, run = _run(run_graph, nodes, wanted, order(nodes), Step, on_run)
    return nested_get(keys, {key: run[tasks[key]] for key in wanted})


def _runner(runtime: Runtime | None, num_workers: int | None, configured: int | None) -> Callable[[Graph], Run]:
    if runtime is None and (outer := dask_seats.current.get()):
        seats, depth = outer
        if seats.is_held() and num_workers in (None, seats.count):
            return functools.partial(_run_nested, seats, depth)
    if runtime is None:
        threads = num_workers or configured
        runtime = _runtime_with(threads, 0, os.getpid()) if threads else default_runtime()
    return functools.partial(_run_outermost, runtime)


def _run_outermost(runtime: Runtime, graph: Graph) -> Run:
    context = contextvars.copy_context()
    context.run(dask_seats.current.set, (dask_seats.Seats(runtime._pool.threads), 0))
    return context.run(runtime.run, graph)


def _run_nested(seats: dask_seats.Seats, depth: int, graph: Graph) -> Run:
    """For a task at `depth`. It waits on an event, since `Run.wait` would add a stand-in."""
    context, ended = contextvars.copy_context(), threading.Event()
    context.run(dask_seats.current.set, (seats, depth + 1))
    seats.give_up()
    try:
        run = context.run(_runtime_with(seats.count, depth + 1, os.getpid()).submit, graph)
        run._submission.when_ended(ended.set)
        ended.wait()
    finally:
        seats.take(depth)
    return run.wait()


@functools.lru_cache(maxsize=8)
def _runtime_with(threads: int, depth: int, process: int) -> Runtime:
    return Runtime(registry.load("cpu")(threads=threads))


class Step:
    """One of Dask's tasks, as a function of its dependencies' values."""

    __slots__ = ("key", "node")

    def __init__(self, key: Hashable, node: Any) -> None:
        self.key, self.node = key, node

    @property
    def __name__(self) -> str:
        from dask.utils import key_split

        return str(key_split(self.key))

    def __call__(self, *values: Any) -> Any:
        arguments = dict(zip(self.node.dependencies, values, strict=True))
        if (current := dask_seats.current.get()) is None:
            return _evaluate(self.node, arguments)
        seats, depth = current
        seats.take(depth)
        try:
            return _evaluate(self.node, arguments)
        finally:
            seats.give_up()


def _evaluate(node: Any, values: dict[Hashable, Any]) -> Any:
    """Dask sorts the few tasks inside a fused one again on every call, which can take longer than running them."""
    if getattr(getattr(node, "func", None), "__name__", None) != "_execute_subgraph":
        return node(values)
    match node.args:
        case (dict(inner), output, tuple(inputs), *sources) if len(inputs) == len(sources) and output in inner:
            known = {key: _argument(source, values) for key, source in zip(inputs, sources, strict=True)}
        case _:
            return node(values)
    uses: dict[Hashable, int] = {}
    for member in inner.values():
        for dependency in member.dependencies:
            uses[dependency] = uses.get(dependency, 0) + 1
    for key in _in_order(inner, [output], known):
        known[key] = _evaluate(inner[key], known)
        for dependency in inner[key].dependencies:
            uses[dependency] -= 1
            if not uses[dependency]:
                del known[dependency]
    return known[output]


def _argument(source: Any, values: dict[Hashable, Any]) -> Any:
    from dask._task_spec import GraphNode, TaskRef

    if isinstance(source, TaskRef):
        return values[source.key]
    return source(values) if isinstance(source, GraphNode) else source


def _in_order(nodes: Nodes, pending: list[Hashable], given: Iterable[Hashable] = ()) -> Iterator[Hashable]:
    """The keys of `pending`, last first, each after its dependencies. There must be no cycle."""
    seen = set(given)
    while pending:
        key = pending.pop()
        if key in seen:
            continue
        if seen.issuperset(nodes[key].dependencies):
            seen.add(key)
            yield key
        else:
            pending += [key, *nodes[key].dependencies]


def _run(
    run_graph: Callable[[Graph], Run],
    nodes: Nodes,
    wanted: set[Hashable],
    places: Mapping[Hashable, int],
    step: Callable[[Hashable, Any], Callable[..., Any]],
    on_run: Callable[[Run], object] | None,
) -> tuple[dict[Hashable, Task], Run]:
    graph = Graph("dask")
    add_and_keep: Callable[..., Task] = functools.partial(graph.add, keep=True)
    tasks: dict[Hashable, Task] = {}
    for key in _in_order(nodes, sorted(_needed(nodes, wanted), key=places.__getitem__, reverse=True)):
        node = nodes[key]
        add = add_and_keep if key in wanted else graph.add  # which is quicker with no keyword
        tasks[key] = add(step(key, node), *map(tasks.__getitem__, node.dependencies))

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
    """Without our note, which names a task that the user never added."""
    with contextlib.suppress(AttributeError):
        error.__notes__[:] = [note for note in error.__notes__ if __file__ not in note]
        if not error.__notes__:
            del error.__notes__
    return error
