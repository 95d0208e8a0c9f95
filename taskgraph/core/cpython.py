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
_HEADER_BYTES, _TUPLE_HEADER_BYTES = object.__basicsize__, tuple.__basicsize__


class _EndOfHeader(Struct):
    type: Object


@inlined
def type_of(value: Object) -> Object:
    return view(_EndOfHeader, value + _HEADER_BYTES - 8).type


@inlined
def fields_of(value: Object) -> int:
    """The address of its first slot, or of the first field that its type declares in C."""
    return value + _HEADER_BYTES


@inlined
def items_of(items: Object) -> Array[Object]:
    """Of a tuple."""
    return items + _TUPLE_HEADER_BYTES  # type: ignore[return-value]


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


@c_function("PyList_Append")
def list_append(items: Object, value: Object) -> Int32: ...


@c_function("PyList_Size")
def list_size(items: Object) -> int: ...


@c_function("PyTuple_Size")
def tuple_size(items: Object) -> int: ...


@c_function("PyDict_SetItem")
def set_dict_item(items: Object, key: Object, value: Object) -> Int32: ...


@c_function("PyDict_Size")
def dict_size(items: Object) -> int: ...


@c_function("PyDict_Contains")
def dict_contains(items: Object, key: Object) -> Int32: ...


@c_function("PySet_Contains")
def set_contains(items: Object, value: Object) -> Int32: ...


@c_function("PyObject_GetAttr")
def get_attribute(owner: Object, name: Object) -> Object: ...


@c_function("PyObject_GenericSetAttr")
def set_attribute(owner: Object, name: Object, value: Object) -> Int32:
    """Skips a subclass's `__setattr__`, so setting a slot can't fail."""


@c_function("PyFunction_GetCode")
def function_code(function: Object) -> Object:
    """Returns a borrowed reference, as the next three do."""


@c_function("PyMethod_Function")
def method_function(method: Object) -> Object: ...


@c_function("PyMethod_Self")
def method_self(method: Object) -> Object: ...


@c_function("PyEval_GetFrame")
def current_frame() -> Object: ...


@c_function("PyMethod_New")
def new_method(function: Object, instance: Object) -> Object: ...


@c_function("PyFrame_GetCode")
def frame_code(frame: Object) -> Object: ...


@c_function("PyFrame_GetLasti")
def frame_offset(frame: Object) -> Int32: ...


@c_function("PyType_GenericAlloc")
def new_instance(kind: Object, items: int) -> Object: ...


@c_function("PyLong_AsLongLong")
def as_int(value: Object) -> int: ...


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


@c_function("PyErr_Clear")
def clear_exception() -> None: ...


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
