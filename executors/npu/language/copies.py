"""Copies between global and local memory.

A copy is rows of equal length. It occupies its pipe for its own bytes, and global memory for every 512-byte line that
it touches plus a fixed overhead, so short, unaligned or scattered copies waste the bandwidth that the cores share.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from executors.npu.chips import Chip
from executors.npu.language.buffers import L1, UB
from executors.npu.language.faults import fault, whole
from executors.npu.language.memory import Array
from executors.npu.language.pipes import MTE2, MTE3, VECTOR
from executors.npu.language.tensors import BLOCK, GlobalTensor, LocalTensor, Tensor, check_local, padded

MAX_REPEATS = 4095
_MAX_BLOCKS = 65535
_LINE = 512


class DataCopyParams(NamedTuple):
    """`block_count` rows of `block_len`, with gaps from the end of one to the start of the next; in 32-byte blocks."""

    block_count: int
    block_len: int
    src_stride: int = 0
    dst_stride: int = 0


class DataCopyExtParams(NamedTuple):
    """The same for `data_copy_pad`: `block_len` and the global gap are in bytes, the local gap in 32-byte blocks."""

    block_count: int
    block_len: int
    src_stride: int = 0
    dst_stride: int = 0


def data_copy(dst: Tensor, src: Tensor, count: int | DataCopyParams | None = None) -> None:
    """Copies whole 32-byte blocks: `count` elements, some rows, or by default all of the global tensor."""
    _check_ends("data_copy", dst, src)
    if isinstance(count, DataCopyParams):
        rows, width = _repeats(count), whole("block_len", count.block_len, 1, _MAX_BLOCKS) * BLOCK
        src = _rows(src, rows, width, width + whole("src_stride", count.src_stride, 0, _MAX_BLOCKS) * BLOCK)
        dst = _rows(dst, rows, width, width + whole("dst_stride", count.dst_stride, 0, _MAX_BLOCKS) * BLOCK)
    else:
        dst, src = _matched(dst, src, count)
    width = src.shape[-1] * src.array.itemsize
    if width % BLOCK:
        raise fault(
            "rounded length",
            f"{width:,} bytes are not whole blocks of {BLOCK}, and hardware would copy {width - width % BLOCK:,}. "
            "Use data_copy_pad",
        )
    _move(dst, src, 0)


def data_copy_pad(dst: Tensor, src: Tensor, count: int | DataCopyExtParams | None = None, pad: Any = 0) -> None:
    """Copies any length. On the way in, each row's last block is filled up with `pad`; on the way out it is cut."""
    _check_ends("data_copy_pad", dst, src)
    if type(dst) is type(src):
        raise fault("bad operand", "data_copy_pad copies between global and local memory")
    if isinstance(count, DataCopyExtParams):
        rows, width = _repeats(count), whole("block_len", count.block_len, 1, _MAX_BLOCKS * BLOCK)
        src = _rows(src, rows, width, _pitch(src, width, "src_stride", count.src_stride))
        dst = _rows(dst, rows, width, _pitch(dst, width, "dst_stride", count.dst_stride))
    else:
        dst, src = _matched(dst, src, count)
    _move(dst, src, pad)


def global_cost(chip: Chip, tensor: Tensor) -> tuple[int, int, int]:
    """The cost of a copy to or from a global tensor, as `Core.issue` takes it."""
    array = tensor.array
    width, rows = array.nbytes, 1
    if not array.flags.c_contiguous:
        width = array.shape[-1] * array.itemsize
        rows = array.size // array.shape[-1]
    lines = rows * -(-(tensor.offset % _LINE + width) // _LINE)
    return rows * -(-width // chip.copy_bytes_per_cycle), chip.copy_latency, lines * _LINE + chip.copy_overhead


def _check_ends(instruction: str, dst: Tensor, src: Tensor) -> None:
    if type(src) is GlobalTensor:
        check_local(instruction, dst, UB, L1)
    else:
        check_local(instruction, src, UB)
        if type(dst) is GlobalTensor:
            dst.check_usable(writing=True)
        else:
            check_local(instruction, dst, UB)
    if dst.array.dtype != src.array.dtype:
        raise fault("bad operand", f"{instruction} can't turn {src.dtype} into {dst.dtype}; use cast")


def _repeats(params: DataCopyParams | DataCopyExtParams) -> int:
    return whole("block_count", params.block_count, 1, MAX_REPEATS)


def _pitch(tensor: Tensor, width: int, name: str, gap: int) -> int:
    if type(tensor) is GlobalTensor:
        return width + whole(name, gap)
    return padded(width, 1) + whole(name, gap, 0, _MAX_BLOCKS) * BLOCK


def _rows(tensor: Tensor, rows: int, width: int, pitch: int) -> Tensor:
    itemsize, reach = tensor.array.itemsize, (rows - 1) * pitch + width
    if width % itemsize or pitch % itemsize:
        raise fault("misaligned", f"rows of {width} bytes, {pitch} apart, split the elements of {tensor!r}")
    if reach > tensor.array.nbytes:
        raise fault("out of bounds", f"the copy reaches {reach:,} bytes into {tensor!r}, of {tensor.array.nbytes:,}")
    return tensor.flatten().strided((rows, width // itemsize), (pitch, itemsize))


def _matched(dst: Tensor, src: Tensor, count: Any) -> tuple[Tensor, Tensor]:
    if count is not None:
        return dst.first(count), src.first(count)
    if type(dst) is GlobalTensor:
        dst = dst if dst.array.ndim else dst.flatten()
        return dst, _shaped(src, dst.shape)
    src = src if src.array.ndim else src.flatten()
    return _shaped(dst, src.shape), src


def _shaped(local: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The part of a local tensor that has this shape. In a flat one, each row starts a block."""
    array = local.array
    if array.shape == shape:
        return local
    if array.ndim == 1:
        if len(shape) == 1:
            return local.first(shape[0])
        local = local.reshape(*shape[:-1], padded(shape[-1], array.itemsize))
    elif array.ndim != len(shape):
        raise fault("bad operand", f"{local!r} doesn't match shape {shape}; reshape one of them, or give a count")
    return local[tuple(map(slice, shape))]


def _move(dst: Tensor, src: Tensor, pad: Any) -> None:
    source, core = src.array, src.core
    for end in (dst, src):
        if isinstance(end, LocalTensor):
            end.check_aligned()
    if not source.size:
        return
    if source.ndim > 1:
        whole("the number of rows in a copy", math.prod(source.shape[:-1]), 1, MAX_REPEATS)
    if type(dst) is GlobalTensor:
        core.issue(MTE3, global_cost(core.chip, dst), dst, (src,), np.copyto, dst.array, source)
    elif type(src) is LocalTensor:
        cost = -(-source.nbytes // 256), core.chip.vector_latency, 0
        core.issue(VECTOR, cost, dst, (src,), np.copyto, dst.array, source)
    elif (width := padded(source.shape[-1], source.itemsize)) == source.shape[-1]:
        core.issue(MTE2, global_cost(core.chip, src), dst, (src,), np.copyto, dst.array, source)
    else:  # a buffer is whole blocks, so the padding fits
        dst = dst.strided((*source.shape[:-1], width), (*dst.array.strides[:-1], source.itemsize))
        core.issue(MTE2, global_cost(core.chip, src), dst, (src,), _copy_padded, dst.array, source, pad)


def _copy_padded(target: Array, source: Array, pad: Any) -> None:
    width = source.shape[-1]
    target[..., :width] = source
    target[..., width:] = pad
