"""Names under which measurements are filed, the same in every process.

An operator is known by its name and by a digest of its code, so an edit forgets what the old code cost. The digest also
covers the numbers and strings in closures, since functions from one factory share their name and their code.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from taskgraph.device import DeviceInfo
from taskgraph.graph.op import Op

Size: TypeAlias = tuple[int, tuple[np.dtype[Any], ...]]  # of a call: the bytes in its arrays, and their dtypes

HOST = "cpu"
_DEPTH = 5
_MOST_ITEMS = 32
_known: WeakKeyDictionary[Op, dict[tuple[Any, ...], str]] = WeakKeyDictionary()


def device_key(info: DeviceInfo) -> str:
    return f"{info.kind} {info.name} {info.bandwidth} {info.latency}"


def size_of(op: Op, arguments: Iterable[Any]) -> Size:
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    return max(sum(array.nbytes for array in arrays), 1), tuple(array.dtype for array in arrays)


def op_key(op: Op, kind: str, dtypes: tuple[np.dtype[Any], ...]) -> str:
    keys = _known.get(op) or _known.setdefault(op, {})
    key = keys.get((op.revision, kind, dtypes))
    if key is None:
        digest = keys.get((op.revision, kind))
        if digest is None:
            facts = "\0".join(_facts([op.reference, *op.implementations(kind)], _DEPTH))
            digest = keys[op.revision, kind] = hashlib.sha256(facts.encode(errors="replace")).hexdigest()[:12]
        key = keys[op.revision, kind, dtypes] = f"{op.name} {digest} {','.join(dtype.str[1:] for dtype in dtypes)}"
    return key


def _facts(value: Any, depth: int) -> Iterator[str]:
    """The code and constants that can be reached from a value, as strings that are the same in every process."""
    value = getattr(value, "py_func", value)
    inner: Iterable[Any] = ()
    if isinstance(value, float | str | bytes | bool) or (isinstance(value, int) and value.bit_length() < 128):
        yield repr(value)
    elif isinstance(value, CodeType):
        yield value.co_code.hex()
        inner = (*value.co_names, *value.co_consts)
    elif isinstance(value, FunctionType):
        inner = (value.__code__, *(value.__defaults__ or ()), *map(_cell_contents, value.__closure__ or ()))
    elif isinstance(value, functools.partial):
        inner = (value.func, *value.args, *value.keywords.values())
    elif type(value) is tuple or (
        type(value) is list and depth == _DEPTH
    ):  # a list in a closure tends to be a log, and changes
        inner = value[:_MOST_ITEMS]
    elif type(value) is dict:
        inner = [item for item in list(value.values())[:_MOST_ITEMS] if isinstance(item, float)]
    elif isinstance(source := getattr(value, "source", None), str):  # a kernel
        yield source
    for item in inner if depth else ():
        yield from _facts(item, depth - 1)


def _cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
