"""Telling whether a task changed a datum, and whether it overwrote all of an array. Arrays are compared as bytes."""

import dataclasses
import math
from collections import deque
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

# How often an array that was wholly written may be reported, because its elements equal the poison by chance.
_FALSE_ALARMS = 1e-5
_UNWRITTEN = object()
_NANS = {2: 0x7EA5, 4: 0x7FC5_A5A5, 8: 0x7FFA_5A5A_5A5A_5A5A}  # quiet, with a payload that no arithmetic makes


def cells(array: NDArray[Any]) -> NDArray[Any]:
    """A view in which elements are equal only if their bytes are."""
    array = np.asarray(array)
    if array.dtype.hasobject:
        return array
    size = array.itemsize
    return array.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def snapshot(datum: Any) -> Any:
    """What `has_changed` compares. None for an object that may change by right, as a lock or a cache does."""
    if isinstance(datum, np.ndarray):
        return cells(datum).copy() if datum.nbytes and datum.flags.writeable else None
    if isinstance(datum, SimpleNamespace) or (dataclasses.is_dataclass(datum) and not isinstance(datum, type)):
        names = vars(datum) if isinstance(datum, SimpleNamespace) else [f.name for f in dataclasses.fields(datum)]
        return [getattr(datum, name, None) for name in names]
    if isinstance(datum, dict):
        return [*dict.keys(datum), *dict.values(datum)]
    return list(datum) if isinstance(datum, list | set | deque) else None


def has_changed(datum: Any, before: Any) -> bool:
    if isinstance(datum, np.ndarray):
        if not datum.dtype.hasobject:
            return not np.array_equal(cells(datum), before)
        return datum.dtype.names is None and _differ(list(datum.flat), list(before.flat))
    return _differ(snapshot(datum), before)


def _differ(now: list[Any], before: list[Any]) -> bool:
    return len(now) != len(before) or any(a is not b for a, b in zip(now, before, strict=True))


class Poison:
    """Fills an array with what a task is unlikely to write, so that the elements it skips can be found."""

    def __init__(self, array: NDArray[Any], rng: np.random.Generator) -> None:
        self._cells = cells(array)
        self._original = self._cells.copy()
        kind, size = array.dtype.kind, array.itemsize
        self._chance = 0.0  # that an element which was written equals its poison
        if kind == "O":
            self._poison: Any = np.array(_UNWRITTEN, object)
        elif kind == "b":
            self._poison = np.uint8(0xA5)
        elif kind == "f" and size in _NANS and array.dtype.isnative:
            self._poison = self._cells.dtype.type(_NANS[size])
        elif kind == "c" and size // 2 in _NANS and array.dtype.isnative:
            self._poison = np.full(2, _NANS[size // 2], f"u{size // 2}").view(self._cells.dtype)[0]
        else:
            self._poison = np.frombuffer(rng.bytes(array.nbytes), self._cells.dtype).reshape(array.shape)
            self._chance = 256.0**-size
        self._cells[...] = self._poison

    @staticmethod
    def suits(array: NDArray[Any]) -> bool:
        # Random bytes aren't valid text or pointers, and a view of some fields also spans the others.
        plain = array.dtype.kind in "biufcmMSO" and not isinstance(array, np.ma.MaskedArray)
        return plain and array.nbytes > 0 and array.flags.writeable

    def unwritten(self) -> NDArray[np.bool_] | None:
        """A mask of the elements that still hold the poison, unless chance explains them."""
        if self._cells.dtype.hasobject:
            mask = np.array([cell is _UNWRITTEN for cell in self._cells.flat]).reshape(self._cells.shape)
        else:
            mask = np.asarray(self._cells == self._poison)
        count = int(np.count_nonzero(mask))
        return mask if count and not (self._is_likely(count) and self._is_likely_to_cluster(mask)) else None

    def restore(self, mask: NDArray[np.bool_]) -> None:
        np.copyto(self._cells, self._original, where=mask)

    def _is_likely(self, count: int) -> bool:
        """By the Chernoff bound on the number of chance matches."""
        mean = self._chance * self._cells.size
        return mean > 0 and (count <= mean or count - mean + count * math.log(mean / count) > math.log(_FALSE_ALARMS))

    def _is_likely_to_cluster(self, mask: NDArray[np.bool_]) -> bool:
        """A skipped tail, row or column is too few bytes to show in the count, but its elements are neighbours."""
        needed = math.ceil(math.log(_FALSE_ALARMS / (mask.size * max(mask.ndim, 1))) / math.log(self._chance))
        for axis, length in enumerate(mask.shape):
            if length >= needed and np.lib.stride_tricks.sliding_window_view(mask, needed, axis).all(-1).any():
                return False
        return True
