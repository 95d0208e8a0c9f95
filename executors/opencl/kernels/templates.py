"""Turns the `.cl` templates into sources, by defining the macros that describe a call's arrays."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, TypeAlias

import numpy as np

from executors.opencl.device import Device
from executors.opencl.kernel import Kernel
from executors.opencl.signature import DTYPES
from taskgraph.device import DeviceArray, Unsupported

Macros: TypeAlias = dict[str, Any]
Shape: TypeAlias = tuple[int, ...]

QUIET = "-w"  # PoCL prints warnings on the terminal for vectors that are wider than the processor's

_TYPE_NAMES: dict[np.dtype[Any], str] = {np.dtype(bool): "uchar"} | {dtype: name for name, dtype in DTYPES.items()}
_FORMATS = {np.dtype(bool): "flag", np.dtype(np.float16): "fp16"}


def source(macros: Macros, *templates: str) -> str:
    defines = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    return defines + "".join(map(_template, ("prelude", *templates)))


@cache
def _template(name: str) -> str:
    return files("executors.opencl.kernels").joinpath(f"{name}.cl").read_text(encoding="utf-8")


def within_limit(device: Device, make: Callable[[int], Kernel]) -> Kernel:
    """The kernel with the largest group that the device can run. `make` is given the most work-items, a power of two.

    A kernel's own limit follows from the registers that it needs, and so is known only once it is built.
    """
    most = min(device.handle.max_work_group_size, device.handle.max_work_item_sizes[0])
    while True:
        kernel = make(1 << most.bit_length() - 1)
        most = device.build(kernel.source, kernel.options).largest_group
        if group_size(kernel) <= most:
            return kernel


def group_size(kernel: Kernel) -> int:
    assert isinstance(kernel.group, tuple)
    return math.prod(kernel.group)


def types(device: Device, work: np.dtype[Any], **arrays: DeviceArray) -> Macros:
    """What prelude.cl needs. Raises `Unsupported` for a dtype that the device can't take."""
    macros: Macros = {}
    for name, array in arrays.items():
        if array.dtype not in _TYPE_NAMES:
            raise Unsupported(f"the built-in kernel doesn't take {array.dtype}")
        if array.dtype == np.float64 and not device.has_double:
            raise Unsupported("the device has no float64; use float32")
        macros |= {f"{name}_TYPE": _TYPE_NAMES[array.dtype], f"{name}_FORMAT": _FORMATS.get(array.dtype, "plain")}
    return macros | {"WORK": "float" if work == np.float16 else _TYPE_NAMES[work]}


def arithmetic(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type to add and multiply in. NumPy's integers wrap around, which C promises only for unsigned ones."""
    return np.dtype(f"{'u' if dtype.kind in 'biu' else 'f'}{8 if dtype.itemsize == 8 else 4}")


def broadcasting(out: Shape, **operands: Shape) -> tuple[Macros, list[int]]:
    """What broadcast.cl needs, and the arguments for its STRIDES."""
    *outer, (_, *steps) = _merged_axes(out, list(operands.values()))
    macros = {f"{name}_STEP": step for name, step in zip(operands, steps, strict=True)} | {
        "INDEX": "uint" if math.prod(out) < 1 << 32 else "ulong",
        "OPERANDS(X, k)": " ".join(f"X({name}, k)" for name in operands),
        "OUTER_AXES(X)": " ".join(f"X({axis})" for axis in range(len(outer))),
    }
    return macros, [stride for axis in outer for stride in axis]


def _merged_axes(out: Shape, operands: Sequence[Shape]) -> list[Shape]:
    """The strides of `out` and of each operand along each run of axes that broadcast alike, slowest first."""
    shapes = [out, *operands]
    axes: list[Shape] = []
    strides = [1] * len(shapes)
    last = None
    for back, size in enumerate(reversed(out), 1):
        if size <= 1:
            continue
        moves = [len(shape) >= back and shape[-back] == size for shape in shapes]
        if moves != last:
            axes.append(tuple(stride * moving for stride, moving in zip(strides, moves, strict=True)))
        last = moves
        strides = [stride * size if moving else stride for stride, moving in zip(strides, moves, strict=True)]
    return axes[::-1] or [(1,) * len(shapes)]
