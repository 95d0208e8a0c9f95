"""A built kernel's parameters, and which values fit them.

The types come from the compiler, so macros and typedefs are seen through. An array must have exactly the element type
that the kernel reads, since any other would be reinterpreted silently, and a record must lie as the struct does.
A number is converted, if its kind allows.
"""

import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from executors.opencl.device import Device
from executors.opencl.records import Struct, fields
from taskgraph.device import DeviceError, Unsupported

DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(code)
    for name, code in zip(
        ("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "half", "float", "double"),
        ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"),
        strict=True,
    )
}
_WIDTHS = (1, 2, 3, 4, 8, 16)
_STRUCT_CODES = dict(zip(DTYPES.values(), "bBhHiIqQefd", strict=True))
_BUILT_IN = re.compile(rf"({'|'.join(DTYPES)})(2|3|4|8|16)?")


class Slot(NamedTuple):
    """One parameter of a kernel."""

    name: str
    type_name: str  # as declared, without the star
    space: str  # "buffer", "local" or "value"
    dtype: np.dtype[Any] | None  # of one component; None for a struct or void
    width: int  # components in a vector type
    is_const: bool  # a pointer that the kernel can't write through
    record: Struct | None  # the type, if it is a struct

    def __str__(self) -> str:
        return f"`{'__local ' * (self.space == 'local')}{self.type_name} {'*' * (self.space != 'value')}{self.name}`"

    def holds(self, dtype: np.dtype[Any]) -> bool:
        """Whether an array of `dtype` can be passed here, if `difference` finds none."""
        if self.space != "buffer" or dtype.hasobject:
            return False
        if self.dtype is None:
            return self.type_name == "void" or dtype.kind == ("b" if self.type_name == "bool" else "V")
        if dtype.kind == "b":
            return self.dtype.itemsize == 1
        if dtype.kind == "c":
            return self.width == 2 and self.dtype.kind == "f" and dtype == np.dtype(f"c{2 * self.dtype.itemsize}")
        return dtype == self.dtype

    def difference(self, dtype: np.dtype[Any]) -> str | None:
        """How a record of `dtype` differs from the parameter's struct or vector, if it does."""
        if self.record is not None:
            return self.record.difference(dtype)
        if self.space == "value" and self.dtype is not None:
            size, lanes = self.dtype.itemsize, self.width + (self.width == 3)
            found = [(field.offset, field.dtype) for field in fields(dtype)][: self.width]
            wanted = [(lane * size, self.dtype) for lane in range(self.width)]
            if dtype.itemsize != lanes * size or found not in (wanted, []):
                return f"it isn't {self.width} of {self.dtype} in {lanes * size} bytes"
        return None

    def packer(self, value: Any) -> Callable[[Any], bytes] | None:
        """What turns values of this one's type into the parameter's bytes, or None if they don't fit."""
        if self.space != "value":
            return None
        if isinstance(value, np.void):  # a struct, or one of pyopencl's vectors
            return self._pack_record if self.dtype is None or self.width > 1 else None
        if self.dtype is None:
            return None
        code = _STRUCT_CODES[self.dtype]
        if self.width > 1:
            pack = struct.Struct(f"={self.width}{code}{self.dtype.itemsize * (self.width == 3)}x").pack
            if isinstance(value, complex | np.complexfloating) and self.width == 2 and self.dtype.kind == "f":
                return lambda number: pack(number.real, number.imag)
            return (lambda parts: pack(*parts)) if type(value) in (tuple, list) and len(value) == self.width else None
        pack = struct.Struct(f"={code}").pack
        if isinstance(value, np.bool_):
            return lambda flag: pack(bool(flag))
        if isinstance(value, int | np.integer) or (isinstance(value, float | np.floating) and self.dtype.kind == "f"):
            return pack
        return None

    def _pack_record(self, value: np.void) -> bytes:
        """Each value is checked, since records of every dtype have one Python type, and so share a prepared kernel."""
        native = value.dtype.newbyteorder("=")
        if value.dtype.hasobject or (difference := self.difference(native)):
            reason = "it holds Python objects" if value.dtype.hasobject else difference
            raise Unsupported(f"{self} was given a record of {value.dtype}: {reason}")
        return np.asarray(value).astype(native, copy=False).tobytes()


def read_slots(device: Device, kernel_name: str, source: str, options: str) -> list[Slot]:
    slots = []
    structs: dict[str, Struct] = {}
    for name, declared, is_local, is_const in device.build(source, options).kernels[kernel_name]:
        space = "local" if is_local else "buffer" if "*" in declared else "value"
        type_name = declared.replace("*", "").strip()
        if match := _BUILT_IN.fullmatch(type_name.replace("unsigned ", "u").removeprefix("signed ")):
            element: tuple[np.dtype[Any] | None, int] = DTYPES[match[1]], int(match[2] or 1)
        elif type_name in ("void", "bool") or space == "local":
            element = None, 1
        else:
            element = _resolve_typedef(device, type_name, source, options)
            if element[0] is None:
                structs.setdefault(type_name, Struct(device, type_name, source, options))
        slots.append(Slot(name, type_name, space, *element, is_const, structs.get(type_name)))
    return slots


def _resolve_typedef(device: Device, alias: str, source: str, options: str) -> tuple[np.dtype[Any] | None, int]:
    """Drivers report a typedef by its own name. Have the compiler say what it is, in an attribute that can be read."""
    candidates = [
        (name, width)
        for name in DTYPES
        for width in _WIDTHS
        if (name != "double" or device.has_double) and (name != "half" or width == 1 or device.has_half)
    ]
    number = " + ".join(
        f"{index} * __builtin_types_compatible_p({alias}, {name}{width if width > 1 else ''})"
        for index, (name, width) in enumerate(candidates, 1)
    )
    enable = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n" * device.has_half
    question = f"__kernel __attribute__((reqd_work_group_size(1 + {number}, 1, 1))) void taskgraph_type(void) {{}}"
    try:
        kernel = cl.Kernel(device.build(f"{source}\n{enable}{question}", options).handle, "taskgraph_type")
    except DeviceError:
        return None, 1
    answer = kernel.get_work_group_info(cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE, device.handle)[0] - 1
    if answer == 0:
        return None, 1
    name, width = candidates[answer - 1]
    return DTYPES[name], width
