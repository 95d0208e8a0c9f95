"""Handles to tasks. A graph stores only indices, so a handle costs nothing once its user drops it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Protocol, overload

from taskgraph.errors import GraphError
from taskgraph.graph.marks import Mark
from taskgraph.graph.table import Table

if TYPE_CHECKING:
    from typing_extensions import TypeVar  # type checkers bring this module, and `default` needs Python 3.13

    T_co = TypeVar("T_co", covariant=True, default=Any)
else:
    from typing import TypeVar

    T_co = TypeVar("T_co", covariant=True)


class Owner(Protocol):
    """A `Graph`, as the modules that it is built on see it."""

    name: str
    _table: Table
    _plan: Any


class _FutureValue:
    """Stands for a value that exists only in a run, so it refuses whatever would need the value now."""

    __slots__ = ()

    def __iter__(self) -> NoReturn:
        raise TypeError(f"can't iterate over {self!r}: it has no value until the graph runs; pick items with task[i]")

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no truth value until the graph runs; branch inside a task instead")


class Task(_FutureValue, Generic[T_co]):
    """A task of a graph, whose value is a `T_co`. As an argument of another task it stands for its value."""

    __slots__ = ("_graph", "_index")  # `core.adding` reads these too
    _graph: Owner
    _index: int

    @property
    def name(self) -> str:
        return self._graph._table.name(self._index)

    def __getitem__(self, key: Any) -> "Item":
        return Item(self, ())[key]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and other._graph is self._graph and other._index == self._index

    def __hash__(self) -> int:
        return hash((id(self._graph), self._index))

    def __repr__(self) -> str:
        return f"<Task {self.name!r}>"


def task_of(graph: Owner, index: int) -> Task:
    task = Task()
    task._graph = graph
    task._index = index
    return task


class Item(_FutureValue):
    """`task[key]`: an item or a view of a task's value."""

    __slots__ = ("_keys", "_task")

    def __init__(self, task: Task, keys: tuple[Any, ...]) -> None:
        self._task = task
        self._keys = keys

    def __getitem__(self, key: Any) -> "Item":
        if type(key) is not int and type(key) is not str:
            check_key(key)
        return Item(self._task, (*self._keys, key))

    def __repr__(self) -> str:
        return repr(self._task) + "".join(f"[{key!r}]" for key in self._keys)


def check_key(key: Any) -> None:
    if isinstance(key, slice):
        key = key.start, key.stop, key.step
    if isinstance(key, tuple | list):
        for part in key:
            if part is not None and type(part) is not int:
                check_key(part)
    elif isinstance(key, _FutureValue | TaskGroup):
        raise TypeError("a Task can't be used as a key; pass both to a task, as g.add(operator.getitem, a, b)")
    elif isinstance(key, Mark):
        raise TypeError("a key is always only read, so leave the mark off")


def index_in(graph: Owner, task: object) -> int:
    if isinstance(task, Item):
        task = task._task
    if not isinstance(task, Task):
        raise GraphError(f"expected a Task, not a {type(task).__name__}")
    if task._graph is not graph:
        raise GraphError(
            f"task {task.name!r} belongs to another graph ({task._graph.name!r}); "
            "add it to this one, or copy that graph in with include()"
        )
    return task._index


class TaskGroup(Sequence[Task[Any]]):
    """The tasks of one `add_many`. As an argument it stands for the list of their values."""

    __slots__ = ("_graph", "_indices")

    def __init__(self, graph: Owner, indices: range) -> None:
        self._graph = graph
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, position: int) -> Task: ...
    @overload
    def __getitem__(self, position: slice) -> "TaskGroup": ...
    def __getitem__(self, position: int | slice) -> "Task | TaskGroup":
        if isinstance(position, slice):
            return TaskGroup(self._graph, self._indices[position])
        return task_of(self._graph, self._indices[position])

    def __iter__(self) -> Iterator[Task]:
        return (task_of(self._graph, index) for index in self._indices)

    def __repr__(self) -> str:
        return f"<{len(self)} Tasks>"
