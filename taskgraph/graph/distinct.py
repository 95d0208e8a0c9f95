"""Looking at each object once, however many tasks use it, with no Python code for each use."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

IN_BULK_FROM = 200  # for fewer, NumPy's fixed costs outweigh its speed


def distinct(objects: Sequence[Any]) -> tuple[list[Any], NDArray[np.intp]]:
    """The different objects, by identity and in order of first use, and the place among them of each one given."""
    if len(objects) < IN_BULK_FROM:
        places: dict[int, int] = {}
        numbers = [places.setdefault(id(each), len(places)) for each in objects]
        return list({id(each): each for each in objects}.values()), np.array(numbers, np.intp)
    held = np.fromiter(objects, object, len(objects))
    addresses = np.frombuffer(held.tobytes(), np.intp)
    order = addresses.argsort()
    in_order = addresses[order]
    is_new = np.concatenate(([True], in_order[1:] != in_order[:-1]))
    first_uses = np.minimum.reduceat(order, np.flatnonzero(is_new))
    by_first_use = first_uses.argsort()
    result = np.empty(len(objects), np.intp)
    result[order] = by_first_use.argsort()[is_new.cumsum() - 1]
    return held[first_uses[by_first_use]].tolist(), result
