"""Kernels in which a team of work-items goes along a row. On a CPU the team is one work-item with vectors.

One team would leave most of the device idle, so a long sum takes two launches: its pieces, then their totals. There are
no atomics, so the order of a sum, and with it the result, is the same every time.
"""

import threading
from typing import Any

import numpy as np
import pyopencl as cl

from executors.opencl.device import Device
from executors.opencl.kernel import Kernel, Routine
from executors.opencl.kernels.templates import QUIET, Macros, arithmetic, group_size, source, types, within_limit
from taskgraph.device import DeviceArray

LONG = 1 << 18  # elements; a GPU's one team is done with fewer before a second launch could start
_LONGER_ON_A_CPU = 8
_PIECES = 512


def sum(device: Device, x: DeviceArray, out: DeviceArray) -> Kernel | Routine:
    if _is_long(device, x):
        return Routine(_InPieces(device, out, a=x))
    macros = types(device, arithmetic(out.dtype), a=x, out=out)
    return _by_rows(device, "totals", macros, 1, x.size, ("x", "out", x.size, x.size))


def dot(device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> Kernel | Routine:
    """Also each row of a matrix `a` with the vector `b`."""
    if out.size == 1 and _is_long(device, a):
        return Routine(_InPieces(device, out, a=a, b=b))
    macros = types(device, arithmetic(out.dtype), a=a, b=b, out=out)
    return _by_rows(device, "totals", macros, out.size, b.size, ("a", "b", 0, "out", b.size, a.size))


def softmax(device: Device, x: DeviceArray, out: DeviceArray) -> Kernel:
    length = x.shape[-1]
    macros = types(device, out.dtype, x=x, out=out)
    return _by_rows(device, "softmax", macros, x.size // max(length, 1), length, ("x", "out", length))


def _by_rows(device: Device, name: str, macros: Macros, rows: int, length: int, args: tuple[Any, ...]) -> Kernel:
    def make(most: int) -> Kernel:
        team, lanes = (1, 8) if device.emulated else (min(32 if length <= 512 else 256, most), 1)
        text = source(macros | {"TEAM": team, "LANES": lanes}, "lanes", "team", name)
        return Kernel(text, grid=rows * team, group=team, args=args, options=QUIET)

    return within_limit(device, make)


def _is_long(device: Device, x: DeviceArray) -> bool:
    return x.size > LONG * (_LONGER_ON_A_CPU if device.emulated else 1)


class _InPieces:
    def __init__(self, device: Device, out: DeviceArray, **inputs: DeviceArray) -> None:
        self._count = inputs["a"].size
        self._length = -(-self._count // (_PIECES * 32)) * 32  # so that each piece starts on a cache line
        self._pieces = DeviceArray(None, (-(-self._count // self._length),), arithmetic(out.dtype))
        self._first = self._build(device, self._length, **inputs, out=self._pieces)
        self._second = self._build(device, self._pieces.size, a=self._pieces, out=out)
        self._launching = threading.Lock()  # a kernel holds its arguments

    def _build(self, device: Device, length: int, **arrays: DeviceArray) -> tuple[Any, int]:
        kernel = _by_rows(device, "totals", types(device, self._pieces.dtype, **arrays), 1, length, ())
        return cl.Kernel(device.build(kernel.source, kernel.options).handle, "totals"), group_size(kernel)

    def __call__(self, queue: Any, a: Any, *others: Any) -> None:
        *b, out = others
        pieces = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, self._pieces.nbytes)  # the driver frees it when done
        inputs = (a.data, b[0].data, np.int64(self._length)) if b else (a.data,)
        with self._launching:
            _launch(queue, *self._first, (*inputs, pieces), self._length, self._count)
            _launch(queue, *self._second, (pieces, out.data), self._pieces.size, self._pieces.size)


def _launch(queue: Any, kernel: Any, team: int, arguments: tuple[Any, ...], length: int, count: int) -> None:
    for index, argument in enumerate((*arguments, np.int64(length), np.int64(count))):
        kernel.set_arg(index, argument)
    cl.enqueue_nd_range_kernel(queue, kernel, (-(-count // length) * team,), (team,))
