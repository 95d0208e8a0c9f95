"""Whether the iterations of a grid may meet at an element.

Two accesses never meet if their indices lie apart along some axis. They meet only within one iteration if the indices
determine every counter of the grid, as `[i, j]` and `[i * width + j]` do. Where neither can be shown:

| Accesses | Outcome |
| --- | --- |
| Both are `+=` or `-=` | They are atomic. |
| Stores of one value for all iterations, as a flag | They are allowed. |
| Other stores | They are refused if two iterations are seen to meet. If data decides, either iteration may win. |
| Both are in a segment, `for k in range(starts[i], starts[i + 1])` | Segments are taken to lie apart. |
| Anything else | It is refused. |
"""

from collections.abc import Sequence, Set
from typing import Any, Literal, NamedTuple

import numpy as np

from taskgraph.steps.translating.ranges import DIAGONAL, Counter, Range, span


class Touch(NamedTuple):
    position: int
    indices: Sequence[Range]
    kind: Literal["read", "store", "flag", "add"]
    where: str
    pinned: Set[tuple[Counter, int]]  # counters that an `if i == 0` around it has fixed
    certain: bool  # no branch, jump or empty loop can skip it
    flag: Any = None  # the value that it stores


class Race(NamedTuple):
    write: Touch
    other: Touch


def examine(touches: Sequence[Touch], grid: Sequence[Counter]) -> tuple[set[int], Race | None]:
    """The arrays whose sums must be atomic, and a race if there is one."""
    atomic = set()
    for write in (touch for touch in touches if touch.kind != "read"):
        for other in (touch for touch in touches if touch.position == write.position):
            if _apart(write, other) or _in_one_iteration(write, other, grid):
                continue
            kinds = {write.kind, other.kind}
            if kinds == {"add"}:
                atomic.add(write.position)
            elif kinds <= {"store", "flag"}:
                if write is other and write.kind == "store" and all(x.terms is not None for x in write.indices):
                    return atomic, Race(write, other)
                if (kinds != {"flag"} or write.flag != other.flag) and _seen_to_meet(write, other, grid):
                    return atomic, Race(write, other)
            elif not any(a.in_segment and b.in_segment for a, b in zip(write.indices, other.indices, strict=True)):
                return atomic, Race(write, other)
    return atomic, None


def _seen_to_meet(a: Touch, b: Touch, grid: Sequence[Counter]) -> bool:
    if not (a.certain and b.certain) or any(index.samples is None for index in (*a.indices, *b.indices)):
        return False
    count = max(counter.count for counter in grid)
    ours, theirs = (
        np.transpose(np.broadcast_arrays(*(index.samples for index in each.indices), DIAGONAL))[:count].tolist()
        for each in (a, b)
    )
    iterations = {tuple(element): iteration for *element, iteration in ours}
    return any(iterations.get(tuple(element), iteration) != iteration for *element, iteration in theirs)


def _apart(a: Touch, b: Touch) -> bool:
    for x, y in zip(a.indices, b.indices, strict=True):
        if (
            x.bounds
            and y.bounds
            and (0 <= x.bounds[0] <= x.bounds[1] < y.bounds[0] or 0 <= y.bounds[0] <= y.bounds[1] < x.bounds[0])
        ):
            x.guard()
            y.guard()
            return True
    return False


def _in_one_iteration(a: Touch, b: Touch, grid: Sequence[Counter]) -> bool:
    settled = {counter for counter, _ in a.pinned & b.pinned}
    for x, y in zip(a.indices, b.indices, strict=True):
        if x.terms is None or y.terms is None:
            continue
        steps, others = ({k: step for k, step in terms.items() if k.parallel} for terms in (x.terms, y.terms))
        if steps != others:
            continue
        # As with the digits of a number, each step must be larger than all that the smaller ones can add up to.
        ends = [
            end
            for z in (x, y)
            for end in span({k: s for k, s in (z.terms or {}).items() if not k.parallel}, z.constant)
        ]
        reach = max(ends) - min(ends)
        for counter, step in sorted(steps.items(), key=lambda term: (abs(term[1]), term[0].count)):
            if abs(step) <= reach and counter.count > 1:
                break
            reach += abs(step) * (counter.count - 1)
        else:
            settled.update(steps)
            x.guard()
            y.guard()
    return all(counter in settled or counter.count <= 1 for counter in grid)
