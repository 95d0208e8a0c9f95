"""Progress bars for runs and streams: on standard error, or in a notebook's cell.

rich draws in a notebook only through ipywidgets, which many kernels lack. There the bar is plain HTML, which IPython
replaces in place.
"""

import contextlib
import html
import itertools
import operator
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from importlib import import_module
from typing import Any

import numpy as np

from taskgraph.core.state import RUNNING
from taskgraph.runtime.run import Run

_REDRAW_SECONDS = 0.1

Show = Callable[[int], None]  # takes how many are finished


def label_of(progress: bool | str, graph_name: str) -> str | None:
    return (progress if isinstance(progress, str) else graph_name) if progress else None


def run_with_bar(submit: Callable[[], Run], progress: bool | str) -> Run:
    """As `Runtime.run`. The waiting thread reads the tasks' states now and then, so the workers do nothing for it."""
    run = submit()
    submission, execution = run._submission, run._execution
    try:
        states = np.frombuffer(execution.progress, np.int32)[: execution.plan.task_count]
        loop = submission.loop
        total = len(states) if loop is None else int(loop.most) if loop.most < sys.maxsize else None
        with _bar(label_of(progress, execution.plan.graph_name) or "", total) as show:
            has_ended = False
            while not has_ended:
                has_ended = submission.wait(_REDRAW_SECONDS)
                show(int(np.count_nonzero(states < RUNNING)) if loop is None else run.passes)
    except BaseException:  # Ctrl-C
        run.cancel()
        submission.wait()
        raise
    return run.wait()


def counting(label: str | None, source: object) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """A bar for a stream, unless `label` is None. It gives a function to call for each item."""
    if label is None:
        return contextlib.nullcontext(lambda: None)
    return _counting(label, operator.length_hint(source) or None)


@contextlib.contextmanager
def _counting(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    counter = itertools.count(1)
    with _bar(label, total) as show:
        yield lambda: show(next(counter))


def _bar(label: str, total: int | None) -> contextlib.AbstractContextManager[Show]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    draw = _in_notebook if hasattr(shell, "kernel") else _in_terminal
    return draw("".join(c if c.isprintable() else repr(c)[1:-1] for c in label), total)


@contextlib.contextmanager
def _in_terminal(label: str, total: int | None) -> Iterator[Show]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    text = TextColumn("{task.description}", markup=False)
    columns = (text, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bars = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    bar = bars.add_task(label, total=total)
    # A half-read stream may be closed only after the interpreter has frozen the thread that redraws the bar, and with
    # it a lock that `stop` needs. So the bar is stopped by an exit handler at the latest, and just once. A forked child
    # lacks that thread, and leaves the bar to its parent.
    owner = os.getpid()
    stop = weakref.finalize(bars, lambda: bars.stop() if os.getpid() == owner else None)
    try:
        bars.start()
        yield lambda finished: bars.update(bar, completed=finished)
    finally:
        stop()


@contextlib.contextmanager
def _in_notebook(label: str, total: int | None) -> Iterator[Show]:
    began = drawn = time.monotonic()
    count = 0

    def picture(is_last: bool = False) -> dict[str, Any]:
        figures = f"{count}/{'?' if total is None else total} {timedelta(seconds=int(time.monotonic() - began))}"
        amount = f' value="{count}" max="{total or count}"' if total or is_last else ""  # with none it is animated
        markup = f"{html.escape(label)} <progress{amount}></progress> {figures}"
        return {"text/html": markup, "text/plain": f"{label} {figures}"}

    def show(finished: int) -> None:
        nonlocal count, drawn
        count = finished
        if time.monotonic() - drawn >= _REDRAW_SECONDS:  # a notebook's server drops messages that come too fast
            drawn = time.monotonic()
            cell.update(picture(), raw=True)

    cell = import_module("IPython.display").display(picture(), raw=True, display_id=True)
    try:
        yield show
    finally:
        cell.update(picture(is_last=True), raw=True)
