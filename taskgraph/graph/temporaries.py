"""Refusing a write through `task[key]` that would land in a temporary copy, and so be lost.

Only the run can tell, since the value doesn't exist before. `value[key]` is a view or an item if asking twice gives the
same data both times. That holds for any library, and costs a second copy only where the task is about to be refused.
"""

from typing import Any

import numpy as np

from taskgraph.errors import GraphError
from taskgraph.graph.arguments import ATOMS, pick
from taskgraph.graph.libraries import bytes_of, is_labelled, views_of
from taskgraph.graph.stores import grid_of


def pick_for_writing(value: Any, keys: tuple[Any, ...]) -> Any:
    item = pick(value, keys)
    if type(item) is np.ndarray is type(value) and np.may_share_memory(item, value):
        return item
    if _is_temporary(item, value, keys):
        if grid_of(pick(value, keys[:-1])) is not None:
            fix = "pass the store itself, as tg.write(store, at=key), and have the task assign to store[key]"
        else:
            fix = "mark the whole with tg.update, and have the task assign to the part"
        path = "".join(f"[{_brief(key)}]" for key in keys)
        raise GraphError(
            f"the task writes to {type(value).__name__}{path}, which is a copy, so the write would be lost; {fix}"
        )
    return item


def _is_temporary(item: Any, value: Any, keys: tuple[Any, ...]) -> bool:
    if isinstance(item, np.number | np.bool_):
        return isinstance(pick(value, keys[:-1]), np.ndarray) or grid_of(pick(value, keys[:-1])) is not None
    arrays = _memory(item)
    is_plain_list = type(item) is list and bool(item) and ATOMS.issuperset(map(type, item))
    if not (arrays or is_plain_list) or (again := pick(value, keys)) is item:
        return False
    if is_labelled(item) and not any(array.flags.writeable for array in arrays):
        return True  # pandas shares the memory only until the first write
    others = _memory(again)
    return len(others) != len(arrays) or not (arrays and all(map(np.may_share_memory, arrays, others)))


def _memory(item: Any) -> list[Any]:
    """Less arrays of objects: a copy of one holds the same objects, and those may be what the task changes."""
    whole = item if isinstance(item, np.ndarray) else bytes_of(item)
    return [
        array for array in (views_of(item) if whole is None else [whole]) if array.size and not array.dtype.hasobject
    ]


def _brief(key: Any) -> str:
    if type(key) is tuple:
        return ", ".join(map(_brief, key))
    if type(key) is slice:
        bounds = ["" if bound is None else str(bound) for bound in (key.start, key.stop, key.step)]
        return ":".join(bounds).removesuffix(":")
    return "..." if key is ... else repr(key) if np.isscalar(key) or key is None else type(key).__name__
