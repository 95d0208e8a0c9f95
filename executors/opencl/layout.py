"""Host arrays and device patches, in the terms that OpenCL's rectangular copies take."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.device import Patch

_NARROWEST_ROW = 64  # bytes; drivers copy row by row, so NumPy gathers narrower ones faster


class Offset(NamedTuple):
    """A place in a buffer where no sub-buffer may start. Copies take it in place of a buffer."""

    buffer: Any
    offset: int


def located(buffer: Any) -> tuple[Any, int]:
    return buffer if type(buffer) is Offset else (buffer, 0)


class Rectangle(NamedTuple):
    box: tuple[int, int, int]  # bytes in a row, rows, slices
    pitches: tuple[int, int]  # of a row and a slice, on the host

    @property
    def extent(self) -> int:
        """The bytes from its first to its last."""
        width, rows, slices = self.box
        return (slices - 1) * self.pitches[1] + (rows - 1) * self.pitches[0] + width


def rectangle(array: NDArray[Any]) -> Rectangle | None:
    """How one rectangular copy reaches a tile's elements in C order, or None if none does, or not well."""
    runs = [(array.itemsize, 1)]  # (length, stride), fastest first, with axes that continue each other merged
    for length, stride in zip(array.shape[::-1], array.strides[::-1], strict=True):
        if stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * length, runs[-1][1]
        elif length != 1:
            runs.append((length, stride))
    if not array.size or len(runs) not in (2, 3):
        return None
    (width, _), (rows, row_pitch), *outer = runs
    slices, slice_pitch = outer[0] if outer else (1, rows * row_pitch)
    if not _NARROWEST_ROW <= width <= row_pitch or slice_pitch < rows * row_pitch or slice_pitch % row_pitch:
        return None
    return Rectangle((width, rows, slices), (row_pitch, slice_pitch))


def place(patch: Patch, box: tuple[int, int, int]) -> tuple[tuple[int, int, int], tuple[int, int]]:
    """A patch's origin and pitches. Some drivers check bounds axis by axis, so the offset is spread over the axes."""
    slice_pitch = patch.slice_pitch if box[2] > 1 else 0  # 0: the driver works it out
    z, rest = divmod(patch.offset, slice_pitch) if slice_pitch else (0, patch.offset)
    y, x = divmod(rest, patch.row_pitch)
    return (x, y, z), (patch.row_pitch, slice_pitch)


def is_dense(patch: Patch, box: tuple[int, int, int]) -> bool:
    width, rows, slices = box
    return (rows == 1 or patch.row_pitch == width) and (slices == 1 or patch.slice_pitch == width * rows)


def address_of(array: NDArray[Any]) -> int:
    return array.ctypes.data


def bytes_at(address: int, nbytes: int) -> NDArray[np.uint8]:
    """Memory as pyopencl wants it, flat and writable. The result doesn't keep the memory alive."""
    return np.asarray(_Memory(address, nbytes))


class _Memory:
    __slots__ = ("__array_interface__",)

    def __init__(self, address: int, nbytes: int) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": (nbytes,), "typestr": "|u1"}
