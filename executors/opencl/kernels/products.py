"""The tiled kernels. A CPU gets small groups with wide vectors, and a GPU large groups with narrow ones."""

import math

from executors.opencl.device import Device
from executors.opencl.kernel import Kernel, Routine
from executors.opencl.kernels import reductions
from executors.opencl.kernels.templates import QUIET, arithmetic, broadcasting, source, types
from taskgraph.device import DeviceArray

_LARGEST_PART = 7  # rows and columns of a window that are in local memory at once


def matmul(device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> Kernel | Routine:
    height, depth = (1, *a.shape)[-2:]
    width = b.shape[-1] if b.ndim > 1 else 1
    if width == 1 and b.ndim <= 2:  # tiles would be all padding
        return reductions.dot(device, a, b, out)
    stack = out.shape[: max(a.ndim, b.ndim, 2) - 2]
    work = arithmetic(out.dtype)
    if device.emulated:
        (across, down), rows, lanes = _group(device, 4, 16), 4, 64 // work.itemsize
    else:
        (across, down), rows, lanes = _group(device, 16, 16), 4, 4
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


def conv2d(device: Device, x: DeviceArray, weights: DeviceArray, out: DeviceArray) -> Kernel:
    images, channels, height, width = (1, 1, *x.shape)[-4:]
    filters, _, rows, columns = (1, 1, *weights.shape)[-4:]
    work = arithmetic(out.dtype)
    across, down = _group(device, 4 if device.emulated else 16, 16)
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


def _group(device: Device, across: int, down: int) -> tuple[int, int]:
    """The group, halved until the device allows it."""
    most, sides = device.handle.max_work_group_size, device.handle.max_work_item_sizes
    while down > 1 and (across * down > most or down > sides[1]):
        down //= 2
    while across > min(most, sides[0]):
        across //= 2
    return across, down
