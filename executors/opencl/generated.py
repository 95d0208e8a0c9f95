"""The kernels that are generated for a step, as launches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from executors.opencl.device import Device
from executors.opencl.kernel import Kernel
from executors.opencl.launch import Binding, Entry, Launch, Library
from taskgraph.device import DeviceArray, DeviceView, Generated, Operator, Stage, Step, Target

# In PoCL 3.1, one large or negative lane of a vector spoils these functions' results for the others.
_WRONG_IN_POCL = frozenset({"cos", "fmod", "pow", "sin", "tan"})
_KEPT_FITS = 256


class GeneratedLaunch(Launch):
    """One stage. Offsets, strides and numbers are all parameters, which `fitted` works out from the arguments."""

    needs_alignment = False

    def __init__(self, library: Library, op: Operator, code: Generated, options: str, stage: Stage) -> None:
        self.parameters = op.parameters
        self.takes_views = code.takes_views
        self._entries = {
            name: library.entry(Kernel(code.source, name, options=options), op.name) for name in stage.kernels
        }
        self.entry = self._entries[stage.kernels[0]]
        self.fault_word = None if stage.faults is None else library.fault_word
        self._stage = stage
        # By strides and numbers.
        self._fits: dict[Any, tuple[Entry, tuple[Binding, tuple[int, ...], tuple[int, ...]]]] = {}

    def fitted(self, arguments: Sequence[Any]) -> tuple[Binding, tuple[int, ...], tuple[int, ...] | None]:
        key = tuple([x[3:] if isinstance(x, DeviceArray | DeviceView) else repr(x) for x in arguments])
        if (found := self._fits.get(key)) is None:
            kernel, buffers, numbers, grid, group = self._stage.fit(arguments)
            if self.fault_word is not None:
                numbers = [*numbers, *self.fault_word.parameters(self._stage.faults or ())]
            binding = Binding(list(enumerate(buffers)), [], list(enumerate(numbers, len(buffers))), [])
            if len(self._fits) >= _KEPT_FITS:
                self._fits.clear()
            found = self._fits[key] = self._entries[kernel], (binding, grid, group)
        self.entry, fit = found
        return fit


class Stages(NamedTuple):
    stages: Sequence[tuple[GeneratedLaunch, Sequence[int]]]
    temporaries: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]
    takes_views: bool


def prepare(library: Library, device: Device, op: Operator, step: Step, arguments: Sequence[Any]) -> Any:
    """A kernel that needs many registers may allow only smaller groups than its device does."""
    handle = device.handle
    exact = handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    options = "-w" + " -cl-fp32-correctly-rounded-divide-sqrt" * bool(exact)
    long_atomics = "cl_khr_int64_base_atomics" in handle.extensions.split()
    wrong = _WRONG_IN_POCL if "portable computing language" in handle.platform.name.lower() else frozenset()
    target = Target(device.emulated, device.has_double, long_atomics, min(handle.max_work_group_size, 256), wrong)
    code = step.for_opencl(target, arguments)
    launches = [GeneratedLaunch(library, op, code, options, stage) for stage in code.stages]
    largest = min(
        (entry.largest_group for x in launches for entry in x._entries.values()), default=target.largest_group
    )
    if largest < target.largest_group:
        code = step.for_opencl(target._replace(largest_group=largest), arguments)
        launches = [GeneratedLaunch(library, op, code, options, stage) for stage in code.stages]
    if len(launches) == 1 and not code.temporaries:
        return launches[0]
    positions = range(len(arguments) + len(code.temporaries))
    return Stages([(launch, positions) for launch in launches], code.temporaries, code.takes_views)
