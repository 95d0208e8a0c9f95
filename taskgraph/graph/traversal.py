"""Walks over a graph given as lists of successors, for the code that reads, draws or explains graphs."""

from collections.abc import Callable, Sequence


def topological_order(successors: Sequence[Sequence[int]]) -> list[int]:
    """The nodes, each after its predecessors (Kahn's algorithm). Leaves out those on or behind a cycle."""
    waiting = [0] * len(successors)
    for afters in successors:
        for after in afters:
            waiting[after] += 1
    order = [node for node, count in enumerate(waiting) if not count]
    for node in order:
        for after in successors[node]:
            waiting[after] -= 1
            if not waiting[after]:
                order.append(after)
    return order


def cycle_behind(node: int, stuck_predecessor: Callable[[int], int]) -> list[int]:
    """A cycle, in the direction of its edges, found from a node that a topological order left out.

    Every such node has a predecessor that was left out too, so a walk backwards must come round.
    """
    steps: dict[int, int] = {}
    while node not in steps:
        steps[node] = len(steps)
        node = stuck_predecessor(node)
    return list(steps)[steps[node] :][::-1]
