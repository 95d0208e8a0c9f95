"""What an operator's annotations say about its parameters.

`In`, `Out` and `InOut` mark arrays. A number type converts what is passed, so that the reference and every kernel
see the same value. Any other annotation, or none, lets a value through as it is, unless it is an array.
"""

import numbers
import operator
import re
import types
from collections.abc import Callable
from typing import Annotated, Any, ForwardRef, TypeAlias, Union, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.callables import layers

In: TypeAlias = Annotated[NDArray[Any], Access.READ]
Out: TypeAlias = Annotated[NDArray[Any], Access.WRITE]
InOut: TypeAlias = Annotated[NDArray[Any], Access.UPDATE]

Converter: TypeAlias = Callable[[Any], Any]


class _Names(dict[str, Any]):
    """The names in a string annotation. One imported locally, or only for type checkers, isn't in the globals."""

    In, Out, InOut = In, Out, InOut

    def __missing__(self, name: str) -> Any:
        if name in ("In", "Out", "InOut"):
            return getattr(self, name)
        if name in ("np", "numpy"):
            return np
        raise KeyError(name)


def _evaluate(text: str, function: Callable[..., Any]) -> Any:
    *_, innermost = layers(function)
    names = _Names(getattr(innermost, "__globals__", {}))
    try:
        annotation = eval(text, {}, names)  # as typing.get_type_hints does, which gives up at the first unknown name
    except (NameError, AttributeError, SyntaxError, TypeError):
        mark = re.fullmatch(r"(?:\w+\.)*(In|Out|InOut)(?: \| None)?", text)
        return getattr(names, mark[1]) if mark else Any
    return _evaluate(annotation, function) if isinstance(annotation, str) and annotation != text else annotation


def interpret(annotation: Any, function: Callable[..., Any]) -> tuple[Access | None, Converter | None]:
    """How a parameter of `function` is used if it is an array, and how to convert it if it is a number or dtype."""
    if isinstance(annotation, ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        annotation = _evaluate(annotation, function)
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType) and len(parts) == 2 and type(None) in parts:
        access, convert = interpret(parts[parts[0] is type(None)], function)
        return access, convert and _or_none(convert)
    if origin is Annotated:
        access = next((part for part in parts[1:] if isinstance(part, Access)), None)
        return (access, None) if access is not None else interpret(parts[0], function)
    if np.dtype in (annotation, origin):
        return None, np.dtype
    if annotation in (bool, int, float, complex) or annotation in _NUMPY_NUMBERS:
        return None, _number_converter(annotation)
    return None, None


_NUMPY_NUMBERS = tuple(np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"])


def _or_none(convert: Converter) -> Converter:
    return lambda value: None if value is None else convert(value)


def _number_converter(target: Any) -> Converter:
    """Stricter than calling the type, which would parse text, truncate 1.5 and turn None into NaN."""
    kind = np.dtype(target).kind
    accepted: Any = {
        "b": (bool, np.bool_, int, np.integer),
        "f": (float, int, np.bool_, numbers.Real),
        "c": (complex, float, int, np.bool_, numbers.Complex),
    }.get(kind, (int, np.integer))
    integral = kind in "iu"

    def convert(value: Any) -> Any:
        if not isinstance(value, accepted):
            raise TypeError(f"expected {target.__name__}, got {type(value).__name__}")
        return target(operator.index(value) if integral else value)  # through int, so an overflow raises

    return convert
