"""The ways to run an OpenCL workload on this machine: on each device, copying and in place."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.harness.bench import Bench
from benchmarks.harness.contender import Missing
from executors import opencl

_SHORT_NAMES = {"Portable Computing Language": "PoCL", "Intel(R) OpenCL": "Intel"}


@dataclass(frozen=True)
class Setup:
    label: str  # as "PoCL, copying"
    device: Any  # pyopencl's
    in_place: bool

    def executor(self) -> opencl.OpenCLExecutor:
        """Giving `streams=` makes a device that shares the host's memory copy, as a card does."""
        return opencl.OpenCLExecutor(self.device, streams=None if self.in_place else 2)


def setups(bench: Bench) -> Iterator[Setup]:
    """Those that `--setup` asks for. If there is none, the section says so."""
    found = list(_all_setups(bench)) if opencl.discover() else []
    chosen = [setup for setup in found if bench.setup.lower() in setup.label.lower()]
    if not chosen:
        labels = "; ".join(setup.label for setup in found)
        reason = f"--setup matches none of: {labels}" if found else opencl.INSTALL_HINT
        bench.compare("OpenCL", {"an OpenCL device": Missing(reason)})
    return iter(chosen)


def _all_setups(bench: Bench) -> Iterator[Setup]:
    from executors.opencl.device import usable_devices  # it imports pyopencl, which may not be installed

    for device in usable_devices():
        info, platform = opencl.OpenCLExecutor(device.handle).describe(), device.handle.platform.name.strip()
        driver = _SHORT_NAMES.get(platform, platform)
        bench.note(f"{driver} is {'OpenCL on a CPU: ' if info.emulated else ''}{info.name}")
        yield Setup(f"{driver}, copying", device.handle, in_place=False)
        if info.shares_memory:
            yield Setup(f"{driver}, in place", device.handle, in_place=True)
