"""The futures that a runtime hands out, and how they stand for their values among a call's arguments."""

import _thread
import contextlib
import threading
from concurrent.futures import Future
from concurrent.futures._base import PENDING
from typing import Any, TypeVar

from taskgraph.graph.marks import Mark
from taskgraph.graph.task import Item, Task, TaskGroup
from taskgraph.runtime.workers.pool import this_thread

T = TypeVar("T")

_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
_DEEPEST = 100
_AT_ONCE = contextlib.nullcontext()
_OF_GRAPHS = frozenset({Mark, Task, Item, TaskGroup})
# The types that `Arguments` has to look at. Each class of future adds itself.
SEARCHED_TYPES: set[type] = {*_CONTAINERS, *_OF_GRAPHS}


class _Condition(_thread.RLock):  # type: ignore[misc]
    """What a Future needs of `threading.Condition`, as one object where that is nine, all for the collector to visit.

    Making those was half the cost of a `submit`. A Future holds its condition just once as it waits.
    """

    __slots__ = ("_sleepers",)
    _sleepers: tuple[Any, ...]

    def wait(self, timeout: float | None = None) -> None:
        sleeper = threading.Lock()
        sleeper.acquire()
        self._sleepers += (sleeper,)
        try:
            self.release()
            sleeper.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        finally:
            self.acquire()
            self._sleepers = tuple([other for other in self._sleepers if other is not sleeper])

    def notify_all(self) -> None:
        sleepers, self._sleepers = self._sleepers, ()
        for sleeper in sleepers:
            sleeper.release()


class RuntimeFuture(Future[T]):
    """A task may wait for one even on a runtime with one thread: another worker stands in meanwhile."""

    def __init__(self) -> None:
        """Sets what `Future.__init__` does."""
        condition: Any = _Condition()
        condition._sleepers = ()
        self._condition, self._state, self._result, self._exception = condition, PENDING, None, None
        self._waiters = []
        self._done_callbacks: list[Any] = []

    def __init_subclass__(cls) -> None:
        SEARCHED_TYPES.add(cls)

    def result(self, timeout: float | None = None) -> T:
        try:
            with _AT_ONCE if self.done() or timeout == 0 else self._blocking():
                return super().result(timeout)
        finally:
            del self  # or its exception's traceback would hold it, in a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with _AT_ONCE if self.done() or timeout == 0 else self._blocking():
            return super().exception(timeout)

    def _blocking(self) -> contextlib.AbstractContextManager[None]:
        return _AT_ONCE if this_thread.pool is None else this_thread.pool.stand_in(self.add_done_callback)


class Arguments:
    """A call's arguments and the futures among them. Only the containers that hold a future are copied, and each of
    them as it was when the call was submitted."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.futures: dict[RuntimeFuture[Any], None] = {}
        self._root = args, kwargs
        self._holders: dict[int, tuple[Any, list[Any]]] = {}  # by id: a container, and what it held
        self._seen: set[int] = set()
        self._search(self._root, 0)

    def _search(self, value: Any, depth: int) -> bool:
        kind = type(value)
        if kind in _OF_GRAPHS:
            raise TypeError(
                f"{value!r} means something only in a Graph; pass a future, or run.future(task), to order calls"
            )
        if kind not in _CONTAINERS:
            self.futures[value] = None
            return True
        if id(value) not in self._seen and depth <= _DEEPEST:
            self._seen.add(id(value))
            held: Any = value.copy() if kind is dict else list(value)
            items = held.values() if kind is dict else held
            if not SEARCHED_TYPES.isdisjoint(map(type, items)) and sum(
                self._search(item, depth + 1) for item in items if type(item) in SEARCHED_TYPES
            ):
                self._holders[id(value)] = value, held
        return id(value) in self._holders

    def resolved(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Once every future has a value."""
        return self._resolve(self._root, {})  # type: ignore[no-any-return]

    def _resolve(self, value: Any, copies: dict[int, Any]) -> Any:
        if type(value) in SEARCHED_TYPES and type(value) not in _CONTAINERS:
            return value.result() if value in self.futures else value
        if id(value) in self._holders and id(value) not in copies:
            copies[id(value)] = value  # a container that holds itself goes on holding the original
            held: Any = self._holders[id(value)][1]
            if type(value) is dict:
                copies[id(value)] = {key: self._resolve(item, copies) for key, item in held.items()}
            else:
                copies[id(value)] = type(value)([self._resolve(item, copies) for item in held])
        return copies.get(id(value), value)
