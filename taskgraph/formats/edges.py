"""A graph's edges, each with the reason for it. A plan has the same edges, but doesn't keep their reasons.

Nodes from `len(graph)` on are joins: those of inference or of a file, and one on each side of a group that needs it.
"""

from bisect import bisect_left, bisect_right
from typing import Any, Literal

from taskgraph.graph.graph import Graph
from taskgraph.inference.conflicts import infer
from taskgraph.inference.uses import Uses

Kind = Literal["value", "inferred", "order"]
Edge = tuple[int, int]


class Edges:
    """An edge with several reasons has the first of: value, order, inferred."""

    def __init__(self, graph: Graph) -> None:
        table = self._table = graph._table
        tasks, calls = len(table), len(table.functions)
        self._tasks = tasks
        self._users, self._targets, self._accesses = Uses(table, calls).columns() if table.marks else ([], [], [])
        inferred = infer(self._users, self._targets, self._accesses, tasks)
        self.joins = inferred.joins
        self.kinds: dict[Edge, Kind] = {}
        self._sides: dict[tuple[int, bool], int] = {}  # by a group's call, and whether it is the way in
        self._group_of: dict[int, int] = {}  # the call, by join

        for call in range(calls):
            for position in table.positions(call):
                if (operand := table.operands[position]) >= 0:
                    self.kinds[operand, self.entry(call)] = "value"
        for edge in zip(table.edge_before, table.edge_after, strict=True):
            self.kinds.setdefault(edge, "order")
        for edge in table.join_edges:
            tail, head = (end if end >= 0 else tasks + self.joins + ~end for end in edge)
            self.kinds.setdefault((tail, head), "order")
        self.joins += table.join_count()
        for group in table.groups:
            for edge in zip((group.before + group.first).tolist(), (group.after + group.first).tolist(), strict=True):
                self.kinds.setdefault(edge, "order")
        for before, after in zip(inferred.before, inferred.after, strict=True):
            tail = self._side(table.call_of(before), False) if before < tasks else before
            head = self._side(table.call_of(after), True) if after < tasks else after
            self.kinds.setdefault((tail, head), "inferred")

    def entry(self, call: int) -> int:
        """The node that a call's arguments arrive at."""
        return self._side(call, True)

    def is_entry(self, join: int) -> bool:
        return self._sides.get((self._group_of.get(join, -1), True)) == join

    def _side(self, call: int, entering: bool) -> int:
        tasks = self._table.tasks_of(call)
        if len(tasks) == 1:
            return tasks[0]
        if (call, entering) not in self._sides:
            join = self._sides[call, entering] = self._tasks + self.joins
            self._group_of[join] = call
            self.joins += 1
            for task in tasks:
                self.kinds[(join, task) if entering else (task, join)] = "order" if entering else "inferred"
        return self._sides[call, entering]

    def uses(self, node: int, limit: int) -> list[tuple[Any, int]]:
        """The target and access of a task's or a group's first few uses of data."""
        call = self._table.call_of(node) if node < self._tasks else self._group_of.get(node)
        if call is None:
            return []
        user = self._table.tasks_of(call)[0]
        rows = range(bisect_left(self._users, user), bisect_right(self._users, user))
        return [(self._targets[row], self._accesses[row]) for row in rows[:limit]]

    def between_tasks(self) -> dict[Edge, Kind]:
        """With every path through joins as one edge, of the kind that it starts with."""
        sources: dict[int, list[int]] = {}
        for before, after in self.kinds:
            sources.setdefault(after, []).append(before)
        edges: dict[Edge, Kind] = {}
        for task in range(self._tasks):
            nodes, seen = [task], set()
            for node in nodes:
                for source in sources.get(node, ()):
                    if source < self._tasks:
                        if self.kinds[source, node] == "value" or (source, task) not in edges:
                            edges[source, task] = self.kinds[source, node]
                    elif source not in seen:
                        seen.add(source)
                        nodes.append(source)
        return edges
