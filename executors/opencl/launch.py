"""A kernel fitted to the shapes and dtypes of one call.

Everything that can be is checked and worked out once, so that a launch only sets arguments and enqueues. A `grid`,
`group` or `args` function is called again for each launch only if the operator has scalars, whose values may change.
"""

import math
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from executors.opencl.device import Device
from executors.opencl.faults import FaultWord
from executors.opencl.kernel import Kernel, Local, extent
from executors.opencl.signature import Slot, read_slots
from taskgraph.device import Access, DeviceArray, DeviceError, Operator, Unsupported

_Sizes = tuple[int, ...]

# A type aligned to more than 16 bytes, or any means of naming one that a search can't see through.
_WIDE_TYPE = re.compile(r"(float|int)(8|16)|(double|long)(3|4|8|16)|(short|half)16|##|(#\s*|-)include|aligned|vector_")


class Entry:
    """One kernel of a built program. It holds its arguments, so only one thread may launch it."""

    def __init__(self, device: Device, kernel: Kernel, name: str) -> None:
        self.name = name
        self.handle = cl.Kernel(device.build(kernel.source, kernel.options).handle, name)
        self.slots = read_slots(device, name, kernel.source, kernel.options)
        about = cl.kernel_work_group_info
        self.largest_group = self.handle.get_work_group_info(about.WORK_GROUP_SIZE, device.handle)
        self.largest_sides = tuple(device.handle.max_work_item_sizes)
        self.required_group = tuple(self.handle.get_work_group_info(about.COMPILE_WORK_GROUP_SIZE, device.handle))
        declared = self.handle.get_work_group_info(about.LOCAL_MEM_SIZE, device.handle)
        self.spare_local = device.handle.local_mem_size - declared
        self.binding: Binding | None = None  # whose constants it holds
        # set_arg recognises bytes only after throwing C++ exceptions, which makes it fifty times slower.
        self.set_bytes = getattr(self.handle, "_set_arg_buf", self.handle.set_arg)

    def take_constants(self, binding: "Binding") -> None:
        self.binding = None
        for index, data in binding.constants:
            self.set_bytes(index, data)
        for index, memory in binding.scratch:
            self.handle.set_arg(index, memory)
        self.binding = binding


class Library:
    """The entries that one executor has built."""

    def __init__(self, device: Device) -> None:
        self.fault_word = FaultWord(device)
        self._device = device
        self._entries: dict[tuple[str, str, str], Entry] = {}

    def entry(self, kernel: Kernel, op_name: str) -> Entry:
        key = kernel.source, kernel.options, kernel.name or f"the one for {op_name}"
        if key not in self._entries:
            names = list(self._device.build(kernel.source, kernel.options).kernels)
            name = kernel.name or (names[0] if len(names) == 1 else op_name)
            if name not in names:
                found = f"pass one of {', '.join(sorted(names))} as name=" if names else "it has no __kernel function"
                raise DeviceError(f"the source for {op_name} has no kernel named {name!r}; {found}")
            self._entries[key] = Entry(self._device, kernel, name)
        return self._entries[key]


class Binding(NamedTuple):
    """Where each of a kernel's parameters, by index, gets its value."""

    buffers: list[tuple[int, int]]  # from the operator's argument at this position
    scalars: list[tuple[int, int, Callable[[Any], bytes]]]  # likewise, through a packer
    constants: list[tuple[int, bytes]]
    scratch: list[tuple[int, Any]]


class Launch:
    """Raises `Unsupported` if the kernel doesn't fit the arguments."""

    fault_word: FaultWord | None = None  # if the kernel may write to it

    def __init__(self, entry: Entry, kernel: Kernel, op: Operator, arguments: Sequence[Any]) -> None:
        self.entry = entry
        self._kernel = kernel
        self.parameters = op.parameters
        # Borrowed memory is aligned as NumPy left it. The built-in kernels reach vectors through vloadn and vstoren.
        self.needs_alignment = kernel in op.implementations("gpu") and bool(
            _WIDE_TYPE.search(f"{kernel.source} {kernel.options}")
        )
        self._names = [parameter.name for parameter in op.parameters]
        # Each array carries its position in place of a buffer, to be recognised in what an `args` function returns.
        self._stand_ins = [
            value._replace(buffer=position) if isinstance(value, DeviceArray) else None
            for position, value in enumerate(arguments)
        ]
        written = (
            value.size
            for parameter, value in zip(op.parameters, arguments, strict=True)
            if isinstance(value, DeviceArray) and parameter.access is not None and parameter.access.writes
        )
        self._elements = next(written, None)
        has_scalars = any(stand_in is None for stand_in in self._stand_ins)
        self._rebind = has_scalars and callable(kernel.args)
        self._resize = has_scalars and (callable(kernel.grid) or callable(kernel.group))
        visible = self._visible(arguments)
        self._binding = self._bind(visible)
        self._sizes = self._size(visible)

    def enqueue(self, queue: Any, arguments: Sequence[Any], wait_for: list[Any] | None) -> Any:
        binding, grid, group = self.fitted(arguments)
        if 0 in grid:  # an error before OpenCL 2.1
            return cl.enqueue_marker(queue, wait_for)
        entry = self.entry
        if entry.binding is not binding:
            entry.take_constants(binding)
        for index, position in binding.buffers:
            entry.handle.set_arg(index, arguments[position].buffer)
        for index, position, pack in binding.scalars:
            entry.set_bytes(index, self.packed(index, pack, arguments[position]))
        return cl.enqueue_nd_range_kernel(queue, entry.handle, grid, group, None, wait_for)

    def fitted(self, arguments: Sequence[Any]) -> tuple[Binding, _Sizes, _Sizes | None]:
        """The binding, grid and group for these scalars."""
        binding, (grid, group) = self._binding, self._sizes
        if self._rebind or self._resize:
            visible = self._visible(arguments)
            if self._rebind:
                binding = self._bind(visible)
            if self._resize:
                grid, group = self._size(visible)
        return binding, grid, group

    def _visible(self, arguments: Sequence[Any]) -> list[Any]:
        return [stand_in or value for stand_in, value in zip(self._stand_ins, arguments, strict=True)]

    def _bind(self, arguments: list[Any]) -> Binding:
        entry, args = self.entry, self._kernel.args
        values = self._names if args is None else args(*arguments) if callable(args) else args
        if isinstance(values, DeviceArray) or not isinstance(values, tuple | list):
            raise TypeError(f"args of kernel {entry.name} must return a tuple, not {type(values).__name__}")
        if len(values) != len(entry.slots):
            declared = ", ".join(map(str, entry.slots))
            raise Unsupported(f"kernel {entry.name} takes {len(entry.slots)} arguments ({declared}), not {len(values)}")
        binding = Binding([], [], [], [])
        local_bytes = 0
        for index, (slot, value) in enumerate(zip(entry.slots, values, strict=True)):
            position = None
            if isinstance(value, str):
                if value not in self._names:
                    raise ValueError(f"args names {value!r}, but the parameters are {', '.join(self._names)}")
                position = self._names.index(value)
                value = arguments[position]
            if isinstance(value, DeviceArray):
                if not slot.holds(value.dtype):
                    raise self._misfit(slot, f"{self._names[value.buffer]}, an array of {value.dtype}")
                if difference := slot.difference(value.dtype):
                    raise self._misfit(slot, f"{self._names[value.buffer]}, an array of {value.dtype}: {difference}")
                binding.buffers.append((index, value.buffer))
            elif isinstance(value, Local) and slot.space == "local":
                binding.scratch.append((index, cl.LocalMemory(value.nbytes)))
                local_bytes += value.nbytes
            elif (pack := slot.packer(value)) is None:
                raise self._misfit(slot, f"the {type(value).__name__} {value!r}")
            elif position is None:
                binding.constants.append((index, self.packed(index, pack, value)))
            else:
                if isinstance(value, np.void):
                    pack(value)  # a record that doesn't fit leaves the call to another kernel
                binding.scalars.append((index, position, pack))
        self._check_writes(binding)
        if local_bytes > entry.spare_local:  # some drivers abort the process instead of refusing
            room = f"the device has {entry.spare_local:,} to spare"
            raise Unsupported(f"kernel {entry.name} asks for {local_bytes:,} bytes of local memory, and {room}")
        return binding

    def _check_writes(self, binding: Binding) -> None:
        """Refuses a kernel that can't write its results. With arguments in the wrong order it would write an input."""
        entry, accesses = self.entry, [parameter.access for parameter in self.parameters]
        written = {position for position, access in enumerate(accesses) if access is not None and access.writes}
        writable = {position for index, position in binding.buffers if not entry.slots[index].is_const}
        writes_only_results = bool(writable) and writable <= written
        for index, position in binding.buffers:
            # Of several InOut arrays, a kernel may leave some as they are.
            if position in written - writable and (accesses[position] is Access.WRITE or not writes_only_results):
                raise Unsupported(
                    f"kernel {entry.name} takes {entry.slots[index]} as const, but was given {self._names[position]}, "
                    "which the operator writes; check the order of the kernel's parameters, or give args="
                )
        if written and writable and not written & writable:
            results = " or ".join(self._names[position] for position in sorted(written))
            raise Unsupported(f"args doesn't give kernel {entry.name} {results}, which the operator writes")

    def packed(self, index: int, pack: Callable[[Any], bytes], value: Any) -> bytes:
        try:
            return pack(value)
        except (struct.error, OverflowError):
            raise self._misfit(self.entry.slots[index], f"{value!r}, which is out of its range") from None

    def _misfit(self, slot: Slot, given: str) -> Unsupported:
        meaning = "" if slot.dtype is None else f" ({slot.dtype})"
        return Unsupported(f"kernel {self.entry.name} takes {slot}{meaning}, but was given {given}")

    def _size(self, arguments: list[Any]) -> tuple[_Sizes, _Sizes | None]:
        entry, grid, group = self.entry, self._kernel.grid, self._kernel.group
        if callable(grid):
            grid = extent("grid", grid(*arguments))
        elif grid is None:
            if self._elements is None:
                raise Unsupported(f"kernel {entry.name} needs grid=, as its operator writes no array")
            grid = (self._elements,)
        if callable(group):
            group = extent("group", group(*arguments))
        if group is not None:
            if len(group) != len(grid):
                raise Unsupported(f"kernel {entry.name} has grid {grid} and group {group}, of different lengths")
            grid = tuple([-(-items // side) * side for items, side in zip(grid, group, strict=True)])
        if entry.required_group[0]:
            group = group or entry.required_group[: len(grid)]
            whole = not any(items % side for items, side in zip(grid, group, strict=True))
            if (*group, 1, 1)[:3] != entry.required_group or not whole:
                needs = f"requires whole groups of {entry.required_group}"
                raise Unsupported(f"kernel {entry.name} {needs}, but has grid {grid} and group {self._kernel.group}")
        if group and (math.prod(group) > entry.largest_group or any(map(int.__gt__, group, entry.largest_sides))):
            limits = f"{entry.largest_group} work-items, with sides up to {entry.largest_sides}"
            raise Unsupported(f"kernel {entry.name} has group {group}, but the device allows {limits}")
        return grid, group
