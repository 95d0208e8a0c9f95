"""Decides whether a plan's tasks should start in an order that saves memory, instead of the workers' usual order.

The usual order costs least, follows the order of adding, and keeps few values alive in most graphs. So it is simulated
beside the orders from `core.frugal`, counting live values, and one of those is kept only if its peak is clearly lower.

The values' sizes are unknown, and differ: `sum(dot(a, b) for a, b in pairs)` keeps as many small products in one order
as large arrays in the other. Values at one depth in the graph tend to be alike, so each depth's peak is compared too.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from ctypes import addressof
from typing import Any

import numpy as np

from taskgraph.core import frugal
from taskgraph.core.frugal import LEVELS
from taskgraph.planning.plan import Plan

_FEW = 2  # needless live values at one depth
_HALO = 4  # consumers of a value, from which the graph may be a grid
_ZERO = array("i", [0])

Arrays = dict[str, "array[Any]"]


def frugal_places(plan: Plan) -> "array[int] | None":
    """Each node's place in the order, or None if the usual order will do."""
    size, best = plan.size, None
    shared = _zeros(size, "depths", "stack", "sequence")
    usual = _counts(plan)
    spare_at_a_level, lowest = _call(plan, frugal.follow_usual_order, shared | usual), usual["peaks"]
    # A search costs a fifth as much as running empty tasks. Skip it where the live values are spread thinly over the
    # depths, and are no more than a front across a square grid would be.
    depths_in_a_level = 1 + (int(np.frombuffer(shared["depths"], np.int32).max()) // LEVELS if size > LEVELS else 0)
    spare = lowest[LEVELS] - usual["gathered"][LEVELS]
    if spare_at_a_level <= _FEW * depths_in_a_level and spare <= 2 * math.isqrt(size):
        return None
    shared |= _zeros(size, "deepest", "heap", "next_predecessor")
    shared["predecessors"], shared["costs"] = _ZERO * plan.successor_bounds[-1], array("d", [0]) * size
    _call(plan, frugal.survey, shared)
    sinks = np.flatnonzero(np.diff(plan.successor_bounds) == 0).astype(np.int32)
    shared["sinks"] = array("i", sinks[np.asarray(shared["costs"])[sinks].argsort(kind="stable")].tobytes())

    for oldest_first in (False, True) if np.asarray(plan.consumers).max() >= _HALO else (False,):
        own = _zeros(size, "places", "successors_taken")
        own |= {name: shared[name][:] for name in ("costs", "next_predecessor")}
        own |= _counts(plan)
        if _call(plan, frugal.find_order, shared | own, oldest_first) and _is_better(
            own["peaks"], lowest, best is None
        ):
            best, lowest = own["places"], own["peaks"]
    return best


def _zeros(size: int, *names: str) -> Arrays:
    return {name: _ZERO * size for name in names}  # noqa: C420  (fromkeys would give them all one array)


def _call(plan: Plan, function: Callable[[int], Any], arrays: Arrays, oldest_first: bool = False) -> Any:
    addresses = {name: column.buffer_info()[0] for name, column in arrays.items()}
    trial = frugal.Trial.C(addressof(plan.links), plan.task_count, oldest_first=oldest_first, **addresses)
    return function(addressof(trial))


def _counts(plan: Plan) -> Arrays:
    """Fresh counters for one simulated order."""
    return _zeros(LEVELS + 1, "live", "peaks", "gathered") | {"waiting": plan.in_degrees[:], "uses": plan.consumers[:]}


def _is_better(peaks: Sequence[int], others: Sequence[int], clearly: bool) -> bool:
    gains = list(map(_is_clearly_less if clearly else int.__lt__, peaks, others))
    return gains[LEVELS] or (any(gains) and not any(map(_is_clearly_less, others, peaks)))


def _is_clearly_less(peak: int, other: int) -> bool:
    return 3 * peak + 2 < 2 * other
