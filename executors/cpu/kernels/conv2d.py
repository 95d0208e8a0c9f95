"""`conv2d`: vector loops along rows for a few filters, and BLAS for more.

For BLAS, the windows of a band of rows are laid out as a matrix, small enough to stay in cache.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from executors.cpu.kernels import float16
from executors.cpu.kernels.support import Array, compiled, is_dense

_FILTERS_FOR_BLAS = 4
_BAND_BYTES = 1 << 19


def run(reference: Callable[..., None], x: Array, weights: Array, out: Array) -> None:
    if out.dtype == float16.HALF:
        float16.through_float32(partial(run, reference), [x, weights], out)
    elif out.dtype.char not in "fd" or not (x.size and weights.size):
        reference(x, weights, out)
    else:
        direct = is_dense(out) and not (np.may_share_memory(x, out) or np.may_share_memory(weights, out))
        result = out if direct else np.empty(out.shape, out.dtype)
        x, weights = (
            np.require(array, out.dtype, ["C", "A", "E"])[(None,) * (4 - array.ndim)] for array in (x, weights)
        )
        height, width = x.shape[2] - weights.shape[2] + 1, x.shape[3] - weights.shape[3] + 1
        planes = result.reshape(len(x), len(weights), height, width)
        (_along_rows if len(weights) < _FILTERS_FOR_BLAS else _on_blas)(x, weights, planes)
        if result is not out:
            out[...] = result


def _on_blas(x: Array, weights: Array, out: Array) -> None:
    images, filters, height, width = out.shape
    matrix = weights.reshape(filters, -1)
    windows = sliding_window_view(x, weights.shape[2:], axis=(2, 3)).transpose(0, 1, 4, 5, 2, 3)
    rows = max(1, _BAND_BYTES // (matrix[0].nbytes * width))
    together = max(1, rows // height)
    flat = out.reshape(images, filters, height * width)
    for first in range(0, images, together):
        for top in range(0, height, rows):
            band = np.ascontiguousarray(windows[first : first + together, ..., top : top + rows, :])
            target = flat[first : first + together, :, top * width : (top + rows) * width]
            np.matmul(matrix, band.reshape(len(band), matrix.shape[1], -1), out=target)


@compiled
def _along_rows(x: Array, weights: Array, out: Array) -> None:
    filters, channels, rows, columns = weights.shape
    for image in range(len(x)):
        for y in range(out.shape[2]):
            for f in range(filters):
                total = out[image, f, y]
                total[:] = 0
                for channel in range(channels):
                    for r in range(rows):
                        for s in range(columns):
                            weight, values = weights[f, channel, r, s], x[image, channel, y + r, s:]
                            for i in range(total.size):
                                total[i] += weight * values[i]
