"""Turns views of one buffer into axis-aligned boxes, which are quick to compare in bulk.

A view knows its address and strides, but not the shape of the array that it was cut from. That shape is guessed from
the views' commonest strides, which serve as the *radices* of a mixed-radix address. With the radix 800 (a row of 100
float64), `a[2:4, 10:20]` is the box of bytes 80 to 160 in rows 2 to 4. A view that doesn't fit the guess gets a larger
box, marked as not exact, and the caller tests its overlaps one by one.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.graph.regions import Region

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Boxes(NamedTuple):
    low: Ints  # (axes, boxes)
    high: Ints  # exclusive
    exact: Flags  # False where the box only encloses the data
    shape: Ints  # a small number, equal for boxes that are best grouped together


def enclose(regions: Sequence[Region]) -> Boxes:
    """Boxes around regions of one buffer, in the array shape that their commonest strides suggest."""
    layouts: dict[object, int] = {}
    shape = np.array([layouts.setdefault(region[2:], len(layouts)) for region in regions])
    _, firsts, counts = np.unique(shape, return_index=True, return_counts=True)
    samples = [regions[i] for i in firsts.tolist()]
    base = min(region.start for region in regions)
    start = np.array([region.start - base for region in regions])
    radices = _radices(samples, counts.tolist())
    best = _in_radices(radices, start, samples, shape)
    for radix in radices[::-1]:
        if best.exact.all():
            break
        # A few strided views mustn't cost many plain ones their exactness.
        fewer = [other for other in radices if other != radix]
        boxes = _in_radices(fewer, start, samples, shape)
        if boxes.exact.sum() > best.exact.sum():
            best, radices = boxes, fewer
    return best


def _in_radices(radices: list[int], start: Ints, samples: list[Region], shape: Ints) -> Boxes:
    """`samples[shape[i]]` has the layout of the region at `start[i]`."""
    low, high, unit = [], [], 1
    for modulus in radices:
        width = np.array([min(sample.width(modulus), modulus + 1) for sample in samples])[shape]
        start = start - _seam(start, width, unit, modulus)
        first = start % modulus
        fits = first + width <= modulus
        low.append(np.where(fits, first // unit, 0))
        high.append(np.where(fits, (first + width - 1) // unit + 1, modulus // unit))
        unit = modulus
    span = np.array([sample.end - sample.start for sample in samples])[shape]
    lows, highs = np.array([*low, start // unit]), np.array([*high, (start + span - 1) // unit + 1])
    nbytes = np.array([sample.nbytes if sample.is_nested else -1 for sample in samples])[shape]
    return Boxes(lows, highs, (highs - lows).prod(axis=0) == nbytes, shape)


def _radices(samples: list[Region], counts: list[int]) -> list[int]:
    """Common strides that each divide the next."""
    votes: Counter[int] = Counter()
    for sample, count in zip(samples, counts, strict=True):
        for stride, _ in sample.steps:
            votes[stride] += count
    chosen: list[int] = []
    for stride, count in votes.most_common(8):
        if count * 16 >= max(votes.values()) and all(stride % other == 0 or other % stride == 0 for other in chosen):
            chosen.append(stride)
    return sorted(chosen)


def _seam(start: Ints, width: Ints, unit: int, modulus: int) -> int:
    """Where rows most likely begin, since views don't say: the multiple of `unit` that cuts the fewest of them."""
    narrow = width <= modulus
    first = start[narrow] % modulus
    if not len(first):
        return 0
    last = np.sort(first + width[narrow])
    first.sort()
    seams = first // unit * unit
    cut = first.searchsorted(seams) - last.searchsorted(seams, "right") - last.searchsorted(seams + modulus, "right")
    return int(seams[cut.argmin()])
