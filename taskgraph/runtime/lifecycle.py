"""What belongs to the process: the default runtime, and what happens to every runtime at exit and after a fork."""

import atexit
import os
import threading
from collections.abc import Mapping
from typing import Any

from taskgraph.graph.graph import Graph
from taskgraph.graph.task import Item, Task
from taskgraph.runtime.run import Run
from taskgraph.runtime.runtime import Runtime, open_runtimes
from taskgraph.runtime.workers.pool import open_pools, this_thread
from taskgraph.runtime.workers.thread_limits import thread_limits

__all__ = ["Run", "Runtime", "default_runtime", "run"]

_default: Runtime | None = None
_starting = threading.Lock()


def run(
    graph: Graph,
    inputs: Mapping[str, Any] | None = None,
    *,
    keep_going: bool = False,
    repeat: int | None = None,
    until: Task | Item | str | None = None,
    progress: bool | str = False,
) -> Run:
    """Runs a graph on a runtime that the whole process shares, and waits for it."""
    runtime = _default or default_runtime()
    return runtime.run(graph, inputs, keep_going=keep_going, repeat=repeat, until=until, progress=progress)


def default_runtime() -> Runtime:
    global _default
    with _starting:
        if _default is None:
            _default = Runtime()
        return _default


@atexit.register
def _close_all() -> None:
    """A worker that wants the GIL while the interpreter is being torn down would crash it."""
    global _default
    for runtime in list(open_runtimes):  # all are cancelled first: a task may be waiting on another runtime
        runtime._cancel_all()
    while open_runtimes:
        open_runtimes.pop().close(cancel=True)
    _default = None
    for pool in list(open_pools):
        pool.close()


def _forget_all() -> None:
    global _default, _starting
    _default, _starting = None, threading.Lock()
    this_thread.pool = this_thread.worker = None
    for runtime in open_runtimes:
        runtime._disown()
    open_runtimes.clear()
    thread_limits.after_fork()
    _inherited.extend(open_pools)
    open_pools.clear()


_inherited: list[Any] = []  # never freed: the fork may have caught their queues half-way through a change

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
