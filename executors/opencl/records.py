"""Whether a structured dtype lies in memory as a kernel's struct does.

OpenCL reports only a struct's name, and the dtype's fields may be named otherwise. So the compiler is given two
constants of the struct, one initialised with a long list of 1s and one with -1s, and a kernel copies out their bytes.
C hands such a list to the members in order, through nested structs, arrays and vectors. Each type spells the two
numbers in its own way, so the bytes show where every member is, how wide, and whether it is an integer or a float:

    struct { char a; float b; }    ones        01 00 00 00  00 00 80 3f
                                   minus ones  ff 00 00 00  00 00 80 bf

They don't show whether an integer is signed.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from executors.opencl import headers
from executors.opencl.device import Device
from taskgraph.device import DeviceError

_MOST_MEMBERS = 4096  # any after these look like padding, and aren't compared
_MOST_BYTES = 8 * _MOST_MEMBERS
_SPELLINGS = [
    (np.dtype(code), np.array(1).astype(code).tobytes(), np.array(-1).astype(code).tobytes())
    for code in ("f8", "f4", "f2", "i8", "i4", "i2", "i1", "?")
]
_PADDING = re.compile(r"_*(pad|padding|reserved|unused|dummy)[_\d]*", re.IGNORECASE)
_BODY = re.compile(r"\bstruct\b[^{};]*\{([^{}]*)\}")
_MEMBER = re.compile(r"(\w+)\s*(?:\[[^\]]*\]\s*)*[,;]")

_FILLED = """
__constant {type} taskgraph_filled[2] = {{{{{ones}}}, {{{minus_ones}}}}};
__kernel void taskgraph_layout(__global ulong *taskgraph_out) {{
    taskgraph_out[0] = sizeof({type});
    for (int taskgraph_at = 0; taskgraph_at < sizeof({type}) && taskgraph_at < {most}; ++taskgraph_at) {{
        __global uchar *taskgraph_to = (__global uchar *)(taskgraph_out + 1) + taskgraph_at;
        taskgraph_to[0] = ((__constant volatile uchar *)&taskgraph_filled[0])[taskgraph_at];
        taskgraph_to[{most}] = ((__constant volatile uchar *)&taskgraph_filled[1])[taskgraph_at];
    }}
}}"""
_SIZE_ALONE = "\n__kernel void taskgraph_layout(__global ulong *taskgraph_out) {{ *taskgraph_out = sizeof({type}); }}"


class Field(NamedTuple):
    """One number in a record."""

    name: str
    offset: int
    dtype: np.dtype[Any]


class Struct:
    """A struct type of one source. The device is asked about it when a dtype is first compared."""

    def __init__(self, device: Device, name: str, source: str, options: str) -> None:
        self._device, self._name, self._source, self._options = device, name, source, options
        self._differences: dict[np.dtype[Any], str | None] = {}

    def difference(self, dtype: np.dtype[Any]) -> str | None:
        """How the layouts differ, or None if they agree."""
        if dtype not in self._differences:
            self._differences[dtype] = self._compare(dtype)
        return self._differences[dtype]

    def _compare(self, dtype: np.dtype[Any]) -> str | None:
        numbers = list(fields(dtype))
        for field in numbers:
            if not field.dtype.isnative:
                remedy = "use .astype(x.dtype.newbyteorder('='))"
                return f"its field {field.name} isn't in this machine's byte order; {remedy}"
        included = headers.find(self._source, self._options).texts.values()
        text = headers.without_comments("\n".join([self._source, *included]))
        size, members = self._measure()
        if size is not None and size != dtype.itemsize:
            hint = (
                "" if dtype.isalignedstruct or size < dtype.itemsize else "; np.dtype(..., align=True) pads as C does"
            )
            return f"its records take {dtype.itemsize} bytes, and the struct takes {size}{hint}"
        if re.search(r"\bunion\b", text):  # an initialiser reaches only the first of a union's members
            return None
        return _misplaced(numbers, members) or _reordered(
            dtype, [_MEMBER.findall(body) for body in _BODY.findall(text)]
        )

    def _measure(self) -> tuple[int | None, list[Field]]:
        """The size and the members, as far as the compiler will say: a struct that holds a pointer can't be filled."""
        lists = {"ones": "1," * _MOST_MEMBERS, "minus_ones": "-1," * _MOST_MEMBERS}
        for question in _FILLED, _SIZE_ALONE:
            with suppress(DeviceError):
                answer = self._ask(question.format(type=self._name, most=_MOST_BYTES, **lists))
                size = int(answer[:8].view(np.uint64)[0])
                ones, minus_ones = answer[8:].reshape(2, _MOST_BYTES)[:, :size]
                return size, list(_members(ones.tobytes(), minus_ones.tobytes()))
        return None, []

    def _ask(self, question: str) -> Any:
        device = self._device
        options = f"{self._options.replace('-Werror', '')} -w"  # the lists are too long, which is a warning
        kernel = cl.Kernel(device.build(f"{self._source}\n{question}", options).handle, "taskgraph_layout")
        answer = np.zeros(8 + 2 * _MOST_BYTES, np.uint8)
        queue = cl.CommandQueue(device.context, device.handle)
        buffer = cl.Buffer(device.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=answer)
        kernel.set_arg(0, buffer)
        cl.enqueue_nd_range_kernel(queue, kernel, (1,), None)
        cl.enqueue_copy(queue, answer, buffer)
        return answer


def fields(dtype: np.dtype[Any], name: str = "", offset: int = 0) -> Iterator[Field]:
    """The numbers of a record, without its padding, strings and raw bytes. A complex number is two."""
    if dtype.names is not None:
        for child in dtype.names:
            if not _PADDING.fullmatch(child):
                inner, start = dtype.fields[child][:2]  # type: ignore[index]
                yield from fields(inner, f"{name}[{child!r}]", offset + start)
    elif dtype.subdtype is not None:
        for index in range(min(int(np.prod(dtype.shape)), _MOST_MEMBERS)):
            yield from fields(dtype.base, name, offset + index * dtype.base.itemsize)
    elif dtype.kind in "cU":
        part = np.dtype(f"{dtype.byteorder}{'u4' if dtype.kind == 'U' else f'f{dtype.itemsize // 2}'}")
        yield from (Field(name, offset + at, part) for at in range(0, dtype.itemsize, part.itemsize))
    elif dtype.kind not in "SV":
        yield Field(name, offset, dtype)


def _members(ones: bytes, minus_ones: bytes) -> Iterator[Field]:
    at = 0
    while at < len(ones):
        for dtype, one, minus_one in _SPELLINGS:
            if ones.startswith(one, at) and minus_ones.startswith(minus_one, at):
                yield Field("", at, dtype)
                at += dtype.itemsize
                break
        else:
            at += 1


def _misplaced(numbers: list[Field], members: list[Field]) -> str | None:
    """A field may lie in the struct's padding, and a member in the dtype's. Where the two meet, they must agree."""
    member_at = {member.offset + byte: member for member in members for byte in range(member.dtype.itemsize)}
    for field in numbers:
        for byte in range(field.offset, field.offset + field.dtype.itemsize):
            member = member_at.get(byte)
            if member is not None and not _agree(field, member):
                return f"its field {field.name} is {_describe(field)}, where the struct has {_describe(member)}"
    return None


def _agree(field: Field, member: Field) -> bool:
    if field.dtype == np.float16 and member.dtype == np.int16:  # how a device with no half arithmetic holds one
        return field.offset == member.offset
    return _describe(field) == _describe(member)


def _describe(field: Field) -> str:
    kind = "a float" if field.dtype.kind == "f" else "an integer"
    return f"{kind} of {8 * field.dtype.itemsize} bits at byte {field.offset}"


def _reordered(dtype: np.dtype[Any], structs: list[list[str]]) -> str | None:
    """Fields of one type can swap places and leave the bytes alike, which only their names show."""
    if dtype.fields is None:
        return None
    offsets = {name: dtype.fields[name][1] for name in dtype.names or () if not _PADDING.fullmatch(name)}
    names = sorted(offsets, key=offsets.__getitem__)
    orders = [[name for name in dict.fromkeys(members) if name in offsets] for members in structs]
    namesakes = [order for order in orders if len(order) == len(names)]
    if namesakes and names not in namesakes:
        return f"its fields are in the order {', '.join(names)}, and the struct's are {', '.join(namesakes[0])}"
    return next(filter(None, (_reordered(dtype[name].base, structs) for name in names)), None)
