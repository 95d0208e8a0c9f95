"""How compiled code in a task finds the worker that runs it: CPython's thread-specific storage, which needs no GIL."""

import ctypes
from ctypes import PYFUNCTYPE, c_int, c_void_p

KEY: int = PYFUNCTYPE(c_void_p)(("PyThread_tss_alloc", ctypes.pythonapi))()
if not KEY or PYFUNCTYPE(c_int, c_void_p)(("PyThread_tss_create", ctypes.pythonapi))(KEY):
    raise MemoryError("there is no room for one more thread-specific key")

_set = PYFUNCTYPE(c_int, c_void_p, c_void_p)(("PyThread_tss_set", ctypes.pythonapi))


def set_worker(address: int) -> None:
    _set(KEY, address)
