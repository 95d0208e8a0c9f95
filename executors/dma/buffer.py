"""A simulated device's memory. It starts out poisoned, so a missing copy gives a wrong answer, not a lucky one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.device import DeviceArray, DeviceError, Patch

POISON = 0xFF  # NaN as any float, -1 as any signed integer


class Buffer:
    __slots__ = ("data", "lost", "untouched")

    def __init__(self, nbytes: int) -> None:
        self.data = np.empty(nbytes, np.uint8)
        self.lost = False  # the device was reconfigured under it
        self.untouched = True  # the first engine to use it does the poisoning, which would hold up the coordinator


def contents(array: DeviceArray, overwriting: bool = False) -> NDArray[Any]:
    """The device memory behind `array`. `overwriting` promises that the caller fills all of it."""
    buffer: Buffer = array.buffer
    if buffer.lost:
        raise DeviceError("this buffer was lost when the device loaded another bitstream")
    if buffer.untouched:
        buffer.data[array.nbytes if overwriting else 0 :] = POISON
        buffer.untouched = False
    return np.ndarray(array.shape, array.dtype, buffer.data)


def box_contents(patch: Patch, box: tuple[int, int, int]) -> NDArray[np.uint8]:
    """The bytes of a box of (width, rows, slices). Raises `ValueError` if it doesn't lie within the buffer."""
    memory = contents(DeviceArray(patch.buffer, patch.buffer.data.shape, np.dtype(np.uint8)))
    return np.ndarray(box[::-1], np.uint8, memory, patch.offset, (patch.slice_pitch, patch.row_pitch, 1))
