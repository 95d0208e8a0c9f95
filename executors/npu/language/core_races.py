"""Races between cores. Cores have no order, so none may write bytes of a global array that another reads or writes."""

from collections.abc import Iterable

import numpy as np

from executors.npu.language.faults import SourceLine, fault, where
from executors.npu.language.memory import Array, Memory


class CoreAccesses:
    """The accesses of all the cores to one array, or to several that overlap."""

    def __init__(self) -> None:
        self.accesses: list[
            tuple[int, bool, Array, int, SourceLine, Memory]
        ] = []  # core, whether it wrote, view, offset

    def check(self) -> None:
        if not any(writing for _, writing, *_ in self.accesses):
            return
        runs = [
            (start, start + length, number)
            for number, (_, _, view, offset, _, _) in enumerate(self.accesses)
            for starts, length in [_runs(view, offset)]
            for start in starts
        ]
        furthest: dict[tuple[int, bool], tuple[int, int]] = {}  # of the runs that may reach the next, by core and kind
        for start, end, number in sorted(runs):
            core, writing = key = self.accesses[number][:2]
            furthest = {other: run for other, run in furthest.items() if run[0] > start}
            for (other_core, wrote), (_, other) in furthest.items():
                if other_core != core and (writing or wrote):
                    raise self._race(min(number, other), max(number, other), start)
            furthest[key] = max(furthest.get(key, (0, 0)), (end, number))

    def _race(self, first: int, second: int, byte: int) -> Exception:
        other, wrote, _, _, there, _ = self.accesses[first]
        core, writing, view, _, site, memory = self.accesses[second]
        element = (byte - memory.start) // view.itemsize
        return fault(
            "race between cores",
            f"core {core} {'writes' if writing else 'reads'} element {element:,} of {memory.name}, which "
            f"core {other} {'writes' if wrote else 'reads'} at {where(there)}",
            site,
        )


def overlapping(arrays: Iterable[Array]) -> list[list[Array]]:
    """Dense arrays in groups that share no bytes, each in order of address."""
    groups: list[list[Array]] = []
    reached = 0
    for start, array in sorted(((array.ctypes.data, array) for array in arrays), key=lambda pair: pair[0]):
        if start >= reached:
            groups.append([])
        groups[-1].append(array)
        reached = max(reached, start + array.nbytes)
    return groups


def _runs(view: Array, offset: int) -> tuple[list[int], int]:
    """Where each dense run of a view starts, and the bytes in each."""
    if view.flags.c_contiguous:
        return [offset] * bool(view.size), view.nbytes
    starts = np.array(offset)
    for length, stride in zip(view.shape[:-1], view.strides, strict=False):
        starts = starts[..., None] + np.arange(length) * stride
    return starts.ravel().tolist(), view.shape[-1] * view.itemsize
