"""The built-in executors. Each is imported on first use, so a CPU-only program never loads a device driver."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from executors.cluster import ClusterExecutor
    from executors.cpu import CPUExecutor
    from executors.dsp import DSPExecutor
    from executors.fpga import FPGAExecutor
    from executors.npu import NPUExecutor
    from executors.opencl import OpenCLExecutor
    from executors.process import ProcessExecutor

__all__ = [
    "CPUExecutor",
    "ClusterExecutor",
    "DSPExecutor",
    "FPGAExecutor",
    "NPUExecutor",
    "OpenCLExecutor",
    "ProcessExecutor",
]

_PACKAGES = {
    "CPUExecutor": "cpu",
    "ClusterExecutor": "cluster",
    "DSPExecutor": "dsp",
    "FPGAExecutor": "fpga",
    "NPUExecutor": "npu",
    "OpenCLExecutor": "opencl",
    "ProcessExecutor": "process",
}


def __getattr__(name: str) -> Any:
    if name == "process":  # for `executors.process.shared_empty`
        return import_module(f"{__name__}.{name}")
    if name not in _PACKAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_PACKAGES[name]}"), name)
