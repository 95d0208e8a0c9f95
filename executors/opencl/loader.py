"""The C functions of the OpenCL loader that pyopencl uses, for code that calls them without Python.

A process can hold two loaders: the system's, and the one in pyopencl's wheel. On Linux and macOS a look-up in
pyopencl's extension goes on to the libraries that the extension is linked with, and so finds the right one. Windows
looks only at what a module itself exports, so there the loader is opened by name: the wheel's renamed copy if it has
one, or else `OpenCL.dll`. Either gives the library that is already loaded.
"""

import ctypes
import sys
from functools import cache
from pathlib import Path

import pyopencl as cl


def entry_point(name: str) -> int | None:
    """The address of a function such as "clSetEventCallback", or None if the loader has none of that name."""
    try:
        return ctypes.cast(_loader()[name], ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


@cache
def _loader() -> ctypes.CDLL:
    extension = cl._cl.__file__
    if sys.platform != "win32":
        return ctypes.CDLL(extension)
    bundled = Path(extension).parent.with_name("pyopencl.libs").glob("opencl*.dll")
    return ctypes.CDLL(str(next(bundled, "OpenCL.dll")))
