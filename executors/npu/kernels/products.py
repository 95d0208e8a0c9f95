"""`matmul` and `conv2d`, on the cube. Each core keeps a tile of the result in L0C while the operands stream past it.

A convolution is a product too: the weights as a matrix, times the image's windows as columns.
"""

import itertools
import math

import numpy as np

from executors.npu import language as npu
from executors.npu.kernels.elementwise import cast
from executors.npu.kernels.support import FLOAT32, MAX_SMALL_TILES, ceil_div, grains, laid_out, own_tiles, pieces, width
from executors.npu.language.copies import MAX_REPEATS
from executors.npu.language.memory import Array
from executors.npu.launch import kernel
from executors.npu.replay import Launcher

_SIDE = 128  # of a tile of the result
_L0_BYTES = 64 << 10
_MAX_PRODUCTS = 10_000  # of tiles: more would take many seconds to simulate


class _Path:
    """Takes one operand's tiles from global memory through L1 to L0."""

    def __init__(self, first: npu.Position, second: npu.Position, l1_bytes: int, l0_bytes: int) -> None:
        self._l1, self.l0 = npu.TQue(first, 2, l1_bytes), npu.TQue(second, 2, l0_bytes)

    def fetch(self, source: npu.GlobalTensor, window: tuple[int, int] | None = None) -> npu.LocalTensor:
        tile = laid_out(self._l1.alloc_tensor(source.dtype), source.shape)
        npu.data_copy_pad(tile, source)
        self._l1.enque(tile)
        tile, room = self._l1.deque(), self.l0.alloc_tensor(source.dtype)
        self.l0.enque(npu.load_data(room, tile) if window is None else npu.load_data_3d(room, tile, window))
        self._l1.free_tensor(tile)
        return self.l0.deque()


class _Cube:
    """Multiplies tiles of up to (m, k) by (k, n). `b_length` is the room that the second takes in L1."""

    def __init__(self, itemsize: int, m: int, k: int, n: int, b_length: int) -> None:
        self._a = _Path(npu.Position.A1, npu.Position.A2, m * grains(k) * itemsize, m * k * itemsize)
        self._b = _Path(npu.Position.B1, npu.Position.B2, b_length * itemsize, k * n * itemsize)
        self._results = npu.TQue(npu.Position.CO1, 2, m * n * FLOAT32.itemsize)

    def sum_of_products(
        self,
        out: npu.GlobalTensor,
        pairs: list[tuple[npu.GlobalTensor, npu.GlobalTensor]],
        window: tuple[int, int] | None = None,
    ) -> None:
        result = self._results.alloc_tensor(FLOAT32).reshape(out.shape[0], out.size // out.shape[0])
        for step, (left, right) in enumerate(pairs):
            a, b = self._a.fetch(left), self._b.fetch(right, window)
            npu.mmad(result, a, b, accumulate=step > 0)
            self._a.l0.free_tensor(a)
            self._b.l0.free_tensor(b)
        self._results.enque(result)
        result = self._results.deque()
        npu.fixpipe(out, result)
        self._results.free_tensor(result)


@kernel
def multiply(m: int, k: int, n: int, a: npu.GlobalTensor, b: npu.GlobalTensor, out: npu.GlobalTensor) -> None:
    cube = _Cube(a.dtype.itemsize, m, k, n, k * grains(n))
    stacks = itertools.product(*map(range, out.shape[:-2]))
    for stack, rows, columns in own_tiles(
        itertools.product(stacks, pieces(out.shape[-2], m), pieces(out.shape[-1], n))
    ):
        left, right = (x[tuple(i % size for i, size in zip(stack, x.shape, strict=False))] for x in (a, b))
        pairs = [(left[rows, inner], right[inner, columns]) for inner in pieces(a.shape[-1], k)]
        cube.sum_of_products(out[(*stack, rows, columns)], pairs)


@kernel
def convolve(
    tile: tuple[int, int, int, int], x: npu.GlobalTensor, weights: npu.GlobalTensor, out: npu.GlobalTensor
) -> None:
    (filters, channels, high, wide), (_, _, rows, columns) = tile, weights.shape
    taps, patch = rows * columns, channels * (high + rows - 1) * grains(wide + columns - 1)
    cube = _Cube(x.dtype.itemsize, filters, channels * taps, high * wide, patch)
    matrix = weights.reshape(weights.shape[0], -1)
    boxes = map(pieces, out.shape[1:], (filters, high, wide))
    for image, some, down, across in own_tiles(itertools.product(range(x.shape[0]), *boxes)):
        under = slice(down.start, down.stop + rows - 1), slice(across.start, across.stop + columns - 1)
        pairs = [
            (matrix[some, group.start * taps : group.start * taps + width(group) * taps], x[(image, group, *under)])
            for group in pieces(x.shape[1], channels)
        ]
        cube.sum_of_products(out[image, some, down, across], pairs, (rows, columns))


def _as(launch: Launcher, x: Array, out: Array) -> Array:
    """`x` in the result's dtype: the cube can't mix two."""
    if x.dtype == out.dtype:
        return x
    converted = np.empty(x.shape, out.dtype)
    cast(launch, x, out.dtype, converted)
    return converted


def _l0_length(launch: Launcher, out: Array) -> int:
    """The length of an operand's tile; 0 on a chip that has less room than the tilings here count on."""
    chip = launch.chip
    fits = min(chip.l0a, chip.l0b) >= _L0_BYTES and chip.l0c >= 2 * _L0_BYTES and chip.l1 >= 8 * _L0_BYTES
    return _L0_BYTES // 2 // out.itemsize if fits else 0


def matmul(launch: Launcher, a: Array, b: Array, out: Array) -> bool:
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if b.ndim == 2:  # a stack times one matrix is one tall product
        a, stack = a.reshape(-1, a.shape[-1]), ()
    a, b = (x.reshape((1,) * (len(stack) + 2 - x.ndim) + x.shape) for x in (a, b))
    rows, inner, columns = *a.shape[-2:], b.shape[-1]
    room = _l0_length(launch, out)
    if not room or (math.prod(stack) > MAX_SMALL_TILES and inner * max(rows, columns) < 1000):
        return False
    longest = min(MAX_REPEATS, max(_SIDE, room // grains(inner)))
    m = min(rows, longest, _SIDE * _SIDE // min(columns, _SIDE))
    n = min(columns, longest, _SIDE * _SIDE // m)
    k = min(inner, MAX_REPEATS, max(1, room // max(m, grains(n))))
    tiles = math.prod(stack) * ceil_div(rows, m) * ceil_div(columns, n)
    if tiles * ceil_div(inner, k) > _MAX_PRODUCTS:
        return False
    a, b = _as(launch, a, out), _as(launch, b, out)
    launch(multiply, min(tiles, launch.chip.cube_cores), m, k, n, a, b, out.reshape(*stack, rows, columns))
    return True


def conv2d(launch: Launcher, x: Array, weights: Array, out: Array) -> bool:
    x, weights, out = (array.reshape((1,) * (4 - array.ndim) + array.shape) for array in (x, weights, out))
    (_, _, rows, columns), (batch, _, height, across) = weights.shape, out.shape
    room, taps = _l0_length(launch, out), rows * columns
    if taps > room // 64 or (batch > MAX_SMALL_TILES and x[0].size < 1000):
        return False
    channels = min(x.shape[1], max(1, 64 // taps))
    filters = min(len(weights), _SIDE, room // (channels * taps))
    places = min(room // (channels * taps), _SIDE * _SIDE // filters)
    wide = min(across, places)
    high = min(height, places // wide)
    while high > 1 and channels * (high + rows - 1) > min(MAX_REPEATS, 2 * room // grains(wide + columns - 1)):
        high //= 2  # a narrow patch takes far more room in L1 than its elements do
    tiles = batch * ceil_div(len(weights), filters) * ceil_div(height, high) * ceil_div(across, wide)
    if tiles * ceil_div(x.shape[1], channels) > _MAX_PRODUCTS:
        return False
    x, weights = _as(launch, x, out), _as(launch, weights, out)
    launch(convolve, min(tiles, launch.chip.cube_cores), (filters, channels, high, wide), x, weights, out)
    return True
