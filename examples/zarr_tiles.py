"""Finding galaxies in a zarr store, a tile at a time, with scikit-image.

Each task is given a whole store, and `at=` says which part of it the task touches. A tile's peaks depend on a halo of
its neighbours' smoothed pixels, so that task starts as soon as those tiles are written, and no image is ever in memory
whole. The photograph is scikit-image's sample of the Hubble eXtreme Deep Field. Needs the `examples` extra.
"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import zarr
from skimage import color, data, feature, filters

import taskgraph as tg

TILE = 256
SIGMA, REACH = 2, 8  # a Gaussian is cut off at four sigmas
APART, BRIGHT = 6, 0.25  # a peak is the brightest pixel within this distance, and at least this bright


def tiles(shape):
    corners = itertools.product(*(range(0, length, TILE) for length in shape))
    return [tuple(slice(at, min(at + TILE, n)) for at, n in zip(corner, shape, strict=True)) for corner in corners]


def with_halo(tile, width, shape):
    return tuple(slice(max(s.start - width, 0), min(s.stop + width, n)) for s, n in zip(tile, shape, strict=True))


def smoothed(image):
    return filters.gaussian(image, SIGMA, truncate=REACH / SIGMA)


def peaks(image):
    square = np.ones((2 * APART + 1, 2 * APART + 1), bool)
    return feature.peak_local_max(image, footprint=square, threshold_abs=BRIGHT, exclude_border=False)


def smooth_tile(raw, smooth, tile, halo):
    inner = tuple(slice(s.start - h.start, s.stop - h.start) for s, h in zip(tile, halo, strict=True))
    smooth[tile] = smoothed(raw[halo])[inner]


def peaks_of_tile(smooth, tile, halo):
    found = peaks(smooth[halo]) + [h.start for h in halo]
    return found[((found >= [s.start for s in tile]) & (found < [s.stop for s in tile])).all(axis=1)]


def with_a_graph(raw, smooth):
    g = tg.Graph("galaxies")
    for tile in tiles(raw.shape):
        halo = with_halo(tile, REACH, raw.shape)
        g.add(smooth_tile, tg.read(raw, at=halo), tg.write(smooth, at=tile), tile, halo)
    found = []
    for tile in tiles(raw.shape):
        halo = with_halo(tile, APART, raw.shape)
        found.append(g.add(peaks_of_tile, tg.read(smooth, at=halo), tile, halo))
    catalogue = g.add(np.concatenate, found)
    return tg.run(g)[catalogue]


def with_a_loop(raw, smooth):
    for tile in tiles(raw.shape):
        smooth_tile(raw, smooth, tile, with_halo(tile, REACH, raw.shape))
    return np.concatenate([peaks_of_tile(smooth, tile, with_halo(tile, APART, raw.shape)) for tile in tiles(raw.shape)])


if __name__ == "__main__":
    sky = color.rgb2gray(data.hubble_deep_field()).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        raw, ours, theirs = (
            zarr.create_array(Path(folder, name), shape=sky.shape, chunks=(TILE, TILE), dtype=sky.dtype)
            for name in ("raw", "graph", "loop")
        )
        raw[:] = sky
        catalogue = with_a_graph(raw, ours)
        np.testing.assert_array_equal(catalogue, with_a_loop(raw, theirs))
        np.testing.assert_array_equal(ours[:], theirs[:])
    assert sorted(catalogue.tolist()) == sorted(peaks(smoothed(sky)).tolist()), "the tiles' seams show"
    print(f"{len(catalogue)} sources in {len(tiles(sky.shape))} tiles, as in the whole image")
