"""Finds the kernels that treat a `tg.Out` argument as if it kept its contents.

On the CPU it happens to. A device is never sent them, so the same kernel would give garbage there. This looks for the
usual mistakes, and proves nothing: an output that is written at indices from data is taken to be written whole.
"""

import math
from collections.abc import Sequence

from taskgraph.steps.programs import Shape
from taskgraph.steps.translating.races import Touch


def misuse(touches: Sequence[Touch], shape: Shape) -> tuple[Touch | None, str] | None:
    """Given one output's accesses, in the order of the source: the access at fault, and what is wrong."""
    if 0 in shape:
        return None
    for touch in touches:
        if touch.kind in ("store", "flag"):
            break
        if touch.kind == "add" or touch.certain:
            return touch, "is read before it is written"
    stores = [touch for touch in touches if touch.kind in ("store", "flag")]
    if not stores:
        return None, "is never written"
    is_optional = len(stores) == 1 and _is_linear(stores[0]) and not (stores[0].certain or stores[0].pinned)
    if is_optional or sum(map(_most_elements, stores)) < math.prod(shape) or _misses_an_edge(stores, shape):
        return stores[0], "may be written only in part"
    return None


def _is_linear(store: Touch) -> bool:
    return all(index.terms is not None for index in store.indices)


def _most_elements(store: Touch) -> float:
    counters = {counter for index in store.indices for counter in index.terms or ()}
    return math.prod(counter.count for counter in counters) if _is_linear(store) else math.inf


def _misses_an_edge(stores: Sequence[Touch], shape: Shape) -> bool:
    for axis, length in enumerate(shape):
        bounds = [store.indices[axis].bounds or (0, length - 1) for store in stores]
        if min(low for low, _ in bounds) > 0 or max(high for _, high in bounds) < length - 1:
            return True
    return False
