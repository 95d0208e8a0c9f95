"""Operators that work element by element: one kernel, and a formula for each.

Neighbouring axes that broadcast alike are merged. A tile then spans the last axis and the longest of the others, and an
operand that is broadcast along either brings only its one row or column.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from executors.npu import language as npu
from executors.npu.kernels.support import (
    FLOAT32,
    MAX_SMALL_TILES,
    CopyIn,
    CopyOut,
    ceil_div,
    grains,
    laid_out,
    own_tiles,
    pieces,
    scratch,
    tile_length,
)
from executors.npu.language.memory import Array
from executors.npu.launch import kernel
from executors.npu.replay import Launcher


@kernel
def each_element(
    formula: Callable[..., None],
    work: np.dtype[Any],
    steps: tuple[int, ...],
    out: npu.GlobalTensor,
    *operands: npu.GlobalTensor,
) -> None:
    length = math.prod(steps[:-1]) * grains(steps[-1])
    copies_in = [CopyIn(operand.dtype, work, length) for operand in operands]
    copy_out = CopyOut(out.dtype, work, length)
    spare = [scratch(work, length)] if formula is _s_curve else []
    axes = [pieces(size, step) for size, step in zip(out.shape, steps, strict=True)]
    for box in own_tiles(itertools.product(*axes)):
        tiles = [copy_in.fetch(x[_within(x.shape, box)]) for copy_in, x in zip(copies_in, operands, strict=True)]
        result = copy_out.begin(out[box])
        formula(result, *tiles, *[laid_out(tensor, result.shape) for tensor in spare])
        for copy_in in copies_in:
            copy_in.release()
        copy_out.send()


def _within(shape: tuple[int, ...], box: tuple[slice, ...]) -> tuple[slice, ...]:
    return tuple([piece if size > 1 else slice(0, 1) for size, piece in zip(shape, box, strict=True)])


def _merged(arrays: Sequence[Array]) -> list[Array]:
    """The arrays with the fewest axes that still broadcast to the first."""
    if all(array.shape == arrays[0].shape or array.size == 1 for array in arrays):
        return [array.reshape(-1) for array in arrays]
    shapes = [(1,) * (arrays[0].ndim - array.ndim) + array.shape for array in arrays]
    axes = [sizes for sizes in zip(*shapes, strict=True) if sizes[0] > 1]
    runs = [list(run) for _, run in itertools.groupby(axes, key=lambda sizes: [size > 1 for size in sizes])]
    return [array.reshape([math.prod(sizes[i] for sizes in run) for run in runs]) for i, array in enumerate(arrays)]


def _launch(launch: Launcher, formula: Callable[..., None], work: np.dtype[Any], *arrays: Array) -> bool:
    out, *operands = _merged(arrays)
    per_element = sum(CopyIn.bytes_per_element(array.dtype, work) for array in arrays)
    length = tile_length(launch.chip, out.size, per_element + work.itemsize * (formula is _s_curve))
    steps = [1] * (out.ndim - 1) + [min(length, out.shape[-1])]
    if out.ndim > 1:
        longest = int(np.argmax(out.shape[:-1]))
        steps[longest] = min(out.shape[longest], length // grains(steps[-1]))
    tiles = math.prod(map(ceil_div, out.shape, steps))
    if tiles > MAX_SMALL_TILES and math.prod(steps) < 1000:
        return False
    launch(each_element, min(tiles, launch.chip.vector_cores), formula, work, tuple(steps), out, *operands)
    return True


def _scaled_sum(out: npu.LocalTensor, alpha: npu.LocalTensor, x: npu.LocalTensor, y: npu.LocalTensor) -> None:
    npu.mul(out, alpha, x)
    npu.add(out, out, y)


def _s_curve(out: npu.LocalTensor, x: npu.LocalTensor, clipped: npu.LocalTensor) -> None:
    npu.maxs(clipped, x, 0)
    npu.mins(clipped, clipped, 1)
    npu.muls(out, clipped, -1)
    npu.adds(out, out, 1.5)
    npu.mul(out, out, clipped)
    npu.adds(out, out, 0.5)
    npu.mul(out, out, clipped)


def add(launch: Launcher, a: Array, b: Array, out: Array) -> bool:
    return _launch(launch, npu.add, out.dtype, out, a, b)


def multiply(launch: Launcher, a: Array, b: Array, out: Array) -> bool:
    return _launch(launch, npu.mul, out.dtype, out, a, b)


def relu(launch: Launcher, x: Array, out: Array) -> bool:
    return _launch(launch, npu.relu, out.dtype, out, x)


def axpy(launch: Launcher, alpha: Array, x: Array, y: Array, out: Array) -> bool:
    return _launch(launch, _scaled_sum, FLOAT32, out, alpha, x, y)


def enhance(launch: Launcher, image: Array, out: Array) -> bool:
    return _launch(launch, _s_curve, FLOAT32, out, image)


def cast(launch: Launcher, x: Array, dtype: np.dtype[Any], out: Array) -> bool:
    return _launch(launch, npu.cast, out.dtype, out, x)
