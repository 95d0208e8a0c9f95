"""A simulated device's memory. It starts out poisoned, so a missing copy gives a wrong answer, not a lucky one."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.device import DeviceArray, DeviceError, Patch

POISON = 0xFF  # NaN as any float, -1 as any signed integer


class Buffer:
    __slots__ = ("data", "lost", "untouched")

    def __init__(self, nbytes: int) -> None:
        self.data = np.empty(nbytes, np.uint8)
        self.lost = False  # the device was reconfigured under it
        self.untouched = True  # poisoning is left to the first engine, since it would hold up the coordinator


class Window(NamedTuple):
    """A part of a buffer."""

    buffer: Buffer
    offset: int
    nbytes: int


def contents(array: DeviceArray, overwriting: bool = False) -> NDArray[Any]:
    """The device memory behind `array`. `overwriting` promises that the caller fills all of it."""
    buffer = array.buffer
    if type(buffer) is Window:
        return np.ndarray(array.shape, array.dtype, _memory(buffer.buffer)[buffer.offset :][: buffer.nbytes])
    return np.ndarray(array.shape, array.dtype, _memory(buffer, array.nbytes if overwriting else 0))


def box_contents(patch: Patch, box: tuple[int, int, int]) -> NDArray[np.uint8]:
    """The bytes of a box of (width, rows, slices). Raises `ValueError` if it doesn't lie within the buffer."""
    strides = patch.slice_pitch, patch.row_pitch, 1
    return np.ndarray(box[::-1], np.uint8, _memory(patch.buffer), patch.offset, strides)


def _memory(buffer: Buffer, overwritten: int = 0) -> NDArray[np.uint8]:
    if buffer.lost:
        raise DeviceError("this buffer was lost when the device loaded another bitstream")
    if buffer.untouched:
        buffer.data[overwritten:] = POISON
        buffer.untouched = False
    return buffer.data
