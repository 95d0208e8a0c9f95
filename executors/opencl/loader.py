"""The C functions of the OpenCL loader that pyopencl uses, for code that calls them without Python.

A process can hold two loaders: the system's, and the one in pyopencl's Linux wheel. On Linux and macOS a look-up in
pyopencl's extension goes on to the libraries that the extension is linked with, and so finds the right one. Windows
looks only at what a module itself exports. There the extension imports `OpenCL.dll`, and asking for that name again
gives the copy that is already loaded.
"""

import ctypes
import sys
from functools import cache

import pyopencl as cl


def entry_point(name: str) -> int | None:
    """The address of a function such as "clSetEventCallback", or None if the loader has none of that name."""
    try:
        return ctypes.cast(_loader()[name], ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


@cache
def _loader() -> ctypes.CDLL:
    return ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else cl._cl.__file__)
