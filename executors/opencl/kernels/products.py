"""The tiled kernels. A CPU gets small groups with wide vectors, and a GPU large groups with narrow ones."""

import math
from functools import partial

from executors.opencl.device import Device
from executors.opencl.kernel import Kernel
from executors.opencl.kernels.templates import QUIET, arithmetic, broadcasting, source, types, within_limit
from taskgraph.device import DeviceArray

_LARGEST_PART = 7  # rows and columns of a window that are in local memory at once


def matmul(device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> Kernel | None:
    if out.dtype.kind == "c" or b.ndim == 1 or b.shape[1:] == (1,):  # for a vector, tiles would be all padding
        return None
    return within_limit(device, partial(_matmul, device, a, b, out))


def conv2d(device: Device, x: DeviceArray, weights: DeviceArray, out: DeviceArray) -> Kernel | None:
    return None if out.dtype.kind == "c" else within_limit(device, partial(_conv2d, device, x, weights, out))


def _matmul(device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray, most: int) -> Kernel:
    height, depth = (1, *a.shape)[-2:]
    width = b.shape[-1]
    stack = out.shape[: max(a.ndim, b.ndim, 2) - 2]
    work = arithmetic(out.dtype)
    if device.emulated:
        (across, down), rows, lanes = _group(device, most, 4, 16), 4, 64 // work.itemsize
    else:
        (across, down), rows, lanes = _group(device, most, 16, 16), 4, 4
    step = 64 if device.emulated else 16
    while step > lanes and step * (down * rows + across * lanes) * work.itemsize > device.handle.local_mem_size:
        step //= 2
    macros, strides = broadcasting(stack, a=a.shape[:-2], b=b.shape[:-2])
    macros |= types(device, work, a=a, b=b, out=out)
    macros |= {"ACROSS": across, "DOWN": down, "ROWS": rows, "LANES": lanes, "DEPTH": step}
    return Kernel(
        source(macros, "lanes", "broadcast", "matmul"),
        grid=(-(-width // lanes), -(-height // rows), math.prod(stack)),
        group=(across, down, 1),
        options=QUIET,
        args=("a", "b", "out", height, width, depth, *strides),
    )


def _conv2d(device: Device, x: DeviceArray, weights: DeviceArray, out: DeviceArray, most: int) -> Kernel:
    images, channels, height, width = (1, 1, *x.shape)[-4:]
    filters, _, rows, columns = (1, 1, *weights.shape)[-4:]
    work = arithmetic(out.dtype)
    across, down = _group(device, most, 4 if device.emulated else 16, 16)
    lanes = 64 // work.itemsize if device.emulated else 1
    together = 1 if filters < 3 else 4
    macros = types(device, work, x=x, weights=weights, out=out)
    macros |= {"ACROSS": across, "DOWN": down, "LANES": lanes, "FILTERS": together}
    macros |= {"PART_ROWS": _part(rows), "PART_COLUMNS": _part(columns)}
    return Kernel(
        source(macros, "lanes", "conv2d"),
        grid=(-(-out.shape[-1] // lanes), out.shape[-2], images * -(-filters // together)),
        group=(across, down, 1),
        options=QUIET,
        args=("x", "weights", "out", channels, height, width, filters, rows, columns),
    )


def _part(side: int) -> int:
    """Two sizes serve all windows, so that few programs are built."""
    return 3 if side <= 3 else _LARGEST_PART


def _group(device: Device, most: int, across: int, down: int) -> tuple[int, int]:
    """The group, halved until it has at most `most` work-items and the device allows its height."""
    while down > 1 and (across * down > most or down > device.handle.max_work_item_sizes[1]):
        down //= 2
    return min(across, most), down
