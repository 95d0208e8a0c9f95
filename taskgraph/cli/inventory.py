"""Finds the devices that the commands can use on this machine."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from taskgraph.cli.terminal import print_error
from taskgraph.device import DeviceInfo, Executor, HostExecutor, Operator, registry


class FoundDevice(NamedTuple):
    label: str  # as in `on=` and in traces: "gpu:0"
    name: str
    executor: Executor | HostExecutor
    info: DeviceInfo | None = None  # None for the CPU

    @property
    def backing(self) -> str:
        """Whether the device is real, simulated, or OpenCL on the CPU. Every figure is labelled with this."""
        if self.info and self.info.simulated:
            return "simulated"
        return "OpenCL on CPU" if self.info and self.info.emulated else "real"

    @property
    def factory(self) -> Callable[[], Executor]:
        """A function that makes a new executor for this device."""
        kind, _, index = self.label.partition(":")
        return partial(registry.load(kind), *([int(index)] if kind == "gpu" else []))

    def implements(self, *ops: Operator) -> bool:
        return isinstance(self.executor, HostExecutor) or all(map(self.executor.implements, ops))

    def has_room_for(self, *buffers: int) -> bool:
        """Whether buffers of these sizes fit at once."""
        info = self.info
        return info is None or (sum(buffers) <= info.memory and max(buffers) <= (info.largest_buffer or info.memory))


def find_devices() -> list[FoundDevice]:
    """The CPU, every OpenCL device that works, then one of each other kind that is installed."""
    cpu = registry.load("cpu")()
    devices = [FoundDevice("cpu:0", f"{cpu.threads} worker thread{'s' * (cpu.threads != 1)}", cpu)]
    for kind in registry.kinds():
        if kind == "cpu":
            continue
        try:
            found = registry.package(kind).discover() if kind == "gpu" else [registry.load(kind)()]
            for index, executor in enumerate(found):
                info = executor.describe()
                devices.append(FoundDevice(f"{kind}:{index}", info.name, executor, info))
        except Exception as error:  # one broken driver or plug-in shouldn't hide the other devices
            print_error(f"the {kind} is left out: {type(error).__name__}: {error}")
    return devices


def missing_gpu_hint(devices: list[FoundDevice]) -> str | None:
    """Advice on installing a driver, or None if the machine has an OpenCL device."""
    if any(device.info and device.info.kind == "gpu" for device in devices):
        return None
    return f"No OpenCL device works here, so the GPU is left out. {registry.package('gpu').INSTALL_HINT}"
