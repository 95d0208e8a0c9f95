"""The checks of what an executor may offer. Each is skipped where it isn't offered."""

import gc
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.device import DeviceArray, Patch
from taskgraph.testing.harness import Inapplicable, Subject, require, require_equal
from taskgraph.testing.required import LONG, numbers

_PAGE = 4096


def copies_within(subject: Subject) -> None:
    harness = subject.start()
    if not harness.executor.describe().copies_within:
        raise Inapplicable("DeviceInfo.copies_within is False")
    rng = np.random.default_rng(0)
    for number in range(40):
        extents = rng.integers(1, 6, 3)
        # With no margins the box is dense; with some, it often ends on the buffer's last byte.
        margins = rng.integers(0, 3, (2, 2, 3)) * rng.integers(0, 2, (2, 1, 3))
        source, target = (numbers(*extents + margins[side].sum(0), seed=2 * number + side) for side in (0, 1))
        here, there = (tuple(map(slice, margins[side, 0], margins[side, 0] + extents)) for side in (0, 1))
        a, b = harness.like(source), harness.like(target)
        after = harness.upload(source, a), harness.upload(target.copy(), b)
        box = int(extents[2]) * source.itemsize, int(extents[1]), int(extents[0])
        job = harness.executor.copy(_patch(a, source, here), _patch(b, target, there), box, after)
        target[there] = source[here]
        require_equal(harness.get(b, harness.track(job, after)), target, f"the copy of a box of {box} is wrong")


def copies_from_peer(subject: Subject) -> None:
    harness, peer = subject.start(), subject.start()
    if not harness.executor.reaches(peer.executor):
        raise Inapplicable("it doesn't reach another executor like itself")
    for x in (numbers(0), numbers(3, 5), numbers(LONG)):
        source, target = peer.put(x), harness.like(x)
        after = [harness.upload(-x, target)]
        job = harness.track(harness.executor.copy_from(peer.executor, source, target, after), after)
        require_equal(peer.get(source), x, "a copy changed its source on the peer")
        require_equal(harness.get(target, job), x, "the copy from a peer is wrong")


def borrowing(subject: Subject) -> None:
    harness = subject.start()
    executor, lent = harness.executor, 0
    if not executor.describe().shares_memory:
        raise Inapplicable("DeviceInfo.shares_memory is False")
    for skew in (0, 4, 16, 64):
        for size in (3, LONG + 1):
            (x, _), (y, around) = _placed(numbers(size), skew), _placed(np.zeros(size, np.float32), skew)
            x.flags.writeable = False
            buffers = executor.borrow(x, False), executor.borrow(y, True)
            if all(buffer is not None for buffer in buffers):
                lent += 1
                a, out = (DeviceArray(buffer, x.shape, x.dtype) for buffer in buffers)
                job = harness.launch(harness.prepare(x), [a, a, out])
                require_equal(harness.get(out, job), x + x, "a borrowed buffer's copy to another array is wrong")
                harness.finish(harness.download(out, y, job))
                require_equal(y, x + x, "what a kernel wrote to a borrowed buffer isn't in the array")
                require(np.count_nonzero(around) == size, "memory beside a borrowed array was written")
            memory = weakref.ref(x)
            del x
            if memory() is not None:
                gc.collect()
            require(memory() is None, "a borrowed buffer keeps its array alive")
            for buffer in buffers:
                if buffer is not None:
                    executor.free(buffer)
    require(lent, "borrow() refuses even arrays that are aligned to a page")


def _patch(placed: DeviceArray, array: NDArray[Any], cut: tuple[slice, ...]) -> Patch:
    return Patch(placed.buffer, array[cut].ctypes.data - array.ctypes.data, array.strides[1], array.strides[0])


def _placed(values: NDArray[np.float32], skew: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """A copy that starts `skew` bytes into a page, and the zeroed array that it lies within."""
    around = np.zeros(values.size + _PAGE, np.float32)
    start = (-around.ctypes.data % _PAGE + _PAGE + skew) // around.itemsize
    array = around[start : start + values.size]
    array[...] = values
    return array, around


CHECKS = (copies_within, copies_from_peer, borrowing)
