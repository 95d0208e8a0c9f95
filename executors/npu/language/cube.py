"""The cube's path: from L1 to L0A and L0B, through the matrix multiply to L0C, and out to global memory.

Matrices are plain rows here, not the hardware's fractal layout; the cost is still that of whole 16 x 16 x 16 tiles.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from executors.npu.language.buffers import L0A, L0B, L0C, L1
from executors.npu.language.copies import global_cost
from executors.npu.language.faults import fault, whole
from executors.npu.language.memory import Array
from executors.npu.language.pipes import CUBE, MTE1, MTE3
from executors.npu.language.tensors import GlobalTensor, LocalTensor, check_local

_SIDE = 16
_CYCLES_PER_TILE = {("float16", "float32"): 1, ("float32", "float32"): 4, ("int8", "int32"): 1}


def load_data(dst: LocalTensor, src: LocalTensor, transpose: bool = False) -> LocalTensor:
    """Loads a matrix from L1 into the start of `dst`, in L0A or L0B. Returns that part of `dst`, as a matrix."""
    _check_load("load_data", dst, src, axes=2)
    source = src.array.T if transpose else src.array
    return _load(dst, src, source, source.shape)


def load_data_3d(dst: LocalTensor, src: LocalTensor, window: tuple[int, int]) -> LocalTensor:
    """Image to columns: loads (channels, height, width) as a matrix with a column for each place that the window fits,
    and a row for each channel and element of the window. Returns that part of `dst`."""
    _check_load("load_data_3d", dst, src, axes=3)
    channels, height, width = src.shape
    rows, columns = whole("a window's height", window[0], 1, height), whole("a window's width", window[1], 1, width)
    places = height - rows + 1, width - columns + 1
    source = sliding_window_view(src.array, places, axis=(1, 2))  # type: ignore[call-overload,unused-ignore]
    return _load(dst, src, source, (channels * rows * columns, math.prod(places)))


def mmad(dst: LocalTensor, a: LocalTensor, b: LocalTensor, accumulate: bool = False) -> None:
    """`dst = a @ b`, or `dst += a @ b`. Floats add up in float32, and int8 in int32."""
    for tensor, space in ((dst, L0C), (a, L0A), (b, L0B)):
        check_local("mmad", tensor, space)
        tensor.check_aligned(rows=False)
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0] or dst.shape != (a.shape[0], b.shape[1]):
        raise fault(
            "bad operand", f"mmad needs shapes (m, n), (m, k) and (k, n), not {dst.shape}, {a.shape}, {b.shape}"
        )
    per_tile = _CYCLES_PER_TILE.get((a.dtype.type.__name__, dst.dtype.type.__name__))
    if per_tile is None or a.dtype != b.dtype:
        raise fault("bad operand", f"mmad can't multiply {a.dtype} by {b.dtype} into {dst.dtype}")
    cost = per_tile * math.prod(-(-side // _SIDE) for side in (*a.shape, b.shape[1])), dst.core.chip.cube_latency, 0
    dst.core.issue(CUBE, cost, dst, (a, b), _multiply, dst.array, a.array, b.array, accumulate)


def fixpipe(dst: GlobalTensor, src: LocalTensor) -> None:
    """Writes a result from L0C to as many elements of global memory, converting it to their dtype."""
    check_local("fixpipe", src, L0C)
    src.check_aligned(rows=False)
    if type(dst) is not GlobalTensor or dst.size != src.size:
        raise fault("bad operand", f"fixpipe needs a global tensor of {src.size:,} elements, not {dst!r}")
    dst.check_usable(writing=True)
    src.core.issue(MTE3, global_cost(src.core.chip, dst), dst, (src,), _store, dst.array, src.array)


def _check_load(instruction: str, dst: LocalTensor, src: LocalTensor, axes: int) -> None:
    check_local(instruction, dst, L0A, L0B)
    check_local(instruction, src, L1)
    dst.check_aligned(rows=False)
    src.check_aligned()
    if len(src.shape) != axes or dst.dtype != src.dtype:
        raise fault("bad operand", f"{instruction} needs a source of {dst.dtype} with {axes} axes, not {src!r}")


def _load(dst: LocalTensor, src: LocalTensor, source: Array, shape: tuple[int, ...]) -> LocalTensor:
    dst, chip = dst.reshape(*shape), dst.core.chip
    cost = -(-source.nbytes // chip.load_bytes_per_cycle), chip.load_latency, 0
    dst.core.issue(MTE1, cost, dst, (src,), np.copyto, dst.array.reshape(source.shape), source)
    return dst


def _multiply(target: Array, a: Array, b: Array, accumulate: bool) -> None:
    a, b = a.astype(target.dtype, copy=False), b.astype(target.dtype, copy=False)
    if accumulate:
        target += a @ b
    else:
        np.matmul(a, b, out=target)


def _store(target: Array, source: Array) -> None:
    target[...] = source.reshape(target.shape)
