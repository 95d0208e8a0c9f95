"""The part of CPython's C API that workers use. An object is its address. All but `take_gil` need the GIL.

On a free-threaded build "the GIL" is the thread's attached state. Python may be called only with that, but it keeps
no other thread out, so whatever the GIL guards has a second guard there, under `if FREE_THREADED`. The compiler drops
those branches from an ordinary build. An extension may switch the GIL on at any time, so they must be right either way.
"""

import sysconfig

from taskgraph.core.foreign import c_function
from taskgraph.core.jit import compiled, inlined
from taskgraph.core.pointers import address_of, view
from taskgraph.core.structs import Array, Int32, Struct
from taskgraph.core.system import stack_words

Object = int
NULL = 0
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
_HEADER_BYTES = object.__basicsize__


class _EndOfHeader(Struct):
    type: Object


@inlined
def type_of(value: Object) -> Object:
    return view(_EndOfHeader, value + _HEADER_BYTES - 8).type


@c_function("PyEval_SaveThread")
def release_gil() -> int:
    """Returns the thread's state, for `take_gil`."""


@c_function("PyEval_RestoreThread")
def take_gil(thread_state: int) -> None: ...


@c_function("Py_IncRef")
def incref(value: Object) -> None: ...


@c_function("Py_DecRef")
def decref(value: Object) -> None:
    """Accepts NULL. May run any Python code, and so let other threads in."""


@c_function("PyObject_Vectorcall")
def call(function: Object, arguments: Array[Object], count: int, keywords: Object) -> Object: ...


@c_function("PyList_GetItemRef" if FREE_THREADED else "PyList_GetItem")
def list_item(items: Object, index: int) -> Object:
    """Returns a borrowed reference; or a new one if FREE_THREADED, where another thread may be resizing the list."""


@c_function("PyList_SetItem")
def set_list_item(items: Object, index: int, value: Object) -> Int32:
    """Takes over the reference to `value`, and drops the old item."""


@c_function("PyLong_FromLongLong")
def new_int(value: int) -> Object: ...


@c_function("PyFloat_FromDouble")
def new_float(value: float) -> Object: ...


@c_function("PyBool_FromLong")
def new_bool(value: int) -> Object: ...


@c_function("PyContext_Copy")
def copy_context(context: Object) -> Object: ...


@c_function("PyContext_Enter")
def enter_context(context: Object) -> Int32: ...


@c_function("PyContext_Exit")
def exit_context(context: Object) -> Int32: ...


@c_function("PyErr_Fetch")
def _fetch_error(kind: int, value: int, traceback: int) -> None: ...


@c_function("PyErr_NormalizeException")
def _normalize_error(kind: int, value: int, traceback: int) -> None: ...


@c_function("PyException_SetTraceback")
def _set_traceback(error: Object, traceback: Object) -> Int32: ...


@c_function("PyErr_WriteUnraisable")
def report_unraisable(source: Object) -> None: ...


@compiled
def take_exception() -> Object:
    """Clears the current exception and returns it, with its traceback."""
    parts = stack_words(3)  # its type, value and traceback
    at = address_of(parts)
    _fetch_error(at, at + 8, at + 16)
    _normalize_error(at, at + 8, at + 16)
    if parts[2] != NULL:
        _set_traceback(parts[1], parts[2])
    decref(parts[0])
    decref(parts[2])
    return parts[1]
