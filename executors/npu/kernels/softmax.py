"""Softmax, in float32. Short rows go several to a tile; a row longer than a tile is read three times."""

from executors.npu import language as npu
from executors.npu.kernels.support import (
    FLOAT32,
    GRAIN,
    CopyIn,
    CopyOut,
    ceil_div,
    grains,
    own_tiles,
    pieces,
    scratch,
    tile_length,
    width,
)
from executors.npu.language.memory import Array
from executors.npu.launch import kernel
from executors.npu.replay import Launcher

_SPARE = 4096  # bytes, for a number for each row of a tile


@kernel
def short_rows(rows: int, x: npu.GlobalTensor, out: npu.GlobalTensor) -> None:
    length = rows * grains(x.shape[1])
    copy_in, copy_out = CopyIn(x.dtype, FLOAT32, length), CopyOut(out.dtype, FLOAT32, length)
    numbers = scratch(FLOAT32, rows)
    for piece in own_tiles(pieces(x.shape[0], rows)):
        tile, result, column = copy_in.fetch(x[piece]), copy_out.begin(out[piece]), numbers.reshape(width(piece), 1)
        npu.reduce_max(column, tile)
        npu.sub(result, tile, column)
        copy_in.release()
        npu.exp(result, result)
        npu.reduce_sum(column, result)
        npu.div(result, result, column)
        copy_out.send()


@kernel
def long_rows(length: int, x: npu.GlobalTensor, out: npu.GlobalTensor) -> None:
    copy_in, copy_out = CopyIn(x.dtype, FLOAT32, length), CopyOut(out.dtype, FLOAT32, length)
    largest, total, part = (scratch(FLOAT32, GRAIN)[:1] for _ in range(3))
    for row in own_tiles(range(x.shape[0])):
        npu.duplicate(largest, float("-inf"))
        npu.duplicate(total, 0)
        for piece in pieces(x.shape[1], length):
            npu.reduce_max(part, copy_in.fetch(x[row, piece]))
            copy_in.release()
            npu.maximum(largest, largest, part)
        for piece in pieces(x.shape[1], length):
            tile = copy_in.fetch(x[row, piece])
            npu.sub(tile, tile, largest)
            npu.exp(tile, tile)
            npu.reduce_sum(part, tile)
            copy_in.release()
            npu.add(total, total, part)
        for piece in pieces(x.shape[1], length):
            tile, result = copy_in.fetch(x[row, piece]), copy_out.begin(out[row, piece])
            npu.sub(result, tile, largest)
            copy_in.release()
            npu.exp(result, result)
            npu.div(result, result, total)
            copy_out.send()


def softmax(launch: Launcher, x: Array, out: Array) -> bool:
    chip, columns = launch.chip, x.shape[-1]
    x, out = x.reshape(-1, columns), out.reshape(-1, columns)
    per_element = 2 * CopyIn.bytes_per_element(x.dtype, FLOAT32)
    most = (chip.unified_buffer - _SPARE) // per_element // 256 * 256
    if columns > most:
        launch(long_rows, min(len(x), chip.vector_cores), most, x, out)
        return True
    length = tile_length(chip, len(x) * grains(columns), per_element, _SPARE)
    rows = max(1, min(len(x), length // grains(columns), _SPARE // FLOAT32.itemsize))
    launch(short_rows, min(ceil_div(len(x), rows), chip.vector_cores), rows, x, out)
    return True
