"""The bytes that an array view touches.

A region is a set of addresses and nothing more. Views that touch the same bytes give equal regions, whatever their
dtype, order of axes, direction or broadcasting, and whichever object owns the memory. A region doesn't keep its array
alive: whoever holds one must hold the array too, or the addresses may be given to another.

Both questions err on the safe side: `overlaps` never gives a false no, and `covers` never gives a false yes.
"""

import ctypes
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Steps = tuple[tuple[int, int], ...]  # (stride, count) pairs, largest stride first

_MAX_WORK = 10_000  # for NumPy's solver: about a tenth of a millisecond


def _address_reader() -> Callable[[NDArray[Any]], int]:
    """The public ways to an array's address take a microsecond or more, which is most of the cost of a use.

    NumPy's ABI puts the address straight after the object header, so read it there if a probe agrees.
    """

    def public(array: NDArray[Any]) -> int:
        return int(np.asarray(array).__array_interface__["data"][0])

    if sys.implementation.name != "cpython":
        return public
    words = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
    shift = ctypes.sizeof(ctypes.c_size_t).bit_length() - 1

    def direct(array: NDArray[Any]) -> int:
        return words[id(array) >> shift]  # type: ignore[no-any-return]

    probe = np.empty(4)[1:]
    return direct if direct(probe) == public(probe) else public


address_of = _address_reader()  # the caller makes sure that the argument is an ndarray


class Region(NamedTuple):
    """A run of `run` bytes at `start`, repeated `count` times `stride` bytes apart for each of `steps`."""

    start: int
    end: int  # one past the last byte
    run: int
    steps: Steps

    @staticmethod
    def of(array: NDArray[Any]) -> "Region":
        if not issubclass(type(array), np.ndarray):
            raise TypeError(f"a region needs a NumPy array, not {type(array).__name__}")
        offset, span, run, steps = _layout(array.shape, array.strides, array.itemsize)
        start = address_of(array) + offset if run else 0
        return tuple.__new__(Region, (start, start + span, run, steps))

    @staticmethod
    def at(address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> "Region":
        offset, span, run, steps = _layout(shape, strides, itemsize)
        start = address + offset if run else 0
        return tuple.__new__(Region, (start, start + span, run, steps))

    @property
    def nbytes(self) -> int:
        """The number of bytes touched; an upper bound unless `is_nested`."""
        total = self.run
        for _, count in self.steps:
            total *= count
        return min(total, self.end - self.start)

    @property
    def is_nested(self) -> bool:
        """Whether each stride clears all that lies inside it, so that no byte is reached twice."""
        span = self.run
        for stride, count in reversed(self.steps):
            if stride < span:
                return False
            span += stride * (count - 1)
        return True

    def width(self, modulus: int) -> int:
        """Modulo `modulus`, every byte lies in this many addresses from `start`: for a row stride, the columns."""
        width = self.run
        for stride, count in self.steps:
            width += stride % modulus * (count - 1)
        return width

    def overlaps(self, other: "Region") -> bool:
        """Whether the two share a byte. Symmetric, and exact except that a problem too hard to solve is a yes."""
        start, end, run, steps = self
        other_start, other_end, other_run, other_steps = other
        if start >= other_end or other_start >= end:
            return False
        if not steps and not other_steps:
            return True
        # A region is its own mirror image, so the two meet if the last byte of one is in the sum of both layouts.
        swept = _sum(run, steps, other_run, other_steps)
        if swept is None:
            return _solve(*sorted((self, other)))
        rest = other_end - 1 - start
        for stride, count in swept.steps:
            rest -= stride * min(rest // stride, count - 1)
        return rest < swept.run

    def covers(self, other: "Region") -> bool:
        """Whether every byte of `other` is known to be in this region."""
        if not other.run:
            return True
        if other.start < self.start or other.end > self.end:
            return False
        if not self.steps or self == other:
            return True
        # Write the offsets of `other` in the mixed radix of our strides, and check the largest value of each digit.
        offset, steps = other.start - self.start, list(other.steps)
        for stride, count in self.steps:
            digit, offset = divmod(offset, stride)
            if digit + sum(inner // stride * (n - 1) for inner, n in steps) >= count:
                return False
            steps = [(inner % stride, n) for inner, n in steps]
        return offset + sum(inner * (n - 1) for inner, n in steps) + other.run <= self.run


def _simplest(run: int, steps: Iterable[tuple[int, int]]) -> tuple[int, int, Steps]:
    """The span, run and steps of the same bytes, with steps that continue or repeat a smaller one merged into it."""
    span = run
    merged: list[tuple[int, int]] = []
    for stride, count in sorted(steps):
        span += stride * (count - 1)
        if not merged and stride <= run:
            run += stride * (count - 1)
            continue
        for i, (inner, n) in enumerate(merged):
            if stride % inner == 0 and stride <= inner * n:
                merged[i] = inner, n + stride // inner * (count - 1)
                break
        else:
            merged.append((stride, count))
    return span, run, tuple(reversed(merged))


@lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int, int, Steps]:
    """The offset of the lowest byte from the first element, then the span, run and steps."""
    if not itemsize or 0 in shape:
        return 0, 0, 0, ()
    offset, steps = 0, []
    for stride, count in zip(strides, shape, strict=True):
        if stride and count > 1:
            steps.append((abs(stride), count))
            if stride < 0:
                offset += stride * (count - 1)
    return offset, *_simplest(itemsize, steps)


@lru_cache(maxsize=4096)
def _sum(run: int, steps: Steps, other_run: int, other_steps: Steps) -> Region | None:
    """Every offset in one layout plus every offset in the other; None unless division can test membership."""
    total = Region(0, *_simplest(run + other_run - 1, steps + other_steps))
    return total if total.is_nested else None


def _solve(low: Region, high: Region) -> bool:
    try:
        return bool(np.shares_memory(_phantom(low), _phantom(high), max_work=_MAX_WORK))  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError, ValueError):
        return True


def _phantom(region: Region) -> NDArray[np.uint8]:
    """An array over the region's addresses, for arithmetic only: the memory may be gone."""
    strides, shape = zip(*region.steps, (1, region.run), strict=True)
    interface = {"version": 3, "typestr": "|u1", "data": (region.start, True), "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
