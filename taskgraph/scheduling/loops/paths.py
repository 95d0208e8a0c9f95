"""Longest paths. These loops call nothing, so a runtime can run them uncompiled, on lists, and never wait for numba."""

import math
from typing import Any

from taskgraph.scheduling.loops.jit import loop


def longest(order: Any, sources: Any, targets: Any, delays: Any, weights: Any, lengths: Any) -> None:
    """`lengths` starts as `weights`. `order` lists the edges, each after all those that lead to its source."""
    for edge in order:
        target = targets[edge]
        lengths[target] = max(lengths[target], lengths[sources[edge]] + delays[edge] + weights[target])


def look_ahead(order: Any, before: Any, after: Any, nbytes: Any, links: Any, costs: Any, ahead: Any) -> None:
    """The least time from each task's end on each device to the end of the graph, if no lane were ever busy.

    `order` lists the edges from the end backwards. A copy costs the leaving of one device and the entering of another,
    and each row of `links` is (seconds to leave, the same per byte, seconds to enter, the same per byte).
    """
    for edge in order:
        mine, theirs, cost, size = ahead[before[edge]], ahead[after[edge]], costs[after[edge]], nbytes[edge]
        elsewhere = math.inf
        for device in range(len(links)):
            enter = links[device][2] + size * links[device][3] if size else 0.0
            elsewhere = min(elsewhere, enter + cost[device] + theirs[device])
        for device in range(len(links)):
            leave = links[device][0] + size * links[device][1] if size else 0.0
            mine[device] = max(mine[device], min(cost[device] + theirs[device], leave + elsewhere))


compiled_longest = loop(longest)
compiled_look_ahead = loop(look_ahead)
