"""The 5x5 bilateral filter, on an image seen as rows of interleaved channels.

A neighbour above or below is another row of the tile. One to the side is less than a block away, so it is gathered, by
a table from the host that also repeats the border.
"""

import itertools

import numpy as np

from executors.npu import language as npu
from executors.npu.kernels.support import (
    FLOAT32,
    CopyIn,
    CopyOut,
    ceil_div,
    grains,
    laid_out,
    own_tiles,
    pieces,
    scratch,
    width,
)
from executors.npu.language.memory import Array
from executors.npu.launch import kernel
from executors.npu.replay import Launcher

_RADIUS = 2
_SPAN = 2 * _RADIUS + 1
_PER_DISTANCE = -1 / (2 * 1.5**2)
_PER_DIFFERENCE = -1 / (2 * 0.1**2)
_WIDE = 192  # values across a tile
_MAX_CHANNELS = 32
_MAX_VALUES = 4_000_000  # more would take many seconds to simulate
_INT32 = np.dtype(np.int32)


@kernel
def bilateral(
    high: int, wide: int, reach: int, image: npu.GlobalTensor, table: npu.GlobalTensor, out: npu.GlobalTensor
) -> None:
    """Tiles are `high` by `wide`. A value's neighbours lie up to `reach` values to either side of it."""
    height, length = image.shape
    copy_in = CopyIn(image.dtype, FLOAT32, (high + 2 * _RADIUS) * grains(wide + 2 * reach))
    tables = CopyIn(_INT32, _INT32, _SPAN * grains(wide))
    copy_out = CopyOut(out.dtype, FLOAT32, high * grains(wide))
    shifts = scratch(FLOAT32, (high + 2 * _RADIUS) * grains(wide))
    spares = [scratch(FLOAT32, high * grains(wide)) for _ in range(3)]
    for down, across in own_tiles(itertools.product(pieces(height, high), pieces(length, wide))):
        rows = width(down)
        patch = _fetch_patch(copy_in, image[:, max(0, across.start - reach) : min(length, across.stop + reach)], down)
        indices = tables.fetch(table[:, across])
        shifted = laid_out(shifts, (rows + 2 * _RADIUS, width(across)))
        neighbours = [shifted[y : y + rows] for y in range(_SPAN)]
        total = copy_out.begin(out[down, across])
        centre, weight, weights = (laid_out(spare, total.shape) for spare in spares)
        npu.gather(centre, patch[_RADIUS : _RADIUS + rows], indices[_RADIUS])
        npu.duplicate(total, 0)
        npu.duplicate(weights, 0)
        for x in range(_SPAN):
            npu.gather(shifted, patch, indices[x])
            for y, neighbour in enumerate(neighbours):
                npu.sub(weight, neighbour, centre)
                npu.mul(weight, weight, weight)
                npu.muls(weight, weight, _PER_DIFFERENCE)
                npu.adds(weight, weight, _PER_DISTANCE * ((y - _RADIUS) ** 2 + (x - _RADIUS) ** 2))
                npu.exp(weight, weight)
                npu.add(weights, weights, weight)
                npu.mul_add_dst(total, weight, neighbour)
        copy_in.release()
        tables.release()
        npu.div(total, total, weights)
        copy_out.send()


def _fetch_patch(copy_in: CopyIn, strip: npu.GlobalTensor, down: slice) -> npu.LocalTensor:
    """The tile's rows and those around them, with the first or last of the image standing in for any beyond it."""
    top, bottom = down.start - _RADIUS, down.stop + _RADIUS
    first, last = max(0, top), min(strip.shape[0], bottom)
    patch = laid_out(copy_in.queue.alloc_tensor(strip.dtype), (bottom - top, strip.shape[1]))
    npu.data_copy_pad(patch[first - top :], strip[first:last])
    for row in (*range(top, first), *range(last, bottom)):
        npu.data_copy_pad(patch[row - top], strip[first if row < first else last - 1])
    return copy_in.hand_over(patch)


def denoise(launch: Launcher, image: Array, out: Array) -> bool:
    height, pixels = image.shape[:2]
    channels = image.size // (height * pixels)
    if channels > _MAX_CHANNELS or image.size > _MAX_VALUES:
        return False
    length, reach = pixels * channels, _RADIUS * channels
    wide = min(length, _WIDE)
    place = np.arange(length)
    beside = np.clip(place // channels + np.arange(-_RADIUS, _RADIUS + 1)[:, None], 0, pixels - 1)
    table = (beside * channels + place % channels - np.maximum(0, place // wide * wide - reach)).astype(_INT32)

    streamed = CopyIn.bytes_per_element(image.dtype, FLOAT32)
    halo_row = streamed * grains(wide + 2 * reach) + FLOAT32.itemsize * grains(wide)
    inner_row = halo_row + (streamed + 3 * FLOAT32.itemsize) * grains(wide)
    room = launch.chip.unified_buffer - 2 * _RADIUS * halo_row - 2 * _SPAN * grains(wide) * _INT32.itemsize
    high = min(height, room // inner_row)
    if high < 1:
        return False
    cores = min(launch.chip.vector_cores, ceil_div(height, high) * ceil_div(length, wide))
    launch(bilateral, cores, high, wide, reach, image.reshape(height, length), table, out.reshape(height, length))
    return True
