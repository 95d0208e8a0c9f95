"""What leaves a full device: the replica whose next use is furthest off (Belady's rule).

Among those with no known use, the ones that the host already has go first, and then the least lately used. Only the
two ends of a long list are looked at: the oldest hold what is finished with, and the newest what a sweep will come
back to last.
"""

import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Reversible
from typing import TypeAlias

from taskgraph.memory.replica import Replica

Moment: TypeAlias = tuple[float, int]  # a run's number, and a task's
NEVER: Moment = (math.inf, 1)
SOME_DAY: Moment = (math.inf, 0)  # for what is resident, and that no run in flight will use

_END = 48


def victims(
    replicas: Reversible[Replica],
    nbytes: int,
    keep: Container[Replica | None],
    next_use: Callable[[Replica], Moment],
    not_before: Moment = (-math.inf, 0),
) -> list[Replica]:
    """Replicas that add up to `nbytes`, or all that can go if those are fewer. A kernel's operands can't, nor can
    those that are next used before `not_before`."""
    ranked: dict[Replica, tuple[Moment, bool, bool]] = {}
    total = unwanted = 0
    for end in (replicas, reversed(replicas)):
        for count, replica in zip(itertools.count(1), _idle(end, keep)):
            if replica in ranked:
                break
            leaving = replica.waiters is not None
            moment = next_use(replica)
            if moment < not_before:
                continue
            ranked[replica] = moment, not replica.dirty, leaving
            total += replica.block.nbytes
            if moment == NEVER and not replica.dirty:
                unwanted += replica.block.nbytes
            if unwanted >= nbytes or (count >= _END and total >= nbytes):
                break
        if unwanted >= nbytes:
            break
    chosen = []
    for replica in sorted(ranked, key=ranked.__getitem__, reverse=True):
        if nbytes <= 0:
            break
        chosen.append(replica)
        nbytes -= replica.block.nbytes
    return chosen


def _idle(replicas: Iterable[Replica], keep: Container[Replica | None]) -> Iterator[Replica]:
    for replica in replicas:
        block = replica.block
        if not block.borrowed and (block.holders == 1 or replica.waiters is not None) and replica not in keep:
            yield replica
