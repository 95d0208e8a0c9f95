"""Views of global and local memory.

Unlike NumPy's, a slice that passes the end is a fault, not a shorter slice. The last axis is always dense, and the
others are an instruction's repeats.
"""

import math
import operator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from executors.npu.language.core import Core
from executors.npu.language.faults import SourceLine, fault, where, whole
from executors.npu.language.memory import GLOBAL, Array, Memory

BLOCK = 32  # bytes
DTYPES = frozenset(map(np.dtype, ("float16", "float32", "int8", "uint8", "int16", "uint16", "int32", "uint32")))


class Lease:
    """One use of a buffer, from `alloc_tensor` to `free_tensor`."""

    __slots__ = ("freed",)

    def __init__(self) -> None:
        self.freed: SourceLine | None = None


class Tensor:
    __slots__ = ("array", "core", "lease", "memory", "offset", "vetted")

    def __init__(self, core: Core, memory: Memory, lease: Lease, array: Array, offset: int = 0) -> None:
        self.core = core
        self.memory = memory
        self.lease = lease
        self.array = array
        self.offset = offset  # bytes into the memory
        self.vetted = False  # `vector` has checked its memory and alignment, and needn't again

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def size(self) -> int:
        return self.array.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.dtype}{list(self.shape)} in {self.memory.name}>"

    def __iter__(self) -> Any:
        raise fault("bad operand", "a tensor can't be iterated; read its elements with get_value")

    def __bool__(self) -> bool:
        raise fault("bad operand", f"{self!r} is a view, not a number; read an element with get_value")

    def __setitem__(self, key: Any, value: Any) -> None:
        raise fault("bad operand", "a tensor can't be assigned to; use set_value, data_copy or duplicate")

    def __getitem__(self, key: Any) -> Self:
        """A view. As in Ascend C, `t[i]` on a flat tensor is all of it from element `i` on."""
        array, offset = self.array, self.offset
        if type(key) is not tuple:
            key = (key if type(key) is slice or array.ndim != 1 else slice(key, None),)
        if len(key) > array.ndim:
            raise fault("bad operand", f"{self!r} has fewer than {len(key)} axes; reshape it first")
        for part, length, stride in zip(key, array.shape, array.strides, strict=False):
            if type(part) is slice:
                start, stop = part.start or 0, length if part.stop is None else part.stop
                if type(start) is not int or type(stop) is not int:
                    start, stop = _index(start), _index(stop)
                if part.step is not None:
                    raise fault("bad operand", "a tensor's slice has no step; reshape it into rows instead")
            else:
                start = _index(part)
                stop = start + 1
            if not 0 <= start <= stop <= length:
                raise fault("out of bounds", f"[{start}:{stop}] is outside an axis of {length:,} in {self!r}")
            offset += start * stride
        if len(key) == array.ndim and type(key[-1]) is not slice:
            raise fault("bad operand", "the last axis takes a slice, such as [:, 3:4]; for an element use get_value")
        return type(self)(self.core, self.memory, self.lease, array[key], offset)

    def reshape(self, *shape: int) -> Self:
        """The first elements in this shape; there may be some left over. One length may be -1."""
        array = self.array
        if not array.flags.c_contiguous:
            raise fault("bad operand", f"{self!r} has gaps between its rows, so it can't be reshaped")
        size = math.prod(map(_index, shape))
        if size < 0:
            if array.size % size:
                raise fault("bad operand", f"{self!r} doesn't divide into shape {shape}")
            size = array.size
        if size > array.size:
            raise fault("out of bounds", f"shape {shape} needs {size:,} elements, more than {self!r} has")
        return type(self)(self.core, self.memory, self.lease, array.ravel()[:size].reshape(shape), self.offset)

    def flatten(self) -> Self:
        return self.reshape(-1)

    def get_value(self, index: int) -> Any:
        """An element, counted in C order, read by the scalar unit."""
        return self._element(index, writing=False).flat[0]

    def set_value(self, index: int, value: Any) -> None:
        self._element(index, writing=True)[...] = value

    def _element(self, index: int, writing: bool) -> Array:
        self.check_usable(writing)
        array, index = self.array, _index(index)
        if not 0 <= index < array.size:
            raise fault("out of bounds", f"there is no element {index} in {self!r}")
        if array.ndim == 1:
            element = self[index : index + 1]
        else:
            element = self[tuple(slice(int(i), int(i) + 1) for i in np.unravel_index(index, array.shape))]
        chip = self.core.chip
        cycles = chip.global_access_cycles if self.memory.space is GLOBAL else chip.local_access_cycles
        self.core.access(element, writing, cycles)
        return element.array

    def first(self, count: int) -> Self:
        array = self.array
        if array.ndim == 1 and count == array.size:
            return self
        if whole("a count", count) > array.size:
            raise fault("out of bounds", f"{count:,} elements are more than {self!r} has")
        if array.ndim != 1:
            return self.reshape(count)
        return type(self)(self.core, self.memory, self.lease, array[:count], self.offset)

    def strided(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> Self:
        """A view from the same start, which the caller knows to lie in the memory."""
        view: Array = np.ndarray(shape, self.array.dtype, self.memory.data, self.offset, strides)
        return type(self)(self.core, self.memory, self.lease, view, self.offset)

    def check_usable(self, writing: bool = False) -> None:
        if self.lease.freed is not None:
            raise fault("use after free", f"{self!r} was freed at {where(self.lease.freed)}")
        if writing and not self.array.flags.writeable:
            raise fault("bad operand", f"{self!r} is read-only; annotate it tg.Out or tg.InOut")


class GlobalTensor(Tensor):
    """An array in the device's memory. A kernel gets one for each array among its arguments."""

    __slots__ = ()


class LocalTensor(Tensor):
    """Part of a buffer inside the core."""

    __slots__ = ()

    def reinterpret_cast(self, dtype: DTypeLike) -> "LocalTensor":
        return LocalTensor(self.core, self.memory, self.lease, self.array.view(on_chip(dtype)), self.offset)

    def check_aligned(self, rows: bool = True) -> None:
        if self.offset % BLOCK:
            raise fault("misaligned", f"{self!r} starts at byte {self.offset:,}, which is not a multiple of {BLOCK}")
        array = self.array
        if rows and array.ndim > 1:
            for length, stride in zip(array.shape[:-1], array.strides, strict=False):
                if length > 1 and stride % BLOCK:
                    raise fault(
                        "misaligned", f"the rows of {self!r} are {stride} bytes apart, not a multiple of {BLOCK}"
                    )


def check_local(instruction: str, tensor: Any, *spaces: str) -> None:
    if type(tensor) is not LocalTensor or tensor.memory.space not in spaces:
        shown = repr(tensor) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise fault("bad operand", f"{instruction} needs a tensor in {' or '.join(spaces)} here, not {shown}")
    tensor.check_usable()


def on_chip(dtype: DTypeLike) -> np.dtype[Any]:
    if (found := np.dtype(dtype)) not in DTYPES:
        raise fault("bad operand", f"the chip has no {found}; it has {', '.join(sorted(map(str, DTYPES)))}")
    return found


def _index(value: Any) -> int:
    """A Python integer: an offset worked out in one of NumPy's narrow ones would wrap."""
    try:
        return operator.index(value)
    except TypeError:
        raise fault("bad operand", f"an index or a length must be a whole number, not {value!r}") from None


def padded(count: int, itemsize: int) -> int:
    """`count` elements, rounded up to whole blocks."""
    return -(-count * itemsize // BLOCK) * BLOCK // itemsize
