"""Random views, and the bytes that they touch, found by brute force."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided


def touched(view):
    addresses = np.array(view.__array_interface__["data"][0])
    for count, stride in zip((*view.shape, view.itemsize), (*view.strides, 1), strict=True):
        addresses = addresses[..., None] + np.arange(count) * stride
    return frozenset(addresses.ravel().tolist())


def random_key(rng, length, steps):
    if rng.random() < 0.15:
        return rng.randrange(length)
    if rng.random() < 0.2:
        return slice(None)
    start = rng.randrange(length)
    return slice(start, start + rng.choice([1, 2, 3, rng.randint(0, length)]), rng.choice(steps))


def random_view(rng, base, wild=True):
    """A plain view is a box of `base`. A wild one may also be stepped, reshaped, retyped or tangled."""
    if wild and rng.random() < 0.15:
        rows = rng.choice([n for n in range(1, base.size + 1) if base.size % n == 0])
        base = base.reshape(rows, -1).view(rng.choice([base.dtype, np.uint8]))
    if wild and rng.random() < 0.1:
        shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
        strides = [rng.randint(0, base.nbytes // 16) for _ in shape]
        return as_strided(base.reshape(-1)[rng.randrange(math.ceil(base.size / 4)) :], shape, strides)
    view = base[(*(random_key(rng, n, [1, 1, 2, 3] if wild else [1]) for n in base.shape), ...)]
    if view.ndim and rng.random() < 0.3:
        view = np.flip(view, rng.randrange(view.ndim))
    if wild and view.ndim == 2 and rng.random() < 0.1:
        view = view.diagonal()
    if rng.random() < 0.1:
        view = np.broadcast_to(view, (2, *view.shape))
    return view.T if rng.random() < 0.3 else view


def random_base(rng):
    shape = rng.choice([(96,), (12, 12), (9, 14), (5, 6, 4), (3, 4, 3, 4)])
    return np.zeros(shape, rng.choice([np.uint8, np.int16, np.float32]))
