"""What is wrong with a kernel, and on which of its lines."""

import linecache
import operator
import sys
from types import CodeType
from typing import Any, TypeAlias

from taskgraph.device import DeviceError

SourceLine: TypeAlias = tuple[CodeType, int]


class KernelError(DeviceError):
    """A kernel did something that hardware would let through, or hang on.

    `fault` names the kind of mistake, and `filename` and `lineno` the kernel's line.
    """

    fault = ""
    filename = ""
    lineno = 0


def here() -> SourceLine:
    frame = sys._getframe(2)
    while frame.f_globals.get("__package__") == __package__ and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code, frame.f_lineno


def where(site: SourceLine) -> str:
    return f"{site[0].co_filename}:{site[1]}"


def fault(kind: str, message: str, site: SourceLine | None = None) -> KernelError:
    code, line = site = site or here()
    source = linecache.getline(code.co_filename, line).strip()
    error = KernelError(f"{where(site)}: {kind}: {message}" + (f"\n    {source}" if source else ""))
    error.fault, error.filename, error.lineno = kind, code.co_filename, line
    return error


def whole(name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    """An instruction's integer field."""
    try:
        number = operator.index(value)
    except TypeError:
        raise fault("bad operand", f"{name} must be a whole number, not {value!r}") from None
    if number < least or (most is not None and number > most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most:,}"
        raise fault("bad operand", f"{name} must be {allowed}, not {number:,}")
    return number
