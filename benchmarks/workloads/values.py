"""Python tasks that pass values. Each `with_` function builds a shape, runs it, and returns its results."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import taskgraph as tg
from benchmarks.workloads.shapes import Shape, Step


def combine(a: int, b: int = 0, c: int = 0) -> int:
    return (a + b + c + 1) % 1_000_003


def build(shape: Shape, function: Step, size: int) -> tuple[tg.Graph, list[tg.Task]]:
    graph = tg.Graph(shape.__name__)
    return graph, shape(partial(graph.add, function), size)


def with_taskgraph(shape: Shape, function: Step, size: int, runtime: tg.Runtime) -> list[Any]:
    graph, outputs = build(shape, function, size)
    run = runtime.run(graph)
    return [run[task] for task in outputs]


def with_dask(shape: Shape, function: Step, size: int, workers: int) -> list[Any]:
    """A dict of `Task`s given straight to the threaded scheduler, which skips the cost of `dask.delayed`."""
    from dask import threaded
    from dask.task_spec import Task

    graph: dict[Any, Any] = {}

    def add(*arguments: Any) -> Any:
        key = ("task", len(graph))
        task = graph[key] = Task(key, function, *arguments)
        return task.ref()

    outputs = [reference.key for reference in shape(add, size)]
    return list(threaded.get(graph, outputs, num_workers=workers))


def with_pool(shape: Shape, function: Step, size: int, pool: ThreadPoolExecutor) -> list[Any]:
    """Tasks wait for their arguments' futures. The pool starts them in order of submission, so that can't deadlock."""

    def call(*arguments: Any) -> Any:
        return function(*[each.result() if isinstance(each, Future) else each for each in arguments])

    return [future.result() for future in shape(partial(pool.submit, call), size)]
