"""OpenCL devices, which tasks name as `"gpu"`.

Importing this package, or describing a `Kernel`, loads neither pyopencl nor a driver: opening a device does.
"""

from typing import TYPE_CHECKING, Any

from executors.opencl.drivers import INSTALL_HINT
from executors.opencl.drivers import may_have_gpu as may_have_gpu  # for the runtime
from executors.opencl.kernel import Kernel, Local, Routine

if TYPE_CHECKING:
    from executors.opencl.executor import OpenCLExecutor, discover

__all__ = ["INSTALL_HINT", "Kernel", "Local", "OpenCLExecutor", "Routine", "discover"]


def __getattr__(name: str) -> Any:
    if name not in ("OpenCLExecutor", "discover"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from executors.opencl import executor

    return getattr(executor, name)
