"""Writes back to the parent's objects, in place, what a process task did to its marked arguments.

The parent lists every array and mutable object that the marked arguments hold. Arrays are copied into the inbox, where
the task writes them, and are copied back from there; arrays that overlap travel as one run of bytes, so they still do.
For each other object that changed, the worker sends back its shallow state, in which the listed objects stand for
their originals. So `tg.update(tracker)` changes the same `tracker.history` list that the caller may be holding. Of a
dict it sends only the entries that changed, so that tasks that write different entries don't undo each other's work.

An object whose state can't be set, such as an iterator, is *opaque*. If its pickle has changed, the worker's copy takes
its place in whatever holds it.

Nothing at home changes unless the task succeeds. The exception is an array from `shared_empty`, which is never copied.
"""

import array
import operator
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Number
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.device.processes import segment_of
from taskgraph.errors import GraphError
from taskgraph.graph.arguments import contents
from taskgraph.graph.libraries import array_of, bytes_of, is_labelled
from taskgraph.graph.regions import Region, address_of
from taskgraph.runtime.remote.packing import bytes_between, spans_of, view_key
from taskgraph.runtime.remote.processes.shipping import ALIGNMENT, Arena, Packer

_ATOMS = frozenset({int, float, str, bytes, bool, type(None), object})
_CODE = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType)
_IMMUTABLE = (os.PathLike, str, Number, np.generic, np.dtype, *_CODE)
_HEAP_TYPE = 1 << 9


class _Accessor(NamedTuple):
    """How to read and replace the state of one sort of object."""

    get: Callable[[Any], Any]
    set: Callable[[Any, Any], None]  # takes what `change` gives
    parts: Callable[[Any], Iterable[Any]] = lambda state: ()  # the objects in a state
    change: Callable[[Any, Any], Any] = lambda before, after: after  # None if there is none


def _unless_same(before: Sequence[Any], after: Sequence[Any]) -> Sequence[Any] | None:
    return None if len(before) == len(after) and all(map(operator.is_, before, after)) else after


def _changed_pairs(before: dict[Any, Any], after: dict[Any, Any]) -> tuple[list[Any], list[Any]] | None:
    """The keys to delete, and then the pairs to assign."""
    kept = [key for key in before if key in after]
    if _unless_same(kept, list(after)[: len(kept)]) is not None:  # they are in another order
        return list(before), list(after.items())
    removed = [key for key in before if key not in after]
    assigned = [(key, value) for key, value in after.items() if key not in before or before[key] is not value]
    return (removed, assigned) if removed or assigned else None


def _set_items(target: Any, items: Any) -> None:
    target.clear()
    (target.update if isinstance(target, set) else target.extend)(items)


def _set_pairs(target: Any, change: Any) -> None:
    removed, assigned = change
    for key in removed:
        target.pop(key, None)
    for key, value in assigned:
        target[key] = value


def _slots(target: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(target)
    return state[1] if type(state) is tuple else {}


def _set_slots(target: Any, change: Any) -> None:
    removed, assigned = change
    for name in removed:
        object.__delattr__(target, name)
    for name, value in assigned:
        object.__setattr__(target, name, value)


def _viewed(target: Any) -> NDArray[Any]:
    view = array_of(target)
    assert view is not None
    return view


def _keys_and_values(pairs: dict[Any, Any]) -> Iterable[Any]:
    return *pairs, *pairs.values()


_ITEMS = _Accessor(list, _set_items, iter, _unless_same)
_PAIRS = _Accessor(lambda target: dict(target.items()), _set_pairs, _keys_and_values, _changed_pairs)
_VARS = _PAIRS._replace(get=lambda target: dict(vars(target)), set=lambda target, new: _set_pairs(vars(target), new))
_SLOTS = _PAIRS._replace(get=_slots, set=_set_slots)
_BUFFER = _Accessor(lambda target: target[:], lambda target, state: target.__setitem__(slice(None), state))
_ELEMENTS = _Accessor(
    lambda target: target.copy(),
    lambda target, state: target.__setitem__(..., state),
    lambda state: state.flat if state.dtype == object else (),
)
_PICKLED = _Accessor(lambda target: target.__reduce_ex__(4)[2], lambda target, state: target.__setstate__(state))
_VIEWED = _Accessor(lambda target: np.array(array_of(target)), lambda target, state: np.copyto(_viewed(target), state))
_CONTAINERS = (list | deque | set, _ITEMS), (dict, _PAIRS), (bytearray | array.array, _BUFFER)


def _accessors(target: Any) -> list[_Accessor]:
    """Empty if the object can't be changed from its pickled state."""
    kind = type(target)
    if isinstance(target, np.ndarray):
        return [_ELEMENTS] if target.flags.writeable else []
    if isinstance(target, type | np.dtype):
        return []
    if not is_labelled(target) and (view := array_of(target)) is not None:  # such as a torch tensor
        return [_VIEWED] if view.flags.writeable else []
    accessors = [accessor for sort, accessor in _CONTAINERS if isinstance(target, sort)]
    attributes = [_VARS] if hasattr(target, "__dict__") else []
    if accessors or isinstance(target, SimpleNamespace):
        return accessors + attributes
    is_ordinary = kind.__flags__ & _HEAP_TYPE and all(
        getattr(kind, name) is getattr(object, name) for name in ("__reduce__", "__reduce_ex__")
    )
    if is_ordinary and kind.__getstate__ is object.__getstate__:  # type: ignore[comparison-overlap]
        return [*attributes, _SLOTS]
    if hasattr(kind, "__setstate__") and kind.__module__ not in ("builtins", "itertools"):  # those give only a part
        reduced = target.__reduce_ex__(4)
        return [_PICKLED] if type(reduced) is tuple and reduced[2:3] and reduced[2] is not None else []
    return []


def state_of(target: Any) -> list[tuple[_Accessor, Any]]:
    """For `changes` to compare with."""
    return [
        (accessor, accessor.get(target) if accessor in (_ITEMS, _PAIRS, _VARS, _SLOTS) else None)
        for accessor in _accessors(target)
    ]


def changes(target: Any, before: Sequence[tuple[_Accessor, Any]]) -> list[Any]:
    return [accessor.change(state, accessor.get(target)) for accessor, state in before]


def _is_plain(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject


def _memory_of(value: Any) -> NDArray[Any] | None:
    view = None if is_labelled(value) else array_of(value)
    return bytes_of(value) if view is None else view


class Writes:
    """What one task may write. Raises `GraphError` if that can't be written back."""

    def __init__(self, operands: Sequence[Any], marked: Sequence[Any]) -> None:
        self.arrays: list[NDArray[Any]] = []
        self.objects: list[Any] = []
        self.opaque: list[Any] = []
        self._in_tuples: set[int] = set()
        self._collect(marked)
        self._copies: list[tuple[NDArray[Any], NDArray[Any]]] = []
        self._spans: list[tuple[int, int, NDArray[Any]]] = []
        self._dense: dict[Any, NDArray[Any]] = {}
        self._private = [x for x in self.arrays if x.nbytes and not ((found := segment_of(x)) and found[0].is_users)]
        self._joined = self._overlapping(operands)

    @property
    def originals(self) -> list[Any]:
        return [*self.objects, *self.arrays]

    @property
    def dense(self) -> list[int]:
        """The positions in `originals` of the arrays that are laid out alike here and in the worker."""
        return [at for at, each in enumerate(self.arrays, len(self.objects)) if each.flags.forc and each.nbytes]

    def _collect(self, marked: Sequence[Any]) -> None:
        pending, seen = list(marked), set()
        roots = set(map(id, marked))
        while pending:
            held = pending.pop()
            if type(held) in _ATOMS or id(held) in seen:
                continue
            seen.add(id(held))
            if _is_plain(held):
                if held.flags.writeable:
                    self.arrays.append(held)
            elif isinstance(held, tuple | frozenset):
                pending += held
                self._in_tuples.update(map(id, held))
            elif type(held).__module__.startswith("numpy.random") and hasattr(held, "bit_generator"):
                pending.append(held.bit_generator)
            elif accessors := _accessors(held):
                self.objects.append(held)
                for accessor in accessors:
                    if accessor is not _PICKLED and accessor is not _BUFFER:
                        pending += accessor.parts(accessor.get(held))
            elif id(held) in roots and not isinstance(held, os.PathLike | str | Number):  # those only give an order
                raise _refusal(f"it writes to a {type(held).__qualname__}, which can't be changed from a copy")
            elif not isinstance(held, _IMMUTABLE):
                self.opaque.append(held)

    def _overlapping(self, operands: Sequence[Any]) -> list[Region]:
        """The regions that must keep their places in memory, relative to each other."""
        found = {id(x): x for x in (*contents(list(operands)), *self.originals)}.values()
        others = [(x, memory) for x in found if (memory := _memory_of(x)) is not None]
        written = {id(x) for x in self.originals}
        others = [(x, memory) for x, memory in others if memory.nbytes]
        placed = sorted(((Region.of(memory), x) for x, memory in others), key=lambda pair: pair[0].start)
        joined: list[Region] = []
        open_: list[tuple[Region, Any]] = []
        for region, held in placed:
            open_ = [pair for pair in open_ if pair[0].end > region.start]
            for other_region, other in open_:
                if (id(held) in written or id(other) in written) and region.overlaps(other_region):
                    if odd := [type(x).__qualname__ for x in (held, other) if not _is_plain(x)]:
                        raise _refusal(f"it writes memory that a {odd[0]} shares with another of its arguments")
                    if not ((home := segment_of(held)) and home[0].is_users):
                        joined += region, other_region
            open_.append((region, held))
        return joined

    def lay_out(self, arena: Arena) -> Packer:
        """Copies the arrays in, and returns a packer that refers to those copies."""
        for start, end in spans_of(sorted(self._joined)):
            self._spans.append((start, end, arena.place(bytes_between(start, end), start % ALIGNMENT)))
        for original in self._private:
            copy = self.copy_of(original)
            if copy is None:
                copy = self._dense[view_key(original)] = arena.place(original)
            self._copies.append((original, copy))
        return _WritesPacker(arena, self)

    def copy_of(self, original: NDArray[Any]) -> NDArray[Any] | None:
        region = Region.of(original)
        for start, end, memory in self._spans:
            if start <= region.start and region.end <= end:
                return np.ndarray(
                    original.shape, original.dtype, memory, address_of(original) - start, original.strides
                )
        return self._dense.get(view_key(original))

    def write_back(self, changed: Sequence[Any], replacements: Mapping[int, Any]) -> None:
        """`replacements` are for the opaque objects that changed, by position."""
        new = {id(self.opaque[at]): value for at, value in replacements.items()}
        if stuck := [type(new[key]).__qualname__ for key in new.keys() & self._in_tuples]:
            raise _refusal(f"it changed a {stuck[0]} inside a tuple, which can't be changed from a copy")
        for original, copy in self._copies:
            np.copyto(original, copy)
        for target, by_accessor in zip(self.objects, changed, strict=True):
            for accessor, change in zip(_accessors(target), by_accessor, strict=True):
                if change is not None:
                    accessor.set(target, change)
                if new and accessor in (_ITEMS, _PAIRS, _VARS, _SLOTS, _ELEMENTS):
                    _replace(target, accessor, new)


def _replace(holder: Any, accessor: _Accessor, new: Mapping[int, Any]) -> None:
    state = accessor.get(holder)
    if new.keys().isdisjoint(map(id, accessor.parts(state))):
        return
    if accessor is _ITEMS:
        accessor.set(holder, [new.get(id(item), item) for item in state])
    elif accessor is _ELEMENTS:
        accessor.set(holder, np.frompyfunc(lambda item: new.get(id(item), item), 1, 1)(state))
    else:
        accessor.set(holder, ([], [(key, new[id(item)]) for key, item in state.items() if id(item) in new]))


class _WritesPacker(Packer):
    def __init__(self, arena: Arena, writes: Writes) -> None:
        super().__init__(arena)
        self._writes = writes

    def placed(self, array: NDArray[Any]) -> NDArray[Any] | None:
        copy = self._writes.copy_of(array)
        return super().placed(array) if copy is None else copy


def _refusal(reason: str) -> GraphError:
    return GraphError(f"this task can't run in a process: {reason}; allow 'cpu' in on=")
