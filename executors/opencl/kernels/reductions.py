"""Kernels in which a team of work-items goes along a row. On a CPU the team is one work-item with vectors.

No atomics are used, so the order of a sum, and with it the result, is the same every time.
"""

from executors.opencl.device import Device
from executors.opencl.kernel import Kernel
from executors.opencl.kernels.templates import QUIET, Macros, arithmetic, source, types
from taskgraph.device import DeviceArray


def sum(device: Device, x: DeviceArray, out: DeviceArray) -> Kernel:
    return _totals(device, types(device, arithmetic(out.dtype), a=x, out=out), ("x",), 1, x.size, x.size)


def dot(device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> Kernel:
    """Also each row of a matrix `a` with the vector `b`."""
    macros = types(device, arithmetic(out.dtype), a=a, b=b, out=out)
    return _totals(device, macros, ("a", "b", 0), out.size, b.size, a.size)


def softmax(device: Device, x: DeviceArray, out: DeviceArray) -> Kernel:
    length = x.shape[-1]
    macros = types(device, out.dtype, x=x, out=out) | _team(device, length)
    rows, team = x.size // max(length, 1), macros["TEAM"]
    return Kernel(
        source(macros, "lanes", "team", "softmax"),
        grid=rows * team,
        group=team,
        args=("x", "out", length),
        options=QUIET,
    )


def _totals(device: Device, macros: Macros, inputs: tuple[object, ...], rows: int, length: int, count: int) -> Kernel:
    macros |= _team(device, length)
    text, team = source(macros, "lanes", "team", "totals"), macros["TEAM"]
    return Kernel(text, grid=rows * team, group=team, args=(*inputs, "out", length, count), options=QUIET)


def _team(device: Device, length: int) -> Macros:
    if device.emulated:
        return {"TEAM": 1, "LANES": 8}
    largest = 1 << device.handle.max_work_group_size.bit_length() - 1
    return {"TEAM": min(32 if length <= 512 else 256, largest), "LANES": 1}
