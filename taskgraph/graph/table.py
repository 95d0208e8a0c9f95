"""A graph's storage: flat columns that only ever grow.

A *call* is one `add`, `input` or `add_many`; a *task* is one node. They are numbered alike until the first group.
Columns hold integers and the user's own objects, so building a graph gives the garbage collector nothing to track.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.graph.layout import Layout
from taskgraph.graph.marks import At, Reducer
from taskgraph.graph.options import DEFAULTS, Options

MAX_TASKS = 1 << 30  # indices are 32-bit, and a plan adds join nodes

# The operands that a task's value goes on using, and how: a generator reads its arguments while it is consumed. None
# says that the value is the operand itself, as a wrapped operator's is, so whoever uses the one uses the other.
Borrowed = tuple[tuple[int, Access | None], ...]


def given() -> None:
    """The function of an input. It is never called: the value comes with each run."""


class Group(NamedTuple):
    """The tasks of one `add_many`, and the edges between them, counted from `first`."""

    call: int
    first: int
    size: int
    before: NDArray[np.int32]
    after: NDArray[np.int32]


class Holders(NamedTuple):
    """What earlier calls showed of the objects that may hold Tasks, by id. The objects are kept alive."""

    searched: dict[int, tuple[Any, int]]  # large ones in which no Task was found, with their lengths
    as_is: dict[int, Any]  # never copied: a task writes them, or they can't be
    copied: dict[int, list[int]]  # the constants that keep each one's place


class Columns:
    """The part of a table that `core.adding` reads too."""

    __slots__ = (
        "borrowed",
        "caller_code",
        "caller_offset",
        "constants",
        "extra_tasks",
        "functions",
        "marks",
        "operand_bounds",
        "operands",
        "plain",
    )


class Table(Columns):
    __slots__ = (
        "_holders",
        "aliases",
        "details",
        "edge_after",
        "edge_before",
        "edge_bytes",
        "groups",
        "has_coroutines",
        "has_good_order",
        "inputs",
        "join_edges",
        "keys",
        "layouts",
        "named",
        "names",
        "options",
    )

    # Only for a table that planning has made from a graph's, by adding tasks of its own at the end.
    source: "Table | None" = None
    source_size = 0
    sequence: Sequence[int] = ()  # the tasks, as if they had been added in this order

    def __init__(self) -> None:
        # By call. A call exists once its bound is appended, which is done last.
        self.functions: list[Callable[..., Any]] = []
        self.caller_code: list[CodeType] = []
        self.caller_offset: list[int] = []
        self.operand_bounds = [0]  # call c has operands[bounds[c]:bounds[c + 1]]
        self.layouts: dict[int, Layout] = {}  # only where the arguments aren't just the operands
        self.options: dict[int, Options] = {}
        self.groups: list[Group] = []
        self.extra_tasks = 0  # tasks, less calls

        # By position in `operands`.
        self.operands: list[int] = []  # a task, or ~i for constants[i]
        self.constants: list[Any] = []
        self.marks: dict[int, Access] = {}  # only those that write
        self.keys: dict[int, tuple[Any, ...]] = {}
        self.details: dict[int, At | Reducer] = {}  # a mark's at= or combine=

        # By task.
        self.names: dict[int, str] = {}
        self.named: dict[str, int] = {}
        self.inputs: dict[str, int] = {}
        # Tasks whose value is one of their operands, or a tuple of them. None is an array made by the task.
        self.aliases: dict[int, tuple[int | None, ...]] = {}
        self.borrowed: dict[int, Borrowed] = {}  # by position

        self.plain: dict[int, Any] = {}  # by id, some functions that are known to use nothing but their arguments
        self._holders: Holders | None = None
        self.has_coroutines = False  # whether a task's value may be a coroutine
        self.has_good_order = False  # the tasks were added in an order chosen to save memory, so none is searched for

        # Edges from `edge` and `after=`.
        self.edge_before: list[int] = []
        self.edge_after: list[int] = []
        self.edge_bytes: dict[tuple[int, int], int] = {}
        # Edges through the joins that a file gave. An end is a task, or ~j for join j.
        self.join_edges: tuple[tuple[int, int], ...] = ()

    def __len__(self) -> int:
        return len(self.operand_bounds) - 1 + self.extra_tasks

    @property
    def holders(self) -> Holders:
        if self._holders is None:  # most graphs have none, and some programs make a graph for every few tasks
            self._holders = Holders({}, {}, {})
        return self._holders

    def join_count(self) -> int:
        return -min(map(min, self.join_edges), default=0)

    def call_of(self, task: int) -> int:
        position = bisect_right(self.groups, task, key=attrgetter("first")) if self.groups else 0
        if position == 0:
            return task
        group = self.groups[position - 1]
        return group.call + max(0, task - (group.first + group.size - 1))

    def tasks_of(self, call: int) -> range:
        position = bisect_right(self.groups, call, key=attrgetter("call")) if self.groups else 0
        if position == 0:
            return range(call, call + 1)
        group = self.groups[position - 1]
        if group.call == call:
            return range(group.first, group.first + group.size)
        task = group.first + group.size - 1 + call - group.call
        return range(task, task + 1)

    def positions(self, call: int) -> range:
        return range(self.operand_bounds[call], self.operand_bounds[call + 1])

    def function(self, task: int) -> Callable[..., Any]:
        return self.functions[self.call_of(task)]

    def options_of(self, task: int) -> Options:
        return self.options.get(self.call_of(task), DEFAULTS)

    def name(self, task: int) -> str:
        if task in self.names:
            return self.names[task]
        return self.unused_name(f"{function_name(self.function(task))}#{task}")

    def unused_name(self, name: str) -> str:
        while name in self.named:
            name += "'"
        return name

    def find(self, name: str) -> int | None:
        """The task with this name, given or made up."""
        if name in self.named:
            return self.named[name]
        if "#" not in name:
            return None
        number = name.rpartition("#")[2].rstrip("'")
        if number.isdecimal() and len(number) < 11 and int(number) < len(self) and self.name(int(number)) == name:
            return int(number)
        return None

    def caller(self, task: int) -> str:
        """The file and line that added a task."""
        call = self.call_of(task)
        code, offset = self.caller_code[call], self.caller_offset[call]
        line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
        return f"{code.co_filename}:{line or code.co_firstlineno}"

    def discard_partial_call(self) -> None:
        """Undoes a call that was refused or interrupted half-way."""
        calls, end = len(self.operand_bounds) - 1, self.operand_bounds[-1]
        for position in range(end, len(self.operands) + 1):
            self.marks.pop(position, None)
            self.keys.pop(position, None)
            self.details.pop(position, None)
        constants = sum(operand < 0 for operand in self.operands[end:])
        del self.constants[len(self.constants) - constants :], self.operands[end:]
        del self.functions[calls:], self.caller_code[calls:], self.caller_offset[calls:]
        self.layouts.pop(calls, None)
        self.options.pop(calls, None)


def function_name(fn: Any) -> str:
    fn = getattr(fn, "func", fn) if not hasattr(fn, "__name__") else fn  # functools.partial
    name = getattr(fn, "__name__", None)
    return name.strip("<>") if isinstance(name, str) else type(fn).__name__
