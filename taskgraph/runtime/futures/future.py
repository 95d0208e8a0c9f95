"""The futures that a runtime hands out, and how they stand for their values among a call's arguments."""

import contextlib
from concurrent.futures import Future
from typing import Any, TypeVar

from taskgraph.graph.marks import Mark
from taskgraph.graph.task import Item, Task, TaskGroup
from taskgraph.runtime.pool import this_thread

T = TypeVar("T")

_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
_DEEPEST = 100
_OF_GRAPHS = frozenset({Mark, Task, Item, TaskGroup})
# The types that `Arguments` has to look at. Each class of future adds itself.
NOTABLE: set[type] = {*_CONTAINERS, *_OF_GRAPHS}


class RuntimeFuture(Future[T]):
    """A task may wait for one even on a runtime with one thread: another worker stands in meanwhile."""

    def __init_subclass__(cls) -> None:
        NOTABLE.add(cls)

    def result(self, timeout: float | None = None) -> T:
        with contextlib.nullcontext() if self.done() or timeout == 0 else self._blocking():
            return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with contextlib.nullcontext() if self.done() or timeout == 0 else self._blocking():
            return super().exception(timeout)

    def _blocking(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if this_thread.pool is None else this_thread.pool.stand_in()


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
            held = value.copy() if kind is dict else list(value)
            items = held.values() if kind is dict else held
            if not NOTABLE.isdisjoint(map(type, items)) and sum(
                self._search(item, depth + 1) for item in items if type(item) in NOTABLE
            ):
                self._holders[id(value)] = value, held
        return id(value) in self._holders

    def resolved(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Once every future has a value."""
        copies: dict[int, Any] = {}

        def resolve(value: Any) -> Any:
            if isinstance(value, RuntimeFuture) and value in self.futures:
                return value.result()
            if id(value) in self._holders and id(value) not in copies:
                copies[id(value)] = value  # a container that holds itself goes on holding the original
                held: Any = self._holders[id(value)][1]
                if type(value) is dict:
                    copies[id(value)] = {key: resolve(item) for key, item in held.items()}
                else:
                    copies[id(value)] = type(value)(map(resolve, held))
            return copies.get(id(value), value)

        try:
            return resolve(self._root)  # type: ignore[no-any-return]
        finally:
            del resolve  # it refers to itself, which would keep the values until the next collection
