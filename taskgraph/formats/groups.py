"""Folds a graph's repeated tasks into a few dozen groups, so that a graph of any size can be drawn.

Tasks are alike if they call the same function in the same place, under names that differ only in their numbers. Alike
tasks at different depths stay apart while that adds few boxes, since they are usually different stages. If there are
still too many groups, names are ignored, and then the smallest groups are lumped together.
"""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from taskgraph.formats.text import counted
from taskgraph.graph.traversal import topological_order

MOST_GROUPS = 48
MOST_EDGES = 200  # Graphviz takes minutes over a dense graph, and nobody can read it
_NUMBERS = re.compile("[0-9]+")
_MADE_UP = re.compile("#[0-9]+'*$")


class Groups(NamedTuple):
    titles: list[str]
    members: list[list[int]]
    of_task: list[int]
    edges: dict[tuple[int, int], int]  # how many tasks of the second group wait for some task of the first
    edges_left_out: int

    def caption(self) -> str:
        omitted = f"; {self.edges_left_out:,} minor edges left out" if self.edges_left_out else ""
        return f"{counted(len(self.of_task), 'task')} in {counted(len(self.members), 'group')}{omitted}"


def group_tasks(
    names: Sequence[str], functions: Sequence[str], places: Sequence[Hashable], successors: Sequence[Sequence[int]]
) -> Groups:
    """`successors` is by node: the tasks, then the joins. The graph may have cycles."""
    count = len(names)
    order, depths = _levels(successors, count)
    stems = [
        _NUMBERS.sub("*", name) if not _MADE_UP.search(name) else f for name, f in zip(names, functions, strict=True)
    ]
    keys: list[tuple[Hashable, ...]] = list(zip(stems, functions, places, strict=True))
    if len(set(keys)) > MOST_GROUPS:
        keys = list(zip(functions, places, strict=True))
    staged = [(*key, depth) for key, depth in zip(keys, depths, strict=False)]
    if len(set(staged)) <= min(2 * len(set(keys)), MOST_GROUPS):
        keys = staged
    sizes = Counter(keys)
    if len(sizes) > MOST_GROUPS:
        kept = {key for key, _ in sizes.most_common(MOST_GROUPS - 1)}
        keys = [key if key in kept else ("other tasks",) for key in keys]

    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    of_task = [numbers[key] for key in keys]
    members: list[list[int]] = [[] for _ in numbers]
    for task, group in enumerate(of_task):
        members[group].append(task)
    titles = [
        names[tasks[0]] if len(tasks) == 1 else _title(str(key[0])) for key, tasks in zip(numbers, members, strict=True)
    ]

    sources = [0] * len(successors)  # a bit for each group that a node waits for
    for node in order:
        bits = 1 << of_task[node] if node < count else sources[node]
        for after in successors[node]:
            sources[after] |= bits
    edges: Counter[tuple[int, int]] = Counter()
    for (bits, group), tasks in Counter(zip(sources, of_task, strict=False)).items():
        edges.update({(source, group): tasks for source in range(bits.bit_length()) if bits >> source & 1})
    shown = dict(sorted(edges.most_common(MOST_EDGES)))
    return Groups(titles, members, of_task, shown, len(edges) - len(shown))


def _title(stem: str) -> str:
    """Without the numbers at its end: "tile *, *" is "tile"."""
    return stem.rstrip("*_-#:,.()[] ") if stem.rstrip(")] ").endswith("*") and stem[0].isalpha() else stem


def _levels(successors: Sequence[Sequence[int]], tasks: int) -> tuple[list[int], list[int]]:
    """The nodes in order, with any on or behind a cycle last, and the number of tasks on the longest way to each."""
    order, depths = topological_order(successors), [0] * len(successors)
    for node in order:
        depth = depths[node] + (node < tasks)
        for after in successors[node]:
            depths[after] = max(depths[after], depth)
    return order + sorted(set(range(len(successors))).difference(order)), depths
