"""The runs of one stream that its consumer has yet to take. The loops that feed and drain it are in `stream`."""

from __future__ import annotations

import operator
import threading
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from taskgraph.errors import RunError
from taskgraph.graph.graph import Graph
from taskgraph.planning.plan import plan_of
from taskgraph.runtime.footprint import writes_captured_data
from taskgraph.runtime.run import Run
from taskgraph.runtime.submission import Caller

Inputs = Mapping[str, Any]


class Submitter(Protocol):
    """What a window needs of its runtime."""

    @property
    def _submit(self) -> Callable[..., Run]: ...


class Window:
    """One thread may `submit` while another takes. `depth` is for the loops to respect."""

    def __init__(
        self, runtime: Submitter, graph: Graph, source: object, depth: int, keep_going: bool, ordered: bool
    ) -> None:
        if operator.index(depth) < 1:
            raise ValueError(f"depth must be at least 1, not {depth}")
        if isinstance(source, Mapping):
            raise TypeError("stream takes a series of dicts, one for each run, not one dict")
        if not isinstance(graph, Graph):
            raise TypeError(f"expected a Graph, not a {type(graph).__name__}")
        # Otherwise the next run would overwrite what the consumer is looking at.
        self.depth = 1 if writes_captured_data(plan_of(graph)) else depth
        self.ordered = ordered
        self.runs: dict[Run, None] = {}  # the oldest first
        self.is_closed = False  # it takes no more items
        self.wake: Callable[[], object] | None = None  # called as each run ends, on any thread. Set it before `submit`
        self._runtime, self._graph, self._keep_going = runtime, graph, keep_going
        self._ended: deque[Run] = deque()  # in order of ending; only if not `ordered`
        self._lock = threading.RLock()

    def submit(self, inputs: Inputs, **options: Any) -> None:
        """Does nothing once the window is closed."""
        # A consumer that nothing wakes is going to wait for each run in turn, and can drive the devices meanwhile.
        caller = Caller.RETURNS if self.wake is None else Caller.LEAVES
        with self._lock:
            if self.is_closed:
                return
            run = self._runtime._submit(self._graph, inputs, self._keep_going, caller, **options)
            self.runs[run] = None
        if self.wake is not None:
            run._submission.when_ended(partial(self._note_end, run))

    def oldest(self) -> Run | None:
        with self._lock:
            return next(iter(self.runs), None)

    def take(self) -> Run | None:
        """The next run to yield, if that has ended. Raises the error that ends the stream."""
        run = self.oldest() if self.ordered else self._ended.popleft() if self._ended else None
        if run is None or not run.done():
            return None
        with self._lock:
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

    def _note_end(self, run: Run) -> None:
        if not self.ordered:
            self._ended.append(run)
        if self.wake is not None:
            self.wake()
