"""What the built-in kernels share: tiling, and the steps of copy in, compute, copy out."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from executors.npu import language as npu
from executors.npu.chips import Chip

T = TypeVar("T")

FLOAT32 = np.dtype(np.float32)
FLOATS = frozenset({np.dtype(np.float16), FLOAT32})
GRAIN = 16  # this many elements fill whole 32-byte blocks in either dtype
LEAST_BUFFER = 16 << 10  # bytes of unified buffer that the tilings count on
MAX_SMALL_TILES = 256  # more pieces than this, each under a thousand elements, would take too long to simulate


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def grains(count: int) -> int:
    """`count`, rounded up to a multiple of `GRAIN`."""
    return ceil_div(count, GRAIN) * GRAIN


def tile_length(chip: Chip, size: int, bytes_per_element: int, spare: int = 0) -> int:
    """Elements in a tile: equal tiles for all the cores, unless those would be too short to copy efficiently."""
    most = (chip.unified_buffer - spare) // bytes_per_element // 256 * 256
    tiles = ceil_div(size, most * chip.vector_cores) * chip.vector_cores
    return min(most, max(4096, ceil_div(size, tiles * 256) * 256))


@functools.lru_cache(maxsize=16)  # every core asks
def pieces(length: int, step: int) -> tuple[slice, ...]:
    return tuple(slice(start, min(start + step, length)) for start in range(0, length, step))


def width(piece: slice) -> int:
    return int(piece.stop - piece.start)


def own_tiles(tiles: Iterable[T]) -> Iterator[T]:
    """The tiles that fall to this core: every `block_dim`-th, from `block_idx`."""
    return itertools.islice(tiles, npu.block_idx(), None, npu.block_dim())


def laid_out(tensor: npu.LocalTensor, shape: tuple[int, ...]) -> npu.LocalTensor:
    """The start of a buffer in this shape, with each row starting a block."""
    columns = shape[-1]
    if len(shape) == 1 or columns % GRAIN == 0:
        return tensor.reshape(*shape)
    return tensor.reshape(*shape[:-1], grains(columns))[tuple(map(slice, shape))]


class CopyIn:
    """Brings tiles into the unified buffer, and converts them to the dtype that the kernel works in."""

    def __init__(self, dtype: np.dtype[Any], work: np.dtype[Any], length: int) -> None:
        self.queue = npu.TQue(npu.Position.VECIN, 2, length * dtype.itemsize)
        self._converted = None if dtype == work else scratch(work, length)

    @staticmethod
    def bytes_per_element(dtype: np.dtype[Any], work: np.dtype[Any]) -> int:
        return 2 * dtype.itemsize + (0 if dtype == work else work.itemsize)

    def fetch(self, source: npu.GlobalTensor) -> npu.LocalTensor:
        tile = laid_out(self.queue.alloc_tensor(source.dtype), source.shape)
        npu.data_copy_pad(tile, source)
        return self.hand_over(tile)

    def hand_over(self, tile: npu.LocalTensor) -> npu.LocalTensor:
        self.queue.enque(tile)
        self._held = tile = self.queue.deque()
        if self._converted is None:
            return tile
        converted = laid_out(self._converted, tile.shape)
        npu.cast(converted, tile)
        return converted

    def release(self) -> None:
        self.queue.free_tensor(self._held)


class CopyOut:
    """The reverse of a `CopyIn`."""

    def __init__(self, dtype: np.dtype[Any], work: np.dtype[Any], length: int) -> None:
        self._queue = npu.TQue(npu.Position.VECOUT, 2, length * dtype.itemsize)
        self._unconverted = None if dtype == work else scratch(work, length)

    def begin(self, target: npu.GlobalTensor) -> npu.LocalTensor:
        """The tile to compute into."""
        self._target = target
        self._tile = self._result = laid_out(self._queue.alloc_tensor(target.dtype), target.shape)
        if self._unconverted is not None:
            self._result = laid_out(self._unconverted, target.shape)
        return self._result

    def send(self) -> None:
        if self._result is not self._tile:
            npu.cast(self._tile, self._result)
        self._queue.enque(self._tile)
        tile = self._queue.deque()
        npu.data_copy_pad(self._target, tile)
        self._queue.free_tensor(tile)


def scratch(dtype: np.dtype[Any], length: int) -> npu.LocalTensor:
    return npu.TBuf(npu.Position.VECCALC, length * dtype.itemsize).get(dtype)
