"""All the tasks of a run as one graph, with each continuation spliced in behind the task that returned it.

    before ─▶ task ─▶ after        becomes        before ─▶ task ─▶ (its graph) ─▶ join ─▶ after

Tasks are numbered through the graphs in turn. Joins, which only collect edges, come after all the tasks.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from taskgraph.graph.table import function_name, given
from taskgraph.graph.traversal import topological_order

if TYPE_CHECKING:
    from taskgraph.planning.plan import Plan


class GraphRecord(NamedTuple):
    """One graph of a run. Tasks have the plan's numbers, except `spawner`."""

    plan: Plan
    states: Sequence[str] | None = None  # None if all are "done"
    spawner: int = -1  # the task of the run that continued as this graph
    python: Container[int] = ()  # the tasks that start with the GIL
    retries: Mapping[int, int] = {}
    errors: Mapping[int, str] = {}


class Tasks:
    """Lists are by task, unless they say otherwise."""

    def __init__(self, graphs: Sequence[GraphRecord]) -> None:
        self._graphs = graphs
        *self._firsts, self.count = accumulate((graph.plan.task_count for graph in graphs), initial=0)
        self.states: list[str] = []
        self.retries: dict[int, int] = {}
        self.errors: dict[int, str] = {}
        for first, graph in zip(self._firsts, graphs, strict=True):
            self.states += ["done"] * graph.plan.task_count if graph.states is None else graph.states
            self.retries.update({first + task: count for task, count in graph.retries.items()})
            self.errors.update({first + task: text for task, text in graph.errors.items()})

    @cached_property
    def names(self) -> list[str]:
        return [graph.plan.name(task) for graph in self._graphs for task in range(graph.plan.task_count)]

    @cached_property
    def functions(self) -> list[str]:
        """The name of what each task calls; "input" for an input."""
        names: list[str] = []
        for graph in self._graphs:
            plan = graph.plan
            by_call = ["input" if fn is given else function_name(fn) for fn in plan.table.functions[: plan.call_count]]
            names += [by_call[call] for call in plan.call_of[: plan.task_count]]
        return names

    @cached_property
    def inputs(self) -> set[int]:
        return set(self._graphs[0].plan.inputs.values()) if self._graphs else set()

    @cached_property
    def python(self) -> list[bool]:
        return [task in graph.python for graph in self._graphs for task in range(graph.plan.task_count)]

    @cached_property
    def contending(self) -> set[int]:
        """The tasks that also wait for resources, or for their turn to accumulate."""
        found: set[int] = set()
        for first, graph in zip(self._firsts, self._graphs, strict=True):
            plan = graph.plan
            needy = (call for call, options in plan.call_options().items() if options.needs is not None)
            for call in (*needy, *plan.locks):
                found.update(first + task for task in plan.table.tasks_of(call))
        return found

    @cached_property
    def successors(self) -> list[list[int]]:
        """By node: the tasks, then the joins."""
        successors: list[list[int]] = [[] for _ in range(self.count)]
        for first, graph in zip(self._firsts, self._graphs, strict=True):
            plan = graph.plan
            joins = plan.size - plan.task_count
            nodes = [*range(first, first + plan.task_count), *range(len(successors), len(successors) + joins)]
            successors += ([] for _ in range(joins))
            for local, node in enumerate(nodes):
                successors[node] = [nodes[after] for after in dict.fromkeys(plan.successors(local))]
            if graph.spawner >= 0:  # its own graph came earlier, so its edges are all there
                exit_join = len(successors)
                successors.append(successors[graph.spawner])
                successors[graph.spawner] = [node for local, node in enumerate(nodes) if not plan.in_degrees[local]]
                for node in nodes:
                    successors[node] = successors[node] or [exit_join]
        return successors

    @cached_property
    def order(self) -> list[int]:
        """Every node, each after its predecessors."""
        return topological_order(self.successors)
