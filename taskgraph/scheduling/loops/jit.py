"""Compiles the scheduling loops. They allocate nothing, so they count no references, and they release the GIL."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from taskgraph.compiling import jit_callee, jit_entry

F = TypeVar("F", bound=Callable[..., Any])


def callee(function: F) -> F:
    return jit_callee(function)


def inlined(function: F) -> F:
    """A small callee on the path of every task."""
    return jit_callee(function, forceinline=True)


def loop(function: F) -> F:
    """A function that Python calls."""
    return cast(F, jit_entry(function, nogil=True))
