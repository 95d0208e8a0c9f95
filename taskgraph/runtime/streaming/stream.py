"""Running one graph on a series of inputs, a few at a time.

An item takes one of the stream's `depth` places from when the source is asked for it until the consumer comes back for
the result after it. Whatever has finished is yielded before the source is asked again, since the source may block.
"""

from __future__ import annotations

import _thread
import contextlib
import contextvars
import os
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial

from taskgraph.runtime.progress import counting
from taskgraph.runtime.run import Run
from taskgraph.runtime.streaming import gc_state
from taskgraph.runtime.streaming.window import Inputs, Window
from taskgraph.runtime.submission import SIGNAL_POLL_SECONDS, current_tasks
from taskgraph.runtime.workers.pool import this_thread
from taskgraph.signals import shielded


def stream(window: Window, inputs: Iterable[Inputs], live: bool, label: str | None) -> Iterator[Run]:
    """Not itself a generator, so that a source that can't be iterated is refused at once. `label` asks for a bar."""
    gc_state.watch()
    bar = counting(label, inputs)
    return _guarded(window, (_read_aside if live else _read_here)(window, iter(inputs)), bar)


def _guarded(
    window: Window, runs: Generator[Run, None, None], bar: contextlib.AbstractContextManager[Callable[[], None]]
) -> Iterator[Run]:
    """However the stream ends, none of its runs is left in flight."""
    may_block = True
    try:
        window.open()
        with bar as advance, contextlib.closing(runs):
            for run in runs:
                advance()
                yield run
    except GeneratorExit:
        may_block = _may_block()
        raise
    finally:
        window.is_closed = True
        if sys.is_finalizing():
            pass  # an exit handler has closed the runtime, and a frozen thread may have any lock
        elif may_block:
            window.close()
        else:
            _thread.start_new_thread(window.close, ())  # not Thread.start, which takes locks and waits


def _read_here(window: Window, source: Iterator[Inputs]) -> Generator[Run, None, None]:
    bell = None if window.ordered else _Bell(window)
    is_open, source_error = True, None
    while is_open or window.runs:
        if (run := window.take()) is not None:
            yield run
            if bell is not None:
                bell.clear()
        elif is_open and window.is_closed:  # by a failure, which is among its runs
            is_open = False
        elif is_open and len(window.runs) < window.depth:
            try:
                window.submit(next(source))
            except StopIteration:
                is_open = False
            except Exception as error:
                is_open, source_error = False, error
        elif bell is not None:
            bell.wait()
        elif (oldest := window.oldest()) is not None:
            oldest._join()
    if source_error is not None:
        raise source_error


def _read_aside(window: Window, source: Iterator[Inputs]) -> Generator[Run, None, None]:
    bell = _Bell(window)
    reader = _Reader(window, source, bell)
    try:
        shielded(reader.thread.start)
        while reader.is_open or window.runs:
            if (run := window.take()) is None:
                bell.wait()
            else:
                yield run
                reader.places.put(None)
                bell.clear()
    finally:
        window.is_closed = True
        reader.places.put(None)
    if reader.error is not None:
        raise reader.error


class _Bell:
    """Wakes the consumer when a run ends. A SimpleQueue can be rung from anywhere, even by the garbage collector."""

    def __init__(self, window: Window) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._process = os.getpid()
        self.ring = window.wake = partial(self._rings.put, None)

    def wait(self) -> None:
        """Returns at once if it has rung since the last call."""
        if self._process != os.getpid():
            raise RuntimeError("this stream belongs to the process that forked this one")
        pool = this_thread.pool
        with pool.stand_in() if pool is not None and self._rings.empty() else contextlib.nullcontext():
            while True:
                with contextlib.suppress(queue.Empty):
                    self._rings.get(timeout=SIGNAL_POLL_SECONDS)
                    break
        self.clear()

    def clear(self) -> None:
        """Look at the window again afterwards. A consumer that never has to wait would let the rings pile up."""
        while not self._rings.empty():
            self._rings.get()


class _Reader:
    """Reads a live source and submits its items, on the consumer's behalf.

    Nothing can interrupt a source that blocks, so the thread is a daemon that nobody joins.
    """

    def __init__(self, window: Window, source: Iterator[Inputs], bell: _Bell) -> None:
        self.is_open = True
        self.error: BaseException | None = None
        self.places: queue.SimpleQueue[None] = queue.SimpleQueue()  # those that the consumer has given back
        self._callers = current_tasks()
        read = partial(contextvars.copy_context().run, self._read, window, source, bell)
        self.thread = threading.Thread(target=read, name="taskgraph source", daemon=True)

    def _read(self, window: Window, source: Iterator[Inputs], bell: _Bell) -> None:
        try:
            for count, inputs in enumerate(source, 1):
                window.submit(inputs, callers=self._callers)
                if count >= window.depth:
                    self.places.get()
                if window.is_closed:
                    break
        except BaseException as error:
            self.error = error
        finally:
            self.is_open = False
            bell.ring()


def _may_block() -> bool:
    """The collector may close a stream anywhere: under one of our locks, or on a thread that its runs need."""
    if gc_state.is_running_here():
        return False
    return not threading.current_thread().name.startswith("taskgraph ") or bool(current_tasks())
