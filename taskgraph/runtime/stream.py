"""Running one graph on a series of inputs, a few at a time, with the results in order."""

from __future__ import annotations

import _thread
import contextlib
import operator
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from taskgraph.errors import RunError
from taskgraph.graph.graph import Graph
from taskgraph.planning.plan import plan_of
from taskgraph.runtime import collector
from taskgraph.runtime.footprint import writes_captured_data
from taskgraph.runtime.run import Run
from taskgraph.runtime.submission import Caller, current_tasks

if TYPE_CHECKING:
    from taskgraph.runtime.runtime import Runtime

Inputs = Mapping[str, Any]


def stream(
    runtime: Runtime, graph: Graph, inputs: Iterable[Inputs], depth: int, keep_going: bool, progress: bool | str
) -> Iterator[Run]:
    """Checks its arguments now; a generator would wait for the first `next`."""
    if operator.index(depth) < 1:
        raise ValueError(f"depth must be at least 1, not {depth}")
    if isinstance(inputs, Mapping):
        raise TypeError("stream takes a series of dicts, one for each run, not one dict")
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a Graph, not a {type(graph).__name__}")
    collector.watch()
    if writes_captured_data(plan_of(graph)):
        depth = 1  # or the next run would overwrite what the caller is looking at
    label = progress if isinstance(progress, str) else graph.name
    bar = _bar(label, operator.length_hint(inputs) or None) if progress else contextlib.nullcontext(lambda: None)
    return _in_order(
        (runtime._submit(graph, item, keep_going, Caller.RETURNS) for item in inputs), depth, keep_going, bar
    )


def _in_order(
    source: Iterator[Run], depth: int, keep_going: bool, bar: contextlib.AbstractContextManager[Callable[[], None]]
) -> Iterator[Run]:
    runs: deque[Run] = deque()
    source_error = None
    try:
        with bar as advance:
            while True:
                try:
                    runs.append(next(source))
                except StopIteration:
                    break
                except Exception as error:
                    source_error = error
                    break
                # A result that is ready isn't held back for a source that may be slow.
                if len(runs) == depth or runs[0].done():
                    yield _oldest(runs, keep_going, advance)
            while runs:
                yield _oldest(runs, keep_going, advance)
    except GeneratorExit:
        if _may_block() or all(run.done() for run in runs):
            _cancel(runs)
        else:
            _thread.start_new_thread(_cancel, (runs,))  # not Thread.start, which takes locks and waits
        raise
    except BaseException:
        _cancel(runs)
        raise
    if source_error is not None:
        raise source_error


def _oldest(runs: deque[Run], keep_going: bool, advance: Callable[[], None]) -> Run:
    try:
        runs[0].wait()
    except RunError:
        if not keep_going:
            raise
    advance()
    return runs.popleft()


def _cancel(runs: deque[Run]) -> None:
    unfinished = [run for run in runs if not run.done()]
    for run in reversed(unfinished):  # newest first, so that none is unblocked
        run.cancel()
    for run in unfinished:
        run._submission.wait()


def _may_block() -> bool:
    """The collector may close a stream anywhere: under one of our locks, or on a thread that its runs need."""
    if collector.is_running_here():
        return False
    return not threading.current_thread().name.startswith("taskgraph ") or bool(current_tasks())


@contextlib.contextmanager
def _bar(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    text = TextColumn("{task.description}", markup=False)
    columns = (text, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bars = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    bar = bars.add_task("".join(c if c.isprintable() else repr(c)[1:-1] for c in label), total=total)
    # A half-read stream may be closed only after the interpreter has frozen the thread that redraws the bar, and with
    # it a lock that `stop` needs. So the bar is stopped by an exit handler at the latest, and just once. A forked child
    # lacks that thread, and leaves the bar to its parent.
    owner = os.getpid()
    stop = weakref.finalize(bars, lambda: bars.stop() if os.getpid() == owner else None)
    try:
        bars.start()
        yield lambda: bars.advance(bar)
    finally:
        stop()
