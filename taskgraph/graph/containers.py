"""Taking containers apart, and making copies of them around other items.

Lists, tuples and dicts' values are the ordinary way to pass several arguments as one. A *holder* is any other
container that is searched for Tasks: a dataclass, a set, a deque, a slice, a partial, a dict by its keys, and so on.

A rebuilder keeps no item of the original, so it can be pickled, and it doesn't see later changes.
"""

import copy
import functools
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from taskgraph.errors import GraphError

CONTAINERS = (list, tuple, dict)

Rebuilder: TypeAlias = Callable[[list[Any]], Any]


class Holder(NamedTuple):
    items: Callable[[Any], Collection[Any]]
    rebuilder: Callable[[Any], Rebuilder]  # takes the original; the result takes a list in the order of `items`


def items_of(container: Any) -> Collection[Any]:
    """The items of a list or a tuple, or the values of a dict."""
    return dict.values(container) if isinstance(container, dict) else container


def rebuilder_of(container: Any) -> Rebuilder:
    """A function that makes a list, a tuple or a dict like this one, around other items."""
    kind = type(container)
    if kind is list or kind is tuple:
        return kind
    if isinstance(container, tuple):
        return _immutable(tuple, container)
    keys = list(dict.keys(container)) if isinstance(container, dict) else []  # a copy may hold them in another order
    return partial(_refill, _refill(container, keys, [None] * len(container)), keys)


def _copy(container: Any) -> Any:
    copied = copy.copy(container)
    if copied is container:
        raise GraphError(f"a {type(container).__name__} can't be copied, so it can't hold Tasks; use a dict or a list")
    return copied


def _refill(template: Any, keys: list[Any], items: list[Any]) -> Any:
    filled = _copy(template)
    if isinstance(filled, dict):
        dict.update(filled, zip(keys, items, strict=True))
    else:
        list.__setitem__(filled, slice(None), items)
    return filled


def _immutable(base: type, container: Any) -> Rebuilder:
    return partial(_new, base, type(container), getattr(container, "__dict__", None))


def _new(base: Any, kind: type, attributes: Mapping[str, Any] | None, items: list[Any]) -> Any:
    rebuilt = base.__new__(kind, items)  # a subclass's own constructor may take anything
    if attributes:
        vars(rebuilt).update(attributes)
    return rebuilt


def _mutable(container: Any) -> Rebuilder:
    blank = _copy(container)
    blank.clear()
    return partial(_extend, blank)


def _extend(blank: Any, items: list[Any]) -> Any:
    filled = _copy(blank)
    if isinstance(filled, dict):
        for key, item in _paired(items).items():
            filled[key] = item
    else:
        (filled.extend if isinstance(filled, deque) else filled.update)(items)
    return filled


def _keys_and_values(mapping: Any) -> list[Any]:
    return [*mapping.keys(), *mapping.values()]


def _paired(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items, items[len(items) // 2 :], strict=False))


def _attributes(record: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(record)  # None, a dict, or a pair of those where there are slots
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else state or {}


def _record(record: Any) -> Rebuilder:
    names = list(_attributes(record))
    return partial(_set_attributes, _set_attributes(record, names, [None] * len(names)), names)


def _set_attributes(template: Any, names: list[str], items: list[Any]) -> Any:
    filled = object.__new__(type(template)) if isinstance(template, UserDict | UserList | ChainMap) else _copy(template)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(filled, name, item)  # it may be frozen
    return filled


def _partial(kind: Any, keywords: list[str], attributes: dict[str, Any], items: list[Any]) -> Any:
    split = len(items) - len(keywords)
    rebuilt = partial.__new__(kind, *items[:split], **dict(zip(keywords, items[split:], strict=True)))
    vars(rebuilt).update(attributes)
    return rebuilt


def _slice(items: list[Any]) -> Any:
    return slice(*items)


def _proxy(items: list[Any]) -> Any:
    return MappingProxyType(_paired(items))


def _view(name: str, items: list[Any]) -> Any:
    pairs = items if name == "items" else enumerate(items) if name == "values" else zip(items, items, strict=True)
    return getattr(dict(pairs), name)()


def _itself(container: Any) -> Any:
    return container


BY_KEYS = Holder(_keys_and_values, _mutable)  # a dict
RECORD = Holder(lambda record: _attributes(record).values(), _record)
_HOLDERS: dict[Any, Holder] = {
    set | deque: Holder(_itself, _mutable),
    frozenset: Holder(_itself, partial(_immutable, frozenset)),
    slice: Holder(lambda s: (s.start, s.stop, s.step), lambda _: _slice),
    partial: Holder(
        lambda p: (p.func, *p.args, *p.keywords.values()),
        lambda p: partial(_partial, type(p), list(p.keywords), vars(p).copy()),
    ),
    MappingProxyType: Holder(_keys_and_values, lambda _: _proxy),
    type({}.keys()): Holder(_itself, lambda _: partial(_view, "keys")),
    type({}.values()): Holder(_itself, lambda _: partial(_view, "values")),
    type({}.items()): Holder(list, lambda _: partial(_view, "items")),
    SimpleNamespace | UserDict | UserList | ChainMap: RECORD,
}


def _holder_of(kind: type) -> Holder | None:
    """How to open an object of a type that isn't one of `CONTAINERS`, if it is a holder."""
    for kinds, holder in _HOLDERS.items():
        if issubclass(kind, kinds):
            return holder
    is_record = hasattr(kind, "__dataclass_fields__") or hasattr(kind, "__attrs_attrs__")
    return RECORD if is_record else None


holder_of: Callable[[type], Holder | None] = functools.lru_cache(maxsize=1024)(_holder_of)
