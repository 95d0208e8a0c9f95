"""The runs of one stream that its consumer has yet to take. The loops that feed and drain it are in `stream`."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from taskgraph.errors import RunError
from taskgraph.graph.graph import Graph
from taskgraph.planning.plan import plan_of
from taskgraph.runtime.admission.footprint import captured_writes
from taskgraph.runtime.admission.sharing import Sharing, Width
from taskgraph.runtime.run import Run
from taskgraph.runtime.submission import Caller, current_tasks

Inputs = Mapping[str, Any]


class Submitter(Protocol):
    """What a window needs of its runtime."""

    @property
    def _submit(self) -> Callable[..., Run]: ...
    @property
    def _state_arrays(self) -> Callable[..., list[Any]]: ...
    @property
    def resident(self) -> Callable[..., contextlib.AbstractContextManager[None]]: ...


class Window:
    """One thread may `submit` while another takes. `depth` is for the loops to respect."""

    def __init__(
        self,
        runtime: Submitter,
        graph: Graph,
        source: object,
        depth: int,
        keep_going: bool,
        ordered: bool,
        pipelined: bool = False,
    ) -> None:
        if operator.index(depth) < 1:
            raise ValueError(f"depth must be at least 1, not {depth}")
        if isinstance(source, Mapping):
            raise TypeError("stream takes a series of dicts, one for each run, not one dict")
        if not isinstance(graph, Graph):
            raise TypeError(f"expected a Graph, not a {type(graph).__name__}")
        self._width = Width.NARROW if pipelined and not current_tasks() else None  # a task's runs can't wait
        written = () if self._width else captured_writes(plan_of(graph))
        self.depth = 1 if written else depth  # or the next run would overwrite what the consumer is looking at
        self._waited_for = written if depth > 1 else ()
        self._overwritten: set[int] = set()
        self._residence = contextlib.ExitStack()
        self.ordered = ordered
        self.runs: dict[Run, None] = {}  # the oldest first
        self.keeps_state = False  # on a device, for which `close` has to wait
        self.is_closed = False  # it takes no more items
        self.wake: Callable[[], object] | None = None  # called as each run ends, on any thread. Set it before `submit`
        self._runtime, self._graph, self._keep_going = runtime, graph, keep_going
        self._ended: deque[Run] = deque()  # in order of ending; only if not `ordered`
        self._lock = threading.RLock()

    def open(self) -> None:
        """Call before `submit`. From now until `close`, a pipelined graph's state stays on its devices."""
        if self._width is not None:
            sharing = Sharing.of(plan_of(self._graph), self._width)
            if state := self._runtime._state_arrays(sharing, ()):
                self._residence.enter_context(self._runtime.resident(*state))
                self.keeps_state = True
            if state or self.depth > 1:
                self._overwritten |= sharing.values_in_state()

    def submit(self, inputs: Inputs, **options: Any) -> None:
        """Does nothing once the window is closed."""
        # A consumer that nothing wakes is going to wait for each run in turn, and can drive the devices meanwhile.
        caller = Caller.WAITS_SOON if self.wake is None and self._width is None else Caller.GOES_ON
        with self._lock:
            if self.is_closed:
                return
            run = self._runtime._submit(self._graph, inputs, self._keep_going, caller, width=self._width, **options)
            self.runs[run] = None
            if self._overwritten:
                run._submission.overwritten = self._overwritten
            if self._waited_for:
                run._submission.waited_for = self._waited_for
        if self.wake is not None or self._width is not None:
            run._submission.when_ended(partial(self._note_end, run))

    def oldest(self) -> Run | None:
        with self._lock:
            return next(iter(self.runs), None)

    def take(self) -> Run | None:
        """The next run to yield, if that has ended. Raises the error that ends the stream."""
        if not (self.runs if self.ordered else self._ended):
            return None
        with self._lock:
            run = next(iter(self.runs)) if self.ordered else self._ended.popleft()
            if not run._submission.ended:
                return None
            del self.runs[run]
        error = run.error
        if error is not None and not (self._keep_going and isinstance(error, RunError)):
            raise error
        return run

    def cancel(self) -> list[Run]:
        """Closes the window, and cancels its unfinished runs. Returns those, for the caller to wait for."""
        self.is_closed = True
        with self._lock:
            unfinished = [run for run in self.runs if not run.done()]
        for run in reversed(unfinished):  # newest first, so that none is unblocked
            run.cancel()
        return unfinished

    def close(self) -> None:
        """Cancels the runs, waits for them, and brings the state home."""
        with self._residence:
            for run in self.cancel():
                run._submission.wait()
        self._overwritten.clear()

    def _note_end(self, run: Run) -> None:
        if not self.ordered:
            self._ended.append(run)
        if self._width is not None and run._submission.stopped:
            self._cancel_after(run)
        if self.wake is not None:
            self.wake()

    def _cancel_after(self, stopped: Run) -> None:
        """This run ends the stream. Its reservations are released only afterwards, so later items never get them."""
        with self._lock:
            self.is_closed = True
            later = [run for run in self.runs if run.id > stopped.id]
        for run in reversed(later):
            run.cancel()
