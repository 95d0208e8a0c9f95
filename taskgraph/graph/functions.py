"""Seeing through a task's function, to the arguments that a partial binds and the operator that a wrapper hides."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import getattr_static
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np

from taskgraph.access import Access
from taskgraph.callables import DEFERRING, MAKE_ITERATORS, is_lazy, layers, positional_names
from taskgraph.errors import GraphError
from taskgraph.graph.arguments import PLACEHOLDER, SCALARS, has_references
from taskgraph.graph.containers import holder_of
from taskgraph.graph.marks import Mark, update, write
from taskgraph.graph.op import Op
from taskgraph.graph.task import Item, Owner, Task

Arguments = tuple[Any, Sequence[Any], Mapping[str, Any]]  # a function, and what it is called with

NUMPY_FUNCTIONS = (np.ufunc, type(np.sum))  # they can't be weakly referenced, and live as long as the process
_MOST_REMEMBERED = 256
_plain_wrappers: dict[int, Callable[[], Any]] = {}  # weak references, by id: compiled and decorated functions


def simplified(graph: Owner, fn: Any, *args: Any) -> tuple[Any, ...] | None:
    """The same call as `(function, *args)`, with a plain function; or None if there is more to it than that."""
    if type(fn) is partial and not (fn.keywords or fn.__dict__):
        func, bound = fn.func, fn.args
        if id(func) in graph._table.plain or _remember_if_plain(graph, func):
            for value in bound:
                if type(value) not in SCALARS:
                    return (func,) + bound + args  # noqa: RUF005  (it is quicker)
            return (fn,) + args  # noqa: RUF005
    return (fn, *args) if _remember_if_plain(graph, fn) else None


def _remember_if_plain(graph: Owner, fn: Any) -> bool:
    if type(fn) is Op or not is_plain(fn, graph):
        return False
    known = graph._table.plain
    if len(known) < _MOST_REMEMBERED and not holder_of(type(fn)):  # a dataclass may yet be given a Task
        known[id(fn)] = fn
    return True


def is_plain(fn: Any, graph: Owner) -> bool:
    """Whether it is callable, brings no data or marks of its own, and is done with its arguments when it returns.

    The common kinds are answered first, because programs make a new bound method or partial for each task.
    """
    kind = type(fn)
    if kind is partial:
        if binds_data(fn):
            return False
        fn = fn.func
        kind = type(fn)
    if kind is MethodType and type(fn.__self__) is not Op:
        fn = fn.__func__
        kind = type(fn)
    if kind is FunctionType and not fn.__dict__:
        return not fn.__code__.co_flags & DEFERRING
    if kind is BuiltinFunctionType and type(fn.__self__) is not type:
        return fn not in MAKE_ITERATORS
    if (known := _plain_wrappers.get(id(fn))) is not None and known() is fn:
        return True
    if _has_plain_instances(kind) and not hasattr(fn, "__wrapped__"):
        return True
    if not callable(fn) or is_lazy(fn) or operator_beneath(fn):
        return False
    if holder_of(kind):
        return not (binds_data(fn) if isinstance(fn, partial) else has_references(fn, graph))
    if len(_plain_wrappers) >= _MOST_REMEMBERED:
        _plain_wrappers.clear()
    if kind.__weakrefoffset__ or kind in NUMPY_FUNCTIONS:
        _plain_wrappers[id(fn)] = weakref.ref(fn) if kind.__weakrefoffset__ else lambda: fn
    return True


def _instances_are_plain(kind: type) -> bool:
    """Unless they wrap something."""
    call = getattr_static(kind, "__call__", None)
    is_ordinary = type(call) is FunctionType and not (holder_of(kind) or issubclass(kind, type | Op))
    return is_ordinary and not (is_lazy(call) or hasattr(kind, "__getattr__"))


_has_plain_instances: Callable[[type], bool] = functools.lru_cache(_MOST_REMEMBERED)(_instances_are_plain)


def binds_data(fn: "partial[Any]") -> bool:
    """Whether it binds anything that could order tasks."""
    for value in (*fn.args, *fn.keywords.values()) if fn.keywords else fn.args:
        if type(value) not in SCALARS:
            return True
    return type(fn.func) is not FunctionType and holder_of(type(fn.func)) is not None


def operator_beneath(fn: Any) -> Op | None:
    for layer in layers(fn):
        if type(layer) is MethodType and layer.__func__ is Op.__call__:
            layer = layer.__self__
        if isinstance(layer, Op):
            return layer
    return None


def unwrapped(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """The same call without the partials around the function."""
    while type(fn) is partial:
        fn, args, kwargs = fn.func, _merged(fn.args, args), {**fn.keywords, **kwargs}
    if type(fn) is MethodType and fn.__func__ is Op.__call__:
        fn = fn.__self__
    return fn, args, kwargs


def _merged(bound: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    merged, rest = list(bound), list(args)
    for at, value in enumerate(bound):
        if value is PLACEHOLDER:
            if not rest:
                raise GraphError("a partial has a Placeholder that no argument fills")
            merged[at] = rest.pop(0)
    return merged + rest


def with_operators_marks(
    fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], indexed: bool, retried: bool
) -> Arguments:
    """The call of a wrapper, with marks on the arguments that the operator beneath it writes. The user's marks stay.

    A wrapper is a plain function, so it runs on the CPU. One that takes what the operator takes is trusted to pass it
    on. If its parameters differ, there is no telling which argument is which, so each counts as written.
    """
    op = operator_beneath(fn)
    assert op is not None
    bound = fn if isinstance(fn, partial) else partial(fn)
    given = _merged(bound.args, [0] * indexed + list(args))
    names = [parameter.name for parameter in op.parameters]
    is_alike = len(given) <= len(names) and not set(kwargs).union(bound.keywords).difference(names)
    for layer in layers(bound.func):
        if layer is op:
            break
        own = positional_names(layer, follow_wrapped=False)
        is_alike &= own == names[: len(own)] and not (isinstance(layer, partial) and layer.args)
        if isinstance(layer, partial):
            _refuse_hidden_writes(op, layer)
    accesses = dict(op.parameters)
    may_write = any(access and access.writes for access in op.accesses)

    def marked(name: str | None, value: Any) -> Any:
        is_data = isinstance(value, Task | Item) or (isinstance(value, np.ndarray) and value.flags.writeable)
        access = accesses[name] if name and is_alike else Access.WRITE if may_write else None
        if not (access and is_data):
            return value
        # A wrapper may look at an output, or skip the call, so the old contents are kept where that is allowed.
        return write(value) if retried and access is Access.WRITE and is_alike else update(value)

    if not is_alike and any(isinstance(value, Mark) for value in (*given, *kwargs.values(), *bound.keywords.values())):
        return fn, args, kwargs  # the user has said which is which
    places = [at for at, value in enumerate(bound.args) if value is PLACEHOLDER]
    places = [*places, *range(len(bound.args), len(given))][indexed:]
    name_at = dict(enumerate(names)).get
    if bound is fn:
        fn = partial.__new__(
            type(bound),
            bound.func,
            *(marked(name_at(at), value) for at, value in enumerate(bound.args)),
            **{name: marked(name, value) for name, value in bound.keywords.items()},
        )
        vars(fn).update(vars(bound))
    args = [marked(name_at(at), value) for at, value in zip(places, args, strict=False)]
    return fn, args, {name: marked(name, value) for name, value in kwargs.items()}


def _refuse_hidden_writes(op: Op, bound: "partial[Any]") -> None:
    """Beneath a wrapper, a partial's arguments can be neither marked nor replaced."""
    values = dict(zip((name for name, _ in op.parameters), bound.args, strict=False)) | bound.keywords
    for name, access in op.parameters:
        value = values.get(name)
        if isinstance(value, Task | Item | Mark) or (access and value is not None):
            raise GraphError(
                f"{op.name}: {name!r} is bound by a partial inside a wrapper, where no task can be ordered by it; "
                "pass it as an argument of the task"
            )


class Indirect:
    """Stands for a function that holds Tasks or data. That function is rebuilt for each call, as one more argument."""

    KEYWORD = "the function"  # no parameter can have this name

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return kwargs.pop(self.KEYWORD)(*args, **kwargs)
