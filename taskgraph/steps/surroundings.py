"""What a step's body reads besides its arguments, so that a change there makes the step's programs stale.

From the body, this follows globals and closure variables into the user's own functions, modules, classes, objects,
dicts and short lists. It watches only the attributes and keys that some of that code names. So in

    def advance(u):
        return u + config.dt * flux(u)

it watches `config`, `config.dt`, `flux`, and what `flux` reads, but not `config.frames_drawn`.
"""

import dis
import functools
import operator
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from taskgraph.steps.refusals import is_users

_WRAPPED = {
    MethodType: ("__func__", "__self__"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
}
_LONGEST = 256  # of a list or a tuple whose items are looked at
_MOST_WATCHED = 1000  # beyond this it starts afresh, as when each call passes a new closure
_UNSET = object()


class Surroundings:
    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Mapping[Any, Any], Any, Any]] = {}  # a namespace, a name, and its value
        self._cells: dict[int, tuple[CellType, Any]] = {}
        self._lists: dict[int, tuple[list[Any], list[Any]]] = {}

    def has_changed(self) -> bool:
        for namespace, name, value in self._entries.values():
            if namespace.get(name, _UNSET) is not value:
                return True
        for cell, value in self._cells.values():
            if _contents(cell) is not value:
                return True
        for now, before in self._lists.values():
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return True
        return len(self._entries) + len(self._cells) > _MOST_WATCHED

    def including(self, roots: Iterable[Any]) -> "Surroundings":
        """A copy that also watches what these reach, as it is now. Other threads may be asking this one meanwhile."""
        wider, names, count = Surroundings(), set[Any](), -1
        wider._entries, wider._cells, wider._lists = dict(self._entries), dict(self._cells), dict(self._lists)
        while len(names) > count:  # one function may name an attribute of an object that another reached
            count, pending, seen = len(names), list(roots), dict[int, Any]()
            while pending:
                if id(value := pending.pop()) not in seen:
                    seen[id(value)] = value
                    pending += wider._watch(value, names)
        return wider

    def _watch(self, value: Any, names: set[Any]) -> Iterator[Any]:
        """Yields what the value leads to."""
        if type(value) is FunctionType and _is_watched(value.__globals__):
            read, named = _names_in(value.__code__)
            names |= named
            yield from self._watch_names(value, value.__globals__, read)
            for cell in value.__closure__ or ():
                self._cells[id(cell)] = cell, _contents(cell)
                yield _contents(cell)
            yield value.__defaults__
        elif type(value) in _WRAPPED:
            yield from (getattr(value, name) for name in _WRAPPED[type(value)])
        elif isinstance(value, list | tuple) and len(value) <= _LONGEST:
            if isinstance(value, list):
                self._lists[id(value)] = value, value.copy()
            yield from value
        elif isinstance(value, dict):
            is_indexed = len(value) <= _LONGEST and names.isdisjoint(value)  # by a variable, so any key may be read
            yield from self._watch_names(value, value, value if is_indexed else names)
        elif isinstance(value, type):
            if _is_watched(getattr(sys.modules.get(value.__module__), "__dict__", {})):
                yield from (*self._watch_names(value, vars(value), {*names, "__call__"}), *value.__bases__)
        elif hasattr(value, "__dict__") and (not isinstance(value, ModuleType) or _is_watched(vars(value))):
            yield from (*self._watch_names(value, vars(value), {*names, "__wrapped__"}), type(value))

    def _watch_names(self, owner: Any, namespace: Mapping[Any, Any], names: Iterable[Any]) -> Iterator[Any]:
        for name in list(names):
            if (value := namespace.get(name, _UNSET)) is not _UNSET:
                if name != "__wrapped__":
                    self._entries[id(namespace if type(namespace) is dict else owner), name] = namespace, name, value
                yield value


def _is_watched(module: Mapping[str, Any]) -> bool:
    return is_users(module) and str(module.get("__name__")).partition(".")[0] != "taskgraph"


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code reads, and the words that it may use as attributes or keys."""
    read = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    named = {*code.co_names, *(each for each in code.co_consts if type(each) is str)}
    for inner_read, inner_named in (_names_in(each) for each in code.co_consts if type(each) is CodeType):
        read |= inner_read
        named |= inner_named
    return frozenset(read), frozenset(named)
