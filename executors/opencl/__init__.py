"""OpenCL devices, which tasks name as `"gpu"`.

Importing this package, or describing a `Kernel`, loads neither pyopencl nor a driver: opening a device does.
"""

from typing import TYPE_CHECKING, Any

from executors.opencl.drivers import INSTALL_HINT
from executors.opencl.drivers import may_have_gpu as may_have_gpu  # for the runtime
from executors.opencl.kernel import Kernel, Local, Routine
from taskgraph.device import DeviceError

if TYPE_CHECKING:
    from executors.opencl.executor import OpenCLExecutor, discover

__all__ = ["INSTALL_HINT", "Kernel", "Local", "OpenCLExecutor", "Routine", "discover"]


def __getattr__(name: str) -> Any:
    if name not in ("OpenCLExecutor", "discover"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        import pyopencl  # noqa: F401
    except (ImportError, OSError) as error:  # as where the OpenCL loader that it needs is missing
        globals().update(OpenCLExecutor=_unavailable(error), discover=list)
        return globals()[name]
    from executors.opencl import executor

    return getattr(executor, name)


def _unavailable(cause: Exception) -> type:
    """Without pyopencl, programs see what they would with no driver."""

    class OpenCLExecutor:
        def __init__(self, *arguments: Any, **options: Any) -> None:
            raise DeviceError(f"pyopencl can't be imported ({cause}). {INSTALL_HINT}") from cause

    return OpenCLExecutor
