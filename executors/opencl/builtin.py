"""Kernels for the operators in `tg.ops`, made for each call's dtypes from the templates in `kernels/`.

They are ordinary `Kernel`s. Sizes are arguments and the group is fixed, so a new shape needs no new build.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any

import numpy as np

from executors.opencl.device import Device
from executors.opencl.kernel import Kernel
from executors.opencl.signature import DTYPES
from taskgraph.device import DeviceArray, Unsupported

_TYPE_NAMES: dict[np.dtype[Any], str] = {np.dtype(bool): "uchar"} | {dtype: name for name, dtype in DTYPES.items()}
_FORMATS = {np.dtype(bool): "flag", np.dtype(np.float16): "fp16"}


def _binary(name: str, device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> Kernel:
    *outer, (_, a_step, b_step) = _merged_axes(a.shape, b.shape, out.shape)
    macros = _array(device, "A", a) | _array(device, "B", b) | _output(device, out)
    if out.dtype.kind in "iu":  # NumPy wraps around, which C promises only for unsigned types
        macros["WORK"] = "ulong" if out.dtype.itemsize == 8 else "uint"
    macros |= {
        "A_STEP": a_step,
        "B_STEP": b_step,
        "INDEX": "uint" if out.size < 1 << 32 else "ulong",
        "OUTER_AXES(X)": " ".join(f"X({axis})" for axis in range(len(outer))),
    }
    strides = [stride for axis in outer for stride in axis]
    return _kernel(device, "binary", name, macros, out.size, ("a", "b", "out", out.size, *strides))


def _unary(name: str, operand: str, device: Device, x: DeviceArray, out: DeviceArray) -> Kernel:
    _require_same(x, out)
    return _kernel(device, name, name, _output(device, out), out.size, (operand, "out", out.size))


def _denoise(device: Device, image: DeviceArray, out: DeviceArray) -> Kernel:
    _require_same(image, out)
    height, width, channels = (*image.shape, 1)[:3]
    length = width * channels
    lanes = 8 if device.emulated else 1
    macros = _output(device, out) | {"LANES": lanes}
    items = height * -(-length // lanes)
    return _kernel(device, "denoise", "denoise", macros, items, ("image", "out", height, length, channels), group=64)


BUILTINS: dict[str, Callable[..., Kernel]] = {
    "add": partial(_binary, "add"),
    "multiply": partial(_binary, "multiply"),
    "relu": partial(_unary, "relu", "x"),
    "enhance": partial(_unary, "enhance", "image"),
    "denoise": _denoise,
}


def _merged_axes(a: tuple[int, ...], b: tuple[int, ...], out: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """The strides of `out`, `a` and `b` along each run of axes that broadcast alike, slowest first."""
    axes: list[tuple[int, int, int]] = []
    out_stride = a_stride = b_stride = 1
    last = None
    for back, size in enumerate(reversed(out), 1):
        if size <= 1:
            continue
        in_a, in_b = (len(shape) >= back and shape[-back] == size for shape in (a, b))
        if (in_a, in_b) != last:
            axes.append((out_stride, a_stride * in_a, b_stride * in_b))
        last = in_a, in_b
        out_stride *= size
        a_stride *= size if in_a else 1
        b_stride *= size if in_b else 1
    return axes[::-1] or [(1, 1, 1)]


def _array(device: Device, macro: str, array: DeviceArray) -> dict[str, Any]:
    if array.dtype not in _TYPE_NAMES:
        raise Unsupported(f"the built-in kernel doesn't take {array.dtype}")
    if array.dtype == np.float64 and not device.has_double:
        raise Unsupported("the device has no float64; use float32")
    return {macro: _TYPE_NAMES[array.dtype], f"{macro}_FORMAT": _FORMATS.get(array.dtype, "plain")}


def _output(device: Device, out: DeviceArray) -> dict[str, Any]:
    macros = _array(device, "OUT", out)
    return macros | {"WORK": "float" if out.dtype == np.float16 else macros["OUT"]}


def _require_same(x: DeviceArray, out: DeviceArray) -> None:
    if x.dtype != out.dtype:
        raise Unsupported(f"the built-in kernel doesn't turn {x.dtype} into {out.dtype}")


def _kernel(
    device: Device, file: str, name: str, macros: dict[str, Any], items: int, args: tuple[Any, ...], group: int = 0
) -> Kernel:
    defines = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    # A CPU runs a group as a loop, which is better long.
    group = min(group or (1024 if device.emulated else 256), device.handle.max_work_group_size)
    return Kernel(defines + _template("prelude") + _template(file), name, grid=items, group=group, args=args)


@cache
def _template(name: str) -> str:
    return files("executors.opencl").joinpath("kernels").joinpath(f"{name}.cl").read_text(encoding="utf-8")
