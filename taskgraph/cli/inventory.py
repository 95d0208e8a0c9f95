"""The devices that the commands can use on this machine, and what to install for those that are missing."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from taskgraph.cli.terminal import complain
from taskgraph.device import DeviceInfo, Executor, HostExecutor, Operator, registry


class Device(NamedTuple):
    label: str  # as in `on=` and in traces: "gpu:0"
    name: str
    executor: Executor | HostExecutor
    info: DeviceInfo | None = None  # None for the CPU

    @property
    def nature(self) -> str:
        """What a figure from this device stands for."""
        if self.info and self.info.simulated:
            return "simulated"
        return "OpenCL on CPU" if self.info and self.info.emulated else "real"

    @property
    def maker(self) -> Callable[[], Executor]:
        """What makes another executor for this device."""
        kind, _, index = self.label.partition(":")
        return partial(registry.load(kind), *([int(index)] if kind == "gpu" else []))

    def runs(self, *ops: Operator) -> bool:
        return isinstance(self.executor, HostExecutor) or all(map(self.executor.implements, ops))

    def holds(self, *buffers: int) -> bool:
        """Whether buffers of these sizes fit at once."""
        info = self.info
        return info is None or (sum(buffers) <= info.memory and max(buffers) <= (info.largest_buffer or info.memory))


def find_devices() -> list[Device]:
    """The CPU, every OpenCL device that works, then one of each other kind that is installed."""
    cpu = registry.load("cpu")()
    devices = [Device("cpu:0", f"{cpu.threads} worker thread{'s' * (cpu.threads != 1)}", cpu)]
    for kind in registry.kinds():
        if kind == "cpu":
            continue
        try:
            found = registry.package(kind).discover() if kind == "gpu" else [registry.load(kind)()]
            for index, executor in enumerate(found):
                info = executor.describe()
                devices.append(Device(f"{kind}:{index}", info.name, executor, info))
        except Exception as error:  # one broken driver or plug-in shouldn't hide the other devices
            complain(f"the {kind} is left out: {type(error).__name__}: {error}")
    return devices


def left_out(devices: list[Device]) -> str | None:
    """What to tell someone whose machine has no OpenCL device."""
    if any(device.info and device.info.kind == "gpu" for device in devices):
        return None
    return f"No OpenCL device works here, so the GPU is left out. {registry.package('gpu').INSTALL_HINT}"
