"""Operators on images: float arrays with values from 0 to 1. Float16 is computed in float32, and rounded once."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.graph.op import In, Out, op
from taskgraph.graph.outputs import Layout, Outline
from taskgraph.ops.subclasses import for_subclasses, mask_elementwise

RADIUS = 2
SIGMA_SPACE = 1.5  # pixels
SIGMA_RANGE = 0.1  # neighbours that differ by much more than this are across an edge, and barely count
_BAND = 1 << 17  # values filtered at a time, so that the temporaries stay in cache


def _like_floats(image: Outline) -> Outline | Layout:
    if image.dtype.kind != "f":
        raise TypeError(f"expected a float image with values from 0 to 1, got {image.dtype}: convert and scale it")
    return image if image.dtype.isnative else (image.shape, image.dtype.newbyteorder("="))


def _like_image(image: Outline) -> Outline | Layout:
    if image.ndim not in (2, 3):
        raise ValueError(f"expected an image of shape (height, width) or (height, width, channels), got {image.shape}")
    return _like_floats(image)


@op(out=_like_image)
@for_subclasses()
def denoise(image: In, out: Out) -> None:
    """A 5x5 bilateral filter on each channel of a (height, width) or (height, width, channels) image.

    A value `c` becomes the weighted mean of the values `v` at offsets `dy`, `dx` from -2 to 2, with weights

        exp(-(dy**2 + dx**2) / (2 * 1.5**2) - (v - c)**2 / (2 * 0.1**2))

    Beyond the border, the nearest pixel is repeated.
    """
    if image.size == 0:
        return
    padded = np.pad(image, [(RADIUS, RADIUS)] * 2 + [(0, 0)] * (image.ndim - 2), mode="edge")
    padded = padded.astype(np.promote_types(image.dtype, np.float32), copy=False)
    rows = max(1, _BAND // image[0].size)
    with np.errstate(under="ignore"):  # a weight that vanishes is the point of the filter
        for top in range(0, len(image), rows):
            out[top : top + rows] = _bilateral(padded[top : top + rows + 2 * RADIUS])


def _bilateral(padded: NDArray[Any]) -> NDArray[Any]:
    centre = padded[RADIUS:-RADIUS, RADIUS:-RADIUS]
    height, width = centre.shape[:2]
    total, weights = np.zeros_like(centre), np.zeros_like(centre)
    for y, x in itertools.product(range(2 * RADIUS + 1), repeat=2):
        neighbour = padded[y : y + height, x : x + width]
        distance = ((y - RADIUS) ** 2 + (x - RADIUS) ** 2) / (2 * SIGMA_SPACE**2)
        weight = np.exp(np.square(neighbour - centre) * (-1 / (2 * SIGMA_RANGE**2)) - distance)
        total += weight * neighbour
        weights += weight
    total /= weights
    return total


@op(out=_like_floats)
@for_subclasses(mask_elementwise)
def enhance(image: In, out: Out) -> None:
    """Raises contrast with an S-curve: `c * (0.5 + c * (1.5 - c))`, where `c` is each value clipped to 0..1.

    That is halfway between `c` and smoothstep. It keeps 0, 0.5 and 1, NaN stays NaN, and any shape will do.
    """
    c = np.clip(image.astype(np.promote_types(image.dtype, np.float32), copy=False), 0, 1)
    out[...] = c * (0.5 + c * (1.5 - c))
