"""DMA by descriptors, which point only at dense host memory on a 64-byte boundary.

Any other host array goes through a bounce buffer that is so aligned, at the price of a copy on the host.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

ALIGNMENT = 64
DESCRIPTOR_BYTES = 1 << 20  # the most that one descriptor moves
BOUNCE_BYTES_PER_SECOND = 10e9


@dataclass
class Counters:
    """What a card has done since it was made."""

    descriptors: int = 0
    bounces: int = 0  # copies that went through a bounce buffer
    bounced_bytes: int = 0
    interrupts: int = 0
    polls: int = 0  # looks at the card's status, in polling mode
    loads: int = 0  # of bitstreams


def aligned_empty(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Like `np.empty`, but the card's DMA can reach it directly."""
    raw = np.empty(np.dtype(dtype).itemsize * math.prod(np.atleast_1d(shape).tolist()) + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


def is_reachable(array: NDArray[Any]) -> bool:
    return not array.nbytes or (array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0)


def to_card(card: NDArray[Any], host: NDArray[Any]) -> None:
    if not is_reachable(host):
        bounce = aligned_empty(host.shape, host.dtype)
        np.copyto(bounce, host)
        host = bounce
    np.copyto(card, host)


def from_card(host: NDArray[Any], card: NDArray[Any]) -> None:
    if not is_reachable(host):
        bounce = aligned_empty(host.shape, host.dtype)
        np.copyto(bounce, card)
        card = bounce
    np.copyto(host, card)
