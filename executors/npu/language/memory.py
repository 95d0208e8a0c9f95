"""Blocks of memory, and the record of who touched them.

Within a core, two pipes may touch the same bytes, one of them writing, only if a flag or a queue orders them. The
check goes by that order and not by the modelled times, so a race is reported even if the result came out right.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from executors.npu.language.faults import KernelError, SourceLine, fault, where
from executors.npu.language.pipes import NAMES, SCALAR, Clock

if TYPE_CHECKING:
    from executors.npu.language.core_races import CoreAccesses

Array: TypeAlias = NDArray[Any]
PastAccess: TypeAlias = tuple[int, Array, SourceLine]  # the instruction's number on its pipe, and what it touched

GLOBAL = "global memory"
_LOOK_BACK = 16  # an instruction further back on the same pipe has completed anyway


class Memory:
    """A local buffer, or one global array, as one core sees it."""

    __slots__ = ("core_accesses", "data", "name", "reads", "space", "start", "writes")

    def __init__(self, name: str, space: str, data: Array, core_accesses: "CoreAccesses | None" = None) -> None:
        self.name = name
        self.space = space
        self.data = data
        self.core_accesses = core_accesses
        self.start = 0  # bytes after the start of the first array that it overlaps
        self.reads: dict[int, list[PastAccess]] = {}
        self.writes: dict[int, list[PastAccess]] = {}

    def join(self, first: "Memory") -> None:
        """Shares the records of an array that it overlaps, and that starts no later."""
        self.start = self.data.ctypes.data - first.data.ctypes.data
        self.reads, self.writes = first.reads, first.writes

    def check(self, pipe: int, clock: Clock, view: Array, writing: bool, site: SourceLine, issued: int) -> int:
        """Raises if the access races. Returns the number of the last instruction on `pipe` that wrote any of it.

        `issued` counts the stretches of scalar work before a write was issued: their loads are over.
        """
        producer = 0
        for other, touches in self.writes.items():
            known = clock[other]
            if touches[-1][0] <= known:
                continue
            if other == pipe:
                touch = _overlapping(touches[-_LOOK_BACK:], known, view) if pipe else None
                producer = touch[0] if touch else 0
            elif touch := _overlapping(touches, known, view):
                raise self._race(pipe, "uses" if writing else "reads", other, "write", touch, site)
        if writing:
            for other, touches in self.reads.items():
                known = max(clock[other], issued) if other == SCALAR else clock[other]
                if other != pipe and (touch := _overlapping(touches, known, view)):
                    raise self._race(pipe, "overwrites", other, "read", touch, site)
        return producer

    def _race(self, pipe: int, verb: str, other: int, noun: str, touch: PastAccess, site: SourceLine) -> KernelError:
        return fault(
            "missing wait",
            f"{NAMES[pipe]} {verb} {self.name} with no wait for the {noun} by {NAMES[other]} at {where(touch[2])}. "
            f"Pass it through a queue, or use set_flag and wait_flag from {NAMES[other]} to {NAMES[pipe]}",
            site,
        )


def _overlapping(touches: list[PastAccess], known: int, view: Array) -> PastAccess | None:
    for touch in reversed(touches):
        if touch[0] <= known:
            break
        if touch[1] is view or np.shares_memory(touch[1], view):
            return touch
    return None
