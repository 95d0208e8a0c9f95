"""Kernels whose work-items share nothing: one for each element, or for each run of neighbours."""

from typing import Any

import numpy as np

from executors.opencl.device import Device
from executors.opencl.kernel import Kernel
from executors.opencl.kernels.templates import QUIET, arithmetic, broadcasting, source, types, within_limit
from taskgraph.device import DeviceArray, Unsupported


def add(device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> Kernel:
    return _broadcast(device, "add", "VALUE(a) + VALUE(b)", out, a=a, b=b)


def multiply(device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> Kernel:
    return _broadcast(device, "multiply", "VALUE(a) * VALUE(b)", out, a=a, b=b)


def axpy(device: Device, alpha: DeviceArray, x: DeviceArray, y: DeviceArray, out: DeviceArray) -> Kernel:
    return _broadcast(device, "axpy", "VALUE(alpha) * VALUE(x) + VALUE(y)", out, alpha=alpha, x=x, y=y)


def cast(device: Device, x: DeviceArray, dtype: np.dtype[Any], out: DeviceArray) -> Kernel:
    work = out.dtype if x.dtype.kind != "f" and out.dtype == np.float16 else x.dtype
    return _flat(device, source(types(device, work, x=x, out=out), "cast"), out.size, ("x", "out", out.size))


def relu(device: Device, x: DeviceArray, out: DeviceArray) -> Kernel:
    return _flat(device, source(_alike(device, x, out), "relu"), out.size, ("x", "out", out.size))


def enhance(device: Device, image: DeviceArray, out: DeviceArray) -> Kernel:
    return _flat(device, source(_alike(device, image, out), "enhance"), out.size, ("image", "out", out.size))


def denoise(device: Device, image: DeviceArray, out: DeviceArray) -> Kernel:
    height, width, channels = (*image.shape, 1)[:3]
    length = width * channels
    lanes = 8 if device.emulated else 1
    text = source(_alike(device, image, out) | {"LANES": lanes}, "lanes", "denoise")
    return _flat(device, text, height * -(-length // lanes), ("image", "out", height, length, channels), group=64)


def _broadcast(device: Device, name: str, formula: str, out: DeviceArray, **operands: DeviceArray) -> Kernel:
    macros, strides = broadcasting(out.shape, **{operand: array.shape for operand, array in operands.items()})
    macros |= types(device, arithmetic(out.dtype), **operands, out=out) | {"NAME": name, "FORMULA": formula}
    return _flat(device, source(macros, "broadcast", "elementwise"), out.size, (*operands, "out", out.size, *strides))


def _alike(device: Device, x: DeviceArray, out: DeviceArray) -> dict[str, Any]:
    if x.dtype != out.dtype:
        raise Unsupported(f"the built-in kernel doesn't turn {x.dtype} into {out.dtype}")
    return types(device, out.dtype, out=out)


def _flat(device: Device, text: str, items: int, args: tuple[Any, ...], group: int = 0) -> Kernel:
    # A CPU runs a group as a loop, which is better long.
    wanted = group or (1024 if device.emulated else 256)
    return within_limit(
        device, lambda most: Kernel(text, grid=items, group=min(wanted, most), args=args, options=QUIET)
    )
