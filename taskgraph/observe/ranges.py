"""Ranges that a task marks in its own code, for the trace and for NVIDIA's profilers."""

import contextlib
import sys
import time
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

from taskgraph.device.span import Span


def span(name: str) -> contextlib._GeneratorContextManager[None]:
    """Adds a range to the trace of the task that this thread is running. Also works as a decorator.

    Outside a task, or with no trace, it records nothing. If the `nvtx` package is installed, it gets the range too.
    """
    if not isinstance(name, str):
        raise TypeError(f"a span's name must be a string, not a {type(name).__name__}")
    return _range(name)


@contextlib.contextmanager
def _range(name: str) -> Iterator[None]:
    owner, nvtx = _traced_task(), _nvtx()
    if nvtx is not None:
        nvtx.push_range(name.encode(errors="backslashreplace").decode().replace("\0", "\\x00"))
    start_ns = time.perf_counter_ns()
    try:
        yield
    finally:
        if owner is not None:
            spans, lane, task = owner
            spans.append([Span(name, "range", "cpu:0", lane, start_ns, time.perf_counter_ns(), task=task)])
        if nvtx is not None:
            nvtx.pop_range()


def _traced_task() -> tuple[list[Any], str, int] | None:
    if "taskgraph.runtime.runtime" not in sys.modules:  # so no task is running, and numba can stay unloaded
        return None
    from taskgraph.runtime.submission import current_tasks
    from taskgraph.runtime.workers.pool import this_thread

    tasks = current_tasks()
    if not tasks or not tasks[0][0].tracing or this_thread.worker is None:  # an awaited task has no worker's lane
        return None
    execution, task = tasks[0]
    return execution.submission.spans, f"worker {this_thread.worker.index}", execution.first_task + task


@cache
def _nvtx() -> Any:
    try:
        module = import_module("nvtx")
    except ImportError:
        return None
    return module if hasattr(module, "push_range") else None
