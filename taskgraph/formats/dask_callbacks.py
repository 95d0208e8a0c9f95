"""Dask's callbacks, such as its progress bar, and the scheduler state that they read."""

import contextlib
import threading
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from dask._task_spec import DataNode, convert_legacy_graph
from dask.callbacks import unpack_callbacks
from dask.local import finish_task, start_state_from_dask
from dask.order import order

from taskgraph.formats.dask import Nodes, Step


class Books:
    """The state that Dask shows its callbacks. They are called one at a time, on the workers."""

    places: Mapping[Hashable, int]

    def __init__(self, nodes: Nodes, wanted: set[Hashable], callbacks: list[Any], cache: Any) -> None:
        self.nodes = self._shown = nodes
        self._wanted, self._callbacks, self._cache = wanted, callbacks, cache
        _, _, self._before, self._after, _ = unpack_callbacks(callbacks)
        self._state: dict[str, Any] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def kept(self) -> Iterator["Books"]:
        started, failed = [], True
        try:
            for callback in self._callbacks:
                if callback[0]:
                    callback[0](self._shown)  # it may replace tasks with their cached results
                started.append(callback)
            cached = {key: DataNode(key, value) for key, value in (self._cache or {}).items()}
            self.nodes = {**cached, **convert_legacy_graph(self._shown, all_keys={*self._shown, *cached})}
            self.places = order(self.nodes)
            self._state = start_state_from_dask(self.nodes, self._cache, self.places.get, self._wanted)
            for callback in self._callbacks:
                if callback[1]:
                    callback[1](self._shown, self._state)
            yield self
            failed = False
        finally:
            for callback in started:
                if callback[4]:
                    callback[4](self._shown, self._state, failed)

    def step(self, key: Hashable, node: Any) -> Step:
        return Step(key, node) if isinstance(node, DataNode) else _WatchedStep(key, node, self)

    def begin(self, key: Hashable) -> None:
        with self._lock:
            ready = self._state["ready"]
            for position in range(len(ready) - 1, -1, -1):  # it is at or near the end
                if ready[position] == key:
                    del ready[position]
                    break
            self._state["running"].add(key)
            for callback in self._before:
                callback(key, self._shown, self._state)

    def end(self, key: Hashable, value: Any) -> None:
        with self._lock:
            self._state["cache"][key] = value
            finish_task(self._shown, key, self._state, self._wanted, self.places.get)
            for callback in self._after:
                callback(key, value, self._shown, self._state, threading.get_ident())


class _WatchedStep(Step):
    __slots__ = ("books",)

    def __init__(self, key: Hashable, node: Any, books: Books) -> None:
        super().__init__(key, node)
        self.books = books

    def __call__(self, *values: Any) -> Any:
        self.books.begin(self.key)
        value = super().__call__(*values)
        self.books.end(self.key, value)
        return value
