"""Compiles the scheduling loops. They allocate nothing, so they count no references, and they release the GIL."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba.extending import register_jitable

from taskgraph.compiling import jit

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def callee(function: F) -> F:
    return cast(F, register_jitable(**_OPTIONS)(function))


def inlined(function: F) -> F:
    """A small callee on the path of every task."""
    return cast(F, register_jitable(forceinline=True, **_OPTIONS)(function))


def loop(function: F) -> F:
    """A function that Python calls."""
    return cast(F, jit(function, nogil=True, **_OPTIONS))
