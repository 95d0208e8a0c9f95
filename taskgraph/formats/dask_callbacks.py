"""Dask's callbacks, such as its progress bar, and the scheduler state that they read."""

import contextlib
import threading
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from dask._task_spec import DataNode, convert_legacy_graph
from dask.callbacks import unpack_callbacks
from dask.local import finish_task, start_state_from_dask
from dask.order import order

from taskgraph.formats.dask_tasks import DaskTask, Nodes

_START, _START_STATE, _FINISH = 0, 1, 4  # places in the tuple of functions that Dask calls a callback


class SchedulerState:
    """The state that Dask shows its callbacks. They are called one at a time, on the workers."""

    order_of: Mapping[Hashable, int]

    def __init__(self, nodes: Nodes, wanted: set[Hashable], callbacks: list[Any], cache: Any) -> None:
        self.nodes = self._users_graph = nodes
        self._wanted, self._callbacks, self._cache = wanted, callbacks, cache
        _, _, self._before, self._after, _ = unpack_callbacks(callbacks)
        self._state: dict[str, Any] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def running(self) -> Iterator["SchedulerState"]:
        started, failed = [], True
        try:
            for callback in self._callbacks:
                if start := callback[_START]:
                    start(self._users_graph)  # it may replace tasks with their cached results
                started.append(callback)
            cached = {key: DataNode(key, value) for key, value in (self._cache or {}).items()}
            self.nodes = {**cached, **convert_legacy_graph(self._users_graph, all_keys={*self._users_graph, *cached})}
            self.order_of = order(self.nodes)
            self._state = start_state_from_dask(self.nodes, self._cache, self.order_of.get, self._wanted)
            for callback in self._callbacks:
                if start_state := callback[_START_STATE]:
                    start_state(self._users_graph, self._state)
            yield self
            failed = False
        finally:
            for callback in started:
                if finish := callback[_FINISH]:
                    finish(self._users_graph, self._state, failed)

    def task_for(self, key: Hashable, node: Any) -> DaskTask:
        return DaskTask(key, node) if isinstance(node, DataNode) else _ReportingTask(key, node, self)

    def begin(self, key: Hashable) -> None:
        with self._lock:
            ready = self._state["ready"]
            for position in range(len(ready) - 1, -1, -1):  # it is at or near the end
                if ready[position] == key:
                    del ready[position]
                    break
            self._state["running"].add(key)
            for callback in self._before:
                callback(key, self._users_graph, self._state)

    def end(self, key: Hashable, value: Any) -> None:
        with self._lock:
            self._state["cache"][key] = value
            finish_task(self._users_graph, key, self._state, self._wanted, self.order_of.get)
            for callback in self._after:
                callback(key, value, self._users_graph, self._state, threading.get_ident())


class _ReportingTask(DaskTask):
    __slots__ = ("state",)

    def __init__(self, key: Hashable, node: Any, state: SchedulerState) -> None:
        super().__init__(key, node)
        self.state = state

    def __call__(self, *values: Any) -> Any:
        self.state.begin(self.key)
        value = super().__call__(*values)
        self.state.end(self.key, value)
        return value
