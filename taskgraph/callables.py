"""What can be learned about a user's function without calling it."""

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

# The flags of a function whose call only makes an object. The body runs when that object is iterated or awaited.
DEFERRING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
MAKE_ITERATORS = (iter, itertools.tee)  # besides the classes, such as zip
_MOST_LAYERS = 64  # an object with __getattr__ may seem to wrap others without end

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are evaluated on demand, and by default a name imported under TYPE_CHECKING raises NameError.
    _LENIENT = {"annotation_format": Format.FORWARDREF}
else:
    _LENIENT: dict[str, Any] = {}


def signature(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """As `inspect.signature`. An annotation that can't be evaluated is a `typing.ForwardRef`."""
    return inspect.signature(function, follow_wrapped=follow_wrapped, **_LENIENT)


def positional_names(function: Callable[..., Any], follow_wrapped: bool = True) -> list[str]:
    """The parameters that can be given by position. Empty for a function that doesn't tell, as some built-ins don't."""
    try:
        parameters = signature(function, follow_wrapped).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def layers(function: Any) -> Iterator[Any]:
    """The function, then each one beneath it: a partial's, or the one named by `functools.wraps`."""
    for _ in range(_MOST_LAYERS):
        yield function
        try:
            function = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
        except Exception:  # from a __getattr__ that looks names up somewhere else
            return
        if function is None:
            return


def defers_its_body(function: Any, flags: int = DEFERRING) -> bool:
    """Whether it is written with `yield` or `async`."""
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    if type(function) is not FunctionType and callable(function):
        function = type(function).__call__
    return type(function) is FunctionType and bool(function.__code__.co_flags & flags)


def makes_coroutine(function: Any) -> bool:
    return any(defers_its_body(layer, inspect.CO_COROUTINE) for layer in layers(function))


def is_lazy(function: Any) -> bool:
    """Whether its result is known to go on using its arguments, as a generator, a coroutine or a `map` does."""
    for layer in layers(function):
        if defers_its_body(layer) or any(layer is function for function in MAKE_ITERATORS):
            return True
        maker = getattr(layer, "__self__", None) if inspect.isbuiltin(layer) else layer  # chain.from_iterable
        if isinstance(maker, type) and issubclass(maker, Iterator):
            return True
    return False
