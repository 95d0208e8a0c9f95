"""Callables that stand in for a task's function when a plain call on its operands won't do."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from numba import njit, typeof
from numba.core.registry import CPUDispatcher

from taskgraph.graph.arguments import pick
from taskgraph.graph.table import Table
from taskgraph.graph.temporaries import pick_for_writing
from taskgraph.planning.plan import code_version

# numba's fallback threading layer aborts the process if two threads enter it, and each call uses every core anyway.
_parallel_region = threading.RLock()
_INHERITED_OPTIONS = ("boundscheck", "error_model", "fastmath")


class Assembler:
    """Turns a call's operand values into its arguments."""

    __slots__ = ("_layout", "_picks")

    def __init__(self, table: Table, call: int) -> None:
        positions = table.positions(call)
        self._picks = [
            (at - positions.start, pick_for_writing if at in table.marks else pick, table.keys[at])
            for at in positions
            if at in table.keys
        ]
        self._layout = table.layouts.get(call)

    @property
    def is_trivial(self) -> bool:
        return not self._picks and self._layout is None

    def __call__(self, operands: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        for index, take, keys in self._picks:
            operands[index] = take(operands[index], keys)
        return (operands, {}) if self._layout is None else self._layout.assemble(operands)


def assembling(function: Callable[..., Any], assemble: Assembler, indexed: bool) -> Callable[..., Any]:
    """Wraps a function to take operand values. With `indexed`, the task's place in its group comes before them."""
    skipped = int(indexed)

    def call(*values: Any) -> Any:
        args, kwargs = assemble(list(values[skipped:]))
        return function(*values[:skipped], *args, **kwargs)

    return call


def is_compiled(function: Any) -> bool:
    return isinstance(function, CPUDispatcher) and not function.targetoptions.get("forceobj")


def uses_threads(dispatcher: Any) -> bool:
    """Whether an `@njit` function, or any function that it names, is `parallel=True`."""
    pending, seen = [dispatcher], {id(dispatcher)}
    while pending:
        current = pending.pop()
        if current.targetoptions.get("parallel"):
            return True
        for callee in _named_by(current.py_func):
            if isinstance(callee, CPUDispatcher) and id(callee) not in seen:
                seen.add(id(callee))
                pending.append(callee)
    return False


def _named_by(function: Any) -> list[Any]:
    names = function.__code__.co_names
    named = [function.__globals__.get(name) for name in names]
    named += [vars(module).get(name) for module in named if isinstance(module, ModuleType) for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            named.append(cell.cell_contents)
    return named


def without_gil(dispatcher: Any) -> Callable[..., Any]:
    """An ordinary call of an `@njit` function, for any arguments, that releases the GIL whatever its options say."""
    if "_taskgraph_caller" not in vars(dispatcher):  # kept on the dispatcher, so that both go together
        call = dispatcher if dispatcher.targetoptions.get("nogil") else _nogil_caller(dispatcher)
        dispatcher._taskgraph_caller = _one_at_a_time(call) if uses_threads(dispatcher) else call
    return dispatcher._taskgraph_caller  # type: ignore[no-any-return]


def _one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _parallel_region:
            return function(*args, **kwargs)

    return call


def _nogil_caller(dispatcher: Any) -> Callable[..., Any]:
    """Wraps the function rather than compiling it again, which could freeze other values of its globals."""
    wrappers: dict[Any, Callable[..., Any]] = {}
    version: object = None  # of the code that the wrappers have linked in

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal version
        if version is None or code_version(dispatcher) is not version:
            _compile_for(dispatcher, args, kwargs)
            wrappers.clear()
            version = code_version(dispatcher)
        shape = (len(args), *kwargs)
        wrapper = wrappers.get(shape)
        if wrapper is None:
            wrapper = wrappers[shape] = _nogil_wrapper(dispatcher, len(args), list(kwargs))
        return wrapper(*args, **kwargs) if version is not None else dispatcher(*args, **kwargs)

    return call


def _compile_for(dispatcher: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Compiles the function itself first. If it were only inlined in a wrapper, it would have no `code_version`."""
    with contextlib.suppress(Exception):  # the call raises it again, in numba's usual words
        if not dispatcher.overloads:
            dispatcher.get_call_template(tuple(map(typeof, args)), {name: typeof(x) for name, x in kwargs.items()})


def _nogil_wrapper(dispatcher: Any, count: int, keywords: Sequence[str]) -> Callable[..., Any]:
    code = dispatcher.py_func.__code__
    if (
        not set(keywords) <= set(code.co_varnames[: code.co_argcount])
        or dispatcher.targetoptions.get("nopython") is False
    ):
        return dispatcher  # type: ignore[no-any-return]  # it raises its own error, or takes a rare kind of call
    positional = [f"_argument_{index}" for index in range(count)]
    parameters = ", ".join([*positional, *keywords])
    arguments = ", ".join([*positional, *(f"{keyword}={keyword}" for keyword in keywords)])
    wrapper = eval(f"lambda {parameters}: _function({arguments})", {"_function": dispatcher, "__name__": __name__})
    # An inline="always" function is compiled under its caller's options.
    options = {name: value for name, value in dispatcher.targetoptions.items() if name in _INHERITED_OPTIONS}
    return njit(nogil=True, **options)(wrapper)  # type: ignore[no-any-return]
