"""The memory behind other libraries' arrays, found without importing those libraries.

Nothing here copies, loads or computes data. An array that would need that, such as a lazy one, shows no memory, and
counts by identity like any other object.

    buffers                     the buffer protocol
    torch, JAX, Arrow, ...      DLPack, or NumPy's array interface
    xarray                      whatever holds each data variable
    pandas                      each column that has a NumPy dtype
"""

import array
import contextlib
import functools
import mmap
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.graph.regions import address_of

_BUFFERS = (bytearray, memoryview, array.array, mmap.mmap)
_HOST_DEVICES = (1, 3)  # DLPack's kDLCPU and kDLCUDAHost, which is pinned memory

Arrays = list[NDArray[Any]]


class _Protocol(NamedTuple):
    views: Callable[[Any], Arrays]
    is_array: bool  # the object is one array, which keys index by position


def bytes_of(value: Any) -> NDArray[Any] | None:
    """The memory of a mutable buffer, which an array may share."""
    if isinstance(value, _BUFFERS):
        with contextlib.suppress(ValueError, BufferError):  # closed, or with no memory to show
            return np.asarray(memoryview(value))
    return None


def views_of(value: Any) -> Arrays:
    """The host memory of another library's array or table. Empty for all else, NumPy's arrays too."""
    protocol = _protocol_of(type(value))
    if protocol is not None:
        with contextlib.suppress(Exception):  # each library has its own error for an array that it can't show
            return protocol.views(value)
    return []


def array_of(value: Any) -> NDArray[Any] | None:
    """The value as one NumPy array over the same memory, with the same shape, if it is that."""
    if isinstance(value, np.ndarray):
        return value
    protocol = _protocol_of(type(value))
    views = views_of(value) if protocol is not None and protocol.is_array else ()
    return views[0] if views else None


def is_labelled(value: Any) -> bool:
    """Whether it is of xarray's or pandas' kind, which keep more than their elements."""
    protocol = _protocol_of(type(value))
    return protocol is not None and protocol.views not in (_exported, _interfaced)


def for_operator(value: Any, label: str) -> NDArray[Any] | None:
    """As `array_of`, but raises `TypeError` for an array that NumPy would compute wrongly with."""
    view = array_of(value)
    if view is not None and getattr(value, "requires_grad", False):
        raise TypeError(f"{label} requires grad, which an operator would not record; pass its .detach()")
    if view is not None and view.dtype.kind == "V" and not isinstance(value.dtype, np.dtype):
        raise TypeError(f"{label} is a {value.dtype} {type(value).__name__} that NumPy can't view; convert it first")
    return view


def _exported(value: Any) -> Arrays:
    if value.__dlpack_device__()[0] not in _HOST_DEVICES:
        return []
    if getattr(value, "requires_grad", False):
        value = value.detach()
    try:
        view = np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError):
        return [_opaque(value)]
    if not view.flags.writeable and hasattr(value, "__array__"):  # older NumPy makes every DLPack import read-only
        other = np.asarray(value)
        return [other if address_of(other) == address_of(view) else view]
    return [view]


def _opaque(tensor: Any) -> NDArray[Any]:
    """The elements of a torch tensor as raw bytes, for what DLPack or NumPy refuses: bfloat16, a lazy conjugate."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "typestr": f"|V{size}",
        "data": (tensor.data_ptr(), False),
        "shape": tuple(tensor.shape),
        "strides": tuple(size * stride for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))


def _interfaced(value: Any) -> Arrays:
    is_pointer = type(value.__array_interface__.get("data")) is tuple  # bytes would be a copy
    return [np.asarray(value)] if is_pointer else []


def _variable(value: Any) -> Arrays:
    data = getattr(value, "variable", value)._data  # the public `.data` would load a variable that is in a file
    return [data] if isinstance(data, np.ndarray) else views_of(data)


def _dataset(value: Any) -> Arrays:
    return [view for name in value.data_vars for view in _variable(value.variables[name])]


def _series(value: Any) -> Arrays:
    return [np.asarray(value)] if isinstance(value.dtype, np.dtype) else []


def _frame(value: Any) -> Arrays:
    return [view for _, column in value.items() for view in _series(column)]


def _find_protocol(kind: type) -> _Protocol | None:
    def has(*names: str) -> bool:
        return all(hasattr(kind, name) for name in names)

    if issubclass(kind, np.ndarray | np.generic):
        return None
    if has("data_vars", "variables"):
        return _Protocol(_dataset, False)
    if has("dims", "isel", "dtype"):
        return _Protocol(_variable, True)
    if has("iloc", "items", "__array__"):
        return _Protocol(_series if has("dtype") else _frame, False)
    if has("__dlpack__", "__dlpack_device__"):
        return _Protocol(_exported, True)
    if has("__array_interface__", "shape"):  # a PIL image has no shape, and copies itself to answer
        return _Protocol(_interfaced, True)
    return None


_protocol_of: Callable[[type], _Protocol | None] = functools.lru_cache(maxsize=1024)(_find_protocol)
