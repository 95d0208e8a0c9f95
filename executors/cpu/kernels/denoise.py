"""`denoise`, a 5x5 bilateral filter, as vector loops over whole rows.

The weights are symmetric, so each pair of pixels is visited once: 12 exponentials a pixel, not 25. The image is first
copied with its border repeated. That copy also deals with strides, float16, and an output that overlaps the input.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from executors.cpu.kernels.support import Array, callee, entry, is_dense

_RADIUS = 2
_SPACE = -math.log2(math.e) / (2 * 1.5**2)  # weights are 2 ** (_SPACE * distance**2 + _RANGE * difference**2)
_RANGE = -math.log2(math.e) / (2 * 0.1**2)
_NEGLIGIBLE = -64.0  # a weight below 2**-64 counts as 0, which keeps slow subnormal numbers out of the sums
_SERIES = tuple(math.log(2) ** n / math.factorial(n) for n in reversed(range(13)))  # of 2**f, highest power first


def run(reference: Callable[..., None], image: Array, out: Array) -> None:
    if image.size == 0 or image.itemsize > 8:
        reference(image, out)
        return
    height, width = image.shape[:2]
    padded = np.empty((height + 2 * _RADIUS, width + 2 * _RADIUS, *image.shape[2:]), f"f{max(image.itemsize, 4)}")
    r = _RADIUS
    padded[r:-r, r:-r] = image
    padded[r:-r, :r], padded[r:-r, -r:] = image[:, :1], image[:, -1:]
    padded[:r], padded[-r:] = padded[r], padded[-r - 1]
    result = out if is_dense(out) else np.empty(out.shape, padded.dtype)
    rows = padded.reshape(len(padded), -1)
    # Ring buffers for the rows y to y + _RADIUS: the sums of weight * difference, and of weight.
    ring = _RADIUS + 1, rows.shape[1]
    sums, weights = np.zeros(ring, rows.dtype), np.ones(ring, rows.dtype)
    term, weight = np.empty_like(rows[0]), np.empty_like(rows[0])
    _filter(rows, image.size // (height * width), sums, weights, term, weight, result.reshape(height, -1))
    if result is not out:
        out[...] = result


@entry
def _filter(padded: Array, channels: int, sums: Array, weights: Array, term: Array, weight: Array, out: Array) -> None:
    real = padded.dtype.type
    length, margin, kept = padded.shape[1], _RADIUS * channels, _RADIUS + 1
    for y in range(len(out) + _RADIUS):
        here = y % kept
        for dy in range(_RADIUS + 1):
            there = (y + dy) % kept
            for dx in range(-_RADIUS if dy else 1, _RADIUS + 1):
                a, b = max(0, -dx * channels), max(0, dx * channels)
                n = length - a - b
                _weigh(
                    padded[y, a : a + n], padded[y + dy, b : b + n], real(_SPACE * (dy * dy + dx * dx)), term, weight
                )
                _accumulate(sums[here, a : a + n], weights[here, a : a + n], real(1), term, weight)
                _accumulate(sums[there, b : b + n], weights[there, b : b + n], real(-1), term, weight)
        if y >= _RADIUS:
            _finish(padded[y, margin:], sums[here, margin:], weights[here, margin:], out[y - _RADIUS])
        sums[here], weights[here] = 0, 1


@callee
def _weigh(first: Array, second: Array, spatial: Any, term: Array, weight: Array) -> None:
    real = first.dtype.type
    for i in range(first.size):
        difference = second[i] - first[i]
        w = _exp2(real(_RANGE) * difference * difference + spatial, real)
        weight[i] = w
        term[i] = w * difference


@callee
def _exp2(x: Any, real: Any) -> Any:
    """2**x for x <= 0. Calling the C library would stop the surrounding loop from being vectorised."""
    bounded = x if x > real(_NEGLIGIBLE) else real(_NEGLIGIBLE)
    whole = np.rint(bounded)
    fraction = bounded - whole
    power = real(0)
    for n in range(6 if isinstance(x, np.float32) else 0, len(_SERIES)):  # as many terms as the precision can show
        power = power * fraction + real(_SERIES[n])
    scale = np.int32((np.int32(whole) + 127) << 23).view(np.float32)  # 2**whole, from its bits
    return power * scale if x > real(_NEGLIGIBLE) else real(0)


@callee
def _accumulate(sums: Array, weights: Array, sign: Any, term: Array, weight: Array) -> None:
    for i in range(sums.size):
        sums[i] += sign * term[i]
        weights[i] += weight[i]


@callee
def _finish(centre: Array, sums: Array, weights: Array, out: Array) -> None:
    for i in range(out.size):
        out[i] = centre[i] + sums[i] / weights[i]
