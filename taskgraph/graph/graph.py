"""The graph that users build. Adding a task only records it; edges are inferred when the graph is planned."""

import inspect
import itertools
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from sys import _getframe
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack, overload

from numpy.typing import ArrayLike

from taskgraph.access import Access
from taskgraph.errors import GraphError
from taskgraph.graph import insertion
from taskgraph.graph.arguments import SCALARS, opaque_types
from taskgraph.graph.calls import parse_call
from taskgraph.graph.functions import simplified
from taskgraph.graph.inclusion import include
from taskgraph.graph.marks import Mark
from taskgraph.graph.op import Op
from taskgraph.graph.options import DEFAULTS, checked_options, count, with_timeout
from taskgraph.graph.table import MAX_TASKS, Columns, Table, given
from taskgraph.graph.task import Item, Task, TaskGroup, index_in, task_of

if TYPE_CHECKING:
    from pathlib import Path

    import networkx

T = TypeVar("T")

_BUILT_IN_FROM = 2000  # calls of `add` in the process. So many take as long as loading the machine code does
_calls = itertools.count(1)


class _Keywords(TypedDict, total=False):
    """Those of `Graph.add`, other than `on`, for type checkers."""

    kwargs: Mapping[str, Any] | None
    name: str | None
    after: Task | Item | Iterable[Task | Item]
    priority: float
    cost: float | Mapping[str, float] | None
    keep: bool
    retries: int
    needs: Mapping[str, int] | None
    timeout: float | None


_On = str | Sequence[str] | None


class Graph:
    """Tasks and the order between them. It holds no run state, so it can be run again, and extended.

    Any number of threads may run one graph, but only one at a time may add to it.
    """

    __slots__ = ("__weakref__", "_plan", "_table", "name")

    def __init__(self, name: str = "graph") -> None:
        if not isinstance(name, str):
            raise GraphError(f"a graph's name must be a string, not {name!r}")
        self.name = name
        self._table = Table()
        self._plan: Any = None  # planning's cache; any change clears it

    # A function that returns a Task continues as it, and so has that Task's value.
    @overload
    def add(
        self,
        fn: Callable[..., Awaitable[Task[T] | T]],
        /,
        *args: Any,
        on: Literal["asyncio"],
        **options: Unpack[_Keywords],
    ) -> Task[T]: ...
    @overload
    def add(
        self, fn: Callable[..., Task[T]], /, *args: Any, on: _On = None, **options: Unpack[_Keywords]
    ) -> Task[T]: ...
    @overload
    def add(
        self, fn: Callable[..., Task[T] | T], /, *args: Any, on: _On = None, **options: Unpack[_Keywords]
    ) -> Task[T]: ...
    def add(
        self,
        fn: Callable[..., Any],
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        name: str | None = None,
        on: str | Sequence[str] | None = None,
        after: Task | Item | Iterable[Task | Item] = (),
        priority: float = 0,
        cost: float | Mapping[str, float] | None = None,
        keep: bool = False,
        retries: int = 0,
        needs: Mapping[str, int] | None = None,
        timeout: float | None = None,
    ) -> Task:
        """Adds the task `fn(*args, **kwargs)`. The other keywords steer the scheduler.

        A Task among the arguments stands for its value, and is waited for. Tasks, arrays and marks are also found
        inside lists, tuples, dicts, dataclasses, sets and the like.
        """
        if next(_calls) == _BUILT_IN_FROM:
            _make_add_built_in()
        if on is None and cost is None and needs is None and not (priority or keep or retries):
            options = DEFAULTS
        else:
            options = checked_options(on, priority, cost, keep, retries, needs)
        if timeout is not None:
            options = with_timeout(options, timeout)
        call = parse_call(self, fn, args, kwargs, options)
        return insertion.record_task(self, call, _site(_getframe(1)), name, after)

    def add_many(
        self, fn: Callable[..., Task[T] | T], n: int, /, *args: Any, edges: Sequence[ArrayLike] | None = None
    ) -> Sequence[Task[T]]:
        """Adds the `n` tasks `fn(i, *args)` with no Python loop.

        Marks order the group against other tasks. Within it only `edges` do: two integer arrays, (from, to).
        """
        if isinstance(fn, Op):
            raise GraphError(f"add_many passes each task its index, which the operator {fn.name!r} doesn't take")
        call = parse_call(self, fn, args, None, DEFAULTS, indexed=True)
        return TaskGroup(self, insertion.record_group(self, call, _site(_getframe(1)), count("n", n), edges))

    def input(self, name: str) -> Task:
        """A Task whose value is given to each run, under this name."""
        if not isinstance(name, str):
            raise GraphError(f"an input's name must be a string, not {name!r}")
        if name not in self._table.inputs:
            call = parse_call(self, given, (), None, DEFAULTS)
            self._table.inputs[name] = insertion.record_task(self, call, _site(_getframe(1)), name)._index
        return task_of(self, self._table.inputs[name])

    def edge(self, before: Task, after: Task, nbytes: int = 0) -> None:
        """Makes `after` wait for `before`. `nbytes` is the data that passes between them, for planning."""
        insertion.record_edge(self, index_in(self, before), index_in(self, after), count("nbytes", nbytes))

    def include(self, other: "Graph", inputs: Mapping[Any, Any] | None = None) -> Mapping[Task, Task]:
        """Adds a copy of `other`, and returns a mapping from its tasks to the copies.

        `inputs` gives each of its inputs, by name, a Task of this graph or a value.
        """
        if not isinstance(other, Graph):
            raise GraphError(f"include takes a Graph, not a {type(other).__name__}")
        return include(self, other, inputs or {}, _site(_getframe(1)))

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, name: str) -> Task:
        index = self._table.find(name) if isinstance(name, str) else None
        if index is None:
            raise KeyError(f"graph {self.name!r} has no task named {name!r}")
        return task_of(self, index)

    def __contains__(self, task: object) -> bool:
        if isinstance(task, str):
            return self._table.find(task) is not None
        return isinstance(task, Task) and task._graph is self

    def __iter__(self) -> Iterator[Task]:
        return iter(TaskGroup(self, range(len(self))))

    def __repr__(self) -> str:
        return f"<Graph {self.name!r} of {len(self)} tasks>"

    def __getstate__(self) -> None:
        raise TypeError("a Graph can't be pickled or copied; Graph().include(g) makes a copy")

    def to_networkx(self) -> "networkx.DiGraph":
        """The tasks as nodes named by `task.name`, with every edge, the inferred ones too."""
        from taskgraph.formats.networkx import to_networkx

        return to_networkx(self)

    def to_dot(self, group: bool = False) -> str:
        """The graph in Graphviz's DOT language. With `group`, repeated tasks share a box."""
        from taskgraph.formats.dot import to_dot

        return to_dot(self, group)

    def render(self, path: str | os.PathLike[str], group: bool | None = None) -> "Path":
        """Draws the graph into a file, in the format that its extension names. Needs Graphviz's `dot` program.

        Unless `group` says otherwise, repeated tasks share a box in the picture of a large graph.
        """
        from taskgraph.formats.dot import render

        return render(self, path, group)

    def _repr_svg_(self) -> str | None:
        from taskgraph.formats.dot import to_svg

        return to_svg(self)


def _site(frame: FrameType) -> insertion.Site:
    return frame.f_code, frame.f_lasti


_PYTHON_ADD = Graph.add


def _make_add_built_in() -> None:
    """Replaces `Graph.add` by a method in machine code, which records plain calls itself and passes the others on."""
    if Graph.add is not _PYTHON_ADD:  # somebody has patched it
        return
    from taskgraph.core import adding

    signature = inspect.signature(_PYTHON_ADD)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    method = adding.built_in_add(
        {adding.GraphSlots: Graph, adding.ColumnSlots: Columns, adding.TaskSlots: Task, adding.MarkSlots: Mark},
        f"add(${str(inspect.Signature(bare))[1:]}\n--\n\n{inspect.getdoc(_PYTHON_ADD)}",  # as CPython's own methods do
        task_type=Task,
        mark_type=Mark,
        operator_type=Op,
        read=Access.READ,
        scalar_types=SCALARS,
        opaque_types=opaque_types,
        simplified=simplified,
        python_add=_PYTHON_ADD,
        max_tasks=MAX_TASKS,
    )
    if method is not None:
        Graph.add = method  # type: ignore[method-assign]
